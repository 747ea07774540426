"""A planned step of attention, and running one layer on it."""

from collections.abc import Mapping
from typing import Any

from kernrt._op import OPS, Array, Fresh, Handle, call, host_bound, scale_arguments, shape_of
from kernrt._variants.ops import op_and_extras

_PLAN_RUN = OPS["plan_run"]

NO_BOUND = -1
_NO_SCALES = (1.0, None) * 3


class Plan(Handle):
    """The schedule of one step, for every layer to run. `Attention.plan` makes it.

    It keeps nothing about the lengths on the host. In JAX it is a pytree with one leaf.
    """

    # Its identity is the configuration, the output's dtype or None for that of q, the fields of
    # KernrtPlanCapacity, and the key of a variant's op or None. Plain tuples, since named ones would add a
    # tenth to the time of `plan`.

    def run(
        self,
        q: Array,
        k: Array,
        v: Array,
        page_table: Array | None = None,
        *,
        page_indptr: Array | None = None,
        mask: Array | None = None,
        mask_width: int | None = None,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        q_scale: float | Array | None = None,
        k_scale: float | Array | None = None,
        v_scale: float | Array | None = None,
        extras: Mapping[str, Any] | None = None,
        return_lse: bool = False,
        out: Array | None = None,
        lse: Array | None = None,
    ) -> Any:
        """Compute `softmax(sm_scale * q @ k.T) @ v` for each request.

        Args:
            q: `[tokens, num_qo_heads, head_dim]`. Rows beyond the last request are padding.
            k, v: `[pages, page_size, num_kv_heads, head_dim]`; without a page table,
                `[keys, num_kv_heads, head_dim]` in request order. The layout "HND" puts the head axis
                before the one of tokens. The last axis of `v`, and of the result, is `head_dim_v`.
            page_table: `[batch, max_pages]`, or `[entries]` with `page_indptr`.
            page_indptr: `[batch + 1]`, where each request's entries begin.
            mask: which of its request's last `width` keys each token sees; it sees the earlier ones. Bool
                `[tokens, width]`, or uint8 with eight keys to a byte, from the lowest bit. It applies on top
                of `causal` and the window.
            mask_width: the keys in a row of a packed mask, if they do not fill its last byte.
            sinks: `[num_qo_heads]`, for each head a score that joins the softmax and has no value.
            alibi_slopes: fp32 `[num_qo_heads]`, in place of the standard slopes.
            q_scale, k_scale, v_scale: real = stored * scale. A number, or an fp32 array with one element
                or one for each head.
            extras: the tensors and scalars of the variant, by name.
            return_lse: also return the natural log-sum-exp of the scores, fp32 `[tokens, num_qo_heads]`.
            out, lse: arrays to write into. Passing `lse` implies `return_lse`.

        Returns:
            `out`, or `(out, lse)`. A row that sees no key, or is padding, gives zeros and -inf.
        """
        if lse is None and return_lse:
            lse = Fresh(shape_of(q)[:-1], "float32")
        config, out_dtype, capacity, variant_op = self._identity
        op, further = (
            (_PLAN_RUN, ()) if variant_op is None and not extras else op_and_extras(variant_op, extras)
        )
        if out is None:
            out = output_for(q, v, out_dtype)
        width = NO_BOUND if mask_width is None else host_bound("plan_run", "mask_width", mask_width)
        out, lse = call(
            op, q, k, v, page_table, page_indptr, out, lse, self._workspace, config, *capacity,
            mask, width, sinks, alibi_slopes, *all_scales(q_scale, k_scale, v_scale), *further,
        )  # fmt: skip
        return out if lse is None else (out, lse)


def output_for(q: Array, v: Array, dtype: str | None) -> Fresh:
    return Fresh(shape_of(q)[:-1] + shape_of(v)[-1:], dtype or getattr(q, "dtype", None))


def all_scales(q_scale: Any, k_scale: Any, v_scale: Any) -> tuple[Any, ...]:
    if q_scale is None and k_scale is None and v_scale is None:
        return _NO_SCALES
    return (*scale_arguments(q_scale), *scale_arguments(k_scale), *scale_arguments(v_scale))
