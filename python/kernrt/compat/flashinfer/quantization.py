"""Packing masks into bits."""

from torch import Tensor

import kernrt

__all__ = ["packbits", "segment_packbits"]


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """Pack `x`, flattened, eight elements to a byte."""
    return kernrt.packbits(x.bool().flatten().contiguous(), bitorder=bitorder)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """Pack each segment from a byte of its own on. Return the bytes and their int32 indptr.

    It waits for the device, since the result's size depends on `indptr`.
    """
    packed, packed_indptr = kernrt.segment_packbits(
        x.bool().contiguous(), indptr.to(x.device), bitorder=bitorder
    )
    return packed[: int(packed_indptr[-1])], packed_indptr.int()
