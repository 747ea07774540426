"""From a recipe to registered ops: out of this process's memory, the cache, or a compiler."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from kernrt._declarations import Declaration
from kernrt._jit.archs import arch_names, target_archs
from kernrt._jit.cache import Build, Entry, cache_root, entries_in, publish
from kernrt._jit.compiler import compiled, runtime_digest
from kernrt._jit.digests import digest_of
from kernrt._jit.errors import CompileError, announce
from kernrt._jit.loading import load_library
from kernrt._jit.lock import locked
from kernrt._jit.recipe import Recipe
from kernrt._jit.toolchain import NoCompilerError, Toolchain, find_toolchain

__all__ = ["Recipe", "build_ops", "target_archs"]

_BUILT: dict[tuple[Path, tuple[int, ...]], dict[str, Declaration]] = {}


def build_ops(recipe: Recipe) -> dict[str, Declaration]:
    """Return the recipe's ops by their plain names."""
    inputs = (recipe.identity, recipe.headers.identity, recipe.flags, recipe.cuda_flags)
    folder = cache_root() / f"{recipe.name}-{digest_of(inputs, runtime_digest(), os.uname().machine)}"
    if (folder, recipe.archs) not in _BUILT:
        _BUILT[folder, recipe.archs] = _find_or_compile(recipe, folder)
    return _BUILT[folder, recipe.archs]


def _find_or_compile(recipe: Recipe, folder: Path) -> dict[str, Declaration]:
    try:
        toolchain = find_toolchain(with_cuda=bool(recipe.archs))
    except NoCompilerError as missing:
        if entry := _whole_entry(recipe, folder, None):
            return _load(entry.path, folder, entry.build)
        state = "is damaged" if _entries(recipe, folder, None) else "is not"
        raise CompileError(
            f"{_subject(recipe)} {state} in the cache {folder.parent}, and {missing}."
        ) from None
    if entry := _whole_entry(recipe, folder, toolchain):
        return _load(entry.path, folder, entry.build)

    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            waiting = f"waiting for another process to compile {recipe.name}"
            stack.enter_context(locked(folder, on_wait=lambda: announce(waiting)))
        except OSError:
            pass  # publishing will tell the user
        if entry := _whole_entry(recipe, folder, toolchain):
            return _load(entry.path, folder, entry.build)
        return _compile(recipe, folder, toolchain)


def _compile(recipe: Recipe, folder: Path, toolchain: Toolchain) -> dict[str, Declaration]:
    again = " again, since its cached library is damaged" if _entries(recipe, folder, toolchain) else ""
    announce(f"compiling {_subject(recipe)}{again}")
    start = time.monotonic()
    build = Build.by(toolchain, recipe.archs)
    with compiled(recipe, toolchain) as library:
        try:
            path = publish(library, folder, build)
            kept = f"into {folder}"
        except OSError as error:
            path, kept = (
                library,
                f"for this process alone: cannot write to {folder.parent} ({error.strerror})",
            )
        announce(f"compiled {recipe.name} in {time.monotonic() - start:.0f} s, {kept}")
        return _load(path, folder, build)


def _entries(recipe: Recipe, folder: Path, toolchain: Toolchain | None) -> list[Entry]:
    """The best first: those for the very GPUs, and of them the smallest."""
    entries = [entry for entry in entries_in(folder) if entry.build.serves(recipe.archs, toolchain)]
    wanted = set(recipe.archs)
    return sorted(entries, key=lambda entry: (len(wanted - set(entry.build.archs)), len(entry.build.archs)))


def _whole_entry(recipe: Recipe, folder: Path, toolchain: Toolchain | None) -> Entry | None:
    return next(filter(Entry.is_whole, _entries(recipe, folder, toolchain)), None)


def _load(path: Path, folder: Path, build: Build) -> dict[str, Declaration]:
    return load_library(path, digest_of(folder.name, *build))


def _subject(recipe: Recipe) -> str:
    return f"{recipe.name} for {arch_names(recipe.archs) or 'the CPU'}"
