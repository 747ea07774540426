"""Random layers of experts, a bound on their error, and the same layer from kernrt's parts."""

import contextlib

import numpy as np
import pytest

import kernrt
from backends import BACKENDS, DTYPES, FP8_DTYPES, ROUNDING
from gemm_problems import sum_error
from kernrt import _gemm, _moe
from reference import activation as gates
from reference import gemm as products
from reference import moe as reference
from reference import quantize as quantising
from row_checks import UNIT, assert_rounded

E4M3 = "float8_e4m3fn"
BLOCK = (128, 128)
PROJECTIONS = ("gate_up", "down")
# The dtype of x, and whether the weights are FP8.
KINDS = ["bfloat16", "float16", "float32", "bfloat16-fp8", "float16-fp8", "float32-fp8"]
each_main_kind = pytest.mark.parametrize("kind", ["bfloat16", "bfloat16-fp8"])

# The framework makes no difference to the kernels.
_GPU = [backend for backend in BACKENDS if backend.on_gpu and backend.has_views][:1]


def _on(backends):
    return pytest.mark.parametrize(
        "backend", backends, ids=lambda backend: getattr(backend, "name", "absent")
    )


each_device, on_a_gpu = _on([BACKENDS[0], *_GPU]), _on(_GPU)

_GPU_PATHS = [
    {},
    {"fuses_sort": 1, "fuses_gate": 1},
    {"fuses_sort": -1, "fuses_gate": -1},
    {"portable": 1},
    {"few_tokens": 1},
]


def each_path(backend):
    """A context for each way that the device has through the layer."""
    for forced in _GPU_PATHS if backend.on_gpu else [{}]:
        yield _moe.overridden(**forced)


def random_ids(rng, tokens, top_k, experts, skipped=0.0):
    """Some experts are far more popular than others, and a token may choose one twice."""
    ids = (experts * rng.random((tokens, top_k)) ** 2).astype(np.int32)
    return np.where(rng.random(ids.shape) < skipped, np.int32(-1), ids)


def moved(backend, arguments):
    return {
        name: backend.array(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


class Layer:
    """The arguments of `kernrt.moe`, as NumPy arrays in `arrays` and the rest in `options`.

    By default only FP8 layers are not `signed`: where terms cancel, their bound would allow anything.
    """

    def __init__(
        self,
        kind,
        tokens=9,
        *,
        top_k=3,
        experts=5,
        hidden=256,
        intermediate=128,
        bias=None,
        signed=None,
        seed=0,
        **gating,
    ):
        rng = np.random.default_rng(seed)
        self.dtype, self.is_fp8, self.gating = kind.removesuffix("-fp8"), kind.endswith("-fp8"), gating
        self.options = gating | ({"block": BLOCK} if self.is_fp8 else {})
        is_signed = not self.is_fp8 if signed is None else signed

        def values(*shape):
            drawn = rng.standard_normal(shape, dtype=np.float32)
            return drawn if is_signed else np.abs(drawn)

        # Each group of x has a scale of its own.
        x = (
            values(tokens, hidden)
            * rng.uniform(0.3, 2, (tokens, hidden // 128 + 1))[:, np.arange(hidden) // 128]
        )
        self.arrays = {
            "x": x.astype(DTYPES[self.dtype]),
            "expert_ids": random_ids(rng, tokens, top_k, experts, skipped=0.1),
            "expert_weights": rng.random((tokens, top_k), np.float32),
        }
        for name, (rows, depth) in zip(
            PROJECTIONS, [(2 * intermediate, hidden), (hidden, intermediate)], strict=True
        ):
            weight, size = values(experts, rows, depth), max(depth, 1) ** (-0.5 if is_signed else -1)
            if self.is_fp8:
                blocks = experts, -(-rows // 128), -(-depth // 128)
                self.arrays[name] = (64 * weight).astype(FP8_DTYPES[E4M3])
                self.arrays[f"{name}_scale"] = np.float32(size / 64 * 2 ** rng.uniform(-2, 2, blocks))
            else:
                self.arrays[name] = (size * weight).astype(DTYPES[self.dtype])
            if bias:
                self.arrays[f"{name}_bias"] = values(experts, rows).astype(DTYPES[bias])

    def run(self, backend, **changes):
        return backend.numpy(kernrt.moe(**moved(backend, self.arrays | self.options | changes)))

    def verify(self, backend):
        """On each path."""
        expected, error = self.expected(backend)
        arguments = moved(backend, self.arrays | self.options)
        for path in each_path(backend):
            with path:
                assert_rounded(backend.numpy(kernrt.moe(**arguments)), expected, self.dtype, error)

    def check(self, backend, out):
        expected, error = self.expected(backend)
        assert_rounded(out, expected, self.dtype, error)

    def expected(self, backend):
        """The reference, and how far from it the roundings in kernels/moe/layer.h can take each fp32 sum."""
        real = self._real_arrays()
        expected = reference.moe(**real, **self.gating)
        experts = reference.local_experts(real["expert_ids"], len(real["down"]), real.get("expert_map"))
        error = np.zeros(expected.shape)
        for expert in np.unique(experts[experts >= 0]):
            tokens, choices = np.nonzero(experts == expert)
            both, both_error = self._product(backend, real, "gate_up", expert, real["x"][tokens], 0.0)
            results, results_error = self._product(
                backend, real, "down", expert, *self._gated(both, both_error)
            )
            results_error += (experts.shape[1] + 1) * UNIT * (np.abs(results) + results_error)
            weights = real["expert_weights"][tokens, choices, None].astype(np.float64)
            np.add.at(error, tokens, np.abs(weights) * results_error)
        assert error.sum() <= 0.3 * np.abs(expected).sum(), "the bound says too little"
        return expected, error

    def by_parts(self, backend, block=1, **options):
        """The same steps, each a call of its own."""
        arrays = moved(backend, self.arrays)
        ids, experts = arrays["expert_ids"], len(self.arrays["down"])
        indptr, order, positions, _ = kernrt.moe_sort(
            ids, experts, block=block, expert_map=arrays.get("expert_map")
        )

        def product(name, rows, scales=None):
            scaling = (
                {"x_scale": scales, "weight_scale": arrays[f"{name}_scale"], "block": BLOCK}
                if self.is_fp8
                else {}
            )
            bias = arrays.get(f"{name}_bias")
            return kernrt.grouped_linear(
                rows, arrays[name], indptr, bias=bias, out_dtype=self.dtype, **scaling, **options
            )

        inputs = kernrt.quantize(arrays["x"], E4M3, group_size=128) if self.is_fp8 else [arrays["x"]]
        both = product("gate_up", *(kernrt.moe_permute(each, order, ids.shape[1]) for each in inputs))
        if self.is_fp8:
            hidden = kernrt.gate_and_quantize(both, E4M3, group_size=128, **self.gating)
        else:
            hidden = [self._activated(backend, both)]
        return backend.numpy(
            kernrt.moe_combine(product("down", *hidden), positions, arrays["expert_weights"])
        )

    def _activated(self, backend, both):
        gating = dict(self.gating)
        if gating.pop("interleave", False):
            mixed = backend.numpy(both)
            both = backend.array(np.concatenate([mixed[:, 0::2], mixed[:, 1::2]], axis=1))
        name = gating.pop("activation", "silu")
        if name.startswith("gelu"):
            return kernrt.gelu_and_mul(both, approximate="tanh" if name == "gelu_tanh" else "none")
        return kernrt.silu_and_mul(both) if name == "silu" else kernrt.clamped_swiglu(both, **gating)

    def _real_arrays(self):
        """With what FP8 weights stand for, and x as it is quantised."""
        real = dict(self.arrays)
        if self.is_fp8:
            for name in PROJECTIONS:
                scales = products.spread(real.pop(f"{name}_scale"), real[name].shape, BLOCK)
                real[name] = real[name].astype(np.float64) * scales
            x = real["x"]
            scales = quantising.spread(np.float32(quantising.scales_of(x, E4M3, 128)), x.shape[1], 128)
            real["x"] = quantising.stored(x, E4M3, scales) * scales
        return real

    def _rounded(self, values, error):
        underflow = 2.0**-25 if self.dtype == "float16" else 0.0
        return values, error + ROUNDING[self.dtype] * (np.abs(values) + error) + underflow

    def _product(self, backend, real, name, expert, rows, error):
        rows, weight = rows.astype(np.float64), real[name][expert].astype(np.float64).T
        bias = real[f"{name}_bias"][expert].astype(np.float64) if f"{name}_bias" in real else 0.0
        summing = sum_error(E4M3 if self.is_fp8 else self.dtype, len(weight), backend.on_gpu)
        error = (error + summing * (np.abs(rows) + error)) @ np.abs(weight) + summing * np.abs(bias)
        return self._rounded(rows @ weight + bias, error)

    def _gated(self, both, error):
        interleave = self.gating.get("interleave", False)
        (gate, up), (gate_error, up_error) = (
            gates.halves(np.abs(both), interleave),
            gates.halves(error, interleave),
        )
        hidden = reference.gated(both, **self.gating)
        # No activation is steeper than 1.13, or greater than its gate. One of them adds 1 to the up.
        offset = self.gating.get("activation") == "clamped_swiglu"
        error = 1.13 * gate_error * (up + offset + up_error) + gate * up_error
        # More than the roundings that tests/test_activation.py allows any of them.
        error += (32 + 10 * gate + 2 * gate**2 + gate**3 / 2) * UNIT * (np.abs(hidden) + error)
        if not self.is_fp8:
            return self._rounded(hidden, error)
        greatest = np.abs(hidden) + error
        scales = quantising.spread(quantising.scales_of(greatest, E4M3, 128), hidden.shape[1], 128)
        return hidden, error + (2.0**-4 + 4 * UNIT) * greatest + 2.0**-10 * scales


@contextlib.contextmanager
def on_portable_kernels(portable):
    """For the layer and for `grouped_linear` alike."""
    with _moe.overridden(portable=portable, few_tokens=-1), _gemm.overridden(portable=portable):
        yield
