"""From a QKV projection to attention's inputs, in one kernel."""

from kernrt._op import OPS, Array, Fresh, call, like, scale_arguments, shape_of
from kernrt._rope import angle_arguments

_ROPE_AND_APPEND = OPS["rope_and_append"]
_ROPE_AND_APPEND_QKV = OPS["rope_and_append_qkv"]


def rope_and_append(
    q: Array,
    k: Array | None,
    v: Array | None,
    positions: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    theta: float | None = None,
    rotary_dim: int | None = None,
    interleave: bool = False,
    cos_sin: Array | None = None,
    rope_scale: float = 1.0,
    original_context: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    layout: str = "NHD",
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Do an optional `rmsnorm` of each head of `q` and `k`, then `rope`, then `append_kv`, in one pass.

    The arguments that are not described here are those of these three ops.

    Args:
        q: `[..., heads, dim]`, float16, bfloat16 or float32. If `k` and `v` are None it is the whole
            projection, `[..., heads + 2 * kv_heads, dim]`, and is only read. JAX would copy slices of it.
        k: `[..., kv_heads, dim]`, of the same dtype. Only read.
        v: `[..., kv_heads, dim_v]`, likewise.
        q_weight, k_weight: `[dim]`, of the same dtype. Each turns on the norm of its heads.
        out: With the whole projection, where to write the new `q`, `[..., heads, dim]`.

    Returns:
        `(q, k_cache, v_cache)`, updated in place, but for the new `q` of a whole projection. JAX gets new
        arrays, with no copy if the caches are donated.
    """
    if (k is None) != (v is None):
        raise TypeError(
            f"rope_and_append: only {'k' if k is None else 'v'} is None, expected both or neither"
        )
    if k is not None and out is not None:
        raise ValueError("rope_and_append: out is given with k and v, expected None: q is updated in place")
    shared = (
        positions,
        *angle_arguments(
            "rope_and_append", cos_sin, theta, rotary_dim, interleave, rope_scale, original_context
        ),
        low_freq_factor,
        high_freq_factor,
        k_cache,
        v_cache,
        slots,
        layout,
        *scale_arguments(k_scale),
        *scale_arguments(v_scale),
        q_weight,
        k_weight,
        eps,
        weight_offset,
    )
    if k is not None:
        q, k_cache, v_cache = call(_ROPE_AND_APPEND, q, k, v, *shared)
    else:
        out = _queries_of(q, k_cache, layout) if out is None else out
        q, k_cache, v_cache = call(_ROPE_AND_APPEND_QKV, q, out, *shared)
    return q, k_cache, v_cache


def _queries_of(qkv: Array, k_cache: Array, layout: str) -> Fresh:
    shape, cache_shape = shape_of(qkv), shape_of(k_cache)
    if len(shape) < 2 or len(cache_shape) != 4:
        return like(qkv)  # the call refuses them by name
    heads = shape[-2] - 2 * cache_shape[1 if layout == "HND" else 2]
    return Fresh((*shape[:-2], max(heads, 0), shape[-1]), qkv.dtype)
