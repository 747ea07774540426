"""FlashInfer's flat masks, as kernrt's: a row for each query, over its request's last keys."""

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import expect_tensor
from kernrt.compat.flashinfer._requests import Requests, longest

# The size of a mask in CUDA-graph mode, where the caller's buffer does not bound it more tightly.
_FIXED_BITS = 2**27


def flat_mask(
    op: str, mask: Tensor | None, packed: Tensor | None, count: int, device: torch.device
) -> Tensor | None:
    """The first `count` elements as bool, from `packed` if both are given."""
    if packed is not None:
        expect_tensor(op, "the packed mask", packed)
        if packed.dtype != torch.uint8:
            raise TypeError(f"{op}: the packed mask has dtype {packed.dtype}, expected uint8")
        if packed.numel() * 8 < count:
            raise ValueError(f"{op}: the packed mask has {packed.numel()} bytes, expected {-(-count // 8)}")
        packed = packed.reshape(-1, 1)[: -(-count // 8)].to(device)
        mask = packed >> torch.arange(8, dtype=torch.uint8, device=device) & 1
    elif mask is None:
        return None
    expect_tensor(op, "the mask", mask)
    if mask.numel() < count:
        raise ValueError(f"{op}: the mask has {mask.numel()} elements, expected {count}")
    return mask.reshape(-1)[:count].to(device, torch.bool).contiguous()


def mask_rows(
    op: str, mask: Tensor | None, packed: Tensor | None, requests: Requests, device: torch.device
) -> Tensor | None:
    """Packed rows that end at each request's last key."""
    if mask is None and packed is None:
        return None
    qo_lens, kv_lens = requests.qo_lens, requests.kv_lens
    ends = kv_lens.repeat_interleave(qo_lens).cumsum(0)
    if packed is not None:
        spare_bits = -(qo_lens * kv_lens) % 8
        ends += (spare_bits.cumsum(0) - spare_bits).repeat_interleave(qo_lens)
    flat = flat_mask(op, mask, packed, int(ends[-1]) if len(ends) else 0, device)
    width = -(-longest(kv_lens) // 8) * 8
    # A short row begins with the end of other rows. That lies before its first key, where nothing looks.
    windows = torch.nn.functional.pad(flat, (width, 0)).unfold(0, width, 1)
    return kernrt.packbits(windows[ends.to(device)].contiguous(), bitorder="little")


def fixed_rows(first: Tensor, buffer: Tensor) -> Tensor:
    """Room for the masks of all steps, given the first's. No request has more keys than `buffer` has bits."""
    tokens, width = first.shape
    return first.new_zeros(tokens, max(width, min(buffer.nbytes, _FIXED_BITS // 8 // max(tokens, 1))))
