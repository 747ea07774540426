"""The expert layer's kernel for few tokens, forced wherever it can run.

The first product's sums are exact in any order. So the bounds have only to cover the activation's
approximations and the second product's order.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

import kernrt
from backends import BACKENDS, DTYPES, ROUNDING
from kernrt._moe import overridden
from reference import moe as reference
from reference import quantize

E4M3, BLOCK = "float8_e4m3fn", 128
# Without a GPU, the CPU's layer shows that the expectations hold.
BACKEND = next((backend for backend in BACKENDS if backend.on_gpu and backend.has_views), BACKENDS[0])
KINDS = [(dtype, fp8) for dtype in ("bfloat16", "float16") for fp8 in (False, True)]
each_kind = pytest.mark.parametrize(("dtype", "fp8"), KINDS)
each_weight = pytest.mark.parametrize("fp8", [False, True])


@pytest.fixture(autouse=True)
def force_the_kernel():
    with overridden(few_tokens=1):
        yield


def quantised(values):
    scales = quantize.spread(quantize.scales_of(values, E4M3, BLOCK), values.shape[-1], BLOCK)
    return quantize.stored(values, E4M3, scales) * scales, scales


def spread_blocks(scales, shape):
    return scales.repeat(BLOCK, axis=-2).repeat(BLOCK, axis=-1)[..., : shape[-2], : shape[-1]]


@dataclass
class Layer:
    dtype: str
    fp8: bool
    tokens: int
    top_k: int
    hidden: int
    intermediate: int
    experts: int = 3
    bias: str | None = None
    gating: dict = field(default_factory=dict)

    def __post_init__(self):
        rng = self.rng = np.random.default_rng(0)
        # Each group's greatest magnitude is 448 times a power of two, which is then its scale.
        steps = rng.integers(-28, 29, (self.tokens, self.hidden))
        steps[:, ::BLOCK] = 28
        group_factors = rng.choice([1, 2], (self.tokens, -(-self.hidden // BLOCK)))
        self.arrays = {
            "x": self.rounded(steps / 16 * quantize.spread(group_factors, self.hidden, BLOCK)),
            "expert_ids": rng.integers(0, self.experts, (self.tokens, self.top_k), np.int32),
            "expert_weights": rng.uniform(0.1, 1, (self.tokens, self.top_k)).astype(np.float32),
        }
        self.real = {}
        self.add_projection("gate_up", 2 * self.intermediate, self.hidden)
        self.add_projection("down", self.hidden, self.intermediate)

    def add_projection(self, name, rows, depth):
        """Small integers times powers of two, so that results are near 1."""
        steps = self.rng.integers(-3, 4, (self.experts, rows, depth), np.int8)
        blocks = (self.experts, -(-rows // BLOCK), -(-depth // BLOCK))
        scales = np.float32(2.0 ** (self.rng.integers(-3, 0, blocks) - depth.bit_length() // 2))
        self.real[name] = steps * spread_blocks(scales, steps.shape)
        if self.fp8:
            self.arrays |= {name: steps.astype(ml_dtypes.float8_e4m3fn), f"{name}_scale": scales}
        else:
            self.arrays[name] = self.real[name].astype(DTYPES[self.dtype])
        if self.bias:
            bias = self.rng.integers(-64, 65, (self.experts, rows)) / 64
            self.arrays[f"{name}_bias"] = bias.astype(DTYPES[self.bias])

    def rounded(self, values):
        return values.astype(np.float32).astype(DTYPES[self.dtype])

    def bias_of(self, name, expert):
        return self.arrays[f"{name}_bias"][expert].astype(np.float64) if self.bias else 0

    def hidden_and_doubt(self, x, expert):
        both = x @ self.real["gate_up"][expert].T + self.bias_of("gate_up", expert)
        hidden = reference.gated(self.rounded(both).astype(np.float64), **self.gating)
        # Exponentials of up to about 50 have a few roundings in their arguments.
        slack = 2.0**-16
        if not self.fp8:
            ends = [self.rounded(hidden * (1 + sign * slack)).astype(np.float64) for sign in (-1, 1)]
            return ends[0], np.abs(ends[1] - ends[0])
        _, scales = quantised(hidden)
        ends = [quantize.stored(hidden * (1 + 2 * sign * slack), E4M3, scales) * scales for sign in (-1, 1)]
        return ends[0], np.abs(ends[1] - ends[0]) + slack * np.abs(ends[1])

    def expected_and_bound(self):
        arrays = self.arrays
        x = arrays["x"].astype(np.float64)
        x = quantised(x)[0] if self.fp8 else x
        experts = reference.local_experts(arrays["expert_ids"], self.experts, arrays.get("expert_map"))
        expected, bound = np.zeros((2, *x.shape))
        rounding, least = ROUNDING[self.dtype], 2.0**-24
        for expert in np.unique(experts[experts >= 0]):
            tokens, choices = np.nonzero(experts == expert)
            hidden, doubt = self.hidden_and_doubt(x[tokens], expert)
            down, bias = self.real["down"][expert].T, self.bias_of("down", expert)
            results = hidden @ down + bias
            summing = (self.intermediate + self.top_k) * 2.0**-24
            error = (doubt + summing * np.abs(hidden)) @ np.abs(down) + summing * np.abs(bias)
            error += rounding * (np.abs(results) + error) + least
            weights = arrays["expert_weights"][tokens, choices, None].astype(np.float64)
            np.add.at(expected, tokens, weights * results)
            np.add.at(bound, tokens, weights * error)
        expected[(experts == reference.BAD).any(axis=1)] = np.nan
        return expected, bound + rounding * (np.abs(expected) + bound) + least

    def on_device(self):
        return {name: BACKEND.array(values) for name, values in self.arrays.items()}

    def run(self, arrays):
        return kernrt.moe(**arrays, block=(BLOCK, BLOCK) if self.fp8 else None, **self.gating)

    def verify(self, arrays=None):
        out = BACKEND.float64(self.run(arrays or self.on_device()))
        expected, bound = self.expected_and_bound()
        np.testing.assert_array_equal(np.isnan(out), np.isnan(expected))
        assert np.nanmax(np.abs(out - expected) / bound) <= 1
        return out


@each_weight
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "intermediate"),
    [
        (1, 8, 2048, 768),
        (1, 1, 16, 16),  # fewer pairs than SMs
        (2, 8, 7168, 96),
        (1, 2, 144, 14336),
        (3, 11, 1040, 400),  # more choices than a warp has lanes
        (8, 8, 4096, 512),  # more CTAs than SMs, in both launches with 16 bits
        (64, 1, 272, 48),
    ],
)
def test_shapes(fp8, tokens, top_k, hidden, intermediate):
    Layer("bfloat16", fp8, tokens, top_k, hidden, intermediate).verify()


@pytest.mark.sanitizer
@each_kind
def test_partial_pieces_with_skipped_choices(dtype, fp8):
    layer = Layer(dtype, fp8, 2, 3, 656, 144, bias=dtype)
    layer.arrays["expert_ids"][0, 1] = -1
    layer.verify()


def test_rows_of_one_pack_more_than_a_piece():
    Layer("float16", False, 2, 2, 264, 264).verify()


@each_weight
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(
    "gating",
    [
        {"activation": "silu"},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "clamped_swiglu", "alpha": 1.25, "limit": 0.75},
    ],
    ids=lambda gating: gating["activation"],
)
def test_activations(fp8, interleave, gating):
    Layer("float16", fp8, 2, 2, 528, 208, bias="float32", gating=gating | {"interleave": interleave}).verify()


@pytest.mark.parametrize("dtype", list(DTYPES))
def test_biases_and_weights_of_each_type(dtype):
    layer = Layer("float16", False, 2, 3, 320, 288, bias=dtype)
    layer.arrays["expert_weights"] = layer.arrays["expert_weights"].astype(DTYPES[dtype])
    layer.verify()


@pytest.mark.sanitizer
@each_weight
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_skipped_choices_add_nothing_whatever_their_weight(fp8, index_type):
    layer = Layer("bfloat16", fp8, 3, 4, 528, 144, bias="float32")
    ids = np.array([[0, 5, -1, 3], [1, -1, 4, 0], [2, 6, 1, 5]], index_type)
    layer.arrays |= {"expert_ids": ids, "expert_map": np.array([-1, -1, 2, 0, -1, 1, 2], index_type)}
    layer.arrays["expert_weights"][np.isin(ids, [-1, 0, 1, 4])] = np.nan
    out = layer.verify()
    assert out[0].any()
    assert not out[1].any()


@each_weight
def test_every_choice_skipped(fp8):
    layer = Layer("bfloat16", fp8, 1, 8, 256, 128)
    layer.arrays["expert_ids"][:] = -1
    assert not layer.verify().any()


@each_weight
def test_a_token_of_nan_spares_the_others(fp8):
    layer = Layer("bfloat16", fp8, 3, 2, 144, 48)
    clean = layer.verify()
    layer.arrays["x"][1, 5] = np.nan
    out = BACKEND.float64(layer.run(layer.on_device()))
    assert np.isnan(out[1]).all()
    np.testing.assert_array_equal(out[::2], clean[::2])


@pytest.mark.skipif(not BACKEND.on_gpu, reason="the CPU raises")
@pytest.mark.sanitizer
@each_weight
def test_a_bad_id_makes_its_token_nan_on_gpu(fp8):
    layer = Layer("bfloat16", fp8, 5, 2, 144, 48)
    layer.arrays["expert_ids"] = np.array([[0, 4], [1, 2], [-2, 0], [3, 1], [2**40, -1]])
    layer.arrays["expert_map"] = np.array([2, 1, 0, 3])
    assert np.isnan(layer.verify()).all(axis=1).tolist() == [True, False, True, True, True]


@pytest.mark.sanitizer
@each_weight
def test_strided_arrays_in_place(fp8):
    layer = Layer("bfloat16", fp8, 3, 2, 528, 144, bias="bfloat16")
    layer.arrays["expert_map"] = np.array([2, 0, 1], np.int32)
    arrays, padded = {}, {}
    for name, values in layer.arrays.items():
        width = values.shape[-1]
        own = np.s_[..., 16 : 16 + width] if name in ("x", "gate_up", "down") else np.s_[..., : 2 * width : 2]
        filler = 99 if values.dtype.kind == "i" else np.nan
        wider = np.full((*values.shape[:-1], 2 * width + 32), filler, values.dtype)
        wider[own] = values
        padded[name] = BACKEND.array(wider)
        arrays[name] = padded[name][own]
    layer.verify(arrays | {"out": arrays["x"]})
    assert np.isfinite(BACKEND.float64(padded["x"])).sum() == layer.tokens * layer.hidden


@each_weight
def test_layers_in_a_row_give_the_bits_of_separate_ones(fp8):
    """Each launch may start before its predecessor has ended, which writes its x and reads its scratch."""
    layer = Layer("bfloat16", fp8, 2, 4, 1024, 512)
    layer.arrays["expert_weights"] /= 2
    arrays = layer.on_device()
    all_ids = [BACKEND.array((layer.arrays["expert_ids"] + turn) % layer.experts) for turn in range(4)]
    separate = chained = arrays["x"]
    for ids in all_ids:
        separate = BACKEND.array(BACKEND.numpy(layer.run(arrays | {"x": separate, "expert_ids": ids})))
    for ids in all_ids:
        chained = layer.run(arrays | {"x": chained, "expert_ids": ids})
    assert BACKEND.float64(separate).any()
    np.testing.assert_array_equal(BACKEND.float64(chained), BACKEND.float64(separate))
