import numpy as np
import pytest
from row_checks import Padded, huge_zeros

import kernrt
from backends import DTYPES, normal, on
from reference import cache as reference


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
