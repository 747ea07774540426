import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import rope as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits


def assert_rotated(actual, x, positions, rotations, dtype, interleave=False):
    # An fp32 angle of up to pi costs 7 units, its cosine 2 and the products 2, for each channel of a pair.
    error = 2 * 11 * UNIT * np.abs(x.astype(np.float64)).max(axis=-1, keepdims=True)
    assert_rounded(actual, reference.rope(x, positions, rotations, interleave), dtype, error)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(
    ("dtype", "q_heads", "k_heads", "dim", "options"),
    [
        ("bfloat16", 32, 8, 128, {"theta": 5e5}),
        ("float16", 71, 1, 192, {"rotary_dim": 96}),  # several CTAs a token
        ("float32", 1, 1, 256, {}),  # more angles than packs
        ("bfloat16", 3, 2, 21, {"rotary_dim": 10}),
    ],
)
def test_rope(backend, rng, dtype, q_heads, k_heads, dim, options, interleave):
    positions = np.array([[0, 1, -1], [4097, 1_000_000, 999_983]], np.int64 if interleave else np.int32)
    arrays = normal(rng, (2, 3, q_heads, dim), dtype), normal(rng, (2, 3, k_heads, dim), dtype)
    inputs = [backend.array(array) for array in arrays]
    outputs = kernrt.rope(*inputs, backend.array(positions), interleave=interleave, **options)
    rotary_dim = options.get("rotary_dim", dim)
    rotations = reference.cos_sin(positions, rotary_dim, options.get("theta", 1e4))
    for x, given, returned in zip(arrays, inputs, outputs, strict=True):
        out = backend.numpy(returned)
        assert_rotated(out, x, positions, rotations, dtype, interleave)
        assert_same_bits(out[0, 2], x[0, 2])
        assert_same_bits(out[..., rotary_dim:], x[..., rotary_dim:])
        assert (returned is given) == backend.updates_in_place


@pytest.mark.parametrize(
    "options",
    [
        {"rope_scale": 3.0},
        {"theta": 5e5, "rope_scale": 8.0, "original_context": 8192},
        {"rope_scale": 0.3, "original_context": 100, "low_freq_factor": 0.0, "high_freq_factor": 2.5},
    ],
)
def test_scaling(backend, rng, options):
    q, positions = normal(rng, (5, 2, 160), "float32"), np.int32([0, 1, 8191, 999_983, 1_000_000])
    out, _ = kernrt.rope(backend.array(q), None, backend.array(positions), rotary_dim=128, **options)
    assert_rotated(backend.numpy(out), q, positions, reference.cos_sin(positions, 128, **options), "float32")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, {"rope_scale": 4.0}),
        (
            {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "original_max_position_embeddings": 8192,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
            {"theta": 5e5, "rope_scale": 8.0, "original_context": 8192},
        ),
    ],
    ids=["linear", "llama3"],
)
def test_scaling_agrees_with_transformers(backend, rng, theirs, ours):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(head_dim=128, max_position_embeddings=131_072, rope_parameters=dict(theirs))
    embedding = llama.LlamaRotaryEmbedding(config)
    q, positions = normal(rng, (4, 2, 128), "float32"), np.int32([1, 70, 5000, 131_071])
    heads = torch.from_numpy(q)[None]
    cos, sin = embedding(heads, torch.from_numpy(positions)[None])
    expected = llama.apply_rotary_pos_emb(heads, heads, cos, sin, unsqueeze_dim=2)[0][0].numpy()
    out = backend.numpy(kernrt.rope(backend.array(q), None, backend.array(positions), **ours)[0])
    # Their frequencies and angles are fp32, so their error grows with the angle. Llama's blend magnifies it.
    angles = np.tile(positions[:, None, None] * embedding.inv_freq.numpy(), 2)
    np.testing.assert_array_less(np.abs(out - expected) / (1 + angles), 32 * UNIT * np.abs(q).max())


@pytest.mark.parametrize("table_dtype", DTYPES)
def test_table_and_no_k(backend, rng, table_dtype):
    q, positions = normal(rng, (4, 2, 64), "float32"), np.int32([9, 0, -1, 3])
    table = rng.uniform(-1, 1, (10, 32)).astype(DTYPES[table_dtype])
    out, k = kernrt.rope(backend.array(q), None, backend.array(positions), cos_sin=backend.array(table))
    assert k is None
    assert_rotated(backend.numpy(out), q, positions, table[positions], "float32")


@on(views=True)
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("shift", [0, 1])
def test_slices_of_fused_qkv(backend, rng, shift, interleave):
    qkv, positions = normal(rng, (2, 3, 8, 64), "float16"), rng.integers(0, 50, (2, 3))
    table = reference.cos_sin(np.arange(50), 64).astype(np.float32)
    q, k, dense_positions, dense_table = map(backend.array, (qkv[:, :, :4], qkv[:, :, 4:6], positions, table))
    kernrt.rope(q, k, dense_positions, cos_sin=dense_table, interleave=interleave)

    fused = Padded(backend, qkv, shift)
    views = fused.view[:, :, :4], fused.view[:, :, 4:6], Padded(backend, positions).view
    kernrt.rope(*views, cos_sin=Padded(backend, table, shift).view, interleave=interleave)
    assert_same_bits(
        fused.read(), np.concatenate([backend.numpy(q), backend.numpy(k), qkv[:, :, 6:]], axis=2)
    )


def test_many_tokens_and_batch_invariance(backend, rng):
    q, positions = normal(rng, (70_001, 1, 8), "float32"), np.arange(70_001, dtype=np.int32)
    together = backend.numpy(kernrt.rope(backend.array(q), None, backend.array(positions))[0])
    assert_rotated(together, q, positions, reference.cos_sin(positions, 8), "float32")
    alone = kernrt.rope(backend.array(q[-1]), None, backend.array(positions[-1]))[0]
    assert_same_bits(backend.numpy(alone), together[-1])


def test_no_tokens(backend, rng):
    q, k = (backend.array(normal(rng, (0, 2, 64), "bfloat16")) for _ in range(2))
    assert backend.numpy(kernrt.rope(q, k, backend.array(np.int32([])))[1]).shape == (0, 2, 64)


@pytest.mark.parametrize(("bad", "expected"), [(-2, "0 or more"), (4, "less than the 4 rows of cos_sin")])
def test_bad_position(backend, bad, expected):
    q = backend.array(np.ones((3, 1, 8), np.float32))
    positions, table = backend.array(np.int32([1, bad, 3])), backend.array(np.ones((4, 8), np.float32))
    if backend.on_gpu:
        out = backend.numpy(kernrt.rope(q, None, positions, cos_sin=table)[0])
        assert np.isnan(out[1]).all()
        assert (out[::2] == [0, 0, 0, 0, 2, 2, 2, 2]).all()
    else:
        with backend.raises_for_bad_values(f"rope: positions holds {bad} for token 1, expected {expected}"):
            backend.numpy(kernrt.rope(q, None, positions, cos_sin=table)[0])
        assert (backend.numpy(q) == 1).all()


def test_bad_arguments(backend):
    def ones(*shape, dtype=np.float32):
        return backend.array(np.ones(shape, dtype))

    q, positions = ones(3, 2, 8), ones(3, dtype=np.int32)
    with pytest.raises(ValueError, match=r"theta is 10000\.0 and cos_sin is given"):
        kernrt.rope(q, None, positions, theta=1e4, cos_sin=ones(4, 8))
    with pytest.raises(ValueError, match="theta is 0, expected"):
        kernrt.rope(q, None, positions, theta=0.0)
    for rotary_dim in (0, 3, 10):
        with pytest.raises(
            ValueError, match=f"rotary_dim is {rotary_dim}, expected an even number from 2 to 8"
        ):
            kernrt.rope(q, None, positions, rotary_dim=rotary_dim)
    with pytest.raises(ValueError, match=r"cos_sin has shape \[4, 8\], expected .* \[any, 4\]"):
        kernrt.rope(q, None, positions, rotary_dim=4, cos_sin=ones(4, 8))
    with pytest.raises(ValueError, match="the width of cos_sin, is 16"):
        kernrt.rope(q, None, positions, cos_sin=ones(4, 16))
    with pytest.raises(ValueError, match=r"q has shape \[8\], expected \[\.\.\., heads, dim\]"):
        kernrt.rope(ones(8), None, positions)
    with pytest.raises(ValueError, match=r"k has shape \[2, 2, 8\], expected .* leading axes of q, \[3\]"):
        kernrt.rope(q, ones(2, 2, 8), positions)
    with pytest.raises(ValueError, match=r"k has shape \[3, 2, 4\], expected the head size of q, 8"):
        kernrt.rope(q, ones(3, 2, 4), positions)
    with pytest.raises(ValueError, match=r"positions has shape \[4\], expected the leading axes of q, \[3\]"):
        kernrt.rope(q, None, ones(4, dtype=np.int32))
    with pytest.raises(TypeError, match="positions has dtype float32, expected int32 or int64"):
        kernrt.rope(q, None, ones(3))


def test_bad_scaling(backend):
    q, positions = backend.array(np.ones((1, 1, 8), np.float32)), backend.array(np.int32([0]))
    table = backend.array(np.ones((4, 8), np.float32))
    for options, message in [
        ({"rope_scale": 0}, "rope_scale is 0, expected a finite number above 0"),
        ({"rope_scale": np.nan}, "rope_scale is nan, expected"),
        ({"rope_scale": 2, "cos_sin": table}, "rope_scale is 2 and cos_sin is given"),
        ({"original_context": 8, "cos_sin": table}, "original_context is 8 and cos_sin is given"),
        ({"original_context": 0}, "original_context is 0, expected 1 or more"),
        ({"low_freq_factor": 2}, "low_freq_factor is 2 and .*, expected original_context with them"),
        ({"original_context": 8, "high_freq_factor": 1}, ".* 0 <= low_freq_factor < high_freq_factor"),
    ]:
        with pytest.raises(ValueError, match=f"rope: {message}"):
            kernrt.rope(q, None, positions, **options)
