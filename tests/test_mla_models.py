"""An attention block made of kernrt's ops gives the output of that in a small DeepSeek V3."""

import math
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

import kernrt
from attention_batches import indptr_of
from backends import DTYPES, ROUNDING, Backend

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HEADS, LATENT, ROTARY, HEAD_DIM, HIDDEN = 6, 512, 64, 128, 256
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
SM_SCALE = (HEAD_DIM + ROTARY) ** -0.5 * (1 + 0.1 * math.log(YARN["factor"])) ** 2
PAGE_SIZE, PAGES_IN_REQUEST = 8, 9
# For each of two requests, its length after each step: two chunks of prefill, and then decode.
STEPS = np.int32([[0, 0], [40, 9], [66, 10], [67, 11], [68, 12], [69, 13]])
# A bound on the scores, whose errors are in proportion to them.
LARGEST_SCORE = 16


@cache
def traced():
    """The block, its table of cosines and sines, and its input and output on two whole sequences."""
    config = transformers.DeepseekV3Config(
        vocab_size=64,
        hidden_size=HIDDEN,
        intermediate_size=32,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=96,
        kv_lora_rank=LATENT,
        qk_rope_head_dim=ROTARY,
        qk_nope_head_dim=HEAD_DIM,
        v_head_dim=HEAD_DIM,
        max_position_embeddings=1280,
        rope_parameters=dict(YARN),
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model, seen = transformers.DeepseekV3Model(config).float().eval().requires_grad_(False), []
    layer = model.layers[0]
    for weight in layer.self_attn.parameters():
        # Projections keep the scale of their input.
        weight.normal_(0, weight.shape[1] ** -0.5) if weight.ndim == 2 else weight.uniform_(0.5, 1.5)
    layer.input_layernorm.register_forward_hook(lambda _, __, output: seen.append(output.clone()))
    layer.self_attn.register_forward_hook(lambda _, __, output: seen.append(output[0].clone()))
    length = int(STEPS.max())
    model(torch.randint(config.vocab_size, (2, length)), use_cache=False)
    cos, sin = model.rotary_emb(torch.zeros(1), torch.arange(length)[None])
    cos_sin = torch.cat([cos[0, :, : ROTARY // 2], sin[0, :, : ROTARY // 2]], -1)
    return layer.self_attn, cos_sin.numpy(), *(each.numpy() for each in seen)


class Block:
    def __init__(self, backend, dtype, sm_scale=SM_SCALE, interleave=True, causal=True):
        module, cos_sin, _, _ = traced()
        weights = {
            name.removesuffix(".weight"): weight.numpy().astype(DTYPES[dtype])
            for name, weight in module.named_parameters()
        }
        # For each head, the latent's projections to its key and to its value.
        weights["to_key"], weights["to_value"] = np.split(
            weights.pop("kv_b_proj").reshape(HEADS, -1, LATENT), 2, 1
        )
        self.weights = {name: backend.array(weight) for name, weight in weights.items()}
        self.backend = backend
        self.rotation = {"cos_sin": backend.array(cos_sin), "interleave": interleave}
        self.mla = kernrt.MLA(num_heads=HEADS, dtype=dtype, sm_scale=sm_scale, causal=causal)
        self.cache = backend.array(np.full((2 * PAGES_IN_REQUEST, PAGE_SIZE, 576), np.nan, DTYPES[dtype]))

    def __call__(self, x, plan, positions, slots, page_table):
        w, tokens = self.weights, len(x)
        q = kernrt.rmsnorm(kernrt.linear(x, w["q_a_proj"]), w["q_a_layernorm"])
        q = kernrt.linear(q, w["q_b_proj"]).reshape(tokens, HEADS, -1)
        kv = kernrt.linear(x, w["kv_a_proj_with_mqa"])
        latent = kernrt.rmsnorm(kv[:, :LATENT], w["kv_a_layernorm"])
        q_pe, k_pe = kernrt.rope(q[..., HEAD_DIM:], kv[:, None, LATENT:], positions, **self.rotation)
        self.cache = kernrt.append_mla(latent, k_pe[:, 0], self.cache, slots)
        q_nope = kernrt.gemm(q[..., :HEAD_DIM].swapaxes(0, 1), w["to_key"]).swapaxes(0, 1)
        out = plan.run(q_nope, q_pe, self.cache, page_table)
        values = kernrt.linear(out.swapaxes(0, 1), w["to_value"]).swapaxes(0, 1)
        if self.backend.framework == "cupy":  # which cannot copy every dtype, but can their bits
            values = values.view(np.uint16).copy().view(values.dtype)
        return kernrt.linear(values.reshape(tokens, -1), w["o_proj"])


def block_error(backend, dtype, **options):
    """Of the worst token, relative to the length of its output."""
    block, (_, _, hidden, expected), errors = Block(backend, dtype, **options), traced(), []
    table = np.random.default_rng(0).permutation(2 * PAGES_IN_REQUEST).reshape(2, -1).astype(np.int32)
    for before, after in pairwise(STEPS):
        requests = np.repeat([0, 1], after - before)
        positions = np.concatenate(list(map(np.arange, before, after))).astype(np.int32)
        slots = table[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        ragged = {"qo_indptr": backend.array(indptr_of(after - before))} if len(requests) > 2 else {}
        plan = block.mla.plan(backend.array(after), **ragged, max_tokens=len(requests))
        x = backend.array(hidden[requests, positions].astype(DTYPES[dtype]))
        got = backend.float64(block(x, plan, *map(backend.array, (positions, slots, table))))
        wanted = expected[requests, positions]
        errors.append(np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1))
    return np.concatenate(errors).max()


def tolerance(dtype):
    """A score is off by about a rounding of itself, and each side's fp32 sums by a random walk of theirs."""
    return LARGEST_SCORE * (ROUNDING[dtype] + 2 * (LATENT + ROTARY) ** 0.5 * ROUNDING["float32"])


def test_prefill_and_decode_give_the_output_of_the_block(backend):
    dtypes = ["float16", "bfloat16"] + ["float32"] * (not backend.on_gpu)
    # JAX compiles each op again for each dtype and number of tokens.
    for dtype in dtypes[:1] if backend.framework == "jax" else dtypes:
        assert block_error(backend, dtype) < tolerance(dtype), dtype


@pytest.mark.parametrize(
    "mistake", [{"sm_scale": (HEAD_DIM + ROTARY) ** -0.5}, {"interleave": False}, {"causal": False}], ids=str
)
def test_every_option_matters(mistake):
    assert block_error(Backend(), "float32", **mistake) > 2 * tolerance("bfloat16")
