"""The libraries on disk: a folder for each recipe, and in it a file for each set of GPUs and toolchain.

A file's name holds all that is known of it, its checksum too. So one rename publishes an entry, and reading
takes no lock.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernrt._jit.archs import runs_on
from kernrt._jit.digests import digest_of_bytes, digest_of_file
from kernrt._jit.toolchain import Toolchain

_ENTRY = re.compile(r"(cpu|sm(?:_[0-9]+)+)-([0-9a-f]+)-([0-9a-f]+|none)-([0-9a-f]+)\.so")


class Build(NamedTuple):
    """What tells the libraries of one recipe apart."""

    archs: tuple[int, ...]
    compilers: str
    cutlass: str

    @staticmethod
    def by(toolchain: Toolchain, archs: tuple[int, ...]) -> "Build":
        return Build(archs, toolchain.compilers_digest[:12], (toolchain.cutlass_digest or "none")[:12])

    def serves(self, archs: tuple[int, ...], toolchain: Toolchain | None) -> bool:
        if toolchain is None:
            return all(any(runs_on(built, gpu) for built in self.archs) for gpu in archs)
        wanted = Build.by(toolchain, archs)
        same_cutlass = toolchain.cutlass is None or self.cutlass == wanted.cutlass
        return set(archs) <= set(self.archs) and self.compilers == wanted.compilers and same_cutlass


class Entry(NamedTuple):
    path: Path
    build: Build
    checksum: str

    def is_whole(self) -> bool:
        try:
            return digest_of_file(self.path) == self.checksum
        except OSError:
            return False


def cache_root() -> Path:
    if named := os.environ.get("KERNRT_CACHE_DIR"):
        return Path(os.path.expanduser(named)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernrt").absolute()


def entries_in(folder: Path) -> Iterator[Entry]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return
    for found in filter(None, map(_ENTRY.fullmatch, names)):
        archs = tuple(map(int, found[1].split("_")[1:]))
        yield Entry(folder / found[0], Build(archs, found[2], found[3]), found[4])


def publish(library: Path, folder: Path, build: Build) -> Path:
    content = library.read_bytes()
    archs = "_".join(["sm", *map(str, build.archs)]) if build.archs else "cpu"
    path = folder / f"{archs}-{build.compilers}-{build.cutlass}-{digest_of_bytes(content)}.so"
    partial = folder / f"partial-{os.urandom(8).hex()}"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for entry in entries_in(folder):
        if entry.build == build and not entry.is_whole():
            with suppress(OSError):
                entry.path.unlink()
    return path
