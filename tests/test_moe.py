"""The layer of experts in one call."""

import numpy as np
import pytest

import kernrt
from backends import DTYPES, ROUNDING, on
from kernrt._library import INSTALL_FOLDER
from kernrt._moe import overridden
from moe_layers import (
    KINDS,
    PROJECTIONS,
    Layer,
    each_device,
    each_main_kind,
    each_path,
    moved,
    on_a_gpu,
    on_portable_kernels,
    random_ids,
)
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits

sanitized = pytest.mark.sanitizer

GATINGS = [
    {"activation": "silu"},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "clamped_swiglu", "alpha": 1.3, "limit": 1.5},
]


@pytest.mark.parametrize("kind", KINDS)
def test_each_framework_and_dtype(backend, kind):
    Layer(kind).verify(backend)


@each_device
@pytest.mark.parametrize(
    ("kind", "tokens", "sizes"),
    [
        ("bfloat16", 1, {"top_k": 8, "experts": 16}),
        ("float16", 64, {"top_k": 8, "experts": 128, "hidden": 64, "intermediate": 32}),
        ("float16", 2, {"hidden": 8200, "intermediate": 16, "signed": False}),
        ("float32", 2, {"hidden": 8, "intermediate": 1100}),
        pytest.param("float16", 7, {"hidden": 75, "intermediate": 37}, marks=sanitized),
        ("float32", 7, {"hidden": 1, "intermediate": 1, "top_k": 1, "experts": 1}),
        ("float16", 5, {"top_k": 41, "experts": 512, "hidden": 16, "intermediate": 8}),
        ("float16", 2, {"top_k": 513, "hidden": 16, "intermediate": 8}),
        pytest.param("float16", 1100, {"top_k": 8, "hidden": 16, "intermediate": 8}, marks=sanitized),
        pytest.param("bfloat16-fp8", 70, {"hidden": 272, "intermediate": 80}, marks=sanitized),
        ("float32-fp8", 3, {"hidden": 2192, "intermediate": 144}),
        ("float16-fp8", 1, {"hidden": 4224, "intermediate": 16}),
    ],
    ids=str,
)
def test_sizes(backend, kind, tokens, sizes):
    Layer(kind, tokens, **sizes).verify(backend)


@each_device
def test_more_tokens_than_a_grid_has_rows(backend):
    layer = Layer("float16", 150_000, top_k=2, hidden=8, intermediate=8)
    layer.check(backend, layer.run(backend))


@each_device
@pytest.mark.parametrize("kind", ["float16", "float16-fp8"])
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("gating", GATINGS, ids=lambda gating: gating["activation"])
def test_activations_and_biases(backend, kind, gating, interleave):
    layer = Layer(kind, bias="float32" if interleave else "float16", interleave=interleave, **gating)
    layer.verify(backend)
    with overridden(few_tokens=-1):
        assert_same_bits(layer.run(backend), layer.by_parts(backend))


@each_device
@pytest.mark.parametrize("interleave", [False, True])
def test_an_odd_intermediate_size(backend, interleave):
    Layer("float16", hidden=24, intermediate=21, bias="bfloat16", interleave=interleave).verify(backend)


@each_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(5, 272, 144), (600, 256, 128)])
def test_the_layer_is_its_parts(backend, kind, tokens, hidden, intermediate):
    layer = Layer(kind, tokens, hidden=hidden, intermediate=intermediate, bias="float32", signed=True)
    for portable in range(1 + backend.on_gpu):
        with on_portable_kernels(portable):
            assert_same_bits(layer.run(backend), layer.by_parts(backend))
            padded = layer.by_parts(backend, block=16, batch_invariant=True)
            assert_same_bits(layer.run(backend, batch_invariant=True), padded)


@on_a_gpu
@each_main_kind
@pytest.mark.parametrize("tokens", [pytest.param(40, marks=sanitized), 700])
def test_no_forced_choice_changes_a_bit(backend, kind, tokens):
    layer = Layer(kind, tokens, signed=True)
    expected = layer.by_parts(backend, batch_invariant=True)
    arguments = moved(backend, layer.arrays | layer.options)
    choices = [{"fuses_sort": sort, "fuses_gate": gate} for sort in (-1, 1) for gate in (-1, 1)]
    choices += [{"gate_up_tile": tile, "down_tile": 6 - tile} for tile in range(1, 6)]
    choices += [
        {"gate_up_width": 16, "down_sharing": 2, "down_ctas": 4},
        {"gate_up_sharing": 2, "gate_up_ctas": 4},
    ]
    for forced in choices:
        with overridden(**forced):
            assert_same_bits(backend.numpy(kernrt.moe(**arguments, batch_invariant=True)), expected)


@each_device
@pytest.mark.parametrize("kind", ["bfloat16", "float32", "bfloat16-fp8"])
def test_batch_invariance(backend, kind):
    layer = Layer(kind, 1500, signed=True)
    whole = layer.run(backend, batch_invariant=True)
    for tokens in ([0], [1499, 3], np.arange(70)[::-1], np.arange(400, 900)):
        some = {name: layer.arrays[name][tokens] for name in ("x", "expert_ids", "expert_weights")}
        assert_same_bits(layer.run(backend, batch_invariant=True, **some), whole[tokens])


@each_device
@each_main_kind
def test_padding_adds_nothing_whatever_its_weight_and_its_row(backend, kind):
    layer = Layer(kind, 4, top_k=2)
    layer.arrays["expert_ids"] = np.int32([[0, 1], [-1, -1], [-1, 2], [3, 3]])
    layer.verify(backend)
    x, weights = layer.arrays["x"].copy(), layer.arrays["expert_weights"].copy()
    x[1] = weights[layer.arrays["expert_ids"] < 0] = np.nan
    for path in each_path(backend):
        with path:
            out = layer.run(backend, x=x, expert_weights=weights)
            assert_same_bits(out, layer.run(backend))
            assert (out[1] == 0).all()
            assert (layer.run(backend, expert_ids=np.full((4, 2), -1)) == 0).all()


@each_device
@each_main_kind
def test_nan_stays_with_its_token_and_its_expert(backend, kind):
    layer = Layer(kind, 6, bias="bfloat16")
    ids = layer.arrays["expert_ids"]
    ids[ids == 1], ids[2] = 4, [0, 2, 4]
    spoilt = {name: array.copy() for name, array in layer.arrays.items()}
    spoilt["x"][2, 5] = np.nan
    for name in spoilt:
        if name.startswith(PROJECTIONS):
            spoilt[name][1] = np.nan
    for path in each_path(backend):
        with path:
            out, clean = layer.run(backend, **spoilt), layer.run(backend)
        assert np.isnan(out[2].astype(np.float32)).all()
        assert_same_bits(np.delete(out, 2, 0), np.delete(clean, 2, 0))


@sanitized
@each_main_kind
@pytest.mark.parametrize(
    ("bad_id", "bad_entry"), [(5, None), (-2, None), (2**31 - 1, None), (6, 0), (5, 5), (5, -2)], ids=str
)
def test_a_bad_expert_spoils_its_token_alone(backend, kind, bad_id, bad_entry):
    layer = Layer(kind, 4)
    ids = layer.arrays["expert_ids"].copy()
    ids[1, 2] = bad_id
    changes = {"expert_ids": ids}
    if bad_entry is not None:
        changes["expert_map"] = np.int32([0, 1, 2, 3, 4, bad_entry])
    if not backend.on_gpu:
        message = rf"expert_map\[5\] is {bad_entry}" if bad_entry else rf"expert_ids\[1, 2\] is {bad_id}"
        with backend.raises_for_bad_values(f"moe: {message}, expected -1 or one of"):
            layer.run(backend, **changes)
        return
    expected, error = (np.delete(each, 1, 0) for each in layer.expected(backend))
    for path in each_path(backend):
        with path:
            out = layer.run(backend, **changes)
        assert np.isnan(out[1].astype(np.float32)).all()
        assert_rounded(np.delete(out, 1, 0), expected, layer.dtype, error)


@each_device
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "bfloat16-fp8"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_the_shards_sum_to_the_whole(backend, kind, tokens):
    whole = Layer(kind, tokens, experts=7, bias="float32")
    total = np.zeros(whole.arrays["x"].shape)
    rounding = np.zeros_like(total)
    for own, dtype in [([5, 0, 3], np.int32), ([1], np.int64), ([2, 6, 4], np.int32)]:
        shard = Layer(kind, tokens, experts=7, bias="float32")
        shard.arrays |= {
            name: array[own] for name, array in whole.arrays.items() if name.startswith(PROJECTIONS)
        }
        shard.arrays["expert_map"] = np.array([own.index(at) if at in own else -1 for at in range(7)], dtype)
        shard.verify(backend)
        part = shard.run(backend, batch_invariant=True).astype(np.float64)
        total += part
        rounding += np.abs(part)
    # Each choice's result is the same, so only the sums differ: by their roundings, of terms that may cancel.
    expected = whole.run(backend, batch_invariant=True).astype(np.float64)
    terms = sum(
        np.abs(whole.run(backend, batch_invariant=True, expert_weights=whole.arrays["expert_weights"] * one))
        for one in np.eye(3, dtype=np.float32)
    ).astype(np.float64)
    bound = 1.01 * ROUNDING[whole.dtype] * (rounding + np.abs(expected)) + 8 * UNIT * terms
    assert (np.abs(total - expected) <= bound).all()


@pytest.mark.parametrize("kind", ["bfloat16", "float16-fp8"])
@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"hidden": 0}, {"intermediate": 0}], ids=str)
def test_sizes_of_zero(backend, kind, sizes):
    layer = Layer(kind, bias="float32", **sizes)
    if layer.arrays["x"].size:
        layer.verify(backend)
    assert layer.run(backend).shape == layer.arrays["x"].shape


@each_main_kind
def test_out_may_be_x(backend, kind):
    layer = Layer(kind, 5)
    for path in each_path(backend):
        with path:
            arguments = moved(backend, layer.arrays | layer.options)
            out = kernrt.moe(**arguments, out=arguments["x"])
            assert out is arguments["x"] or not backend.updates_in_place
            assert_same_bits(backend.numpy(out), layer.run(backend))


def reversed_axes(backend, values):
    """A view of the same values, whose first axis is the dense one."""
    array = backend.array(values.T.copy())
    return array.permute(*reversed(range(array.ndim))) if backend.framework == "torch" else array.T


@sanitized
@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(("kind", "hidden", "intermediate"), [("float16", 72, 40), ("bfloat16-fp8", 141, 67)])
def test_strided_arguments(backend, kind, hidden, intermediate, shift):
    layer = Layer(kind, hidden=hidden, intermediate=intermediate, bias="float32")
    arrays = layer.arrays
    arrays["expert_ids"] = arrays["expert_ids"].astype(np.int64)
    arrays["expert_weights"] = arrays["expert_weights"].astype(DTYPES[layer.dtype])
    arrays["expert_map"] = np.int64([4, 3, -1, 0, 1])
    views = {name: reversed_axes(backend, array) for name, array in arrays.items()}
    views["expert_map"] = backend.array(np.repeat(arrays["expert_map"], 2))[::2]
    views["x"] = Padded(backend, arrays["x"], shift).view
    for name in PROJECTIONS:
        experts, rows, depth = arrays[name].shape
        if shift and not layer.is_fp8:
            views[name] = backend.array(arrays[name].swapaxes(1, 2).copy()).swapaxes(1, 2)
        else:
            wider = np.full((experts, rows + 1, depth // 16 * 16 + 16), np.nan, arrays[name].dtype)
            wider[:, :rows, :depth] = arrays[name]
            views[name] = backend.array(wider)[:, :rows, :depth]
    for path in each_path(backend):
        out = Padded(backend, np.zeros_like(arrays["x"]), shift)
        with path:
            kernrt.moe(**views, **layer.options, out=out.view)
        layer.check(backend, out.read())


@on(framework="torch")
@each_main_kind
@pytest.mark.parametrize("tokens", [1, 70, 1100])
def test_scratch_may_be_dirty_and_is_not_overrun(backend, kind, tokens):
    import tvm_ffi

    module = tvm_ffi.load_module(str(INSTALL_FOLDER / "lib" / "libkernrt.so"))
    layer = Layer(kind, tokens, top_k=8, hidden=144, intermediate=48)
    layer.arrays["expert_ids"] = random_ids(np.random.default_rng(0), tokens, 8, 5, skipped=0.5)
    arrays = moved(backend, layer.arrays)
    out = backend.array(np.zeros_like(layer.arrays["x"]))
    arguments = [arrays[name] for name in ("x", "expert_ids", "expert_weights", *PROJECTIONS)]
    arguments += [out, arrays.get("gate_up_scale"), arrays.get("down_scale"), *[128 * layer.is_fp8] * 2]
    arguments += [None] * 7
    size = module.moe_scratch_size(*arguments)
    for fill in (0xFF, 0x7F):
        memory = backend.array(np.full(size + 32, fill, np.uint8))
        module.moe(*arguments, memory[16:-16])
        assert_same_bits(backend.numpy(out), layer.run(backend))
        assert (backend.numpy(memory)[np.r_[:16, -16:0]] == fill).all()
    with pytest.raises(ValueError, match=f"moe: scratch has {size - 16} bytes, expected at least {size}"):
        module.moe(*arguments, memory[16:-32])
