import re
from typing import NamedTuple

import numpy as np
import pytest

import kernrt
import native_programs
from backends import DTYPES, FP8_DTYPES, ROUNDING, normal, on
from reference import cache, norm, rope
from reference import qkv as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits, huge_zeros

STORED_DTYPES = DTYPES | FP8_DTYPES
LLAMA3 = {"theta": 5e5, "rope_scale": 8.0, "original_context": 8192}
PAGE_SIZE = 5


class Inputs(NamedTuple):
    q: object
    k: object
    v: object
    positions: object
    k_cache: object
    v_cache: object
    slots: object

    def on(self, backend):
        return Inputs(*(None if array is None else backend.array(array) for array in self))

    def whole(self):
        return self._replace(q=np.concatenate([self.q, self.k, self.v], axis=-2), k=None, v=None)

    def tokens(self, chosen):
        names = "q", "k", "v", "positions", "slots"
        return self._replace(**{name: getattr(self, name)[chosen] for name in names})


def make_inputs(rng, tokens, heads=(5, 3), dims=(128, 128), dtype="bfloat16", cache_dtype=None, layout="NHD"):
    """The caches hold 7, and each token has a slot of its own."""
    (q_heads, kv_heads), pages = heads, tokens // PAGE_SIZE + 2
    page = (PAGE_SIZE, kv_heads) if layout == "NHD" else (kv_heads, PAGE_SIZE)
    caches = [np.full((pages, *page, dim), 7, STORED_DTYPES[cache_dtype or dtype]) for dim in dims]
    return Inputs(
        normal(rng, (tokens, q_heads, dims[0]), dtype),
        *(normal(rng, (tokens, kv_heads, dim), dtype) for dim in dims),
        rng.integers(0, 1_000_001, tokens, np.int64 if layout == "HND" else np.int32),
        *caches,
        rng.permutation(pages * PAGE_SIZE)[:tokens].astype(np.int32 if layout == "HND" else np.int64),
    )


def weights_for(rng, dim, dtype="bfloat16"):
    return {"q_weight": normal(rng, dim, dtype), "k_weight": normal(rng, dim, dtype)}


def moved(backend, options):
    return {
        name: backend.array(each) if isinstance(each, np.ndarray) else each for name, each in options.items()
    }


def fused(backend, inputs, **options):
    results = kernrt.rope_and_append(*inputs.on(backend), **moved(backend, options))
    return [backend.numpy(array) for array in results]


def in_parts(backend, inputs, rope_options, **cache_options):
    q, k, v, positions, *rest = inputs.on(backend)
    q, k = kernrt.rope(q, k, positions, **moved(backend, rope_options))
    caches = kernrt.append_kv(k, v, *rest, **moved(backend, cache_options))
    return [backend.numpy(array) for array in (q, *caches)]


def assert_all_same(results, expected):
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)


def rows_in(paged, slots):
    return paged.reshape(-1, *paged.shape[2:])[slots]


def norm_error(expected):
    # Up to 32 additions in a row, halved by the root, and then the root itself and four operations.
    return 24 * UNIT * np.abs(expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("tokens", [3, 200])  # on a GPU, a thread of the larger batch has several heads
@pytest.mark.parametrize(
    ("dtype", "dims", "rotary_dim"),
    [
        ("bfloat16", (128, 128), 128),
        ("float16", (72, 72), 72),
        ("bfloat16", (192, 128), 64),
        ("float32", (512, 512), 512),
        ("float16", (21, 50), 10),
    ],
)
def test_against_float64(backend, rng, dtype, dims, rotary_dim, tokens, interleave):
    inputs, weights = make_inputs(rng, tokens, (37, 3), dims, dtype), weights_for(rng, dims[0], dtype)
    inputs.positions[1] = inputs.slots[2] = -1
    norm_options = {"eps": 0.01, "weight_offset": 1.0}
    q, k_cache, v_cache = fused(
        backend, inputs, **weights, **norm_options, **LLAMA3, rotary_dim=rotary_dim, interleave=interleave
    )
    rotations, stored = rope.cos_sin(inputs.positions, rotary_dim, **LLAMA3), inputs.slots != -1
    for actual, x, weight, rows in [
        (q, inputs.q, weights["q_weight"], slice(None)),
        (rows_in(k_cache, inputs.slots), inputs.k, weights["k_weight"], stored),
    ]:
        expected = reference.rotated_heads(x, weight, inputs.positions, rotations, interleave, **norm_options)
        largest = np.abs(norm.rmsnorm(x, weight, **norm_options)).max(axis=-1, keepdims=True)
        # Each channel of a pair brings the norm's error, its rounding, and the rotation's 11 units.
        error = 2 * (norm_error(largest) + (ROUNDING[dtype] + 11 * UNIT) * largest)
        assert_rounded(actual[rows], expected[rows], dtype, error[rows])
    np.testing.assert_array_equal(
        v_cache.astype(np.float64), cache.append(inputs.v, inputs.v_cache, inputs.slots)
    )
    assert (np.delete(rows_in(k_cache, slice(None)), inputs.slots[stored], axis=0) == 7).all()


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_head_size_is_a_norm_and_then_the_bits_of_the_parts(backend, rng, dtype, interleave):
    # JAX compiles for each shape.
    dims = [72, 256] if backend.framework == "jax" else [*range(8, 257, 8), 512, 1024, 2, 50, 1022]
    options = {"interleave": interleave}
    for dim in dims:
        inputs, weights = make_inputs(rng, 2, dims=(dim, dim), dtype=dtype), weights_for(rng, dim, dtype)
        q, k_cache, _ = fused(backend, inputs._replace(positions=np.int32([-1, -1])), **weights, **options)
        normalised = inputs._replace(q=q, k=rows_in(k_cache, inputs.slots))
        for actual, x, weight in zip(normalised[:2], inputs[:2], weights.values(), strict=True):
            expected = norm.rmsnorm(x, weight)
            assert_rounded(actual, expected, dtype, norm_error(expected))
        assert_all_same(fused(backend, inputs, **weights, **options), in_parts(backend, normalised, options))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("layout", "tokens"), [("NHD", 7), ("HND", 300)])
@pytest.mark.parametrize("dim", [128, 72, 6])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        ("bfloat16", "float8_e4m3fn"),
        ("float16", "float8_e5m2"),
        ("float32", "float8_e4m3fn"),
        ("float16", "float16"),
        ("float32", "float32"),
    ],
)
def test_scaled_caches_get_the_bits_of_the_parts(backend, rng, dtype, cache_dtype, dim, layout, tokens):
    inputs = make_inputs(rng, tokens, (30, 5), (dim, dim), dtype, cache_dtype, layout)
    inputs.slots[3] = -1
    options = {"layout": layout, "k_scale": np.float32([0.3, 2e-5, 70, 0, 1e-30]), "v_scale": 0.011}
    expected = in_parts(backend, inputs, LLAMA3, **options)
    assert_all_same(fused(backend, inputs, **LLAMA3, **options), expected)
    assert_all_same(fused(backend, inputs.whole(), **LLAMA3, **options), expected)


@pytest.mark.parametrize("cache_dtype", [*FP8_DTYPES, "bfloat16"])
@pytest.mark.parametrize("v_scale", [None, 0.37, 3.0])
def test_every_16_bit_value(backend, rng, cache_dtype, v_scale):
    values = np.arange(2**16, dtype=np.uint16).view(DTYPES["bfloat16"]).reshape(-1, 2, 128)
    inputs = make_inputs(rng, len(values), (1, 2), cache_dtype=cache_dtype)._replace(v=values)
    assert_all_same(fused(backend, inputs, v_scale=v_scale), in_parts(backend, inputs, {}, v_scale=v_scale))


@pytest.mark.parametrize("normalised", ["q", "k"])
def test_one_weight_and_a_table(backend, rng, normalised):
    inputs = make_inputs(rng, 4, dims=(64, 64))._replace(positions=np.int32([9, 0, -1, 3]))
    table, weights = {"cos_sin": normal(rng, (10, 32), "float16")}, weights_for(rng, 64)
    both, neither = fused(backend, inputs, **weights, **table), in_parts(backend, inputs, table)
    name = f"{normalised}_weight"
    expected = [both[0], *neither[1:]] if normalised == "q" else [neither[0], *both[1:]]
    assert_all_same(fused(backend, inputs, **{name: weights[name]}, **table), expected)


def test_what_is_written_and_returned(backend, rng):
    inputs = make_inputs(rng, 4)
    given = inputs.on(backend)
    results = kernrt.rope_and_append(*given)
    for result, array in zip(results, (given.q, given.k_cache, given.v_cache), strict=True):
        assert (result is array) == backend.updates_in_place
    assert_same_bits(backend.numpy(given.k), inputs.k)

    whole, out = inputs.whole().on(backend), backend.array(np.full_like(inputs.q, np.nan))
    q = kernrt.rope_and_append(*whole, out=out)[0]
    assert (q is out) == backend.updates_in_place
    assert_same_bits(backend.numpy(q), backend.numpy(results[0]))
    assert_same_bits(backend.numpy(whole.q), inputs.whole().q)


@pytest.mark.sanitizer
@on(views=True)
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("shifts", [(0, 0, 0), (4, 4, 4), (1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=str)
def test_strides_and_alignment_change_no_bit(backend, rng, shifts, cache_dtype):
    inputs, weights = make_inputs(rng, 6, dims=(96, 96), cache_dtype=cache_dtype), weights_for(rng, 96)
    expected = fused(backend, inputs, **weights, rotary_dim=64)
    row_shift, cache_shift, weight_shift = shifts
    qkv = inputs.whole().q.reshape(2, 3, 11, 96)
    positions, slots = (Padded(backend, each.reshape(2, 3)).view for each in (inputs.positions, inputs.slots))
    options = {name: Padded(backend, weight, weight_shift).view for name, weight in weights.items()}
    for is_whole in (False, True):
        rows = Padded(backend, qkv, row_shift)
        out = Padded(backend, qkv[:, :, :5], cache_shift) if is_whole else rows
        pages = Padded(backend, np.stack([inputs.k_cache, inputs.v_cache], axis=1), cache_shift)
        views = rows.view[:, :, :5], rows.view[:, :, 5:8], rows.view[:, :, 8:]
        kernrt.rope_and_append(
            *((rows.view, None, None) if is_whole else views),
            *(positions, pages.view[:, 0], pages.view[:, 1], slots),
            **options,
            rotary_dim=64,
            out=out.view if is_whole else None,
        )
        assert_all_same([out.read()[:, :, :5].reshape(6, 5, 96), *pages.read().swapaxes(0, 1)], expected)
        assert_same_bits(rows.read()[:, :, 5:], qkv[:, :, 5:])


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float16", 72), ("float32", 512)])
@pytest.mark.parametrize("cache_dtype", [None, "float8_e4m3fn"])
def test_the_same_bits_at_batch_1_and_256(backend, rng, dtype, dim, cache_dtype):
    inputs = make_inputs(rng, 256, (32, 8), (dim, dim), dtype, cache_dtype)
    options = weights_for(rng, dim, dtype) | {"k_scale": 0.3}
    together = fused(backend, inputs, **options)
    for token in (0, 255):
        alone, slot = fused(backend, inputs.tokens(token), **options), inputs.slots[token]
        assert_same_bits(alone[0], together[0][token])
        assert_all_same(*([rows_in(paged, slot) for paged in each[1:]] for each in (alone, together)))


def test_more_tokens_than_a_grid_has_rows(backend, rng):
    inputs = make_inputs(rng, 70_001, (1, 1), (8, 8), "float32")
    assert_all_same(fused(backend, inputs), in_parts(backend, inputs, {}))


@pytest.mark.parametrize(("tokens", "heads"), [(0, (4, 2)), (2, (0, 2)), (2, (4, 0))])
def test_no_tokens_or_no_heads(backend, rng, tokens, heads):
    inputs = make_inputs(rng, tokens, heads)
    for form in (inputs, inputs.whole()):
        assert_all_same(fused(backend, form), in_parts(backend, inputs, {}))


@on(views=True)
def test_offsets_beyond_32_bits(backend):
    paged = huge_zeros(backend, (270_000, 32, 1, 512))
    pages = np.int32([131_072, 262_144])  # at 2^31 and 2^32 elements
    qkv = backend.array(np.tile(np.float16([[3], [1], [2]]), (2, 1, 256)))
    positions, slots = backend.array(np.int32([0, 0])), backend.array(32 * pages)
    kernrt.rope_and_append(qkv, None, None, positions, paged[..., :256], paged[..., 256:], slots)
    for page in pages.tolist():
        assert backend.numpy(paged[page, 0, 0]).tolist() == [1] * 256 + [2] * 256
    assert not backend.numpy(paged[0]).any()


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("positions", -2),
        ("positions", 4),
        ("slots", -2),
        ("slots", 10),
        ("slots", 2**31 - 1),
        ("v_scales", -1),
    ],
)
def test_bad_values(backend, rng, name, bad):
    inputs = make_inputs(rng, 3, dims=(32, 32))._replace(positions=np.int32([0, 1, 3]))
    table, scales = {"cos_sin": normal(rng, (4, 16), "float32")}, np.ones(3, np.float32)
    (scales if name == "v_scales" else getattr(inputs, name))[1] = bad
    if backend.on_gpu:
        results = fused(backend, inputs, **table, v_scale=scales)
        for result, expected in zip(results, in_parts(backend, inputs, table, v_scale=scales), strict=True):
            np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))
    else:
        given = inputs.on(backend)
        with backend.raises_for_bad_values(f"rope_and_append: {name} holds {bad} for (token|head) 1"):
            backend.numpy(kernrt.rope_and_append(*given, **moved(backend, table | {"v_scale": scales}))[0])
        assert_all_same(map(backend.numpy, given[:3]), inputs[:3])
        assert (backend.float64(given.k_cache) == 7).all()


def test_bad_arguments(backend, rng):
    good, weight = make_inputs(rng, 3, dims=(8, 8)), normal(rng, 8, "bfloat16")
    whole = good.whole()
    for inputs, options, error, message in [
        (good._replace(v=None), {}, TypeError, "only v is None, expected both or neither"),
        (good, {"out": good.q}, ValueError, "out is given with k and v"),
        (
            good._replace(k=good.k[..., :4]),
            {},
            ValueError,
            r"k has shape \[3, 3, 4\], expected the head size",
        ),
        (good._replace(v=good.v[:, :2]), {}, ValueError, r"v has shape \[3, 2, 8\], expected"),
        (
            good._replace(k=good.k.astype(np.float16)),
            {},
            TypeError,
            "k has dtype float16, expected that of q",
        ),
        (good._replace(slots=good.slots[:2]), {}, ValueError, r"slots has shape \[2\]"),
        (good._replace(positions=good.slots[:2]), {}, ValueError, r"positions has shape \[2\]"),
        (good, {"layout": "HND"}, ValueError, r"k_cache has shape .*, expected \[pages, heads"),
        (good, {"q_weight": weight[:4]}, ValueError, r"q_weight has shape \[4\], expected \[dim\] = \[8\]"),
        (good, {"k_weight": weight.astype(np.float32)}, TypeError, "k_weight has dtype float32"),
        (good, {"k_weight": weight, "eps": -1}, ValueError, "eps is -1, expected a finite number"),
        (good, {"weight_offset": 1}, ValueError, ".* weight_offset is 1, expected q_weight or k_weight"),
        (good, {"rotary_dim": 3}, ValueError, "rotary_dim is 3"),
        (make_inputs(rng, 1, dims=(8, 1026)), {}, ValueError, "v has shape .*, expected .* at most 1024"),
        (good._replace(k=None, v=None), {}, ValueError, r"qkv has shape \[3, 5, 8\], .* k_cache has 3 heads"),
        (whole._replace(q=weight), {}, ValueError, r"qkv has shape \[8\]"),
        (whole._replace(k_cache=good.k), {}, ValueError, r"k_cache has shape \[3, 3, 8\], expected \[pages"),
        (whole, {"out": good.k}, ValueError, r"out has shape \[3, 3, 8\], expected .* \[\.\.\., 5, 8\]"),
    ]:
        with pytest.raises(error, match=f"rope_and_append(_qkv)?: {message}"):
            fused(backend, inputs, **options)


@on(views=True)
def test_q_may_not_be_k(backend, rng):
    inputs = make_inputs(rng, 3, (2, 2)).on(backend)
    with pytest.raises(ValueError, match="q is written, and overlaps k; expected separate memory"):
        kernrt.rope_and_append(*inputs._replace(k=inputs.q))


@on(framework="torch")
@pytest.mark.parametrize("is_whole", [False, True])
def test_torch_compile(backend, rng, is_whole):
    import torch

    def step(qkv, _k, _v, *others, **options):
        heads = (qkv, None, None) if is_whole else (qkv[:, :5], qkv[:, 5:8], qkv[:, 8:])
        return kernrt.rope_and_append(*heads, *others, **options, **LLAMA3)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tokens in (4, 7):
        inputs, weights = make_inputs(rng, tokens), weights_for(rng, 128)
        expected = fused(backend, inputs, **weights, **LLAMA3)
        given = inputs.whole().on(backend)
        q = compiled(*given, **moved(backend, weights))[0]
        assert_all_same(map(backend.numpy, (q, given.k_cache, given.v_cache)), expected)


@on(framework="jax")
def test_jit_copies_neither_a_whole_projection_nor_a_donated_cache(backend, rng):
    import jax

    inputs = make_inputs(rng, 4)
    given = inputs.whole().on(backend)
    given = given._replace(k_cache=given.k_cache.copy(), v_cache=given.v_cache.copy())
    jitted = jax.jit(kernrt.rope_and_append, donate_argnums=(4, 5))
    text = jitted.lower(*given).compile().as_text()
    assert not re.search(r"= bf16\S* (copy|slice|fusion)\(", text)
    addresses = [paged.unsafe_buffer_pointer() for paged in (given.k_cache, given.v_cache)]
    results = jitted(*given)
    assert [paged.unsafe_buffer_pointer() for paged in results[1:]] == addresses
    assert_all_same(map(backend.numpy, results), fused(backend, inputs))


def test_lanes_launches_and_division(tmp_path):
    native_programs.run(native_programs.build("qkv_lanes", tmp_path))
