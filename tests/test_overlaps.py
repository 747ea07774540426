"""Written arrays that share memory, with themselves or with others."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kernrt


def random_view(rng, buffer, shape):
    """With any strides, and the places of its elements."""
    strides = rng.integers(-12, 13, len(shape))
    places = rng.integers(100, 140) + np.tensordot(strides, np.indices(shape), 1)
    return as_strided(buffer[places.flat[0] :], shape, strides * buffer.itemsize), places


def test_views_are_refused_exactly_if_they_share_an_element(rng):
    buffer, refused = np.zeros(256, np.float32), 0
    for _ in range(2000):
        shape = tuple(rng.integers(2, 4, 3))
        (lse_a, read), (lse, written) = random_view(rng, buffer, shape), random_view(rng, buffer, shape)
        x, lse_b = np.ones((*shape, 1), np.float32), np.zeros(shape, np.float32)
        if np.unique(written).size < written.size or np.isin(written, read).any():
            refused += 1
            with pytest.raises(ValueError, match="lse is written, and"):
                kernrt.merge_states(x, lse_a, x, lse_b, lse=lse)
        else:
            kernrt.merge_states(x, lse_a, x, lse_b, lse=lse)
    assert 200 < refused < 1800


def test_large_slices_of_one_buffer():
    rows = np.ones((5000, 3, 3, 8), np.float32)
    weight = np.ones(8, np.float32)
    kernrt.rmsnorm(rows[:, :2, 0], weight, eps=0, out=rows[::-1, 1:, 1])
    np.testing.assert_array_equal(rows, 1)
    with pytest.raises(ValueError, match="out is written, and overlaps x"):
        kernrt.rmsnorm(rows[:, :2, 0], weight, out=rows[::-1, 1:, 0])


def test_the_log_sum_exp_may_not_replace_the_page_table():
    """Later rows would take it for page ids, which had been checked."""
    attn = kernrt.Attention(num_qo_heads=2, num_kv_heads=1, head_dim=8, dtype="float32")
    q, cache = np.ones((3, 2, 8), np.float32), np.ones((1, 4, 1, 8), np.float32)
    table = np.zeros((3, 2), np.int32)
    with pytest.raises(ValueError, match="lse is written, and overlaps page_table"):
        attn.plan(np.full(3, 8)).run(q, cache, cache, table, lse=table.view(np.float32))


def test_a_draw_may_not_replace_the_logits():
    logits = np.zeros((4, 4), np.float32)
    with pytest.raises(ValueError, match="logprobs is written, and overlaps logits"):
        kernrt.sample(logits, seed=0, indices=np.zeros((4, 4), np.int32), logprobs=logits)


def test_a_cache_may_not_be_what_is_appended_to_it():
    slots = np.array([[1, 0]])
    k, v, v_cache = np.ones((3, 1, 2, 1, 8), np.float32)
    with pytest.raises(ValueError, match="k_cache is written, and overlaps k"):
        kernrt.append_kv(k, v, k, v_cache, slots)
    latent, k_pe, pe_cache = (np.ones((1, 2, width), np.float32) for width in (512, 64, 64))
    with pytest.raises(ValueError, match="cache is written, and overlaps latent"):
        kernrt.append_mla(latent, k_pe, (latent, pe_cache), slots)


def test_heads_may_not_be_their_table_of_angles():
    q, k, v = np.ones((3, 2, 8), np.float32)
    caches, zero = np.ones((2, 1, 1, 2, 8), np.float32), np.array(0)
    with pytest.raises(ValueError, match="q is written, and overlaps cos_sin"):
        kernrt.rope(q, None, zero, cos_sin=q)
    with pytest.raises(ValueError, match="q is written, and overlaps cos_sin"):
        kernrt.rope_and_append(q, k, v, zero, *caches, zero, cos_sin=q)


def test_a_residual_may_not_be_the_weight():
    """It is written before the weight is read."""
    x, weight = np.ones((2, 8), np.float32)
    with pytest.raises(ValueError, match="residual is written, and overlaps weight"):
        kernrt.add_rmsnorm(x, weight, weight)
    with pytest.raises(ValueError, match="residual is written, and overlaps weight"):
        kernrt.add_rmsnorm_and_quantize(x, weight, weight, "int8")
