"""Which keys each query sees, in kernrt's terms, and the plans of the layers that share it."""

from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

import kernrt
from kernrt._op import Array
from kernrt.compat.transformers._configurations import configuration

# Models hide a score by adding anything from -10,000, which bfloat16 rounds up, to -inf.
_HIDING_BIAS = -9984
_BIAS_ERROR = (
    "kernrt: attention_mask holds a bias, expected only 0 to show a key and -10000 or less to hide it"
)


class Visibility:
    """A request is a row of the batch, whose keys are one page, or else a packed sequence."""

    def __init__(
        self,
        kv_lens: Array,
        queries: int,
        *,
        causal: bool = False,
        window_left: int = -1,
        visible: Array | None = None,
        sequence_indptr: Array | None = None,
        is_arbitrary: bool = False,
    ) -> None:
        """`visible` is bool `[batch, queries or 1, width]`, over each request's last keys."""
        self.kv_lens = kv_lens
        self.causal = causal
        self.window_left = window_left
        self.is_packed = sequence_indptr is not None
        self.can_divide_rows = self.is_packed or is_arbitrary
        self.qo_indptr = sequence_indptr
        self.page_table = None
        batch = kv_lens.shape[0]
        # A single row goes as packed keys, which are fast at any length.
        if sequence_indptr is None and batch > 1:
            self.page_table = torch.arange(batch, device=kv_lens.device)[:, None]
        if sequence_indptr is None and queries != 1:
            self.qo_indptr = torch.arange(batch + 1, device=kv_lens.device) * queries
        self.mask = None
        if visible is not None:
            bits = kernrt.packbits(visible, bitorder="little")
            self.mask = bits.expand(batch, queries, -1).flatten(0, 1).contiguous()
        self._plans: dict[str, kernrt.Plan] = {}

    def plan(self, name: str, batch: int, queries: int, keys: int) -> kernrt.Plan:
        if name not in self._plans:
            self._plans[name] = configuration(name).plan(
                self.kv_lens,
                qo_indptr=self.qo_indptr,
                max_tokens=batch * queries,
                max_qo_len=queries,
                max_kv_len=keys,
            )
        return self._plans[name]


def causal_visibility(
    batch: int, queries: int, kv_len: Any, window_left: int, present: Array | None, device: Any
) -> Visibility:
    """`kv_len` is on the device for a static cache. `present` is `[batch, keys]`, and false for padding."""
    kv_lens = _for_each_row(kv_len, batch, device)
    visible = None if present is None else _unless_all(_last_keys(present[:, None], kv_lens))
    return Visibility(kv_lens, queries, causal=True, window_left=window_left, visible=visible)


def full_visibility(batch: int, queries: int, keys: int, device: Any) -> Visibility:
    return Visibility(_for_each_row(keys, batch, device), queries)


def packed_visibility(sequence_ids: Array, causal: bool, window_left: int) -> Visibility:
    """`sequence_ids` is `[batch, tokens]`, and changes where a sequence begins."""
    begins = torch.diff(sequence_ids, prepend=sequence_ids[:, :1] - 1) != 0
    indptr = torch.cat([begins.flatten(), begins.new_ones(1)]).nonzero().flatten()
    return Visibility(
        indptr.diff(), sequence_ids.shape[1], causal=causal, window_left=window_left, sequence_indptr=indptr
    )


def listed_visibility(visible: Array, queries: int, is_arbitrary: bool = True) -> Visibility:
    """`visible` is bool `[batch, queries or 1, keys]`. Keys after the last that a row sees are not read."""
    ends = torch.arange(1, visible.shape[2] + 1, device=visible.device)
    kv_lens = (visible.any(1) * ends).amax(1)
    shifted = _unless_all(_last_keys(visible, kv_lens))
    return Visibility(kv_lens, queries, visible=shifted, is_arbitrary=is_arbitrary)


def visibility_of_tensor(mask: Array, batch: int, queries: int, keys: int) -> Visibility:
    """Read a mask of the kind that eager attention adds to its scores, or a bool one."""
    shape = (batch, 1, queries, keys)
    if mask.ndim == 4 and mask.shape[1] > 1 and mask.stride(1) == 0:
        mask = mask[:, :1]
    if mask.ndim != 4 or any(
        size != 1 and size != full for size, full in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"kernrt: attention_mask has shape {tuple(mask.shape)}, expected one that broadcasts to {shape}, "
            "since all heads share a mask"
        )
    if mask.is_floating_point():
        visible = mask == 0
        has_no_bias = (visible | (mask <= _HIDING_BIAS)).all()
        if is_tracing(mask):
            torch._assert_async(has_no_bias, _BIAS_ERROR)
        elif not has_no_bias:
            raise ValueError(_BIAS_ERROR)
    elif mask.dtype == torch.bool:
        visible = mask
    else:
        raise TypeError(f"kernrt: attention_mask has dtype {mask.dtype}, expected bool or a float type")
    return listed_visibility(visible[:, 0].expand(batch, -1, keys), queries)


def _for_each_row(length: Any, batch: int, device: Any) -> Array:
    if isinstance(length, torch.Tensor):
        return length.expand(batch).contiguous()
    return torch.full((batch,), length, device=device)


def _last_keys(visible: Array, kv_lens: Array) -> Array:
    """Shift each row to end at its length, and widen it to whole bytes. Columns before key 0 are true."""
    width = (visible.shape[2] + 7) // 8 * 8
    keys = (torch.arange(-width, 0, device=visible.device) + kv_lens[:, None])[:, None]
    inside = keys.clamp(0, visible.shape[2] - 1)
    return visible.gather(2, inside.expand(-1, visible.shape[1], -1)) | (keys < 0)


def _unless_all(visible: Array) -> Array | None:
    """The kernels without a mask are faster, which repays one wait for the device in a forward pass."""
    return None if not is_tracing(visible) and visible.all() else visible
