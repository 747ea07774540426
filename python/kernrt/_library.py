"""Finds and loads the shared libraries. Importing `tvm_ffi` would import PyTorch, so it is only located."""

import ctypes
from importlib.util import find_spec
from pathlib import Path

# kernrt uses only TVM-FFI's C ABI, which is stable within a series. pyproject.toml asks for the same.
_TVM_FFI_SERIES = (0, 1)


def _location(module: str, remedy: str) -> Path:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise ImportError(f"kernrt cannot find {module}. {remedy}")
    return Path(spec.origin).parent


def _load(path: Path | str, mode: int = ctypes.RTLD_LOCAL, context: str = "") -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), mode)
    except OSError as error:
        if "GLIBC" in str(error) or "CXXABI" in str(error):
            context = "It was built on a system with newer C or C++ libraries. Build it on this one."
        raise ImportError(f"kernrt cannot load {path}: {error}. {context}".rstrip()) from None


def _version_of(tvm_ffi: ctypes.CDLL) -> tuple[int, ...]:
    """Empty for the previews of 0.1, which do not tell."""
    if not hasattr(tvm_ffi, "TVMFFIGetVersion"):
        return ()
    version = (ctypes.c_uint32 * 3)()
    tvm_ffi.TVMFFIGetVersion(version)
    return tuple(version)


def _load_kernrt() -> ctypes.CDLL:
    _load(TVM_FFI_FOLDER / "lib" / "libtvm_ffi.so", ctypes.RTLD_GLOBAL)
    # By its name alone, as libkernrt.so will ask: another package may have loaded a copy first.
    found = _version_of(_load("libtvm_ffi.so"))
    built_against = (INSTALL_FOLDER / "lib" / "tvm_ffi_version.txt").read_text("ascii").strip()
    versions = (
        f"kernrt was built against apache-tvm-ffi {built_against}, "
        f"and this process has {'.'.join(map(str, found)) or 'one before 0.1.0'}."
    )
    if found[:2] != _TVM_FFI_SERIES:
        major, minor = _TVM_FFI_SERIES
        raise ImportError(f"{versions} Run `pip install 'apache-tvm-ffi=={major}.{minor}.*'`.")
    return _load(INSTALL_FOLDER / "lib" / "libkernrt.so", context=versions)


TVM_FFI_FOLDER = _location("tvm_ffi", "The package apache-tvm-ffi brings it.")
# An editable install keeps what is built apart from the Python sources.
INSTALL_FOLDER = _location("kernrt._native", "Install kernrt with pip, from its source folder.")
LIBRARY = _load_kernrt()

from kernrt import _native as native  # noqa: E402 (it needs libtvm_ffi.so loaded)

__all__ = ["INSTALL_FOLDER", "LIBRARY", "TVM_FFI_FOLDER", "native"]
