"""Attention variants against float64, on every path through the kernels."""

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import E4M3, E5M2
from attention_paths import MIXED, PATHS, assert_same_bits, each_gpu_kernel, each_kernel, each_path
from backends import on
from kernrt._variants.sources import _folds_score
from native_programs import ROOT
from variant_batches import EVERYTHING, EXAMPLES, FORMULA, WITHOUT_SOFTMAX, VariantBatch

TWINS = EXAMPLES | {"everything": EVERYTHING, "without softmax": WITHOUT_SOFTMAX, "formula": FORMULA}
each_example = pytest.mark.parametrize("twin", EXAMPLES.values(), ids=EXAMPLES)


def batch_on(path, twin, **options):
    return VariantBatch(twin, path.kv_lens, path.qo_lens, **options)


@each_example
def test_the_examples_in_every_framework(backend, twin):
    batch_on(MIXED, twin, padding=3).verify(backend)


@each_path
@pytest.mark.parametrize("twin", TWINS.values(), ids=TWINS)
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_every_path(kernels, path, twin, causal):
    path.verify(kernels, batch_on(path, twin, causal=causal))


def test_only_a_formula_in_one_score_and_scalars_is_folded():
    assert all(_folds_score(twin.variant) for twin in (FORMULA, EXAMPLES["soft cap"], EXAMPLES["sigmoid"]))
    for score in ("score * score", "max(score, 0.f)", "score + key", "score += 1", "++score", "1.f"):
        assert not _folds_score(kernrt.AttentionVariant("other", score=score)), score


CONFIGURATIONS = {
    "float16 d64": {"dtype": "float16", "head_dim": 64},
    "fp8 cache d256": {"kv_dtype": E5M2, "head_dim": 256},
    "fp8 d192": {"dtype": E4M3, "head_dim": 192, "head_dim_v": 128},
    "rotated d80": {"rope_theta": 1e4, "head_dim": 80, "layout": "HND", "form": "csr", "page_size": 5},
    "d512": {"head_dim": 512},
}


@each_kernel
@pytest.mark.parametrize("options", CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_other_compiled_shapes(kernels, options):
    for path in PATHS.values():
        path.verify(kernels, batch_on(path, EVERYTHING, **options))


@each_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["split decode", "mixed"])
def test_on_top_of_the_built_in_options(kernels, name):
    batch = batch_on(PATHS[name], EVERYTHING, soft_cap=4.0, alibi=True, window_left=300, padding=2)
    PATHS[name].verify(kernels, batch.with_sinks().with_slopes().with_scales().with_mask(40))


@each_kernel
@pytest.mark.parametrize("heads", [(3, 3), (14, 2), (71, 1)], ids=str)
def test_head_counts_need_no_other_compilation(kernels, heads):
    batch = batch_on(MIXED, EVERYTHING, heads=heads, form="packed")
    MIXED.verify(kernels, batch)
    usual = batch_on(MIXED, EVERYTHING).attention(portable=kernels.portable)
    assert batch.attention(portable=kernels.portable)._variant_op == usual._variant_op


@each_kernel
@pytest.mark.parametrize("name", ["relative bias", "multi-item", "sigmoid"])
@pytest.mark.parametrize("block", [(1, 1), (3, 24), (64, 128)], ids=str)
def test_a_key_keeps_its_position_in_a_sparse_pattern(kernels, name, block):
    kernels.verify(batch_on(MIXED, EXAMPLES[name], causal=False).with_blocks(block))


@each_kernel
@pytest.mark.parametrize("ctas", [2, 0])
def test_documents_far_into_a_long_request(kernels, ctas):
    """Most steps of most items are left out, and whole pieces of a split tile see nothing."""
    batch = VariantBatch(
        EXAMPLES["document mask"], [6000, 5000, 1400], [1, 70, 600], causal=False, heads=(4, 1)
    )
    kernels.verify(batch, ctas=ctas)


@each_kernel
@pytest.mark.sanitizer
def test_limits_of_any_value_are_safe(kernels):
    batch = batch_on(MIXED, EXAMPLES["document mask"], causal=False)
    extremes = [-(2**31), -1, 0, 5, 2**30, 2**31 - 1]
    batch.extras["bounds"] = np.random.default_rng(0).choice(extremes, (len(batch.q) - 9, 2)).astype(np.int32)
    kernels.verify(batch)


@each_kernel
@pytest.mark.parametrize(
    "twin", [EXAMPLES["document mask"], WITHOUT_SOFTMAX], ids=["documents", "no softmax"]
)
def test_batch_invariance(kernels, twin):
    batch = VariantBatch(twin, [5000, 4500, 300], [1, 40, 300], batch_invariant=True, heads=(4, 1))
    results = kernels.run(batch)
    batch.check(kernels.backend, *results)
    assert_same_bits(kernels.run(batch, ctas=1), results)


@each_gpu_kernel
@pytest.mark.parametrize("name", ["sigmoid", "document mask"])
@pytest.mark.parametrize("path", ["split decode", "split prefill"])
def test_a_table_that_is_too_short_gives_nan(kernels, name, path):
    batch = batch_on(PATHS[path], EXAMPLES[name])
    arguments = batch.arguments(kernels.backend)
    arguments["page_table"] = arguments["page_table"][:, :50]
    out = kernels.backend.float64(kernels.plan(batch, **PATHS[path].planning).run(**arguments))
    assert np.isnan(out[batch.rows_of(0)]).all()
    assert np.isfinite(out[batch.rows_of(0).stop :]).all()


@on(views=True)
def test_extras_may_be_views(backend):
    batch = batch_on(MIXED, EXAMPLES["relative bias"])
    padded = np.full((16, 400), np.nan, np.float32)
    padded[::2, 7:308] = batch.extras["bias"]
    arguments = batch.arguments(backend) | {"extras": {"bias": backend.array(padded)[::2, 7:308]}}
    batch.check(backend, backend.float64(batch.plan(backend).run(**arguments)))


def test_no_tokens(backend):
    batch = VariantBatch(EXAMPLES["document mask"], [5], [0])
    assert batch.run(backend)[0].shape == (0, 8, 128)


def test_the_example_runs():
    printed = fresh_process.python(str(ROOT / "examples" / "variants.py"))
    means = [float(mean) for mean in printed.strip("[] \n").split()]
    np.testing.assert_allclose(means, [0, 0.5, 1, 1.5, 2, 2, 2.8], rtol=1e-6)
