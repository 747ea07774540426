"""Writing to a paged KV cache."""

from kernrt._op import OPS, Array, call, scale_arguments

_APPEND_KV = OPS["append_kv"]


def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    layout: str = "NHD",
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> tuple[Array, Array]:
    """Store each token's keys and values, divided by their scales, in its slot of a paged cache.

    Quotients round to nearest even and saturate. With no scale, inputs of the cache's dtype are copied.

    Args:
        k: `[..., heads, dim]`, float16, bfloat16 or float32, or the FP8 dtype of the caches.
        v: `[..., heads, dim_v]`, of the same dtype.
        k_cache: `[pages, page_size, heads, dim]`, of the same dtype, float8_e4m3fn or float8_e5m2.
        v_cache: `[pages, page_size, heads, dim_v]`, of the dtype of `k_cache`.
        slots: `[...]`, int32 or int64: `page * page_size + offset`, or -1 to skip the token. On the GPU, a
            slot that several tokens name gets a mix of them.
        layout: "NHD", or "HND" for caches of `[pages, heads, page_size, dim]`.
        k_scale, v_scale: real = stored * scale. A number, or a float32 array of one element or one for each
            head. A scale of 0 stores 0. FP8 inputs take none.

    Returns:
        `(k_cache, v_cache)`, updated in place. JAX gets new arrays, with no copy if the caches are donated.
    """
    k_cache, v_cache = call(
        _APPEND_KV,
        k,
        v,
        k_cache,
        v_cache,
        slots,
        layout,
        *scale_arguments(k_scale),
        *scale_arguments(v_scale),
    )
    return k_cache, v_cache
