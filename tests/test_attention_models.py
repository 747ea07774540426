"""An attention layer on kernrt gives the output of those in small Gemma 2 and gpt-oss models."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest

import kernrt
from attention_batches import indptr_of
from backends import DTYPES, ROUNDING, Backend

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LAYER_TYPES = ["sliding_attention", "full_attention"]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 96,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 12,
    "layer_types": LAYER_TYPES,
    "max_position_embeddings": 128,
    "attn_implementation": "eager",
}
YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 4.0, "original_max_position_embeddings": 32}
PAGE_SIZE, PAGES_IN_REQUEST = 8, 9
# For each of two requests, its length after each step: two chunks of prefill, and then decode.
STEPS = np.array([[0, 0], [40, 9], [66, 10], [67, 11], [68, 12], [69, 13], [70, 14]])
# A bound on the scores, whose errors are in proportion to them.
LARGEST_SCORE = 16


def gemma2():
    config = transformers.Gemma2Config(**SIZES, attn_logit_softcapping=4.0, query_pre_attn_scalar=24)
    return transformers.Gemma2Model(config)


def gpt_oss():
    config = transformers.GptOssConfig(
        **SIZES, num_local_experts=2, num_experts_per_tok=1, rope_parameters=YARN
    )
    return transformers.GptOssModel(config)


@cache
def traced(make_model):
    """The model, and the input and output of each attention layer on two whole sequences."""
    torch.manual_seed(0)
    model, seen = make_model().float().eval().requires_grad_(False), []
    for layer in model.layers:
        for name, weight in layer.self_attn.named_parameters():
            # Projections keep the scale of their input, and sinks rival the greatest scores.
            weight.normal_(*(4, 1) if name == "sinks" else (0, weight.shape[-1] ** -0.5))
        layer.self_attn.register_forward_hook(
            lambda _, args, named, output: seen.append((named["hidden_states"], output[0])), with_kwargs=True
        )
    model(torch.randint(SIZES["vocab_size"], (2, int(STEPS.max()))), use_cache=False)
    return model, seen


def options_of(model, index):
    """What an engine reads from the model, under kernrt's names."""
    config, options = model.config, {}
    if config.layer_types[index] == "sliding_attention":
        options["window_left"] = config.sliding_window - 1
    if config.model_type == "gemma2":
        options["soft_cap"] = config.attn_logit_softcapping
        options["sm_scale"] = config.query_pre_attn_scalar**-0.5
    else:
        options["sinks"] = model.layers[index].self_attn.sinks.numpy()
        cos, sin = model.rotary_emb(torch.zeros(1), torch.arange(config.max_position_embeddings)[None])
        pairs = config.head_dim // 2
        options["cos_sin"] = torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], -1).numpy()
    return options


def layer_error(backend, dtype, make_model, index, *, sinks=None, cos_sin=None, **options):
    """Of the worst token, relative to the length of its output."""
    model, seen = traced(make_model)
    layer, (hidden, expected), dim = model.layers[index].self_attn, seen[index], SIZES["head_dim"]
    heads = {"num_qo_heads": SIZES["num_attention_heads"], "num_kv_heads": SIZES["num_key_value_heads"]}
    attention = kernrt.Attention(**heads, head_dim=dim, dtype=dtype, causal=True, **options)
    theta = model.config.rope_parameters["rope_theta"]
    rotation = {"theta": theta} if cos_sin is None else {"cos_sin": backend.array(cos_sin)}
    sinks = None if sinks is None else backend.array(sinks)
    table = np.random.default_rng(0).permutation(2 * PAGES_IN_REQUEST).reshape(2, -1).astype(np.int32)
    empty = np.full((table.size, PAGE_SIZE, heads["num_kv_heads"], dim), np.nan, DTYPES[dtype])
    caches, errors = (backend.array(empty), backend.array(empty)), []
    for before, after in pairwise(STEPS.astype(np.int32)):
        requests = np.repeat([0, 1], after - before)
        positions = np.concatenate(list(map(np.arange, before, after))).astype(np.int32)
        slots = table[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        q, k, v = (
            backend.array(
                project(hidden[requests, positions]).unflatten(1, (-1, dim)).numpy().astype(empty.dtype)
            )
            for project in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        q, k = kernrt.rope(q, k, backend.array(positions), **rotation)
        caches = kernrt.append_kv(k, v, *caches, backend.array(slots))
        ragged = {"qo_indptr": backend.array(indptr_of(after - before))} if len(q) > 2 else {}
        plan = attention.plan(backend.array(after), **ragged, max_tokens=len(q))
        out = plan.run(q, *caches, backend.array(table), sinks=sinks)
        got, wanted = (
            layer.o_proj(torch.tensor(backend.float64(out)).float().flatten(1)),
            expected[requests, positions],
        )
        errors.append((got - wanted).norm(dim=-1) / wanted.norm(dim=-1))
    return torch.cat(errors).max().item()


def tolerance(dtype):
    """A score is off by about a rounding of itself, and the model's fp32 angles by one of each position."""
    return LARGEST_SCORE * ROUNDING[dtype] + STEPS.max() * 4 * ROUNDING["float32"]


each_layer = pytest.mark.parametrize("index", [0, 1], ids=LAYER_TYPES)
each_model = pytest.mark.parametrize("make_model", [gemma2, gpt_oss])


@each_model
@each_layer
def test_prefill_and_decode_give_the_output_of_the_layer(backend, make_model, index):
    options = options_of(traced(make_model)[0], index)
    for dtype in ["float16", "bfloat16"] + ["float32"] * (not backend.on_gpu):
        assert layer_error(backend, dtype, make_model, index, **options) < tolerance(dtype), dtype


@each_model
@each_layer
def test_every_option_matters(make_model, index):
    options = options_of(traced(make_model)[0], index)
    variants = {f"no {name}": {key: options[key] for key in options if key != name} for name in options}
    if "window_left" in options:
        variants["a wider window"] = options | {"window_left": options["window_left"] + 1}
    for name, variant in variants.items():
        assert layer_error(Backend(), "float32", make_model, index, **variant) > 2 * tolerance("bfloat16"), (
            name
        )
