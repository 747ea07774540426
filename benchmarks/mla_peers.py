"""FlashInfer's MLA on the same inputs. It plans once and returns one call for each layer."""

from functools import partial

import torch

from benchmarks.attention import Inputs
from benchmarks.attention_peers import WORKSPACE_BYTES
from benchmarks.mla import LATENT, ROTARY, SM_SCALE, new_out, parts
from benchmarks.peers import import_flashinfer
from benchmarks.timing import Call


def flashinfer_fa3(inputs: Inputs) -> list[Call]:
    shape, mla = inputs.shape, import_flashinfer().mla
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(
            inputs.qo_indptr, inputs.page_indptr, inputs.page_ids, inputs.kv_lens
        ),
        num_heads=shape.num_qo_heads,
        head_dim_ckv=LATENT,
        head_dim_kpe=ROTARY,
        page_size=shape.page_size,
        # One query sees every key either way, and the kernel without the mask has less to do.
        causal=shape.causal and not shape.is_decode,
        sm_scale=SM_SCALE,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
        query_layout="split",
        kv_cache_layout="split",
    )
    return [
        partial(wrapper.run, query=parts(q), kv_cache=parts(k[:, :, 0]), out=new_out(inputs))
        for q, k, _ in inputs.layers
    ]
