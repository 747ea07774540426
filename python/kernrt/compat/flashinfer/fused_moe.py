"""The expert layer of Blackwell GPUs, whose layouts kernrt does not share."""

from kernrt.compat.flashinfer._arguments import unsupported

__all__ = ["cutlass_fused_moe"]

cutlass_fused_moe = unsupported("cutlass_fused_moe", "Use kernrt.moe, whose weights have the gate first")
