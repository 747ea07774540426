"""FlashInfer's functions around attention, against the reference."""

import numpy as np
import pytest

from backends import normal, on
from gemm_problems import assert_stored, values_of
from reference import activation, bits, gemm, merge, norm, rope
from row_checks import UNIT, assert_rounded, assert_same_bits
from test_activation import FLUSHED
from test_norm import assert_normalised
from test_rope import assert_rotated

pytest.importorskip("torch")

import torch

import kernrt.compat.flashinfer as flashinfer
from compat_steps import PAGE_SIZE, LatentStep, Step, indices, indptr_of, workspace

pytestmark = on(framework="torch")


@pytest.mark.parametrize(("prefix", "offset"), [("", 0.0), ("gemma_", 1.0)])
def test_norms(backend, rng, prefix, offset):
    arrays = normal(rng, (5, 256), "float16"), normal(rng, (5, 256), "float16"), normal(rng, 256, "float16")
    x, residual, weight = map(backend.array, arrays)
    out = torch.empty_like(x)
    assert getattr(flashinfer, f"{prefix}rmsnorm")(x, weight, 0.25, out) is out
    assert_normalised(backend.numpy(out), norm.rmsnorm(arrays[0], arrays[2], 0.25, offset), "float16")
    assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight, 0.25) is None
    expected, total = norm.add_rmsnorm(*arrays, 0.25, offset)
    assert_normalised(backend.numpy(x), expected, "float16")
    assert_same_bits(backend.numpy(residual), total.astype(np.float32).astype(np.float16))


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_activations(backend, rng, name):
    x = normal(rng, (3, 5, 128), "float32")
    gate = np.abs(activation.halves(x)[0])
    expected, roundings = {
        "silu": (activation.silu_and_mul(x), 2 * gate + 12),
        "gelu": (activation.gelu_and_mul(x), 3 * gate**2 / 2 + 32),
        "gelu_tanh": (activation.gelu_and_mul(x, "tanh"), 6 * (1.6 * gate + 0.072 * gate**3) + 12),
    }[name]
    out = backend.array(np.zeros((3, 5, 64), np.float32))
    assert getattr(flashinfer, f"{name}_and_mul")(backend.array(x), out) is out
    assert_rounded(backend.numpy(out), expected, "float32", roundings * UNIT * np.abs(expected) + FLUSHED)


def rotate(function, in_place, backend, arrays, call):
    """The results of either twin. Only the one in place may change its inputs."""
    given = [backend.array(array) for array in arrays]
    results = call(getattr(flashinfer, function + "_inplace" * in_place), *given)
    if in_place:
        assert results is None
        return map(backend.numpy, given)
    for tensor, array in zip(given, arrays, strict=True):
        assert_same_bits(backend.numpy(tensor), array)
    return map(backend.numpy, results)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "ours"),
    [
        ("apply_rope", (), {}),
        ("apply_rope", (32, True, 2.0, 500.0), {"rope_scale": 2.0, "theta": 500.0}),
        ("apply_llama31_rope", (), {"rope_scale": 8, "theta": 5e5, "original_context": 8192}),
        (
            "apply_llama31_rope",
            (32, True, 4.0, 1e4, 2.0, 5.0, 512),
            {"rope_scale": 4, "original_context": 512, "low_freq_factor": 2, "high_freq_factor": 5},
        ),
    ],
)
def test_rope(backend, rng, name, options, ours, by_position, in_place):
    arrays = normal(rng, (5, 4, 64), "float16"), normal(rng, (5, 2, 64), "float16")
    positions = np.array([0, 1, 9000, 9001, 9002])
    where = [
        indices(backend, each) for each in ([positions] if by_position else [[0, 2, 2, 5], [0, 7, 9000]])
    ]
    results = rotate(
        name + "_pos_ids" * by_position, in_place, backend, arrays, lambda f, q, k: f(q, k, *where, *options)
    )
    rotary_dim, interleave = options[:2] or (64, False)
    for out, x in zip(results, arrays, strict=True):
        assert_rotated(out, x, positions, rope.cos_sin(positions, rotary_dim, **ours), "float16", interleave)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("is_neox", [False, True])
def test_rope_from_a_table(backend, rng, is_neox, in_place):
    arrays = normal(rng, (3, 4 * 64), "bfloat16"), normal(rng, (3, 2 * 64), "bfloat16")
    positions, table = np.array([7, 0, 19]), rope.cos_sin(np.arange(20), 32, 100.0).astype(np.float32)

    def call(function, q, k):
        return function(backend.array(positions), q, k, 64, backend.array(table), is_neox)

    for out, x in zip(
        rotate("apply_rope_with_cos_sin_cache", in_place, backend, arrays, call), arrays, strict=True
    ):
        assert out.shape == x.shape
        assert_rotated(
            out.reshape(3, -1, 64), x.reshape(3, -1, 64), positions, table[positions], "bfloat16", not is_neox
        )


def test_lengths_and_positions(backend):
    lengths = flashinfer.get_seq_lens(indices(backend, [0, 2, 2, 3]), indices(backend, [16, 0, 5]), 16)
    assert lengths.tolist() == [32, 0, 5]
    requests, positions = flashinfer.get_batch_indices_positions(indices(backend, [0, 2, 2, 5]), lengths, 6)
    assert requests.dtype == positions.dtype == torch.int32
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 2, 2, 2, -1], [30, 31, 2, 3, 4, -1])


def shuffled_tokens(backend, rng, step):
    """All of a step's keys in any order, and one of padding: their rows, and what places them."""
    requests = np.append(np.repeat(range(len(step.kv_lens)), step.kv_lens), -1)
    positions = np.concatenate([*map(np.arange, step.kv_lens), [-1]])
    order = rng.permutation(len(requests))
    indptr, page_ids, last_page_len = step.pages()
    places = indices(backend, requests[order]), indices(backend, positions[order])
    return order % len(step.k), places, (page_ids, indptr, last_page_len)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("page_size", [1, PAGE_SIZE])
def test_append(backend, rng, layout, pair, page_size):
    step = Step(backend, rng, [20, 0, 33], page_size=page_size)
    rows, places, pages = shuffled_tokens(backend, rng, step)
    expected, cache = (step.cache(layout, pair, page_size > 1) for _ in range(2))
    for part in cache:
        part.fill_(np.nan)
    new = backend.array(step.k[rows]), backend.array(step.v[rows])
    flashinfer.append_paged_kv_cache(*new, *places, cache, *pages, layout)
    for part, expected_part in zip(cache, expected, strict=True):
        np.testing.assert_array_equal(backend.numpy(part), backend.numpy(expected_part))


def test_append_mla(backend, rng):
    step = LatentStep(backend, rng, [20, 0, 33])
    rows, places, pages = shuffled_tokens(backend, rng, step)
    cache, new = step.cache().fill_(np.nan), backend.array(step.k[rows, 0])
    flashinfer.append_paged_mla_kv_cache(
        new[:, :512], new[:, 512:], *places, cache[..., :512], cache[..., 512:], *pages
    )
    np.testing.assert_array_equal(backend.float64(cache), backend.float64(step.cache()))


@pytest.mark.parametrize("bitorder", ["big", "little"])
def test_packbits(backend, rng, bitorder):
    x, indptr = rng.random(45) < 0.5, indptr_of([3, 0, 16, 26])
    assert_same_bits(
        backend.numpy(flashinfer.packbits(backend.array(x), bitorder)), np.packbits(x, bitorder=bitorder)
    )
    packed, packed_indptr = flashinfer.segment_packbits(backend.array(x), backend.array(indptr), bitorder)
    assert packed_indptr.tolist() == [0, 1, 1, 3, 7]
    assert_same_bits(backend.numpy(packed), bits.segment_packbits(x, indptr, bitorder)[0][:7])


def states(rng, count):
    """Outputs, and log-sum-exps in base 2. Some are empty, by either library's mark."""
    outs, lses = (
        normal(rng, (4, count, 2, 64), "float16"),
        rng.uniform(-4, 4, (4, count, 2)).astype(np.float32),
    )
    lses[0, 0], lses[1, 1] = -np.inf, -5e4
    return outs, lses


def assert_merged(backend, result, outs, lses):
    out, lse = merge.merge_stack(outs, lses.astype(np.float64) * np.log(2), 1)
    # A change of base costs 3 units of a log-sum-exp of up to 4, and the merge about as much again.
    error = 32 * UNIT
    assert_rounded(
        backend.numpy(result[0]), out, "float16", 2 * error * np.abs(outs.astype(np.float64)).max(1)
    )
    assert_rounded(backend.numpy(result[1]), lse / np.log(2), "float32", 2 * error)


def test_merging(backend, rng):
    outs, lses = states(rng, 3)
    assert_merged(backend, flashinfer.merge_states(backend.array(outs), backend.array(lses)), outs, lses)
    outs, lses = states(rng, 2)
    pair = [backend.array(each[:, state]) for state in (0, 1) for each in (outs, lses)]
    assert_merged(backend, flashinfer.merge_state(*pair), outs, lses)
    flashinfer.merge_state_in_place(*pair)
    assert_merged(backend, pair[:2], outs, lses)


def test_merging_under_a_mask(backend, rng):
    (outs, lses), mask = states(rng, 2), np.array([False, True, False, True])
    v, s, *other = [backend.array(each[:, state]) for state in (0, 1) for each in (outs, lses)]
    flashinfer.merge_state_in_place(v, s, *other, backend.array(mask))
    assert_merged(backend, (v[1::2], s[1::2]), outs[mask], lses[mask])
    assert_same_bits(backend.numpy(v)[~mask], outs[~mask, 0])
    assert_same_bits(backend.numpy(s)[~mask], lses[~mask, 0])


def exact(rng, shape, dtype="float8_e4m3fn"):
    return values_of(rng, shape, dtype, exact=True)


def exact_scales(rng, shape):
    return np.exp2(rng.integers(-2, 2, shape)).astype(np.float32)


def assert_product(backend, out, expected, dtype):
    assert out.dtype == dtype
    assert_stored(backend.numpy(out), expected, None, "the product")


@pytest.mark.parametrize(
    ("dtype", "column_major"), [("float16", False), ("float16", True), ("float8_e4m3fn", True)]
)
def test_segment_gemm(backend, rng, dtype, column_major):
    x, weights, lengths = exact(rng, (40, 64), dtype), exact(rng, (4, 48, 64), dtype), [7, 0, 33]
    arguments = (
        backend.array(x),
        backend.array(weights if column_major else weights.swapaxes(1, 2)),
        3,
        column_major,
    )
    real, indptr = (x.astype(np.float64), weights.astype(np.float64)), indptr_of(lengths)
    wrapper, out_dtype = (
        flashinfer.SegmentGEMMWrapper(workspace(backend)),
        torch.float16 if dtype == "float16" else torch.bfloat16,
    )
    out = wrapper.run(*arguments, seg_lens=torch.tensor(lengths))
    assert_product(backend, out, gemm.grouped_linear(*real, indptr, [0, 1, 2]), out_dtype)
    wrapper.run(*arguments, out, seg_indptr=backend.array(indptr), weight_indices=indices(backend, [3, 0, 3]))
    assert_product(backend, out, gemm.grouped_linear(*real, indptr, [3, 0, 3]), out_dtype)


def test_bmm_fp8(backend, rng):
    a, b = exact(rng, (3, 17, 64)), exact(rng, (3, 48, 64), "float8_e5m2")
    scales = backend.array(np.float32(0.5)), backend.array(np.float32([4]))
    out = flashinfer.bmm_fp8(backend.array(a), backend.array(b).mT, *scales, torch.float16)
    assert_product(backend, out, gemm.gemm(a, b.swapaxes(1, 2), alpha=2), torch.float16)


def in_mode(backend, mode, *scales):
    return [backend.array(each if mode == "K" else each.swapaxes(-1, -2)) for each in scales]


@pytest.mark.parametrize("mode", ["MN", "K"])
@pytest.mark.parametrize(("name", "scale_rows"), [("groupwise", 256), ("blockscaled", 2)])
def test_gemm_with_block_scales(backend, rng, mode, name, scale_rows):
    a, b, scales = (
        exact(rng, (256, 256)),
        exact(rng, (256, 256)),
        (exact_scales(rng, (scale_rows, 2)), exact_scales(rng, (2, 2))),
    )
    function = getattr(flashinfer.gemm, f"gemm_fp8_nt_{name}")
    out = function(backend.array(a), backend.array(b), *in_mode(backend, mode, *scales), mode)
    assert_product(
        backend, out, gemm.linear(*gemm.dequantized(a, b, *scales, block=(128, 128))), torch.bfloat16
    )


@pytest.mark.parametrize("mode", ["MN", "K"])
def test_grouped_gemm_with_block_scales(backend, rng, mode):
    a, b, indptr = exact(rng, (24, 256)), exact(rng, (3, 256, 256)), indptr_of([4, 0, 20])
    scales = exact_scales(rng, (24, 2)), exact_scales(rng, (3, 2, 2))
    out = flashinfer.gemm.group_gemm_fp8_nt_groupwise(
        backend.array(a),
        backend.array(b),
        *in_mode(backend, mode, *scales),
        backend.array(indptr),
        scale_major_mode=mode,
        out_dtype=torch.float16,
    )
    expected = gemm.grouped_linear(*gemm.dequantized(a, b, *scales, block=(128, 128)), indptr)
    assert_product(backend, out, expected, torch.float16)
