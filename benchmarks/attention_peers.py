"""Other ways to compute attention on the same inputs. Each plans once and returns one call for each layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.attention import Inputs, Layer, Shape, indptr_of, make_attention
from benchmarks.harness import Tensor
from benchmarks.peers import import_flashinfer
from benchmarks.timing import Call

WORKSPACE_BYTES = 512 << 20
XQA_PAGE_SIZES = (16, 32, 64, 128)


def new_workspace() -> Tensor:
    # XQA keeps its semaphores here, and needs them zero.
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _page_lists(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's indptr, page ids and last page lengths. It plans from the first and last on the host."""
    last_page_lens = (inputs.kv_lens - 1) % inputs.shape.page_size + 1
    return inputs.page_indptr.cpu(), inputs.page_ids, last_page_lens.cpu()


def _sizes(shape: Shape) -> tuple[int, int, int]:
    return shape.num_qo_heads, shape.num_kv_heads, shape.head_dim


def paged_calls(run: Callable[..., Tensor], inputs: Inputs) -> list[Call]:
    return [partial(run, q, (k, v), out=inputs.new_out()) for q, k, v in inputs.layers]


def flashinfer_decoder(inputs: Inputs) -> tuple[Any, Call]:
    """FlashInfer's tensor-core decode wrapper, and the call that plans it."""
    wrapper = import_flashinfer().BatchDecodeWithPagedKVCacheWrapper(
        new_workspace(), use_tensor_cores=True, backend="fa2"
    )
    sizes = (*_sizes(inputs.shape), inputs.shape.page_size)
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": inputs.layers[0].k.dtype}
    return wrapper, partial(wrapper.plan, *_page_lists(inputs), *sizes, **dtypes)


def flashinfer_fa2(inputs: Inputs) -> list[Call]:
    if not inputs.shape.is_decode:
        return flashinfer_prefill("fa2", inputs)
    wrapper, plan = flashinfer_decoder(inputs)
    plan()
    return paged_calls(partial(wrapper.run, **inputs.run_options), inputs)


def flashinfer_prefill(backend: str, inputs: Inputs) -> list[Call]:
    shape = inputs.shape
    wrapper = import_flashinfer().BatchPrefillWithPagedKVCacheWrapper(new_workspace(), backend=backend)
    wrapper.plan(
        inputs.qo_indptr.cpu(),
        *_page_lists(inputs),
        *_sizes(shape),
        shape.page_size,
        causal=shape.causal,
        q_data_type=torch.bfloat16,
    )
    return paged_calls(wrapper.run, inputs)


def flashinfer_fa3_contiguous(inputs: Inputs) -> list[Call]:
    shape = inputs.shape
    wrapper = import_flashinfer().BatchPrefillWithRaggedKVCacheWrapper(new_workspace(), backend="fa3")
    wrapper.plan(
        inputs.qo_indptr.cpu(),
        indptr_of(shape.kv_lens, "cpu"),
        *_sizes(shape),
        causal=shape.causal,
        q_data_type=torch.bfloat16,
    )
    return [
        partial(wrapper.run, q, inputs.packed(k), inputs.packed(v), out=inputs.new_out())
        for q, k, v in inputs.layers
    ]


def flashinfer_batch_attention(inputs: Inputs) -> list[Call]:
    shape = inputs.shape
    wrapper = import_flashinfer().BatchAttention()
    wrapper.plan(
        inputs.qo_indptr,
        inputs.page_indptr,
        inputs.page_ids,
        inputs.kv_lens,
        *_sizes(shape),
        head_dim_vo=shape.head_dim,
        page_size=shape.page_size,
        causal=shape.causal,
    )
    return paged_calls(lambda q, cache, out: wrapper.run(q, cache, out=out)[0], inputs)


def flashinfer_xqa(inputs: Inputs) -> list[Call]:
    run = partial(
        import_flashinfer().decode.xqa_batch_decode_with_kv_cache,
        workspace_buffer=new_workspace(),
        block_tables=inputs.page_table,
        seq_lens=inputs.kv_lens,
        max_seq_len=max(inputs.shape.kv_lens),
        bmm1_scale=inputs.shape.head_dim**-0.5 * inputs.run_options.get("k_scale", 1.0),
        bmm2_scale=inputs.run_options.get("v_scale", 1.0),
    )
    return paged_calls(run, inputs)


def pytorch_contiguous(backend: str, inputs: Inputs) -> list[Call]:
    """One back end of PyTorch's attention, which raises rather than fall back on another."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    shape = inputs.shape
    # PyTorch aligns its causal mask top-left, which would hide all keys but one from a decode.
    is_causal = shape.causal and not shape.is_decode

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=is_causal, enable_gqa=True
            )
        return out.transpose(1, 2)

    def heads_first(layer: Layer) -> list[Tensor]:
        packed = (layer.q, inputs.packed(layer.k), inputs.packed(layer.v))
        return [each.unflatten(0, (len(shape.kv_lens), -1)).transpose(1, 2).contiguous() for each in packed]

    return [partial(run, *heads_first(layer)) for layer in inputs.layers]


def kernrt_in_turn(inputs: Inputs) -> list[Call]:
    """One call for the first request, a prompt, and one for the decodes that follow it."""
    shape, attention = inputs.shape, make_attention(inputs.shape)
    rows = shape.qo_lens[0]
    prompt = attention.plan(
        inputs.kv_lens[:1], qo_indptr=inputs.qo_indptr[:2], max_tokens=rows, max_kv_len=shape.kv_lens[0]
    )
    decodes = attention.plan(inputs.kv_lens[1:], max_kv_len=max(shape.kv_lens[1:]))

    def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        prompt.run(q[:rows], k, v, inputs.page_table[:1], out=out[:rows])
        decodes.run(q[rows:], k, v, inputs.page_table[1:], out=out[rows:])
        return out

    return [partial(run, *layer, inputs.new_out()) for layer in inputs.layers]


def _is_prompt_and_decodes(shape: Shape) -> bool:
    return shape.qo_lens[0] > 1 and set(shape.qo_lens[1:]) == {1}


def _has_bf16_cache(shape: Shape) -> bool:
    return shape.cache_dtype == "bfloat16"


def _is_dense_batch(shape: Shape) -> bool:
    is_uniform = len(set(shape.qo_lens)) == len(set(shape.kv_lens)) == 1
    is_aligned = shape.is_decode or shape.qo_lens == shape.kv_lens or not shape.causal
    return is_uniform and is_aligned and _has_bf16_cache(shape)


class Peer(NamedTuple):
    make_calls: Callable[[Inputs], list[Call]]
    has_shape: Callable[[Shape], bool] = lambda _: True


PEERS = {
    "FlashInfer FA2": Peer(flashinfer_fa2),
    "FlashInfer FA3": Peer(partial(flashinfer_prefill, "fa3")),
    "FlashInfer XQA": Peer(
        flashinfer_xqa, lambda shape: shape.is_decode and shape.page_size in XQA_PAGE_SIZES
    ),
    "FlashInfer BatchAttention": Peer(flashinfer_batch_attention, _has_bf16_cache),
    "FlashInfer FA3, contiguous": Peer(flashinfer_fa3_contiguous),
    "cuDNN, contiguous": Peer(partial(pytorch_contiguous, "CUDNN_ATTENTION"), _is_dense_batch),
    "PyTorch FA2, contiguous": Peer(partial(pytorch_contiguous, "FLASH_ATTENTION"), _is_dense_batch),
    "kernrt, in turn": Peer(kernrt_in_turn, _is_prompt_and_decodes),
}
