"""Merging attention over separate sets of keys."""

from kernrt._op import OPS, Array, Fresh, call, host_integer, like, shape_of

_MERGE_STATES = OPS["merge_states"]
_MERGE_STACKED_STATES = OPS["merge_stacked_states"]


def merge_states(
    out_a: Array,
    lse_a: Array,
    out_b: Array | None = None,
    lse_b: Array | None = None,
    *,
    axis: int | None = None,
    out: Array | None = None,
    lse: Array | None = None,
) -> tuple[Array, Array]:
    """Return `(out, lse)` of attention over disjoint sets of keys, from those of each set.

    Give two states, or a stack of any number in `out_a` and `lse_a` with its `axis`. A state whose
    log-sum-exp is -inf saw no key, and adds nothing. If no state saw one, the result is zeros and -inf.

    Args:
        out_a: `[..., dim]`, float16, bfloat16 or float32.
        lse_a: `[...]`, float32: the natural log-sum-exp of the scores.
        out_b: Like `out_a`.
        lse_b: Like `lse_a`.
        axis: In place of a second state: the axis of `lse_a` that the states lie along, and that the result
            lacks. A negative one counts from the end of `lse_a`.
        out: Where to write the merged output. Of two states, it may be `out_a` or `out_b`.
        lse: Where to write the merged log-sum-exp. Of two states, it may be `lse_a` or `lse_b`.
    """
    if out_b is None and lse_b is None:
        if axis is None:
            raise ValueError("merge_states: axis is missing, expected that of a stack, or out_b and lse_b")
        return _merge_stack(out_a, lse_a, host_integer("merge_states", "axis", axis), out, lse)
    if axis is not None:
        raise ValueError(
            f"merge_states: axis is {axis} and a second state is given, expected only one of them"
        )
    if out is None:
        out = like(out_a)
    if lse is None:
        lse = Fresh(shape_of(out_a)[:-1], "float32")
    out, lse = call(_MERGE_STATES, out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def _merge_stack(
    outs: Array, lses: Array, axis: int, out: Array | None, lse: Array | None
) -> tuple[Array, Array]:
    shape = shape_of(outs)
    axes = len(shape) - 1
    if 0 <= axis < axes:
        axis -= axes  # so that it holds when vmap adds a leading axis
    merged = shape[: axes + axis] + shape[axes + axis + 1 :]
    if out is None:
        out = Fresh(merged, getattr(outs, "dtype", None))
    if lse is None:
        lse = Fresh(merged[:-1], "float32")
    out, lse = call(_MERGE_STACKED_STATES, outs, lses, out, lse, axis)
    return out, lse
