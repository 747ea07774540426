"""Turns a recipe into a library, in a private folder where every path is a fixed, relative name."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from kernrt._jit.archs import arch_names
from kernrt._jit.digests import digest_of, digest_of_file
from kernrt._jit.errors import CompileError, announce
from kernrt._jit.processes import CommandError, run_all
from kernrt._jit.recipe import Recipe, check_file_name
from kernrt._jit.toolchain import Toolchain
from kernrt._library import INSTALL_FOLDER, TVM_FFI_FOLDER

# cmake/kernrtConfig.cmake builds alike.
_FLAGS = ("-std=c++20", "-O3", "-DNDEBUG", "-DKERNRT_USER_LIBRARY")
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi")
_CUDA_FLAGS = ("--expt-relaxed-constexpr", "--forward-unknown-to-host-compiler")
# -Bsymbolic, since an op may have the name of a built-in one.
_LINKER_FLAGS = "--gc-sections,-z,defs,-Bsymbolic,--version-script=kernrt-root/private/ffi/exports.map"
_ARCHIVE = "lib/libkernrt_runtime.a"
_DEVICE_UNIT = "kernrt-device.cu"
_LIBRARY = "kernrt-result.so"

_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]+")
# nvcc puts the compilers' paths in double quotes, within which a shell reads these.
_SPECIAL_IN_QUOTES = re.compile(r'[$`"\\\n]')
_CUDA_WORDS = re.compile(r"__global__|__device__|__host__|<<<|\b(cuda|cutlass|cute)\w*|(thread|block)Idx")


@cache
def runtime_digest() -> str:
    """Of all that kernrt itself puts into a library."""
    root = str(INSTALL_FOLDER)
    paths = [f"{root}/{_ARCHIVE}"]
    for top in ("include", "private"):
        paths += [f"{folder}/{name}" for folder, _, names in os.walk(f"{root}/{top}") for name in names]
    files = tuple((path.removeprefix(root), digest_of_file(path)) for path in sorted(paths))
    return digest_of(files, _FLAGS, _HOST_FLAGS, _CUDA_FLAGS, _LINKER_FLAGS)


@contextmanager
def compiled(recipe: Recipe, toolchain: Toolchain) -> Iterator[Path]:
    """Give the library, which is deleted afterwards."""
    if toolchain.nvcc:
        _check_compiler_paths(toolchain.nvcc, toolchain.cxx)
    with tempfile.TemporaryDirectory(
        prefix="kernrt-build-", dir=_temporary_root(), ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        links = _fill(folder, recipe, toolchain)
        units = (*recipe.units, _DEVICE_UNIT) if recipe.archs else recipe.units
        try:
            printed = run_all([_compile_command(unit, recipe, toolchain) for unit in units], folder)
            printed += run_all([_link_command(units, toolchain)], folder)
        except CommandError as failure:
            report = _with_real_names(str(failure), recipe, links) + _hint(str(failure), recipe, toolchain)
            raise CompileError(f"{recipe.name} did not compile:\n{report}") from None
        if printed.strip():
            announce(f"the compiler said of {recipe.name}:\n{_with_real_names(printed, recipe, links)}")
        yield folder / _LIBRARY


def _check_compiler_paths(*paths: Path) -> None:
    for path in paths:
        if special := _SPECIAL_IN_QUOTES.search(str(path)):
            raise CompileError(f"nvcc cannot work with {special[0]!r} in the path of a compiler: {path}")


def _temporary_root() -> str:
    """nvcc writes its folder's real path into shell commands."""
    for folder in map(os.path.realpath, (tempfile.gettempdir(), "/tmp", "/var/tmp")):
        if _PLAIN_PATH.fullmatch(folder) and os.access(folder, os.W_OK):
            return folder
    raise CompileError("there is no folder to compile in. Set TMPDIR to a path of letters, digits and _./+-")


def _fill(folder: Path, recipe: Recipe, toolchain: Toolchain) -> dict[str, Path]:
    """Return the real folders that names in the build folder stand for."""
    links = {"kernrt-root": INSTALL_FOLDER, "tvm-ffi-root": TVM_FFI_FOLDER}
    if toolchain.cutlass:
        links["cutlass-include"] = toolchain.cutlass
    if toolchain.nvcc:
        links["cuda-root"] = toolchain.nvcc.parent.parent
    for name, target in links.items():
        (folder / name).symlink_to(target.absolute())
    recipe.headers.copy_into(folder)
    for name, text in {**recipe.files(), _DEVICE_UNIT: '#include "kernels/common/device.cu"\n'}.items():
        check_file_name(name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8", "surrogateescape")
    return links | recipe.headers.links


def _compile_command(unit: str, recipe: Recipe, toolchain: Toolchain) -> list[str]:
    folders = (".", "kernrt-root/include", "kernrt-root/private", *recipe.headers.searched)
    flags = [*_FLAGS, *(f"-I{folder}" for folder in folders), "-isystem", "tvm-ffi-root/include"]
    if any(flag.startswith("-O") for flag in recipe.flags):
        flags.remove("-O3")  # or nvcc warns of the two
    if toolchain.cutlass:
        flags += ["-isystem", "cutlass-include"]
    if recipe.archs:
        flags.append(f'-DKERNRT_CUDA_ARCHS="{arch_names(recipe.archs)}"')
    files = ["-c", unit, "-o", f"{unit}.o"]
    if unit.endswith(".cc"):
        return [str(toolchain.cxx), *flags, *_HOST_FLAGS, *recipe.flags, *files]
    flags += [*_CUDA_FLAGS, f"-Xcompiler={','.join(_HOST_FLAGS)}", *recipe.flags, *recipe.cuda_flags]
    return [*_nvcc_command(toolchain), *map(_machine_code_flag, recipe.archs), *flags, *files]


def _nvcc_command(toolchain: Toolchain) -> list[str]:
    return [str(toolchain.nvcc), "-ccbin", str(toolchain.cxx)]


def _machine_code_flag(arch: int) -> str:
    name = "90a" if arch == 90 else arch
    return f"--generate-code=arch=compute_{name},code=sm_{name}"


def _link_command(units: tuple[str, ...], toolchain: Toolchain) -> list[str]:
    inputs = [*(f"{unit}.o" for unit in units), f"kernrt-root/{_ARCHIVE}"]
    # No rpath: the process has loaded both by the time it loads this, wherever they are.
    libraries = ["-Lkernrt-root/lib", "-lkernrt", "-Ltvm-ffi-root/lib", "-ltvm_ffi"]
    if toolchain.nvcc:
        # PyPI's nvcc looks for its runtime in lib64, and has it in lib.
        command = [*_nvcc_command(toolchain), "--no-device-link", "--cudart=static", "-Lcuda-root/lib"]
        command.append(f"-Xlinker={_LINKER_FLAGS}")
    else:
        command = [str(toolchain.cxx), "-pthread", f"-Wl,{_LINKER_FLAGS}"]
    return [*command, "-shared", *inputs, *libraries, "-o", _LIBRARY]


def _with_real_names(printed: str, recipe: Recipe, links: dict[str, Path]) -> str:
    real = {**recipe.shown_as, **{f"{name}/": os.path.join(folder, "") for name, folder in links.items()}}
    names = "|".join(map(re.escape, real))
    return re.sub(rf"(?<![\w/-])(?:\./)?({names})", lambda found: real[found[1]], printed).rstrip()


def _hint(printed: str, recipe: Recipe, toolchain: Toolchain) -> str:
    if not recipe.archs and _CUDA_WORDS.search(printed):
        return (
            "\nIt was compiled as plain C++, for no GPU. Put its CUDA parts under `#ifdef __CUDACC__`, "
            "or name a GPU, as in KERNRT_CUDA_ARCHS=90."
        )
    if not toolchain.cutlass and re.search(r"(cutlass|cute)/\S+: No such file", printed):
        return "\n`pip install 'kernrt[jit]'` brings CUTLASS."
    return ""
