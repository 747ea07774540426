"""The kernels of LLM serving, for PyTorch, JAX, CuPy and NumPy. The arrays choose the framework and device."""

from kernrt._library import native as _library_native

__version__ = _library_native.call_for_text("kernrt.version")

__all__: list[str] = []
