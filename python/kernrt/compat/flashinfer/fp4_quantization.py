"""NVFP4, which kernrt has no kernels for."""

from kernrt.compat.flashinfer._arguments import unsupported

__all__ = ["fp4_quantize"]

fp4_quantize = unsupported(
    "fp4_quantize", "kernrt.quantize has FP8 and int8, and kernrt.pack_int4 4-bit weights"
)
