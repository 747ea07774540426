"""Rotary position embedding."""

from typing import Any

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
    rope_scale: float = 1.0,
    original_context: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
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
        rope_scale: Divides the frequencies, which is linear position scaling.
        original_context: Chooses Llama 3.1's frequencies, in which `rope_scale` slows only the pairs that
            turn few times over this many positions.
        low_freq_factor, high_freq_factor: A pair with fewer turns than the first is slowed in full, one with
            more than the second not at all, and those between in part.

    Returns:
        `(q, k)`, updated in place. JAX gets new arrays.
    """
    q, k = call(
        _ROPE,
        q,
        k,
        positions,
        *angle_arguments("rope", cos_sin, theta, rotary_dim, interleave, rope_scale, original_context),
        low_freq_factor,
        high_freq_factor,
    )
    return q, k


def angle_arguments(
    op: str,
    cos_sin: Array | None,
    theta: float | None,
    rotary_dim: int | None,
    interleave: bool,
    rope_scale: float,
    original_context: int | None,
) -> tuple[Any, ...]:
    """The same arguments, with the native calls' stand-ins for None."""
    if theta is None:
        theta = 1e4
    elif cos_sin is not None:
        raise ValueError(f"{op}: theta is {theta} and cos_sin is given, expected only one of them")
    rotary_dim = -1 if rotary_dim is None else rotary_dim
    original_context = -1 if original_context is None else original_context
    return cos_sin, theta, rotary_dim, interleave, rope_scale, original_context
