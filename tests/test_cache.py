import numpy as np
import pytest

import kernrt
from backends import DTYPES, FP8_DTYPES, normal, on
from reference import cache as reference
from row_checks import Padded, assert_same_bits, huge_zeros

STORED_DTYPES = DTYPES | FP8_DTYPES


def sevens(backend, *shape):
    return backend.array(np.full(shape, 7, DTYPES["bfloat16"]))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("dtype", "heads", "k_dim", "v_dim", "page_size"),
    [("bfloat16", 20, 192, 128, 16), ("float16", 3, 5, 7, 1), ("float32", 1, 8, 16, 5)],
)
def test_append_kv(backend, rng, dtype, heads, k_dim, v_dim, page_size, layout):
    pages = 320 // page_size
    slots = rng.permutation(320)[:300].reshape(2, 150).astype(np.int64 if layout == "HND" else np.int32)
    slots[0, 3] = -1
    page = (page_size, heads) if layout == "NHD" else (heads, page_size)
    rows = [normal(rng, (2, 150, heads, dim), dtype) for dim in (k_dim, v_dim)]
    caches = [normal(rng, (pages, *page, dim), dtype) for dim in (k_dim, v_dim)]
    arguments = [backend.array(array) for array in (*rows, *caches, slots)]
    for at, cache in enumerate(kernrt.append_kv(*arguments, layout=layout)):
        np.testing.assert_array_equal(
            backend.float64(cache), reference.append(rows[at], caches[at], slots, layout)
        )
        assert (cache is arguments[2 + at]) == backend.updates_in_place


@pytest.mark.parametrize(("slots", "changed"), [([5, -1, -1, 20], [5, 20]), ([], [])])
def test_padding_and_no_tokens(backend, rng, slots, changed):
    k = backend.array(normal(rng, (len(slots), 2, 128), "bfloat16"))
    caches = sevens(backend, 4, 16, 2, 128), sevens(backend, 4, 16, 2, 128)
    for cache in kernrt.append_kv(k, k, *caches, backend.array(np.int32(slots))):
        assert np.flatnonzero((backend.float64(cache).reshape(64, -1) != 7).any(axis=1)).tolist() == changed


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_from_fused_qkv_into_one_buffer(backend, rng, shift):
    qkv, pages = normal(rng, (2, 3, 8, 32), "bfloat16"), normal(rng, (3, 2, 4, 2, 32), "bfloat16")
    slots = rng.permutation(12)[:6].reshape(2, 3)
    fused, cache = Padded(backend, qkv).view, Padded(backend, pages, shift)
    k, v = fused[:, :, 4:6], fused[:, :, 6:]
    kernrt.append_kv(k, v, cache.view[:, 0], cache.view[:, 1], Padded(backend, slots).view)
    for at, rows in enumerate((qkv[:, :, 4:6], qkv[:, :, 6:])):
        np.testing.assert_array_equal(
            cache.read()[:, at].astype(np.float64), reference.append(rows, pages[:, at], slots)
        )


@on(views=True)
def test_offsets_beyond_32_bits(backend):
    cache = huge_zeros(backend, (270_000, 32, 1, 512))
    pages = np.int32([131_072, 262_144])  # at 2^31 and 2^32 elements
    k, v = (backend.array(np.full((2, 1, 256), value, np.float16)) for value in (1, 2))
    kernrt.append_kv(k, v, cache[..., :256], cache[..., 256:], backend.array(32 * pages))
    for page in pages.tolist():
        assert backend.numpy(cache[page, 0, 0]).tolist() == [1] * 256 + [2] * 256
    assert not backend.numpy(cache[0]).any()


@pytest.mark.parametrize("bad", [-2, 8, 2**31 - 1])
def test_bad_slot(backend, bad):
    k, slots = backend.array(np.ones((2, 1, 8), DTYPES["bfloat16"])), backend.array(np.int32([3, bad]))
    caches = sevens(backend, 2, 4, 1, 8), sevens(backend, 2, 4, 1, 8)
    if backend.on_gpu:
        for cache in kernrt.append_kv(k, k, *caches, slots):
            assert backend.float64(cache).reshape(8, 8).mean(axis=1).tolist() == [7, 7, 7, 1, 7, 7, 7, 7]
    else:
        with backend.raises_for_bad_values(f"append_kv: slots holds {bad} for token 1, expected 0 to 7"):
            backend.numpy(kernrt.append_kv(k, k, *caches, slots)[0])
        assert (backend.float64(caches[0]) == 7).all()


def test_bad_arguments(backend):
    k, slots = sevens(backend, 3, 2, 8), backend.array(np.int32([0, 1, 2]))
    k_cache, v_cache = sevens(backend, 5, 4, 2, 8), sevens(backend, 5, 4, 2, 8)
    with pytest.raises(ValueError, match="layout is 'nhd', expected 'NHD' or 'HND'"):
        kernrt.append_kv(k, k, k_cache, v_cache, slots, layout="nhd")
    with pytest.raises(
        ValueError, match=r"k_cache has shape \[5, 4, 2, 8\], expected \[pages, heads, page_size"
    ):
        kernrt.append_kv(k, k, k_cache, v_cache, slots, layout="HND")
    with pytest.raises(ValueError, match=r"v_cache has shape \[4, 4, 2, 8\], expected .* \[5, 4, 2, 8\]"):
        kernrt.append_kv(k, k, k_cache, sevens(backend, 4, 4, 2, 8), slots)
    with pytest.raises(ValueError, match=r"v has shape \[3, 1, 8\], expected .* of k, \[3, 2\]"):
        kernrt.append_kv(k, sevens(backend, 3, 1, 8), k_cache, v_cache, slots)
    with pytest.raises(ValueError, match=r"slots has shape \[2\], expected the leading axes of k, \[3\]"):
        kernrt.append_kv(k, k, k_cache, v_cache, backend.array(np.int32([0, 1])))
    with pytest.raises(TypeError, match="k_cache has dtype float16, expected that of k, bfloat16"):
        kernrt.append_kv(k, k, backend.array(np.zeros((5, 4, 2, 8), np.float16)), v_cache, slots)
    with pytest.raises(ValueError, match="k_cache and v_cache are both written"):
        kernrt.append_kv(k, k, k_cache, k_cache, slots)


def stored(backend, rows, dtype, **scales):
    """The two caches of `dtype`, with a slot for each token, after `rows` are appended to both."""
    k, slots = backend.array(rows), backend.array(np.arange(len(rows), dtype=np.int32))
    caches = [backend.array(np.full((1, *rows.shape), 7, STORED_DTYPES[dtype])) for _ in range(2)]
    return [backend.numpy(cache)[0] for cache in kernrt.append_kv(k, k, *caches, slots, **scales)]


def assert_holds(cache, expected):
    """Equal down to the sign of zero, and NaN in the same places."""
    cache, numbers = cache.astype(np.float64), ~np.isnan(expected)
    np.testing.assert_array_equal(cache, expected)
    np.testing.assert_array_equal(np.signbit(cache[numbers]), np.signbit(expected[numbers]))


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(("k_dim", "v_dim"), [(192, 128), (72, 72), (12, 20), (5, 7)])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(dtype, cache_dtype) for dtype in DTYPES for cache_dtype in (*FP8_DTYPES, dtype)],
)
def test_scaled(backend, rng, dtype, cache_dtype, k_dim, v_dim, layout):
    slots = rng.permutation(40)[:34].reshape(2, 17).astype(np.int64 if layout == "HND" else np.int32)
    slots[1, 3] = -1
    page, target = (5, 3) if layout == "NHD" else (3, 5), STORED_DTYPES[cache_dtype]
    rows = [normal(rng, (2, 17, 3, dim), dtype) for dim in (k_dim, v_dim)]
    caches = [normal(rng, (8, *page, dim), dtype).astype(target) for dim in (k_dim, v_dim)]
    scales = np.float32([0.3, 2e-5, 70]), 0.011
    arguments = map(backend.array, (*rows, *caches, slots))
    results = kernrt.append_kv(*arguments, layout=layout, k_scale=backend.array(scales[0]), v_scale=scales[1])
    for result, values, cache, scale in zip(results, rows, caches, scales, strict=True):
        expected = reference.append(reference.quantise(values, scale, target), cache, slots, layout)
        assert_holds(backend.numpy(result), expected)


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
def test_every_fp8_code_and_tie(backend, cache_dtype, width):
    values = np.arange(128, dtype=np.uint8).view(FP8_DTYPES[cache_dtype]).astype(np.float32)
    values = values[np.isfinite(values)]
    codes, last = np.arange(len(values)), len(values) - 1
    ties = (values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2
    huge = np.float32([2 * values[-1], np.finfo(np.float32).max, np.inf, np.inf])
    rows = np.concatenate([values, np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), huge])
    expected = np.minimum(np.concatenate([codes, codes, codes + codes % 2, codes + 1, [last] * 4]), last)
    rows = np.concatenate([rows, -rows, np.float32([np.nan, -np.nan] * 4)])
    expected = np.concatenate([expected, expected | 0x80, [0x7F] * 8])
    for cache in stored(backend, rows.reshape(-1, 1, width), cache_dtype):
        np.testing.assert_array_equal(cache.view(np.uint8).ravel(), expected)


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_input(backend, dtype, cache_dtype):
    rows = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype]).reshape(-1, 1, 128)
    for cache, scale in zip(stored(backend, rows, cache_dtype, v_scale=0.37), (1, 0.37), strict=True):
        assert_holds(cache, reference.quantise(rows, scale, cache.dtype))


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
def test_the_division_is_a_true_one(backend, cache_dtype):
    """Each quotient is exactly a tie, which a product with the reciprocal can miss."""
    values = np.arange(121, dtype=np.uint8).view(FP8_DTYPES[cache_dtype]).astype(np.float32)
    scales = np.arange(3, 256, 2, dtype=np.float32)
    rows = ((values[:-1] + values[1:]) / 2 * scales[:, None])[None]
    expected = reference.quantise(rows, scales, FP8_DTYPES[cache_dtype])
    assert (reference.quantise(rows * (1 / scales[:, None]), 1, FP8_DTYPES[cache_dtype]) != expected).any()
    assert_holds(stored(backend, rows, cache_dtype, k_scale=backend.array(scales))[0], expected)


@pytest.mark.parametrize("cache_dtype", STORED_DTYPES)
def test_scales_of_zero_and_quotients_out_of_range(backend, cache_dtype):
    dtype = DTYPES.get(cache_dtype, np.float32)
    rows = np.tile(np.array([0, -3, 6e4, -6e4, np.inf, -np.inf, np.nan, 1], dtype), (1, 2, 1))
    scales = np.float32([0, 1e-37])
    k_cache, v_cache = stored(backend, rows, cache_dtype, k_scale=backend.array(scales), v_scale=0)
    assert_holds(v_cache, np.tile([0, 0, 0, 0, 0, 0, np.nan, 0], (1, 2, 1)))
    assert_holds(k_cache, reference.quantise(rows, scales, k_cache.dtype))


def test_a_scale_for_the_keys_leaves_the_values_a_copy(backend):
    rows = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 2, 64)
    k_cache, v_cache = stored(backend, rows, "float16", k_scale=3)
    assert_holds(k_cache, reference.quantise(rows, 3, np.float16))
    assert_same_bits(v_cache, rows)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_scale_of_one_element(backend, rng, shape):
    rows, scale = normal(rng, (4, 3, 16), "float16"), backend.array(np.full(shape, 0.3, np.float32))
    assert_same_bits(*stored(backend, rows, "float8_e4m3fn", k_scale=scale, v_scale=0.3))


@pytest.mark.sanitizer
@pytest.mark.parametrize("width", [128, 72, 5])
@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_fp8_inputs_are_copied(backend, dtype, width):
    rows = (np.arange(256 * 3 * width) % 256).astype(np.uint8).view(FP8_DTYPES[dtype]).reshape(256, 3, width)
    for cache in stored(backend, rows, dtype):
        assert_same_bits(cache, rows)


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 12), ("float32", 6)])
def test_a_copy_of_heads_that_start_on_8_bytes(backend, rng, dtype, width):
    rows = normal(rng, (9, 3, width), dtype)
    for cache in stored(backend, rows, dtype):
        assert_same_bits(cache, rows)


@on(views=True)
@pytest.mark.parametrize(("row_shift", "cache_shift"), [(0, 0), (4, 4), (1, 0), (0, 1)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_fp8_views_and_strided_scales(backend, rng, dtype, row_shift, cache_shift):
    rows, fp8 = normal(rng, (6, 2, 3, 72), dtype), FP8_DTYPES["float8_e4m3fn"]
    pages, slots = np.ones((3, 2, 4, 3, 72), fp8), rng.permutation(12)[:6]
    scales = np.float32([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]])
    fused, cache, table = (
        Padded(backend, rows, row_shift).view,
        Padded(backend, pages, cache_shift),
        backend.array(scales),
    )
    caches = cache.view[:, 0], cache.view[:, 1]
    kernrt.append_kv(
        fused[:, 0], fused[:, 1], *caches, backend.array(slots), k_scale=table[:, 0], v_scale=table[:, 1]
    )
    for at in range(2):
        expected = reference.append(reference.quantise(rows[:, at], scales[:, at], fp8), pages[:, at], slots)
        assert_holds(cache.read()[:, at], expected)


def test_no_tokens_for_an_fp8_cache(backend):
    k, slots = sevens(backend, 0, 2, 8), backend.array(np.int32([]))
    caches = [backend.array(np.full((2, 4, 2, 8), 7, FP8_DTYPES["float8_e5m2"])) for _ in range(2)]
    for cache in kernrt.append_kv(k, k, *caches, slots, k_scale=2):
        assert (backend.float64(cache) == 7).all()


@pytest.mark.parametrize("bad", [-1, np.inf, np.nan])
def test_bad_scale_in_an_array(backend, bad):
    rows, scales = np.ones((2, 3, 8), np.float16), backend.array(np.float32([1, bad, 0.5]))
    if backend.on_gpu:
        k_cache, v_cache = stored(backend, rows, "float8_e4m3fn", v_scale=scales)
        assert_holds(k_cache, np.ones(rows.shape))
        assert_holds(v_cache, np.ones(rows.shape) * [[1], [np.nan], [2]])
    else:
        with backend.raises_for_bad_values(f"append_kv: v_scales holds {bad} for head 1, expected a finite"):
            stored(backend, rows, "float8_e4m3fn", v_scale=scales)


def test_bad_scales_and_fp8_dtypes(backend):
    rows = np.ones((2, 3, 8), np.float16)
    e4m3, e5m2 = (rows.astype(dtype) for dtype in FP8_DTYPES.values())
    for scale, error, message in [
        (-1, ValueError, "k_scale is -1, expected a finite number, 0 or more"),
        (1e39, ValueError, r"k_scale is 1e\+39, expected a finite number"),
        ("1", TypeError, "k_scale has type str, expected a number"),
        (backend.array(np.ones(2, np.float32)), ValueError, r"k_scales has shape \[2\], .* head, \[3\]"),
        (backend.array(np.ones(3, np.float16)), TypeError, "k_scales has dtype float16, expected float32"),
    ]:
        with pytest.raises(error, match=f"append_kv: {message}"):
            stored(backend, rows, "float8_e4m3fn", k_scale=scale)
    for scale in (2, backend.array(np.ones(1, np.float32))):
        with pytest.raises(
            ValueError, match="v_scale is given and k has dtype float8_e5m2, expected no scale"
        ):
            stored(backend, e5m2, "float8_e5m2", v_scale=scale)
    for dtype in ("float8_e5m2", "float16"):
        with pytest.raises(TypeError, match=f"k_cache has dtype {dtype}, expected that of k, float8_e4m3fn$"):
            stored(backend, e4m3, dtype)
    with pytest.raises(
        TypeError, match="v_cache has dtype float8_e5m2, expected that of k_cache, float8_e4m3fn"
    ):
        kernrt.append_kv(*map(backend.array, (rows, rows, e4m3[None], e5m2[None], np.int32([0, 1]))))
