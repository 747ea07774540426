"""How far rounding alone can move attention's results.

Where Hoeffding's inequality is used, a sum of independent errors is taken to stay within 6 times the root of
the sum of their squared limits. For long sums that is far tighter than the worst case.
"""

from typing import NamedTuple

import numpy as np

from backends import ROUNDING
from reference.attention import alibi_bias, head_products, operands, probabilities, real

# A whole unit in the last place of fp32, since tensor cores truncate their sums.
FP32_STEP = 2.0**-23
# Half of fp16's least number, the cost of rounding below its normal range.
UNDERFLOW = {"float32": 0.0, "float16": 2.0**-25, "bfloat16": 2.0**-126}
# Hopper's FP8 kernel: the error of a weight, its underflow relative to the row's greatest, the step of the
# tensor cores' sums relative to their largest partial sum, and the keys that they are held to: half
# of those in such a sum. A weight's byte is its rounded logarithm: half a step of 2^(1/8), and the 3.9% by
# which a mantissa strays from a power.
E4M3_ROUNDING, E4M3_UNDERFLOW, FP8_SUM_STEP, FP8_SUM_KEYS = 0.08, 2.0**-15.5, 2.0**-13, 128


class Arithmetic(NamedTuple):
    dtype: str  # of the output
    on_gpu: bool  # which rounds the weights, and rotated q and k, to `dtype`
    fp8_products: bool = False
    merges_levels: bool = False

    @property
    def weight_errors(self):
        """Relative to the weight, and to the greatest in its row."""
        if self.fp8_products:
            return E4M3_ROUNDING, E4M3_UNDERFLOW
        return (ROUNDING[self.dtype], UNDERFLOW[self.dtype]) if self.on_gpu else (0.0, 0.0)


def _dot(q, k):
    return head_products(q, k.transpose(1, 2, 0))


def _rotation_errors(q, k, arithmetic):
    """Of the products of rotated q and k."""

    def radii(x):
        return np.tile(np.hypot(*np.split(x, 2, -1)), 2)

    # An fp32 angle of up to pi, its cosine and the products move a channel by 8 steps of its pair's radius.
    errors = 2 * 8 * FP32_STEP * _dot(radii(q), radii(k))
    if arithmetic.on_gpu:
        spread = np.minimum(2 * _dot(np.abs(q), np.abs(k)), 6 * np.sqrt(2 * _dot(q**2, k**2)))
        errors += ROUNDING[arithmetic.dtype] * (1 + ROUNDING[arithmetic.dtype]) * spread
    return errors


def _fp8_sum_errors(q, k):
    """Each product loses up to a step towards zero, so only the excess of one sign adds up."""
    largest_sum = (_dot(np.abs(q), np.abs(k)) + np.abs(_dot(q, k))) / 2
    dim, excess = q.shape[-1], np.abs(_dot(np.sign(q), np.sign(k)))
    # The running sum is cut too, once for each instruction's 32 channels.
    return FP8_SUM_STEP * largest_sum * (excess / 2 + 3 * dim**0.5 + dim / 32)


def _option_errors(q, k, arithmetic, scale, options):
    """What the options add to the error of each score. The soft cap enlarges no error that comes before."""
    errors = 0.0
    if options.get("rope_theta"):
        errors += scale * _rotation_errors(q, k, arithmetic)
    if arithmetic.fp8_products:
        errors += scale * _fp8_sum_errors(q, k)
    # A tanh from an exponential and a reciprocal is within 4 steps of 1.
    errors += 4 * FP32_STEP * options.get("soft_cap", 0)
    errors += options.get("variant_error", 0.0)
    if options.get("alibi"):
        # The slope, its change of base, the product, the sum, and the log-sum-exp of a piece.
        errors += 6 * FP32_STEP * np.abs(alibi_bias(q, k, **options))
    return errors


def error_bounds(q, k, v, arithmetic, *, v_scale=1.0, **options):
    """For one request's output and log-sum-exp. The options are those of the reference."""
    p, lse = probabilities(q, k, **options)
    (q, k), v = operands(q, k, **options), real(v, v_scale).swapaxes(0, 1)
    out, magnitude = np.abs(head_products(p, v)), head_products(p, np.abs(v))
    dim, dtype = q.shape[-1], arithmetic.dtype
    scale = options.get("sm_scale") or dim**-0.5
    # The errors of an n-term sum add up like a random walk. The 8 is for scaling, exp, division and merging.
    score_error = (dim**0.5 + 8) * FP32_STEP * scale * _dot(np.abs(q), np.abs(k)).max(-1, initial=0)
    error = score_error + (len(k) ** 0.5 + 8) * FP32_STEP
    out_bound = 2 * error[..., None] * magnitude

    # Weights that change by factors 1 + g move the output by sum(p g (v - out)) / sum(p (1 + g)).
    finite_lse = np.where(np.isfinite(lse), lse, 0)
    sinks = np.asarray(options.get("sinks", -np.inf), np.float64)
    sink_share = np.exp(sinks - finite_lse)
    growth = 3 * FP32_STEP * sink_share * np.abs(np.where(np.isfinite(sinks), sinks, 0))
    if np.any(errors := _option_errors(q, k, arithmetic, scale, options)):
        moved = p * np.expm1(errors)
        growth = growth + moved.sum(-1)
        out_bound += head_products(moved, np.abs(v)) * np.exp(growth)[..., None]
    out_bound += (growth * np.exp(growth.clip(max=80)))[..., None] * out

    if arithmetic.on_gpu:
        rounding, underflow = arithmetic.weight_errors
        out_bound += rounding * np.minimum(magnitude, 6 * np.sqrt(head_products(p**2, v**2)))
        greatest = p.max(-1, keepdims=True, initial=0)
        out_bound += underflow * head_products(greatest, np.abs(v).sum(1)[:, None])
    if arithmetic.fp8_products:
        # The rows are normalised by the same weights and sums.
        lost = rounding * np.minimum(1, 6 * np.sqrt((p**2).sum(-1))) + underflow * greatest[..., 0] * len(k)
        out_bound += lost[..., None] * out + FP8_SUM_KEYS * FP8_SUM_STEP * magnitude
    if arithmetic.merges_levels:
        out_bound += ROUNDING[dtype] * (magnitude + out_bound) + UNDERFLOW[dtype] * (magnitude > 0)
    out_bound += ROUNDING[dtype] * (out + out_bound) + UNDERFLOW[dtype] * (magnitude > 0)
    return out_bound, error + growth + 2 * FP32_STEP * np.abs(finite_lse)


def assert_within(name, got, expected, bound):
    with np.errstate(invalid="ignore"):
        wrong = ~((got == expected) | (np.abs(got - expected) <= bound))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        tokens, heads = (np.unique(axis)[:20].tolist() for axis in np.nonzero(wrong)[:2])
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} are wrong ({np.isnan(got).sum()} NaN), "
            f"in tokens {tokens} and heads {heads}; "
            f"at {at} got {got[at]}, expected {expected[at]} within {bound[at]:.3g}"
        )
