"""Choosing experts from a router's logits."""

from kernrt._op import OPS, Array, Fresh, call, host_bound, shape_of

_MOE_ROUTE = OPS["moe_route"]
_MAX_EXPERTS = 512


def moe_route(
    logits: Array,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Array | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Return `(weights, ids)` of each token's `top_k` experts: best first, the lower id first among equals.

    A token's ids are distinct and in range whatever its logits hold. A NaN logit gives a NaN weight.

    Args:
        logits: `[..., experts]`, float16, bfloat16 or float32, with 1 to 512 experts.
        top_k: At most the number of experts, or of those in `top_groups` groups.
        scoring: `"softmax"` or `"sigmoid"`: how logits become scores. An expert's weight is its score.
        renormalize: Divide a token's weights by their sum.
        bias: `[experts]`, of one of those dtypes. It is added to the scores for choosing only.
        num_groups: Divides the experts into equal runs, which rank by the sum of their two best biased
            scores. A group of one ranks by its only score.
        top_groups: How many of the best groups the experts are chosen from. Needed with several groups.
        scale: Multiplies the weights, after renormalising.
        out: Where to write both: `[..., top_k]`, float32 and int32.
    """
    shape = (*shape_of(logits)[:-1], host_bound("moe_route", "top_k", top_k))
    if shape[-1] > _MAX_EXPERTS:  # the library checks it too, but only once the outputs are allocated
        raise ValueError(f"moe_route: top_k is {top_k}, expected at most the experts, up to {_MAX_EXPERTS}")
    if out is None:
        out = Fresh(shape, "float32"), Fresh(shape, "int32")
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"moe_route: out has type {type(out).__name__}, expected a pair of arrays")
    elif shape_of(out[0])[-1:] != shape[-1:]:
        raise ValueError(f"moe_route: out has shape {list(shape_of(out[0]))}, expected {list(shape)}")
    if top_groups is None:
        if host_bound("moe_route", "num_groups", num_groups) > 1:
            raise ValueError(f"moe_route: top_groups is missing, expected 1 to num_groups, {num_groups}")
        top_groups = 1
    weights, ids = call(_MOE_ROUTE, logits, *out, scoring, renormalize, bias, num_groups, top_groups, scale)
    return weights, ids
