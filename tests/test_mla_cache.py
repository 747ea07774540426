"""append_mla, and caches too large for 32-bit offsets."""

import numpy as np
import pytest

import kernrt
from attention_batches import E4M3, E5M2, STORAGE
from attention_paths import each_kernel
from backends import normal, on
from mla_batches import LatentBatch, parts
from reference import cache as reference
from row_checks import Padded, huge_zeros


def appended(rows, cache, slots, scale=1.0):
    stored = reference.quantise(rows[..., None, :], scale, cache.dtype)
    return reference.append(stored, cache[:, :, None], slots)[:, :, 0]


def append(backend, rows, cache, slots, paired=False, kv_scale=None):
    """The cache afterwards, in one float64 array."""
    given = tuple(map(backend.array, parts(cache))) if paired else backend.array(cache)
    scale = backend.array(kv_scale) if isinstance(kv_scale, np.ndarray) else kv_scale
    result = kernrt.append_mla(*map(backend.array, parts(rows)), given, backend.array(slots), kv_scale=scale)
    assert isinstance(result, tuple) == paired
    results, arrays = (result, given) if paired else ([result], [given])
    assert all((a is b) == backend.updates_in_place for a, b in zip(results, arrays, strict=True))
    return np.concatenate(list(map(backend.float64, results)), -1)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "kv_scale", "page_size"),
    [
        ("bfloat16", "bfloat16", None, 16),
        ("float32", "float32", None, 1),
        ("float16", "float16", 0.3, 5),
        ("bfloat16", E4M3, 0.004, 16),  # many saturate
        ("float16", E5M2, np.float32([0.7]), 40),
        (E4M3, E4M3, None, 8),
    ],
    ids=str,
)
def test_append_mla(backend, rng, paired, dtype, cache_dtype, kv_scale, page_size):
    rows = normal(rng, (2, 30, 576), "float32").astype(STORAGE[dtype])
    cache = normal(rng, (80 // page_size, page_size, 576), "float32").astype(STORAGE[cache_dtype])
    slots = rng.permutation(80)[:60].reshape(2, 30).astype(np.int64 if paired else np.int32)
    slots[0, 3] = -1
    expected = appended(rows, cache, slots, 1.0 if kv_scale is None else kv_scale)
    np.testing.assert_array_equal(append(backend, rows, cache, slots, paired, kv_scale), expected)


def test_padding_and_no_tokens(backend):
    cache, rows = np.full((4, 16, 576), 7, np.float16), np.ones((4, 576), np.float16)
    changed = (append(backend, rows, cache, np.int32([5, -1, -1, 20])) != 7).reshape(64, 576)
    assert np.flatnonzero(changed.any(1)).tolist() == np.flatnonzero(changed.all(1)).tolist() == [5, 20]
    assert (append(backend, rows[:0], cache, np.int32([])) == 7).all()


@on(views=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("paired", [False, True])
def test_from_one_projection_into_a_view(backend, rng, shift, paired):
    rows, pages = normal(rng, (6, 576), "bfloat16"), normal(rng, (3, 4, 576), "bfloat16")
    slots, cache = rng.permutation(12)[:6], Padded(backend, pages, shift)
    target = parts(cache.view) if paired else cache.view
    kernrt.append_mla(*parts(Padded(backend, rows).view), target, Padded(backend, slots).view)
    np.testing.assert_array_equal(cache.read().astype(np.float64), appended(rows, pages, slots))


@each_kernel
def test_offsets_beyond_32_bits(kernels):
    """Pages at 2^31 and 2^32 elements of an 8.8 GB cache, of which no others are touched."""
    backend, batch = kernels.backend, LatentBatch([32, 32], page_size=32, dtype="float16")
    latents, rotary = huge_zeros(backend, (270_000, 32, 512)), huge_zeros(backend, (270_000, 32, 64))
    pages = np.int32([[131_072], [262_144]])
    rows, slots = np.stack(batch.keys)[:, :, 0], 32 * pages + np.arange(32, dtype=np.int32)
    cache = kernrt.append_mla(*map(backend.array, parts(rows)), (latents, rotary), backend.array(slots))
    assert not backend.numpy(latents[0]).any()
    np.testing.assert_array_equal(backend.numpy(latents[262_144]), parts(rows[1])[0])
    out = kernels.plan(batch).run(*map(backend.array, parts(batch.q)), cache, backend.array(pages))
    batch.check(backend, backend.float64(out))


@pytest.mark.parametrize("bad", [-2, 8, 2**31 - 1])
def test_bad_slot(backend, bad):
    arrays = np.ones((2, 576), np.float16), np.full((2, 4, 576), 7, np.float16), np.int32([3, bad])
    if backend.on_gpu:
        assert append(backend, *arrays).reshape(8, 576).mean(1).tolist() == [7, 7, 7, 1, 7, 7, 7, 7]
    else:
        with backend.raises_for_bad_values(f"append_mla: slots holds {bad} for token 1, expected 0 to 7"):
            append(backend, *arrays)


def test_bad_arguments(backend):
    def zeros(*shape, dtype="float16"):
        return backend.array(np.zeros(shape, STORAGE[dtype]))

    good = {"latent": zeros(3, 512), "k_pe": zeros(3, 64), "cache": zeros(2, 4, 576)}
    good["slots"] = backend.array(np.int32([0, 1, 2]))
    fp8 = {name: zeros(*good[name].shape, dtype=E4M3) for name in ("latent", "k_pe", "cache")}
    for changes, error, message in [
        ({"latent": zeros(3, 576)}, ValueError, r"latent has shape \[3, 576\], expected \[..., 512\]"),
        ({"k_pe": zeros(3, 32)}, ValueError, r"k_pe has shape \[3, 32\], expected \[..., 64\]"),
        ({"k_pe": zeros(3, 1, 64)}, ValueError, r"k_pe has shape \[3, 1, 64\], expected .* latent, \[3\]"),
        ({"k_pe": zeros(3, 64, dtype="float32")}, TypeError, "k_pe has dtype float32"),
        ({"cache": zeros(2, 4, 512)}, ValueError, r"cache has shape \[2, 4, 512\], expected .*576"),
        (
            {"cache": zeros(2, 4, 576, dtype="bfloat16")},
            TypeError,
            "cache has dtype bfloat16, expected that of",
        ),
        ({"cache": (zeros(2, 4, 512), zeros(2, 8, 64))}, ValueError, r"pe_cache has shape \[2, 8, 64\]"),
        ({"cache": (zeros(2, 4, 512), zeros(2, 4, 64, dtype=E4M3))}, TypeError, "pe_cache has dtype"),
        ({"cache": ()}, TypeError, r"cache is \(\), expected an array or a pair"),
        ({"slots": good["slots"][:2]}, ValueError, r"slots has shape \[2\]"),
        ({"slots": zeros(3)}, TypeError, "slots has dtype float16"),
        ({"kv_scale": -1.0}, ValueError, "kv_scale is -1"),
        ({"kv_scale": zeros(3, dtype="float32")}, ValueError, r"kv_scales has shape \[3\]"),
        (fp8 | {"kv_scale": 2.0}, ValueError, "kv_scale is given and latent has dtype float8_e4m3fn"),
    ]:
        with pytest.raises(error, match=f"^append_mla: {message}"):
            kernrt.append_mla(**good | changes)
    assert not backend.numpy(kernrt.append_mla(**good)).any()
