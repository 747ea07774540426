import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import bits as reference
from row_checks import Padded, assert_same_bits, huge_zeros

both_orders = pytest.mark.parametrize("bitorder", ["big", "little"])


def random_mask(rng, *shape):
    """Words that allow every token, none, and some."""
    mixed = rng.integers(-(2**31), 2**31, shape)
    return np.choose(rng.integers(0, 3, shape), [-1, 0, mixed]).astype(np.int32)


def random_bits(rng, shape, dtype):
    """NaNs of every kind too, which an allowed token must keep."""
    stored = np.dtype(DTYPES[dtype])
    return rng.integers(0, 256**stored.itemsize, shape, f"u{stored.itemsize}").view(stored)


def random_flags(rng, shape, dtype=np.bool_):
    return (rng.integers(0, 256, shape) * rng.integers(0, 2, shape)).astype(dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "vocabulary", "words"),
    [
        ((2, 3), 1024, 32),
        ((9,), 50_257, 1571),
        ((2,), 20_008, 626),
        ((3,), 128, 3),
        ((3,), 111, 2),
        ((3,), 111, 9),
        ((), 1, 1),
        ((2,), 40, 0),
        ((0,), 64, 2),
    ],
)
def test_apply_token_bitmask(backend, rng, dtype, rows, vocabulary, words):
    logits, bitmask = random_bits(rng, (*rows, vocabulary), dtype), random_mask(rng, *rows, words)
    given = backend.array(logits)
    masked = kernrt.apply_token_bitmask(given, backend.array(bitmask))
    assert_same_bits(backend.numpy(masked), reference.apply_token_bitmask(logits, bitmask))
    assert (masked is given) == backend.updates_in_place


def test_a_set_bit_allows_its_token(backend):
    logits, bitmask = np.zeros(70, np.float32), np.uint32([0b101, 1 << 31])
    masked = backend.numpy(kernrt.apply_token_bitmask(backend.array(logits), backend.array(bitmask)))
    assert np.flatnonzero(masked == 0).tolist() == [0, 2, *range(63, 70)]
    assert set(masked.tolist()) == {0, -np.inf}


@pytest.mark.sanitizer
@pytest.mark.parametrize("indices", [np.int32([3, -1, 0, 3]), np.int64([-1, 1]), np.int32([])], ids=str)
@pytest.mark.parametrize("mask_rows", [4, 9])
def test_indices(backend, rng, indices, mask_rows):
    logits, bitmask = normal(rng, (6, 333), "bfloat16"), random_mask(rng, mask_rows, 11)
    masked = kernrt.apply_token_bitmask(
        *map(backend.array, (logits, bitmask)), indices=backend.array(indices)
    )
    assert_same_bits(backend.numpy(masked), reference.apply_token_bitmask(logits, bitmask, indices))


@pytest.mark.sanitizer
@on(views=True)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_logits_at_any_alignment_and_stride(backend, rng, dtype):
    logits, bitmask = normal(rng, (2, 3, 256), dtype), random_mask(rng, 2, 3, 9)
    bitmask[0, 0] = 0
    for shift in range(8):
        padded = Padded(backend, logits, shift)
        kernrt.apply_token_bitmask(padded.view, Padded(backend, bitmask, shift).view)
        assert_same_bits(padded.read(), reference.apply_token_bitmask(logits, bitmask))

    columns, mask_columns = Padded(backend, logits[0].T), Padded(backend, bitmask[0].T)
    kernrt.apply_token_bitmask(columns.view.T, mask_columns.view.T)
    assert_same_bits(columns.read().T, reference.apply_token_bitmask(logits[0], bitmask[0]))


@on(views=True)
def test_logits_beyond_32_bits(backend):
    spread = huge_zeros(backend, (2**23 + 1, 512))[:: 2**22]  # rows 2^31 elements apart
    bitmask = np.int32([[1], [2], [4]])
    kernrt.apply_token_bitmask(spread, backend.array(bitmask))
    assert_same_bits(
        backend.numpy(spread), reference.apply_token_bitmask(np.zeros((3, 512), np.float16), bitmask)
    )


@pytest.mark.parametrize("rows", [1, 256, 70_001])
def test_any_number_of_rows(backend, rng, rows):
    logits, bitmask = normal(rng, (rows, 45), "float16"), random_mask(rng, rows, 2)
    masked = kernrt.apply_token_bitmask(backend.array(logits), backend.array(bitmask))
    assert_same_bits(backend.numpy(masked), reference.apply_token_bitmask(logits, bitmask))
    assert_same_bits(
        backend.numpy(kernrt.packbits(backend.array(logits > 0))), np.packbits(logits > 0, axis=-1)
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("bad", [-2, 3, 2**31 - 1])
def test_bad_index(backend, bad):
    logits, bitmask = backend.array(np.zeros((4, 32), np.float32)), backend.array(np.zeros((3, 1), np.int32))
    indices = backend.array(np.int32([1, bad]))
    if backend.on_gpu:
        masked = backend.numpy(kernrt.apply_token_bitmask(logits, bitmask, indices=indices))
        assert masked.sum(axis=1).tolist() == [0, -np.inf, 0, 0]
    else:
        with backend.raises_for_bad_values(f"indices holds {bad} at 1, expected one of the 3 rows"):
            backend.numpy(kernrt.apply_token_bitmask(logits, bitmask, indices=indices))
        assert not backend.numpy(logits).any()


@pytest.mark.sanitizer
@both_orders
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(1,), (5, 13), (2, 3, 64), (3, 20_011), (2, 20_008), (0, 9), (2, 0)])
def test_packbits(backend, rng, shape, dtype, bitorder):
    x = random_flags(rng, shape, dtype)
    packed, expected = kernrt.packbits(backend.array(x), bitorder=bitorder), np.packbits(x, -1, bitorder)
    assert packed.shape == expected.shape
    assert_same_bits(backend.numpy(packed), expected)


@pytest.mark.sanitizer
@on(views=True)
def test_packbits_of_views(backend, rng):
    for shift in range(8):
        x = random_flags(rng, (2, 3, 41 + shift), np.uint8)
        out = Padded(backend, np.full((2, 3, 6), 255, np.uint8), shift)
        assert kernrt.packbits(Padded(backend, x, shift).view, out=out.view) is out.view
        assert_same_bits(out.read(), np.packbits(x, axis=-1))


def test_packbits_makes_a_mask_for_attention(backend, rng):
    q, k, v = (backend.array(normal(rng, (16, 2, 64), "float16")) for _ in range(3))
    mask = backend.array(random_flags(rng, (16, 16)))
    outputs = [
        kernrt.attention(q, k, v, mask=each) for each in (mask, kernrt.packbits(mask, bitorder="little"))
    ]
    assert_same_bits(*map(backend.numpy, outputs))


@pytest.mark.sanitizer
@both_orders
@pytest.mark.parametrize(
    ("lengths", "unused"),
    [
        ([], 0),
        ([], 20),
        ([0, 0], 0),
        ([1] * 9, 0),
        ([5, 0, 0, 8, 30_001, 17, 0], 40),
        (np.arange(1300) % 37, 0),
    ],
    ids=["none", "none of some flags", "empty", "worst case", "mixed", "many"],
)
def test_segment_packbits(backend, rng, lengths, unused, bitorder):
    indptr = np.cumsum([0, *lengths]).astype(np.int32 if bitorder == "big" else np.int64)
    x, given = random_flags(rng, indptr[-1] + unused), backend.array(indptr)
    packed, packed_indptr = kernrt.segment_packbits(backend.array(x), given, bitorder=bitorder)
    expected, expected_indptr = reference.segment_packbits(x, indptr, bitorder)
    assert packed_indptr.dtype == given.dtype
    assert backend.numpy(packed_indptr).tolist() == expected_indptr.tolist()
    assert backend.numpy(packed).tolist() == expected.tolist()


@on(views=True)
def test_segments_from_and_into_views(backend, rng):
    x, indptr = random_flags(rng, 100, np.uint8), np.int32([0, 3, 60, 100])
    packed, table = (
        Padded(backend, np.full(30, 255, np.uint8), 1),
        backend.array(np.full((4, 2), -5, np.int64)),
    )
    strided = backend.array(np.repeat(indptr, 3))[::3]
    kernrt.segment_packbits(Padded(backend, x, 3).view, strided, out=(packed.view, table[:, 1]))
    expected, expected_indptr = reference.segment_packbits(x, indptr)
    assert_same_bits(packed.read(), np.pad(expected, (0, 30 - len(expected))))
    assert backend.numpy(table).T.tolist() == [[-5] * 4, expected_indptr.tolist()]


@pytest.mark.sanitizer
@on(views=True)
@pytest.mark.parametrize("indptr", [[1, 5], [0, 99, 0, 99, 0, 99], [0, -(2**31), 5], [0, 2**31 - 1]], ids=str)
def test_malformed_indptr(backend, indptr):
    x, bytes_needed = backend.array(np.ones(99, np.bool_)), (99 + 7 * (len(indptr) - 1)) // 8
    outputs = (
        Padded(backend, np.zeros(bytes_needed, np.uint8)),
        Padded(backend, np.zeros(len(indptr), np.int32)),
    )
    indptr, out = backend.array(np.int32(indptr)), tuple(each.view for each in outputs)
    if backend.on_gpu:
        kernrt.segment_packbits(x, indptr, out=out)
        assert outputs[0].read().shape == (bytes_needed,)
        assert 0 <= outputs[1].read().min() <= outputs[1].read().max() <= bytes_needed
    else:
        with backend.raises_for_bad_values("segment_packbits: indptr (starts at 1|holds)"):
            kernrt.segment_packbits(x, indptr, out=out)
        assert not any(each.read().any() for each in outputs)


def test_bad_arguments(backend):
    def zeros(*shape, dtype=np.int32):
        return backend.array(np.zeros(shape, dtype))

    logits, flags, short = zeros(3, 40, dtype=np.float32), zeros(20, dtype=np.bool_), zeros(2, dtype=np.uint8)
    mask, pack, segments = kernrt.apply_token_bitmask, kernrt.packbits, kernrt.segment_packbits
    for function, arrays, options, error, message in [
        (mask, (zeros(3, 40), zeros(3, 2)), {}, TypeError, "logits has dtype int32"),
        (
            mask,
            (logits, zeros(3, 5, dtype=np.uint8)),
            {},
            TypeError,
            "bitmask has dtype uint8, expected int32",
        ),
        (mask, (logits, zeros(2, 2)), {}, ValueError, r"bitmask has shape \[2, 2\], .* of logits, \[3\]"),
        (mask, (logits, zeros()), {}, ValueError, r"bitmask has shape \[\], expected"),
        (mask, (logits, zeros(2)), {"indices": zeros(1)}, ValueError, r"bitmask .* since indices is given"),
        (mask, (logits, zeros(3, 2)), {"indices": short}, TypeError, "indices has dtype uint8"),
        (pack, (logits,), {}, TypeError, "x has dtype float32, expected bool, int8 or uint8"),
        (pack, (zeros(dtype=np.bool_),), {}, ValueError, r"x has shape \[\], expected at least one axis"),
        (pack, (flags,), {"bitorder": "Big"}, ValueError, "bitorder is 'Big', expected 'big' or 'little'"),
        (pack, (flags,), {"out": short}, ValueError, r"out has shape \[2\], expected a last axis of 3 bytes"),
        (pack, (flags,), {"out": zeros(3)}, TypeError, "out has dtype int32, expected uint8"),
        (segments, (flags, zeros(0)), {}, ValueError, r"indptr has shape \[0\], expected \[segments \+ 1\]"),
        (segments, (flags, zeros(3)), {"out": short}, TypeError, "out has type .*, expected a tuple"),
        (segments, (flags, zeros(3)), {"out": (short, zeros(3))}, ValueError, "out has 2 bytes, .* = 4"),
        (segments, (flags, zeros(3)), {"out": (short, zeros(2))}, ValueError, r"out_indptr has shape \[2\]"),
    ]:
        with pytest.raises(error, match=f"{function.__name__}: {message}"):
            function(*arrays, **options)


@on(views=True)
def test_nothing_is_packed_in_place(backend):
    x, indptr = backend.array(np.ones(16, np.uint8)), backend.array(np.int32([0, 16]))
    with pytest.raises(ValueError, match="out is written, and overlaps x"):
        kernrt.packbits(x, out=x[:2])
    with pytest.raises(ValueError, match="out_indptr is written, and overlaps indptr"):
        kernrt.segment_packbits(x, indptr, out=(backend.array(np.ones(2, np.uint8)), indptr))


def all_three(logits, bitmask, flags, indptr):
    masked = kernrt.apply_token_bitmask(logits, bitmask)
    return masked, kernrt.packbits(flags), *kernrt.segment_packbits(flags, indptr, bitorder="little")


def inputs_of_all_three(rng, rows):
    indptr = np.arange(rows + 1, dtype=np.int32) * 11
    return (
        normal(rng, (rows, 70), "float16"),
        random_mask(rng, rows, 3),
        random_flags(rng, indptr[-1]),
        indptr,
    )


def assert_equals_eager(backend, results, inputs):
    for result, expected in zip(results, all_three(*map(backend.array, inputs)), strict=True):
        assert_same_bits(backend.numpy(result), backend.numpy(expected))


@on(framework="torch")
def test_torch_compile(backend, rng):
    import torch

    compiled = torch.compile(all_three, fullgraph=True, backend="aot_eager")
    for rows in (4, 7):
        inputs = inputs_of_all_three(rng, rows)
        given = list(map(backend.array, inputs))
        assert_equals_eager(backend, (given[0], *compiled(*given)[1:]), inputs)


@on(framework="jax")
def test_jit_with_donated_logits(backend, rng):
    import jax

    inputs = inputs_of_all_three(rng, 4)
    logits, *others = map(backend.array, inputs)
    logits = logits.copy()
    address = logits.unsafe_buffer_pointer()
    results = jax.jit(all_three, donate_argnums=0)(logits, *others)
    assert results[0].unsafe_buffer_pointer() == address
    assert_equals_eager(backend, results, inputs)
