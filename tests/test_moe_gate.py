"""The expert layer gives the same bits whether or not Hopper's first product ends in the gate."""

import ctypes
import itertools

import numpy as np
import pytest

import kernrt
from backends import BACKENDS, DTYPES, FP8_DTYPES, HAS_HOPPER, normal
from kernrt._moe import overridden

BACKEND = next((backend for backend in BACKENDS if backend.name == "torch-gpu"), None)
pytestmark = pytest.mark.skipif(not (BACKEND and HAS_HOPPER), reason="needs a Hopper GPU")

HIDDEN = 656  # its last step is partial, and FP8 needs two batches of scales
RAGGED = [3, 0, 1, 140, 17, 0, 64, 300, 16, 33]
TILES = range(1, 6)
SHARINGS = range(1, 4)
each_format = pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def combinations(**values):
    names = [f"gate_up_{name}" for name in values]
    return [dict(zip(names, choice, strict=True)) for choice in itertools.product(*values.values())]


def gated_tiles(fp8):
    return [4] if fp8 else TILES


class Layer:
    """Each token has one choice and `down` is the identity, so that the result shows every gated value."""

    def __init__(self, rng, dtype, fp8, intermediate, counts=RAGGED, bias=None, x_scale=1.0, **options):
        experts, columns = len(counts), 2 * intermediate
        self.ids = rng.permutation(np.repeat(np.arange(-1, experts, dtype=np.int32), [5, *counts]))[:, None]
        self.intermediate, self.options = intermediate, options
        x = (x_scale * normal(rng, (len(self.ids), HIDDEN), "float32")).astype(DTYPES[dtype])
        x[0] = 0
        gate_up = normal(rng, (experts, columns, HIDDEN), "float32") / 8
        down = np.broadcast_to(np.eye(HIDDEN, intermediate), (experts, HIDDEN, intermediate))
        stored = FP8_DTYPES["float8_e4m3fn"] if fp8 else DTYPES[dtype]
        if fp8:
            gate_up_blocks, down_blocks = (
                (experts, -(-each.shape[1] // 128), -(-each.shape[2] // 128)) for each in (gate_up, down)
            )
            options["gate_up_scale"] = BACKEND.array(rng.uniform(0.5, 2, gate_up_blocks).astype(np.float32))
            options["down_scale"] = BACKEND.array(np.ones(down_blocks, np.float32))
            options["block"] = (128, 128)
        if bias:
            options["gate_up_bias"] = BACKEND.array(normal(rng, (experts, columns), bias))
        weights = np.ones(self.ids.shape, np.float32), gate_up.astype(stored), down.astype(stored)
        self.weights = [BACKEND.array(each) for each in weights]
        self.inputs = BACKEND.array(x), BACKEND.array(self.ids)
        self.spoiling_inputs = BACKEND.array(np.full_like(x, np.nan)), BACKEND.array((self.ids + 1) % experts)

    def call(self, inputs, **choice):
        with overridden(few_tokens=-1, **choice):
            return kernrt.moe(*inputs, *self.weights, **self.options)

    def run(self, **choice):
        # Or the scratch would still hold the right values and offsets, from the run before.
        self.call(self.spoiling_inputs, fuses_gate=-1)
        return BACKEND.numpy(self.call(self.inputs, **choice))

    def assert_fusing_changes_nothing(self, choices):
        expected = self.run(fuses_gate=-1)
        gated = expected[self.ids[:, 0] >= 0, : self.intermediate].astype(np.float32)
        assert np.isfinite(gated).all() and np.mean(gated != 0) > 0.2
        for choice in choices:
            result = self.run(fuses_gate=1, **choice)
            np.testing.assert_array_equal(result.view(np.uint16), expected.view(np.uint16), str(choice))

    def count_launches(self, **choice):
        import torch

        graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self.call(self.inputs, **choice)
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)) == 0
        return count.value


@pytest.mark.parametrize(
    ("fp8", "intermediate", "interleave", "spared"),
    [
        (False, 8, False, 1),
        (False, 200, False, 1),
        (False, 200, True, 1),
        (False, 100, False, 0),
        (True, 128, False, 1),
        (True, 384, False, 1),
        (True, 384, True, 0),
        (True, 144, False, 0),
    ],
)
def test_fusing_spares_a_launch_where_it_can_on_gpu(rng, fp8, intermediate, interleave, spared):
    layer = Layer(rng, "bfloat16", fp8, intermediate, interleave=interleave)
    layer.assert_fusing_changes_nothing([{}])
    separate = layer.count_launches(fuses_gate=-1)
    for choice in combinations(tile=gated_tiles(fp8), sharing=[1, 3]):
        assert layer.count_launches(fuses_gate=1, **choice) == separate - spared, choice


@each_dtype
@pytest.mark.parametrize(
    ("fp8", "intermediate"), [(False, 8), (False, 200), (False, 384), (True, 128), (True, 384), (True, 512)]
)
def test_tiles_widths_and_pairs_on_gpu(rng, dtype, fp8, intermediate):
    choices = combinations(tile=gated_tiles(fp8), width=[8, 48, 256], sharing=SHARINGS, ctas=[0, 6])
    Layer(rng, dtype, fp8, intermediate).assert_fusing_changes_nothing(choices)


@each_format
def test_groups_of_every_width_on_gpu(rng, fp8):
    layer = Layer(rng, "bfloat16", fp8, 128 if fp8 else 72, counts=[*range(1, 17), *range(25, 257, 11)])
    layer.assert_fusing_changes_nothing(combinations(tile=gated_tiles(fp8), width=[16, 80, 256], sharing=[1]))


@each_format
@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "clamped_swiglu"])
def test_activations_and_biases_on_gpu(rng, fp8, dtype, activation):
    options = {"alpha": 1.5, "limit": 3.0} if activation == "clamped_swiglu" else {}
    for bias, interleave in (dtype, False), ("float32", not fp8):
        layer = Layer(
            rng,
            dtype,
            fp8,
            384 if fp8 else 200,
            bias=bias,
            activation=activation,
            interleave=interleave,
            **options,
        )
        layer.assert_fusing_changes_nothing(combinations(tile=gated_tiles(fp8), sharing=SHARINGS))


@each_format
def test_gates_and_ups_saturate_alike_on_gpu(rng, fp8):
    layer = Layer(rng, "float16", fp8, 128, x_scale=1e4)
    layer.assert_fusing_changes_nothing(combinations(tile=gated_tiles(fp8)))


@pytest.mark.sanitizer
@each_format
def test_the_gate_keeps_within_its_arrays_on_gpu(rng, fp8):
    layer = Layer(rng, "bfloat16", fp8, 384 if fp8 else 72, counts=[1, 0, 150, 21], bias="float32")
    layer.assert_fusing_changes_nothing(combinations(tile=gated_tiles(fp8), sharing=[1, 2], ctas=[4]))
