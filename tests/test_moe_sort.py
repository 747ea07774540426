"""moe_sort, moe_permute and moe_combine."""

import numpy as np
import pytest

import kernrt
from backends import DTYPES, FP8_DTYPES, normal, on
from moe_layers import each_device, random_ids
from reference import moe as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits

sanitized = pytest.mark.sanitizer


def assert_sorted(backend, outputs, ids, experts, block=1, expert_map=None):
    for actual, expected in zip(outputs, reference.sort(ids, experts, block, expert_map), strict=True):
        np.testing.assert_array_equal(backend.numpy(actual), expected.astype(np.int32), strict=True)


def check_sort(backend, ids, experts, block=1, expert_map=None):
    table = None if expert_map is None else backend.array(expert_map)
    outputs = kernrt.moe_sort(backend.array(ids), experts, block=block, expert_map=table)
    assert_sorted(backend, outputs, ids, experts, block, expert_map)


def test_a_sort_worked_out_on_paper(backend):
    ids = backend.array(np.int32([[2, 0], [-1, 2], [2, 3]]))
    indptr, order, positions, block_experts = map(backend.numpy, kernrt.moe_sort(ids, 4, block=2))
    assert indptr.tolist() == [0, 2, 2, 6, 8]
    assert order.tolist() == [1, -1, 0, 3, 4, -1, 5, -1, -1, -1]
    assert positions.tolist() == [[2, 0], [-1, 3], [4, 6]]
    assert block_experts.tolist() == [0, 2, 2, 3, -1]


@each_device
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "block"),
    [
        (1, 1, 1, 1),
        (1, 8, 512, 128),
        pytest.param(64, 8, 128, 16, marks=sanitized),
        (513, 1, 33, 3),
        (3, 700, 5, 1),
        (40, 8, 512, 1000),
        (1024, 8, 256, 64),  # the most for one launch
        pytest.param(2731, 3, 160, 7, marks=sanitized),
        (4096, 8, 128, 1),
        pytest.param(22_000, 3, 512, 1, marks=sanitized),  # chunks of two rounds
        (300_001, 2, 3, 128),
    ],
)
def test_sort(backend, rng, tokens, top_k, experts, block):
    check_sort(backend, random_ids(rng, tokens, top_k, experts, skipped=0.1), experts, block)


@each_device
@pytest.mark.parametrize("tokens", [3, 9000, 70_000])
@pytest.mark.parametrize("expert", [-1, 0, 511])
def test_sort_with_every_choice_alike(backend, tokens, expert):
    check_sort(backend, np.full((tokens, 2), expert, np.int32), 512, block=4)


@each_device
def test_sort_with_the_most_padding(backend):
    check_sort(backend, np.arange(512, dtype=np.int32)[::-1].reshape(64, 8), 512, block=32)


@pytest.mark.parametrize("shape", [(0, 8), (5, 0)])
def test_sort_of_no_choices(backend, shape):
    check_sort(backend, np.zeros(shape, np.int32), 6, block=4)


@pytest.mark.parametrize("tokens", [50, 3000])
def test_sort_with_a_map(backend, rng, tokens):
    expert_map = np.full(1000, -1, np.int32)
    expert_map[rng.permutation(1000)[:300]] = np.arange(300) % 290
    check_sort(backend, random_ids(rng, tokens, 4, 1000, skipped=0.1), 290, 8, expert_map)


@on(views=True)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("tokens", [50, 3000])
def test_sort_of_strided_ids(backend, rng, dtype, tokens):
    stored = random_ids(rng, 8, tokens + 1, 20, skipped=0.1).astype(dtype)
    table = (np.arange(40) % 7 - 1).astype(np.int64 if dtype is np.int32 else np.int32)
    outputs = kernrt.moe_sort(
        backend.array(stored).T[1:, ::2], 6, block=2, expert_map=backend.array(table)[::2]
    )
    assert_sorted(backend, outputs, stored.T[1:, ::2], 6, 2, table[::2])


@sanitized
@on(views=True)
@pytest.mark.parametrize("tokens", [4, 3000])
@pytest.mark.parametrize(("bad_id", "bad_entry"), [(6, 0), (-2, 0), (2**32, 0), (5, 5), (5, -2), (5, 2**32)])
def test_sort_of_a_bad_expert(backend, rng, tokens, bad_id, bad_entry):
    ids = random_ids(rng, tokens, 3, 5).astype(np.int64)
    ids[2, 1] = bad_id
    expert_map = np.int64([0, 1, 2, 3, 4, bad_entry])
    if backend.on_gpu:
        return check_sort(backend, ids, 5, 2, expert_map)
    message = rf"expert_map\[5\] is {bad_entry}" if bad_entry else rf"expert_ids\[2, 1\] is {bad_id}"
    with backend.raises_for_bad_values(f"moe_sort: {message}, expected -1 or one of"):
        check_sort(backend, ids, 5, 2, expert_map)


def random_bits(rng, shape, dtype):
    dtype = np.dtype((DTYPES | FP8_DTYPES).get(dtype, dtype))
    return rng.integers(0, 120, (shape[0], shape[1] * dtype.itemsize), np.uint8).view(dtype)


@pytest.mark.parametrize(
    ("dtype", "tokens", "width"),
    [
        ("bfloat16", 9, 2048),
        pytest.param("float16", 9, 1031, marks=sanitized),
        ("float8_e4m3fn", 9, 136),
        ("float8_e4m3fn", 9, 5),
        pytest.param("float32", 700, 3, marks=sanitized),
        ("int32", 1, 1),
        ("float32", 0, 4),
        ("float32", 4, 0),
    ],
)
def test_permute(backend, rng, dtype, tokens, width):
    x = random_bits(rng, (tokens, width), dtype)
    order = reference.sort(random_ids(rng, tokens, 3, 5, skipped=0.2), 5, 4)[1].astype(np.int32)
    rows = kernrt.moe_permute(backend.array(x), backend.array(order), 3)
    assert_same_bits(backend.numpy(rows), reference.permute(x, order, 3))


@on(views=True)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "int64"])
@pytest.mark.parametrize("shift", [0, 1, 4])
def test_permute_between_views(backend, rng, dtype, shift):
    x, order = random_bits(rng, (6, 32), dtype), np.int64([11, 0, -1, 0, 5, 0, 4, 0])
    expected = reference.permute(x, order[::2], 2)
    for source in (Padded(backend, x, shift).view, backend.array(x.T.copy()).T):
        out = Padded(backend, np.ones_like(expected), shift)
        assert kernrt.moe_permute(source, backend.array(order)[::2], 2, out=out.view) is out.view
        assert_same_bits(out.read(), expected)
    by_columns = backend.array(np.ones_like(expected).T.copy())
    kernrt.moe_permute(backend.array(x), backend.array(order)[::2], 2, out=by_columns.T)
    assert_same_bits(backend.numpy(by_columns).T.copy(), expected)


@sanitized
@pytest.mark.parametrize("bad", [6, -2, 2**31 - 1])
def test_permute_with_a_bad_order(backend, bad):
    arguments = backend.array(np.ones((3, 8), np.float16)), backend.array(np.int32([5, bad, -1])), 2
    if backend.on_gpu:
        np.testing.assert_array_equal(
            backend.float64(kernrt.moe_permute(*arguments)), [[1] * 8, [np.nan] * 8, [0] * 8]
        )
        return
    with backend.raises_for_bad_values(rf"moe_permute: order\[1\] is {bad}, expected -1 or one of"):
        backend.numpy(kernrt.moe_permute(*arguments))


def assert_combined(out, rows, positions, weights):
    terms = reference.combine(np.abs(rows), positions, None if weights is None else np.abs(weights))
    error = (positions.shape[1] + 1) * UNIT * terms
    assert_rounded(out, reference.combine(rows, positions, weights), rows.dtype.name, error)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "tokens", "top_k", "width"),
    [
        ("bfloat16", "float32", 9, 8, 2056),
        pytest.param("float16", "float16", 5, 19, 333, marks=sanitized),
        pytest.param("float32", "bfloat16", 700, 3, 12, marks=sanitized),
        ("float32", None, 3, 2, 1),
        ("bfloat16", None, 3, 1, 64),
        ("float16", "float32", 0, 2, 8),
        ("float16", "float32", 3, 0, 8),
        ("float16", "float32", 3, 2, 0),
    ],
)
def test_combine(backend, rng, dtype, weight_dtype, tokens, top_k, width):
    rows, positions = normal(rng, (40, width), dtype), random_ids(rng, tokens, top_k, 40, skipped=0.2)
    weights = weight_dtype and normal(rng, positions.shape, weight_dtype)
    out = kernrt.moe_combine(
        *(backend.array(each) for each in (rows, positions, weights) if each is not None)
    )
    assert_combined(backend.numpy(out), rows, positions, weights)


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_combine_between_views(backend, rng, shift):
    rows, positions = (
        normal(rng, (20, 48), "float16"),
        random_ids(rng, 3, 7, 20, skipped=0.2).astype(np.int64),
    )
    weights, out = normal(rng, (3, 7), "float32"), Padded(backend, np.zeros((7, 48), np.float16), shift)
    views = Padded(backend, rows, shift).view, backend.array(positions).T, backend.array(weights).T
    assert kernrt.moe_combine(*views, out=out.view) is out.view
    assert_combined(out.read(), rows, positions.T, weights.T)


def test_combine_reads_nothing_for_a_skipped_choice(backend):
    rows, weights = np.float32([[np.nan] * 4, [3] * 4]), np.float32([[np.nan, 2], [np.inf, np.nan]])
    out = kernrt.moe_combine(*map(backend.array, (rows, np.int32([[-1, 1], [-1, -1]]), weights)))
    assert backend.numpy(out).tolist() == [[6] * 4, [0] * 4]


@sanitized
@pytest.mark.parametrize("bad", [3, -2, 2**31 - 1])
def test_combine_with_a_bad_position(backend, bad):
    arguments = backend.array(np.ones((3, 8), np.float16)), backend.array(np.int32([[0, 2], [1, bad]]))
    if backend.on_gpu:
        np.testing.assert_array_equal(
            backend.float64(kernrt.moe_combine(*arguments)), [[2] * 8, [np.nan] * 8]
        )
        return
    with backend.raises_for_bad_values(rf"moe_combine: positions\[1, 1\] is {bad}, expected -1 or one of 3"):
        backend.numpy(kernrt.moe_combine(*arguments))
