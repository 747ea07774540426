"""The mask function, which Transformers calls once in a forward pass for each kind of layer.

Models slice, join and add to their masks, and some attend by themselves. So the result is the mask of eager
attention, which they all understand. It carries its `Visibility`, and any tensor made from it does not.
"""

from functools import partial
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from kernrt._op import Array
from kernrt.compat.transformers._deferred import Deferred, defer
from kernrt.compat.transformers._patterns import recognise
from kernrt.compat.transformers._visibility import (
    Visibility,
    causal_visibility,
    full_visibility,
    listed_visibility,
    packed_visibility,
)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Array | None = None,
    dtype: Any = torch.float32,
    use_vmap: bool = False,
    device: Any = "cpu",
    **hints: Any,
) -> Array:
    """`hints` say when the mask may be left out, which it never is."""
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.clone()  # A static cache advances it in place.
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "use_vmap": use_vmap,
        "device": device,
    }
    # A compiler drops an unused mask by itself. A decode's is small, and may be passed to compiled code.
    if q_length == 1 or torch.compiler.is_compiling():
        mask = _additive_mask(dtype, arguments)
    else:
        mask = defer(
            partial(_additive_mask, dtype, arguments), (batch_size, 1, q_length, kv_length), dtype, device
        )
    if batch_size and q_length and kv_length:
        visibility = _recognised_visibility(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, device
        )
        if visibility is None:
            visible = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)
            visibility = listed_visibility(visible[:, 0], q_length)
        mask._kernrt_visibility = visibility
    return mask


def carried_visibility(mask: Array, batch: int, queries: int, keys: int) -> Visibility | None:
    """None for the caller's mask, and for one of `make_mask` that broadcasts or may have been changed."""
    visibility: Visibility | None = getattr(mask, "_kernrt_visibility", None)
    if visibility is None or mask.shape != (batch, 1, queries, keys):
        return None
    if isinstance(mask, Deferred):
        return visibility if mask._computed is None else None
    return visibility if torch.compiler.is_compiling() or not version_of(mask) else None


def version_of(tensor: Array) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _additive_mask(dtype: Any, arguments: dict[str, Any]) -> Array:
    return masking_utils.eager_mask(**arguments, dtype=dtype).contiguous()


def _recognised_visibility(
    batch: int,
    queries: int,
    keys: int,
    q_offset: Any,
    kv_offset: int,
    function: Any,
    padding: Any,
    device: Any,
) -> Visibility | None:
    pattern = recognise(function)
    if pattern is None:
        return None
    if pattern.sequence_ids is not None:
        # Counting the sequences waits for the device, which a capture cannot.
        if (
            padding is not None
            or keys != queries
            or is_tracing(pattern.sequence_ids)
            or q_offset
            or kv_offset
        ):
            return None
        return packed_visibility(pattern.sequence_ids, pattern.causal, pattern.window_left)

    present = None
    if padding is not None:
        if padding.ndim != 2 or padding.shape[0] != batch:
            raise ValueError(
                f"kernrt: attention_mask has shape {tuple(padding.shape)}, expected [{batch}, keys]"
            )
        present = masking_utils.prepare_padding_mask(padding, keys, kv_offset)[
            :, kv_offset : kv_offset + keys
        ]
    if pattern.causal:
        kv_len = q_offset + (queries - kv_offset)
        if not isinstance(kv_len, torch.Tensor) and not queries <= kv_len <= keys:
            return None
        return causal_visibility(batch, queries, kv_len, pattern.window_left, present, device)
    if present is None:
        return full_visibility(batch, queries, keys, device)
    return listed_visibility(present[:, None], queries, is_arbitrary=False)
