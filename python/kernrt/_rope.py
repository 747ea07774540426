"""Rotary position embedding."""

from kernrt._op import OPS, Array, call

_ROPE = OPS["rope"]


def rope(
    q: Array,
    k: Array | None,
    positions: Array,
    *,
    theta: float | None = None,
    rotary_dim: int | None = None,
    interleave: bool = False,
    cos_sin: Array | None = None,
) -> tuple[Array, Array]:
    """Rotate pair `i` of each head's channels by the angle `position * theta ** (-2 * i / rotary_dim)`.

    Args:
        q: `[..., heads, dim]`, float16, bfloat16 or float32.
        k: `[..., kv_heads, dim]`, of the same dtype, or None.
        positions: `[...]`, int32 or int64. A token at -1 is padding, and stays as it is.
        theta: The base of the frequencies, 10,000 by default.
        rotary_dim: How many leading channels rotate. By default the width of `cos_sin`, or else all.
        interleave: Pair channels `2 * i` and `2 * i + 1`, and not `i` and `i + rotary_dim // 2`.
        cos_sin: A table in place of `theta`, for any scaling: `[positions, rotary_dim]` of any float dtype,
            each row holding cosines and then sines.

    Returns:
        `(q, k)`, updated in place. JAX gets new arrays.
    """
    if theta is None:
        theta = 1e4
    elif cos_sin is not None:
        raise ValueError(f"rope: theta is {theta} and cos_sin is given, expected only one of them")
    q, k = call(_ROPE, q, k, positions, cos_sin, theta, -1 if rotary_dim is None else rotary_dim, interleave)
    return q, k
