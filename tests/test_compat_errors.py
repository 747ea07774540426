"""What the layer does not support, and bad arguments. All are refused on the host, so the CPU serves."""

import operator

import numpy as np
import pytest

from backends import Torch

pytest.importorskip("torch")

import torch

import kernrt.compat.flashinfer as flashinfer
from compat_steps import (
    HEADS,
    PAGE_SIZE,
    PAGES,
    CascadeStep,
    LatentStep,
    Step,
    indices,
    latent_arguments,
    workspace,
)

CPU = Torch()
WORKSPACE, ANY = workspace(CPU), torch.zeros(1)
Decode, Pod = flashinfer.BatchDecodeWithPagedKVCacheWrapper, flashinfer.PODWithPagedKVCacheWrapper
Paged, Ragged = (
    flashinfer.BatchPrefillWithPagedKVCacheWrapper,
    flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
)
Latent = flashinfer.BatchMLAPagedAttentionWrapper


@pytest.fixture
def step(rng):
    return Step(CPU, rng, [20, 5], [4, 2])


def refused(pattern):
    return pytest.raises(NotImplementedError, match=f"{pattern}.* is not supported")


def ints(*numbers):
    return indices(CPU, numbers)


def zeros(*lengths):
    return [indices(CPU, np.zeros(length)) for length in lengths]


def planned(kind, step, **options):
    wrapper = kind(WORKSPACE)
    tensors = step.ragged() if kind is Ragged else step.prefill() if kind is Paged else step.pages()
    wrapper.plan(*tensors, *HEADS, *[PAGE_SIZE] * (kind is not Ragged), **options)
    return wrapper


@pytest.mark.parametrize(
    "path",
    [
        "fp4_quantize",
        "cutlass_fused_moe",
        "BatchDecodeMlaWithPagedKVCacheWrapper",
        "decode.trtllm_batch_decode_with_kv_cache",
        "prefill.fmha_varlen",
        "page.block_sparse_indices_to_vector_sparse_offsets",
        "gemm.pad_indptr_to_multiple_of_4",
    ],
)
def test_unsupported_names(path):
    with refused(path.rpartition(".")[2]):
        operator.attrgetter(path)(flashinfer)(ANY, option=1)


@pytest.mark.parametrize("kind", [Decode, Paged, Ragged, Pod])
def test_variants(kind):
    with refused(f"{kind.__name__}: jit_args"):
        kind(WORKSPACE, jit_args=["name"])
    declared = {Decode: 2, Paged: 2, Ragged: 3, Pod: 29}[kind]
    with refused(f"{kind.__name__}.run: args"):
        kind(WORKSPACE).run(*[ANY] * (declared + 1))


@pytest.mark.parametrize("kind", [Paged, Ragged])
@pytest.mark.parametrize(
    "name", ["prefix_len_ptr", "token_pos_in_items_ptr", "token_pos_in_items_len", "max_item_len_ptr"]
)
def test_multi_item_scoring(step, kind, name):
    with refused(f"{kind.__name__}.plan: {name}"):
        planned(kind, step, **{name: 4 if name.endswith("len") else ANY})


@pytest.mark.parametrize("kind", [Decode, Paged, Ragged, Pod])
def test_unsupported_dtypes(step, kind):
    with refused("plan: q_data_type torch.float8_e4m3fn"):
        planned(kind, step, q_data_type=torch.float8_e4m3fn)
    with refused("plan: kv_data_type torch.bfloat16 with q_data_type torch.float16"):
        planned(kind, step, kv_data_type="bfloat16")


def test_fp8_outputs(rng):
    step = Step(CPU, rng, [8], [8], dtype="float8_e4m3fn")
    with refused("single_prefill_with_kv_cache: o_dtype torch.float8_e4m3fn"):
        flashinfer.single_prefill_with_kv_cache(step.queries(), *step.keys_and_values())
    with refused("single_decode_with_kv_cache: q_data_type"):
        flashinfer.single_decode_with_kv_cache(step.queries()[0], *step.keys_and_values())
    with refused("BlockSparseAttentionWrapper.plan: o_data_type"):
        flashinfer.BlockSparseAttentionWrapper(WORKSPACE).plan(
            ints(0, 1), ints(0), 8, 8, 8, 8, *HEADS, o_data_type="float8_e5m2"
        )


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "custom_mask_d": ANY,
        "packed_custom_mask_d": ANY,
        "return_lse_p": True,
        "return_lse_d": True,
        "kv_layout_d": "HND",
        "pos_encoding_mode_d": "ALIBI",
        "sm_scale_d": 0.5,
        "window_left_d": 3,
        "rope_scale_d": 2.0,
        "rope_theta_d": 5e5,
    }.items(),
)
def test_what_flashinfers_pod_drops(step, name, value):
    with refused(f"PODWithPagedKVCacheWrapper.run: {name}"):
        planned(Pod, step).run(*[ANY] * 5, **{name: value})


@pytest.mark.parametrize(("name", "value"), [("pos_encoding_mode", "ROPE_LLAMA"), ("window_left", 5)])
def test_positions_in_a_cascade(rng, name, value):
    with refused(f"MultiLevelCascadeAttentionWrapper.plan: {name}"):
        CascadeStep(CPU, rng, [1] * 3, [1] * 3).plan(
            flashinfer.MultiLevelCascadeAttentionWrapper(3, WORKSPACE), **{name: value}
        )


@pytest.mark.parametrize("name", ["rope_scale", "rope_theta"])
def test_rotation_with_a_shared_prefix(name):
    with refused(f"forward: {name}"):
        flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(WORKSPACE).forward(
            *[ANY] * 4, **{name: 2.0}
        )


def test_unsupported_mla(rng):
    step, wrapper = LatentStep(CPU, rng, [5]), Latent(WORKSPACE)
    for name, sizes, profiles in (
        ("head_dim_ckv", (256, 64), False),
        ("head_dim_kpe", (512, 0), False),
        ("use_profiler", (512, 64), True),
    ):
        with refused(f"plan: {name}"):
            wrapper.plan(
                *step.prefill(), 16, *sizes, PAGE_SIZE, True, 0.1, torch.float16, torch.float16, profiles
            )
    for name in ("profiler_buffer", "kv_len", "page_table"):
        with refused(f"run: {name}"):
            wrapper.run(*latent_arguments(step.queries(), step.cache()), **{name: ANY})
    with refused("plan: backend 'cutlass'"):
        step.plan(Latent(WORKSPACE, backend="cutlass"))


def test_products():
    a, scale = torch.zeros(1, 128, 128, dtype=torch.float8_e4m3fn), torch.ones(1, 1)
    segments = flashinfer.SegmentGEMMWrapper(WORKSPACE)
    with refused("SegmentGEMMWrapper.run: weight_column_major"):
        segments.run(a[0], a, 1, False, seg_lens=ints(128))
    with refused("gemm_fp8_nt_groupwise: scale_granularity_mnk"):
        flashinfer.gemm.gemm_fp8_nt_groupwise(a[0], a[0], scale, scale, scale_granularity_mnk=(1, 1, 128))
    with refused("group_gemm_fp8_nt_groupwise: scale_granularity_mnk"):
        flashinfer.gemm.group_gemm_fp8_nt_groupwise(a[0], a, scale, scale, ints(0, 128), (128, 128, 128))
    with pytest.raises(ValueError, match=r"a_scale has shape \[1, 1\], expected \[1, 128\]"):
        flashinfer.gemm.gemm_fp8_nt_groupwise(a[0], a[0], scale, scale)
    with pytest.raises(ValueError, match="seg_lens and seg_indptr are missing"):
        segments.run(a[0], a, 1, True)
    with pytest.raises(ValueError, match="seg_lens has 2 elements, expected 1"):
        segments.run(a[0], a, 1, True, seg_lens=ints(64, 64))
    with pytest.raises(ValueError, match=r"B has strides .* expected column-major"):
        flashinfer.bmm_fp8(a, a, scale, scale, torch.float16)


@pytest.mark.parametrize(
    ("position", "tensor", "error", "message"),
    [
        (0, ints(1, 4, 6), ValueError, "qo_indptr starts at 1"),
        (0, ints(0, 4, 3), ValueError, "qo_indptr decreases after element 1"),
        (0, [0, 4, 6], TypeError, "qo_indptr has type list"),
        (1, ints(0, 2), ValueError, "paged_kv_indptr has 2 elements, expected 3"),
        (2, ints(0, 1), ValueError, "paged_kv_indptr ends at 3, beyond the 2 of paged_kv_indices"),
        (2, torch.zeros(3), TypeError, "paged_kv_indices has dtype torch.float32"),
        (3, ints(4, 17), ValueError, r"last_page_len\[1\] is 17"),
    ],
)
def test_a_refused_plan_leaves_the_last_one(step, position, tensor, error, message):
    wrapper, tensors = planned(Paged, step), step.prefill()
    tensors[position] = tensor
    with pytest.raises(error, match=message):
        wrapper.plan(*tensors, *HEADS, PAGE_SIZE)
    step.check(wrapper.run(step.queries(), step.cache()))


def test_bad_options(step):
    with pytest.raises(ValueError, match="kv_layout is 'DHN'"):
        Paged(WORKSPACE, "DHN")
    with pytest.raises(ValueError, match="backend is 'fa9'"):
        Paged(WORKSPACE, backend="fa9")
    with pytest.raises(ValueError, match="pos_encoding_mode is 'ROPE'"):
        planned(Paged, step, pos_encoding_mode="ROPE")
    with pytest.raises(TypeError, match="q_data_type is 'fp16'"):
        planned(Paged, step, q_data_type="fp16")
    with pytest.raises(ValueError, match="the mask has 89 elements, expected 90"):
        planned(Paged, step, custom_mask=torch.ones(89, dtype=torch.bool))
    with pytest.raises(ValueError, match="the packed mask has 11 bytes, expected 12"):
        planned(Paged, step, packed_custom_mask=torch.ones(11, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"the mask has shape \[6, 26\], expected \[6, 25\]"):
        flashinfer.single_prefill_with_kv_cache(
            step.queries(), *step.keys_and_values(), custom_mask=torch.ones(6, 26)
        )


def test_a_run_that_differs_from_its_plan(step):
    q, cache, wrapper = step.queries(), step.cache(), planned(Paged, step)
    with pytest.raises(RuntimeError, match="nothing is planned"):
        Paged(WORKSPACE).run(q, cache)
    with pytest.raises(ValueError, match=r"q has dtype torch\.bfloat16, expected the plan's q_data_type"):
        wrapper.run(q.bfloat16(), cache)
    with pytest.raises(ValueError, match="the queries have 5 rows, expected the plan's 6"):
        wrapper.run(q[:5], cache)
    with pytest.raises(ValueError, match="pages of 8, expected page_size = 16"):
        wrapper.run(q, cache[:, :, :8])
    with pytest.raises(ValueError, match="paged_kv_cache has shape"):
        wrapper.run(q, cache[:, 0])
    with pytest.raises(ValueError, match="k has 24 keys, expected the 25 of kv_indptr"):
        planned(Ragged, step).run(q, *[each[:24] for each in step.keys_and_values()])


def test_steps_that_do_not_fit_a_graph(rng, step):
    with pytest.raises(ValueError, match="paged_kv_indptr_buffer is missing"):
        Decode(WORKSPACE, use_cuda_graph=True)
    wrapper = Paged(WORKSPACE, "NHD", True, *zeros(3, 3, 4, 2))
    wrapper.plan(*step.prefill(), *HEADS, PAGE_SIZE)
    for lengths, message in (
        (([5], [1]), "qo_indptr has 2 elements, expected the 3 of qo_indptr_buf"),
        (
            ([50, 5], [1, 1]),
            "paged_kv_indices has 5 elements, expected at most the 4 of paged_kv_indices_buf",
        ),
        (([20, 5], [4, 3]), "qo_indptr has 7 queries, expected at most the first plan's 6"),
    ):
        with pytest.raises(ValueError, match=message):
            wrapper.plan(*Step(CPU, rng, *lengths).prefill(), *HEADS, PAGE_SIZE)
    with pytest.raises(ValueError, match="custom_mask_buf is missing"):
        wrapper.plan(*step.prefill(), *HEADS, PAGE_SIZE, **step.mask_options("flat"))
    step.check(wrapper.run(step.queries(), step.cache()))


def test_masks_that_do_not_fit_a_graph(rng, step):
    wrapper = Ragged(WORKSPACE, "NHD", True, *zeros(3, 3), torch.zeros(12, dtype=torch.uint8), *zeros(3))
    with pytest.raises(ValueError, match="custom_mask is missing"):
        wrapper.plan(*step.ragged(), *HEADS)
    wrapper.plan(*step.ragged(), *HEADS, **step.mask_options("flat"))
    longer = Step(CPU, rng, [97, 1])
    with pytest.raises(ValueError, match="more than the 96 keys"):
        wrapper.plan(*longer.ragged(), *HEADS, **longer.mask_options("flat"))


def test_bad_mla_steps(rng):
    wrapper, step = Latent(WORKSPACE, True, *zeros(3, 3, PAGES, 2)), LatentStep(CPU, rng, [5, 5])
    step.plan(wrapper)
    with pytest.raises(ValueError, match="2 queries in a request, expected at most the first plan's 1"):
        LatentStep(CPU, rng, [5, 5], [2, 0]).plan(wrapper)
    step.lengths[1] = 17
    with pytest.raises(ValueError, match=r"kv_len_arr\[1\] is 17, expected 0 to the 16"):
        step.plan(wrapper)


def test_bad_patterns_and_levels(rng):
    sparse = flashinfer.BlockSparseAttentionWrapper(WORKSPACE)
    with pytest.raises(ValueError, match="N a multiple of C"):
        sparse.plan(ints(0, 1), ints(0), 8, 9, 8, 8, *HEADS)
    with pytest.raises(ValueError, match="indices has a column outside"):
        sparse.plan(ints(0, 1), ints(1), 8, 8, 8, 8, *HEADS)
    with pytest.raises(ValueError, match="qo_indptr_arr has 3 tensors, expected num_levels = 2"):
        CascadeStep(CPU, rng, [1] * 3, [1] * 3).plan(
            flashinfer.MultiLevelCascadeAttentionWrapper(2, WORKSPACE)
        )


def test_bad_sampling():
    probs = torch.tensor([[0.5, 0.5], [0.5, np.nan]])
    with pytest.raises(ValueError, match="sampling_from_probs: probs contains NaN"):
        flashinfer.sampling_from_probs(probs, check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order is 'top_p_first'"):
        flashinfer.top_k_top_p_sampling_from_probs(probs, 1, 0.5, filter_apply_order="top_p_first")
    with pytest.raises(ValueError, match=r"top_p has shape \[3\], expected one for each of 2 rows"):
        flashinfer.top_p_sampling_from_probs(probs, torch.ones(3), ints(0, 0, 0))
