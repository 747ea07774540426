"""What the layer of experts and its parts refuse."""

import re

import numpy as np
import pytest

import kernrt
from backends import DTYPES, FP8_DTYPES
from kernrt._moe import overridden
from moe_layers import E4M3, Layer, moved, on_a_gpu


def of(dtype, *shape):
    return np.zeros(shape, (DTYPES | FP8_DTYPES).get(dtype, dtype))


TOKENS = {"x": of("float16", 4, 32), "expert_ids": of("int32", 4, 2), "expert_weights": of("float32", 4, 2)}
PLAIN = TOKENS | {"gate_up": of("float16", 3, 32, 32), "down": of("float16", 3, 32, 16)}
SCALES = {"gate_up_scale": of("float32", 3, 1, 1), "down_scale": of("float32", 3, 1, 1), "block": (128, 128)}
FP8 = TOKENS | SCALES | {"gate_up": of(E4M3, 3, 32, 32), "down": of(E4M3, 3, 32, 16)}
SORT = {"expert_ids": of("int32", 4, 2), "num_experts": 3}
PERMUTE = {"x": of("float16", 4, 32), "order": of("int32", 8), "top_k": 2}
COMBINE = {"rows": of("float16", 8, 32), "positions": of("int32", 4, 2)}

# Sound arguments, a change to one of them, and the error, which begins with that argument's name.
REFUSALS = {
    "moe": [
        (PLAIN, "x", of("int8", 4, 32), TypeError, "has dtype int8, expected float16"),
        (PLAIN, "x", of("float16", 1, 4, 32), ValueError, "has shape [1, 4, 32], expected [tokens, H]"),
        (PLAIN, "expert_ids", of("float32", 4, 2), TypeError, "has dtype float32, expected int32 or int64"),
        (
            PLAIN,
            "expert_ids",
            of("int32", 5, 2),
            ValueError,
            "has shape [5, 2], expected [tokens, top_k] = [4, any]",
        ),
        (PLAIN, "expert_weights", None, TypeError, "is missing"),
        (PLAIN, "expert_weights", of("int32", 4, 2), TypeError, "has dtype int32, expected float16"),
        (
            PLAIN,
            "expert_weights",
            of("float32", 4, 3),
            ValueError,
            "has shape [4, 3], expected that of expert_ids",
        ),
        (PLAIN, "gate_up", of("bfloat16", 3, 32, 32), TypeError, "has dtype bfloat16, expected that of x"),
        (
            PLAIN,
            "gate_up",
            of("float8_e5m2", 3, 32, 32),
            TypeError,
            "has dtype float8_e5m2, expected that of x",
        ),
        (PLAIN, "gate_up", of("float16", 32, 32), ValueError, "has shape [32, 32], expected [E, 2 * I, H]"),
        (PLAIN, "gate_up", of("float16", 3, 33, 32), ValueError, "has shape [3, 33, 32], expected an even"),
        (PLAIN, "gate_up", of("float16", 0, 2, 32), ValueError, "has shape [0, 2, 32], expected 1 to 512"),
        (
            PLAIN,
            "gate_up",
            of("float16", 513, 2, 32),
            ValueError,
            "has shape [513, 2, 32], expected 1 to 512",
        ),
        (PLAIN, "down", of("float16", 3, 16, 32), ValueError, "has shape [3, 16, 32], expected [E, H, I]"),
        (PLAIN, "down", FP8["down"], TypeError, "has dtype float8_e4m3fn, expected that of gate_up"),
        *[
            (PLAIN, name, value, ValueError, "is given and gate_up has dtype")
            for name, value in SCALES.items()
        ],
        *[(FP8, name, None, ValueError, "is missing") for name in SCALES],
        (FP8, "block", (64, 128), ValueError, "is (64, 128), expected (128, 128)"),
        (FP8, "block", 128, TypeError, "is 128, expected a pair"),
        (FP8, "down_scale", of("float16", 3, 1, 1), TypeError, "has dtype float16, expected float32"),
        (
            FP8,
            "gate_up_scale",
            of("float32", 3, 2, 1),
            ValueError,
            "has shape [3, 2, 1], expected one for each",
        ),
        (
            PLAIN,
            "gate_up_bias",
            of("float32", 3, 16),
            ValueError,
            "has shape [3, 16], expected one for each row",
        ),
        (PLAIN, "down_bias", of("int32", 3, 32), TypeError, "has dtype int32, expected float16"),
        (PLAIN, "activation", "relu", ValueError, "is 'relu', expected 'silu'"),
        (PLAIN, "alpha", 1.0, ValueError, "is given and activation is 'silu'"),
        (PLAIN | {"activation": "clamped_swiglu"}, "limit", -1.0, ValueError, "is -1, expected 0 or more"),
        (PLAIN, "expert_map", of("int32", 2, 3), ValueError, "has shape [2, 3], expected [all experts]"),
        (PLAIN, "expert_map", of("int8", 3), TypeError, "has dtype int8, expected int32 or int64"),
        (PLAIN, "out", of("float32", 4, 32), TypeError, "has dtype float32, expected that of x"),
        (PLAIN, "out", of("float16", 4, 16), ValueError, "has shape [4, 16], expected that of x"),
    ],
    "moe_sort": [
        (SORT, "expert_ids", of("int32", 8), ValueError, "has shape [8], expected [tokens, top_k]"),
        (SORT, "expert_ids", of("uint8", 4, 2), TypeError, "has dtype uint8, expected int32 or int64"),
        *[(SORT, "num_experts", bad, ValueError, f"is {bad}, expected 1 to 512") for bad in (-3, 0, 513)],
        (SORT, "num_experts", 3.0, TypeError, "has type float, expected an integer"),
        *[(SORT, "block", bad, ValueError, f"is {bad}, expected 1 to 2^30") for bad in (0, 2**31)],
        (SORT, "block", 2**29, ValueError, f"is {2**29}, which makes {3 * 2**29} rows"),
    ],
    "moe_permute": [
        (PERMUTE, "x", of("float16", 4), ValueError, "has shape [4], expected [tokens, width]"),
        (PERMUTE, "order", of("int32", 4, 2), ValueError, "has shape [4, 2], expected [rows]"),
        (PERMUTE, "order", of("float32", 8), TypeError, "has dtype float32, expected int32 or int64"),
        *[(PERMUTE, "top_k", bad, ValueError, f"is {bad}, expected 1 to") for bad in (0, 2**29)],
        (PERMUTE, "out", of("bfloat16", 8, 32), TypeError, "has dtype bfloat16, expected that of x"),
        (
            PERMUTE,
            "out",
            of("float16", 4, 32),
            ValueError,
            "has shape [4, 32], expected [rows, width] = [8, 32]",
        ),
    ],
    "moe_combine": [
        (COMBINE, "rows", of(E4M3, 8, 32), TypeError, "has dtype float8_e4m3fn, expected float16"),
        (COMBINE, "rows", of("float16", 8), ValueError, "has shape [8], expected [rows, width]"),
        (COMBINE, "positions", of("int32", 8), ValueError, "has shape [8], expected [tokens, top_k]"),
        (COMBINE, "weights", of("float32", 4), ValueError, "has shape [4], expected that of positions"),
        (COMBINE, "out", of("float32", 4, 32), TypeError, "has dtype float32, expected that of rows"),
        (COMBINE, "out", of("float16", 8, 32), ValueError, "has shape [8, 32], expected [tokens, width]"),
    ],
}


@pytest.mark.parametrize("op", REFUSALS)
def test_refusals(backend, op):
    function = getattr(kernrt, op)
    for sound, name, value, error, message in REFUSALS[op]:
        with pytest.raises(error, match=re.escape(f"{op}: {name} {message}")):
            function(**moved(backend, sound | {name: value}))
        function(**moved(backend, sound))


def test_rows_must_be_dense():
    spread = of("float16", 4, 64)[:, ::2]
    for name in ("x", "out"):
        with pytest.raises(ValueError, match=f"moe: {name} has stride 2 on its last axis"):
            kernrt.moe(**PLAIN | {name: spread})
    with pytest.raises(ValueError, match="moe: down has stride 32 on its last axis"):
        kernrt.moe(**FP8 | {"down": of(E4M3, 3, 16, 32).swapaxes(1, 2)})
    with pytest.raises(ValueError, match="moe_combine: out has stride 2 on its last axis"):
        kernrt.moe_combine(**COMBINE, out=spread)


def test_an_output_may_not_be_what_other_rows_read():
    x = of("float16", 4, 32)
    with pytest.raises(ValueError, match="moe_permute: out is written, and overlaps x"):
        kernrt.moe_permute(x, of("int32", 4), 1, out=x)
    with pytest.raises(ValueError, match="moe_combine: out is written, and overlaps rows"):
        kernrt.moe_combine(x, of("int32", 4, 1), out=x)
    layer = Layer("float16", 5, hidden=8, intermediate=8, bias="float16")
    with pytest.raises(ValueError, match="moe: out is written, and overlaps down_bias"):
        kernrt.moe(**layer.arrays, out=layer.arrays["down_bias"])


@on_a_gpu
def test_a_gpu_needs_aligned_rows_of_fp8(backend):
    with pytest.raises(ValueError, match=r"moe: down has shape .* multiple of 16 bytes"):
        Layer("bfloat16-fp8", intermediate=24).run(backend)


@pytest.mark.parametrize("forced", [{"fuses_sort": 2}, {"down_tile": -1}, {"tile": 1}], ids=str)
def test_bad_overrides(forced):
    with (
        overridden(**forced),
        pytest.raises(ValueError, match=r"moe: (_overrides is|the configuration names)"),
    ):
        kernrt.moe(**PLAIN)
