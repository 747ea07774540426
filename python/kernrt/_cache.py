"""Writing to a paged KV cache."""

from kernrt._op import OPS, Array, call

_APPEND_KV = OPS["append_kv"]


def append_kv(
    k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, *, layout: str = "NHD"
) -> tuple[Array, Array]:
    """Copy each token's keys and values to its slot of a paged cache.

    Args:
        k: `[..., heads, dim]`, float16, bfloat16 or float32.
        v: `[..., heads, dim_v]`, of the same dtype.
        k_cache: `[pages, page_size, heads, dim]`, of the same dtype.
        v_cache: `[pages, page_size, heads, dim_v]`, of the same dtype.
        slots: `[...]`, int32 or int64: `page * page_size + offset`, or -1 to skip the token. On the GPU, a
            slot that several tokens name gets a mix of them.
        layout: "NHD", or "HND" for caches of `[pages, heads, page_size, dim]`.

    Returns:
        `(k_cache, v_cache)`, updated in place. JAX gets new arrays, with no copy if the caches are donated.
    """
    k_cache, v_cache = call(_APPEND_KV, k, v, k_cache, v_cache, slots, layout)
    return k_cache, v_cache
