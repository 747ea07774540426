"""Merging attention over separate sets of keys."""

from kernrt._op import OPS, Array, Fresh, call, like, shape_of

_MERGE_STATES = OPS["merge_states"]


def merge_states(
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    *,
    out: Array | None = None,
    lse: Array | None = None,
) -> tuple[Array, Array]:
    """Return `(out, lse)` of attention over two disjoint sets of keys, from those of each set.

    A state whose log-sum-exp is -inf saw no key, and adds nothing. Two such give zeros and -inf.

    Args:
        out_a: `[..., dim]`, float16, bfloat16 or float32.
        lse_a: `[...]`, float32: the natural log-sum-exp of the scores.
        out_b: Like `out_a`.
        lse_b: Like `lse_a`.
        out: Where to write the merged output. It may be `out_a` or `out_b`.
        lse: Where to write the merged log-sum-exp. It may be `lse_a` or `lse_b`.
    """
    if out is None:
        out = like(out_a)
    if lse is None:
        lse = Fresh(shape_of(out_a)[:-1], "float32")
    out, lse = call(_MERGE_STATES, out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse
