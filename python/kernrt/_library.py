"""Finds and loads the shared libraries. Importing `tvm_ffi` would import PyTorch, so it is only located."""

import ctypes
from importlib.util import find_spec
from pathlib import Path


def _location(module: str) -> Path:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise ImportError(f"kernrt cannot find {module}. Install kernrt with pip, from its source folder.")
    return Path(spec.origin).parent


TVM_FFI_FOLDER = _location("tvm_ffi")
# An editable install keeps what is built apart from the Python sources.
INSTALL_FOLDER = _location("kernrt._native")

ctypes.CDLL(str(TVM_FFI_FOLDER / "lib" / "libtvm_ffi.so"), ctypes.RTLD_GLOBAL)
LIBRARY = ctypes.CDLL(str(INSTALL_FOLDER / "lib" / "libkernrt.so"))

from kernrt import _native as native  # noqa: E402 (it needs libtvm_ffi.so loaded)

__all__ = ["INSTALL_FOLDER", "LIBRARY", "TVM_FFI_FOLDER", "native"]
