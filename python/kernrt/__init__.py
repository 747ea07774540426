"""The kernels of LLM serving. The arrays choose the framework (PyTorch, JAX, CuPy, NumPy) and device."""

from kernrt._attention import Attention, Plan, attention
from kernrt._library import native as _library_native

__version__ = _library_native.call_for_text("kernrt.version")

__all__ = [
    "Attention",
    "Plan",
    "attention",
]
