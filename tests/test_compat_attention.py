"""FlashInfer's attention calls and wrappers, against the reference."""

import numpy as np
import pytest

from backends import on

pytest.importorskip("torch")

import torch

import kernrt.compat.flashinfer as flashinfer
from compat_steps import (
    DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    QO_HEADS,
    CascadeStep,
    LatentStep,
    Step,
    assert_attended,
    indices,
    indptr_of,
    latent_arguments,
    packed,
    values,
    workspace,
)

pytestmark = on(framework="torch")

KV_LENS, QO_LENS = [37, 0, 16, 150, 5], [3, 1, 16, 70, 0]
# FlashInfer's, and the reference's.
OPTIONS = [
    ({}, {}),
    (
        {"window_left": 9, "logits_soft_cap": 2.0, "sm_scale": 0.3},
        {"window_left": 9, "soft_cap": 2.0, "sm_scale": 0.3},
    ),
    ({"pos_encoding_mode": "ALIBI"}, {"alibi": True}),
    ({"pos_encoding_mode": "ROPE_LLAMA"}, {"rope_theta": 1e4}),
    (
        {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 500.0, "rope_scale": 2.0},
        {"rope_theta": 500.0, "rope_scale": 2.0},
    ),
]
with_options = pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
with_layouts = pytest.mark.parametrize("layout", ["NHD", "HND"])


@with_options
@with_layouts
def test_single_decode(backend, rng, layout, theirs, ours):
    step = Step(backend, rng, [77])
    arguments = step.queries()[0], *step.keys_and_values(layout), layout
    out, lse = flashinfer.single_decode_with_kv_cache(*arguments, return_lse=True, **theirs)
    step.check((out[None], lse[None]), **ours)


def test_single_decode_on_fp8(backend, rng):
    step, scales = (
        Step(backend, rng, [77], kv_dtype="float8_e4m3fn"),
        {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 3.0},
    )
    step.check(
        flashinfer.single_decode_with_kv_cache(step.queries()[0], *step.keys_and_values(), **scales)[None],
        **scales,
    )


@with_options
@with_layouts
def test_single_prefill(backend, rng, layout, theirs, ours):
    step = Step(backend, rng, [77], [33], dtype="bfloat16")
    arguments = step.queries(), *step.keys_and_values(layout)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(
        *arguments, causal=True, kv_layout=layout, **theirs
    )
    step.check(result, causal=True, **ours)


@pytest.mark.parametrize("form", ["flat", "packed"])
def test_a_single_mask_replaces_causal(backend, rng, form):
    step = Step(backend, rng, [77], [33])
    out = flashinfer.single_prefill_with_kv_cache(
        step.queries(), *step.keys_and_values(), causal=True, **step.mask_options(form)
    )
    step.check(out, masked=True)


def test_single_prefill_in_fp8(backend, rng):
    step = Step(backend, rng, [77], [33], dtype="float8_e4m3fn")
    scales = {
        f"{name}_scale": rng.uniform(0.5, 1, heads).astype(np.float32)
        for name, heads in zip("qkv", (QO_HEADS, KV_HEADS, KV_HEADS), strict=True)
    }
    out = flashinfer.single_prefill_with_kv_cache(
        step.queries(), *step.keys_and_values(), *map(backend.array, scales.values()), torch.float16
    )
    assert out.dtype == torch.float16
    assert_attended(backend, out, None, step.q, step.k, step.v, fp8_products=backend.on_gpu, **scales)


def test_single_prefill_converts_its_output(backend, rng):
    step = Step(backend, rng, [20], [5])
    arguments = step.queries(), *step.keys_and_values()
    out = flashinfer.single_prefill_with_kv_cache(*arguments, o_dtype=torch.float32)
    assert out.dtype == torch.float32
    step.check(out.half())


@with_options
def test_decode(backend, rng, theirs, ours):
    step, wrapper = (
        Step(backend, rng, KV_LENS),
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend)),
    )
    wrapper.plan(*step.pages(), *HEADS, PAGE_SIZE, **theirs)
    step.check(wrapper.run_return_lse(step.queries(), step.cache()), **ours)


@with_layouts
@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("page_size", [1, 5])
def test_forms_of_the_cache(backend, rng, layout, pair, page_size):
    step = Step(backend, rng, [23, 1, 30], page_size=page_size, dtype="bfloat16")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend), layout, use_tensor_cores=pair)
    wrapper.plan(*step.pages(on_host=True), *HEADS, page_size, q_data_type=torch.bfloat16)
    step.check(wrapper.run(step.queries(), step.cache(layout, pair, page_axis=page_size > 1)))
    assert (wrapper.use_tensor_cores, wrapper.is_cuda_graph_enabled) == (pair, False)


@pytest.mark.parametrize("option", ["data_type", "kv_data_type"])
def test_decode_on_fp8(backend, rng, option):
    step, scales = (
        Step(backend, rng, KV_LENS, kv_dtype="float8_e5m2"),
        {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 3.0},
    )
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend))
    wrapper.plan(*step.pages(), *HEADS, PAGE_SIZE, **{option: torch.float8_e5m2})
    step.check(wrapper.run(step.queries(), step.cache(), return_lse=True, **scales), **scales)


def test_given_outputs_are_filled(backend, rng):
    step, wrapper = (
        Step(backend, rng, KV_LENS),
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend)),
    )
    wrapper.plan(*step.pages(), *HEADS, PAGE_SIZE)
    out, lse = torch.empty_like(step.queries()), backend.array(np.zeros(step.q.shape[:2], np.float32))
    assert wrapper.run(step.queries(), step.cache(), out=out, lse=lse) is out
    step.check((out, lse))


@with_options
def test_paged_prefill(backend, rng, theirs, ours):
    step = Step(backend, rng, KV_LENS, QO_LENS)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(backend), "HND")
    wrapper.plan(*step.prefill(), *HEADS, PAGE_SIZE, causal=True, **theirs)
    step.check(wrapper.run_return_lse(step.queries(), step.cache("HND")), causal=True, **ours)


def test_paged_prefill_on_fp8(backend, rng):
    step, scales = (
        Step(backend, rng, KV_LENS, QO_LENS, kv_dtype="float8_e4m3fn"),
        {"k_scale": 0.5, "v_scale": 3.0},
    )
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(backend))
    wrapper.plan(*step.prefill(on_host=True), *HEADS, PAGE_SIZE, kv_data_type="float8_e4m3fn")
    step.check(wrapper.run(step.queries(), step.cache(), **scales), **scales)


@with_options
def test_ragged_prefill(backend, rng, theirs, ours):
    step = Step(backend, rng, KV_LENS, QO_LENS)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(backend), "HND")
    wrapper.plan(*step.ragged(), *HEADS, causal=True, **theirs)
    step.check(wrapper.run_return_lse(step.queries(), *step.keys_and_values("HND")), causal=True, **ours)


def test_narrower_values(backend, rng):
    step = Step(backend, rng, KV_LENS, QO_LENS, heads=(4, 4, 192), dim_v=128)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(backend))
    ragged.plan(*step.ragged(), 4, 4, 192, 128)
    step.check(ragged.run(step.queries(), *step.keys_and_values()))
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(backend))
    paged.plan(*step.prefill(), 4, 4, 192, PAGE_SIZE, 128)
    step.check(paged.run(step.queries(), step.cache(pair=True)))


@pytest.mark.parametrize("form", ["flat", "packed"])
@pytest.mark.parametrize("window_left", [-1, 20])
def test_a_batch_mask_replaces_causal_and_keeps_the_window(backend, rng, form, window_left):
    step = Step(backend, rng, KV_LENS, QO_LENS)
    options = {"causal": True, "window_left": window_left, **step.mask_options(form)}
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(backend))
    paged.plan(*step.prefill(), *HEADS, PAGE_SIZE, **options)
    step.check(paged.run_return_lse(step.queries(), step.cache()), masked=True, window_left=window_left)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(backend))
    ragged.plan(*step.ragged(), *HEADS, **options)
    step.check(ragged.run(step.queries(), *step.keys_and_values()), masked=True, window_left=window_left)

    ragged.plan(*step.ragged(), *HEADS, causal=True)
    step.check(ragged.run(step.queries(), *step.keys_and_values()), causal=True)


def test_an_empty_batch(backend, rng):
    step, wrapper = (
        Step(backend, rng, [3]),
        flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(backend)),
    )
    zero, none = indices(backend, [0]), indices(backend, [])
    wrapper.plan(zero, zero, none, none, *HEADS, PAGE_SIZE)
    assert wrapper.run(step.queries()[:0], step.cache()).shape == (0, QO_HEADS, DIM)


@pytest.mark.parametrize("kind", ["decode", "paged", "ragged"])
def test_forward_replaces_the_options_of_the_plan(backend, rng, kind):
    step, causal = Step(backend, rng, KV_LENS, None if kind == "decode" else QO_LENS), {"causal": True}
    if kind == "decode":
        wrapper, causal = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend)), {}
        wrapper.begin_forward(*step.pages(), *HEADS, PAGE_SIZE, sm_scale=0.5)
    elif kind == "paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(backend))
        wrapper.begin_forward(*step.prefill(), *HEADS, PAGE_SIZE, sm_scale=0.5)
    else:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(backend))
        wrapper.begin_forward(*step.ragged(), *HEADS, sm_scale=0.5)
    arguments = step.queries(), *(step.keys_and_values() if kind == "ragged" else [step.cache()])
    scales = {} if kind == "ragged" else {"k_scale": 0.5, "v_scale": 2.0}
    for theirs, ours in OPTIONS[1], OPTIONS[4], OPTIONS[0]:
        step.check(wrapper.forward(*arguments, **causal, **theirs, **scales), **causal, **ours, **scales)
        out, lse = wrapper.forward_return_lse(*arguments, **causal, **theirs, **scales)
        step.check((out, lse), **causal, **ours, **scales)
    wrapper.end_forward()


def test_pod(backend, rng):
    prompt, decodes = Step(backend, rng, [77], [33]), Step(backend, rng, KV_LENS)
    wrapper = flashinfer.PODWithPagedKVCacheWrapper(workspace(backend))
    wrapper.plan(*decodes.pages(), *HEADS, PAGE_SIZE, window_left=9, sm_scale=0.25)
    arguments = prompt.queries(), *prompt.keys_and_values("HND"), decodes.queries(), decodes.cache()
    scales = {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 3.0}
    out_p, out_d = wrapper.run(
        *arguments,
        causal_p=True,
        kv_layout_p="HND",
        sm_scale_p=0.2,
        window_left_p=30,
        window_left_d=9,
        **scales,
    )
    prompt.check(out_p, causal=True, sm_scale=0.2, window_left=30)
    decodes.check(out_d, window_left=9, sm_scale=0.25, **scales)
    out_p, _ = wrapper.run(*arguments, backend.array(prompt.masks[0]), causal_p=True, kv_layout_p="HND")
    prompt.check(out_p, masked=True)


@pytest.mark.parametrize(
    ("qo_lens", "causal"), [(None, False), ([3, 1, 16, 20, 0], True), ([3, 1, 16, 20, 0], False)]
)
def test_mla(backend, rng, qo_lens, causal):
    step, wrapper = (
        LatentStep(backend, rng, KV_LENS, qo_lens),
        flashinfer.BatchMLAPagedAttentionWrapper(workspace(backend)),
    )
    step.plan(wrapper, causal)
    step.check(wrapper.run(*latent_arguments(step.queries(), step.cache()), return_lse=True), causal)


def test_mla_with_the_arguments_of_the_cutlass_backend(backend, rng):
    step = LatentStep(backend, rng, [40, 33])
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(backend), backend="cutlass")
    tables = {"kv_len": backend.array(step.lengths), "page_table": backend.array(step.page_ids.reshape(2, 3))}
    step.check(wrapper.run(*latent_arguments(step.queries(), step.cache()), **tables))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({}, {}), ({"causal": True, "logits_soft_cap": 2.0}, {"causal": True, "soft_cap": 2.0})],
)
def test_cascade(backend, rng, theirs, ours):
    step = CascadeStep(backend, rng, [21, 9, 50], [5, 1, 30])
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(3, workspace(backend))
    step.plan(wrapper, **theirs)
    step.check(wrapper.run(step.queries(), step.cache()), **ours)


@with_layouts
@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_shared_prefix(backend, rng, layout, kind):
    dtype = "bfloat16" if kind == "decode" else "float16"
    prefix = Step(backend, rng, [45], dtype=dtype)
    if kind == "decode":
        step, options = Step(backend, rng, [21, 0, 50], dtype=dtype), {}
        wrapper = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(workspace(backend), layout)
        wrapper.begin_forward(*step.pages(), *HEADS, PAGE_SIZE, data_type=dtype)
    else:
        step, options = Step(backend, rng, [21, 9, 50], [5, 1, 30]), {"causal": True, "sm_scale": 0.2}
        wrapper = flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(workspace(backend), layout)
        wrapper.begin_forward(*step.prefill(), *HEADS, PAGE_SIZE)
    out = wrapper.forward(step.queries(), *prefix.keys_and_values(layout), step.cache(layout), **options)
    for rows, k, v in step.requests():
        whole = np.concatenate([prefix.k, k]), np.concatenate([prefix.v, v])
        assert_attended(backend, out[rows], None, step.q[rows], *whole, merges=1, **options)


@pytest.mark.parametrize("form", [None, "mask", "packed_mask"])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 5), (16, 8)])
def test_block_sparse(backend, rng, form, height, width):
    columns = [[4, 0, 2], [], [5], [1, 3]]
    step = Step(backend, rng, [6 * width], [4 * height - height // 2])
    blocks = [rng.random((len(row), height, width)) < 0.7 for row in columns]
    step.masks = [np.zeros((4 * height, 6 * width), bool)]
    for row, listed in enumerate(columns):
        for column, block in zip(listed, blocks[row], strict=True):
            step.masks[0].reshape(4, height, 6, width)[row, :, column] = block if form else True
    step.masks[0] = step.masks[0][: len(step.q)]
    masks = {"mask": np.concatenate(blocks), "packed_mask": packed([each.swapaxes(0, 1) for each in blocks])}
    pattern = backend.array(indptr_of(map(len, columns))), indices(backend, [4, 0, 2, 5, 1, 3])
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(backend))
    options = {form: backend.array(masks[form])} if form else {}
    wrapper.plan(*pattern, len(step.q), len(step.k), height, width, *HEADS, sm_scale=0.3, **options)
    arguments = step.queries(), *step.keys_and_values()
    step.check(wrapper.run(*arguments, return_lse=True), masked=True, sm_scale=0.3)
    step.check(wrapper.forward(*arguments, logits_soft_cap=2.0), masked=True, soft_cap=2.0)


def test_block_sparse_that_is_causal_and_converts_its_output(backend, rng):
    step, wrapper = Step(backend, rng, [24], [24]), flashinfer.BlockSparseAttentionWrapper(workspace(backend))
    triangle = indices(backend, [0, 1, 3, 6]), indices(backend, [0, 0, 1, 0, 1, 2])
    wrapper.plan(*triangle, 24, 24, 8, 8, *HEADS, causal=True, o_data_type=torch.float32)
    out = torch.empty_like(step.queries(), dtype=torch.float32)
    assert wrapper.run(step.queries(), *step.keys_and_values(), out=out) is out
    step.check(out.half(), causal=True)


def test_block_sparse_in_fp8(backend, rng):
    q, k, v = (values(rng, (32, heads, DIM), "float8_e4m3fn") for heads in (QO_HEADS, KV_HEADS, KV_HEADS))
    scales = {
        f"{name}_scale": rng.uniform(0.5, 1, heads).astype(np.float32)
        for name, heads in zip("qkv", (QO_HEADS, KV_HEADS, KV_HEADS), strict=True)
    }
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(backend))
    wrapper.plan(
        indices(backend, [0, 1]), indices(backend, [1]), 32, 32, 32, 16, *HEADS, q_data_type="float8_e4m3fn"
    )
    out = wrapper.run(*map(backend.array, (q, k, v, *scales.values())))
    assert out.dtype == torch.float16
    assert_attended(backend, out, None, q, k[16:], v[16:], fp8_products=backend.on_gpu, **scales)
