"""An expert block on kernrt gives the output of those in small DeepSeek V3 and Qwen3-MoE models."""

import gc
from functools import cache

import numpy as np
import pytest

import kernrt
from backends import DTYPES, ROUNDING, Backend
from test_streams import PRESENT, STREAMS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HIDDEN = 256
SIZES = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "experts_implementation": "eager",
}
# A decode step, a small batch and a prefill.
TOKEN_COUNTS = [1, 6, 150]


def deepseek_v3():
    config = transformers.DeepseekV3Config(
        **SIZES,
        n_routed_experts=24,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        n_shared_experts=2,
        first_k_dense_replace=0,
        q_lora_rank=16,
        kv_lora_rank=16,
    )
    return transformers.DeepseekV3Model(config)


def qwen3_moe():
    return transformers.Qwen3MoeModel(transformers.Qwen3MoeConfig(**SIZES, num_experts=16))


def exact_in_16_bits(rng, shape, deviation):
    """So that in every dtype the router sees what the model's does, and chooses alike."""
    return torch.from_numpy(rng.normal(0, deviation, shape)).bfloat16().half().float()


@cache
def block_of(make_model):
    model, rng = make_model().float().eval().requires_grad_(False), np.random.default_rng(1)
    block = model.layers[0].mlp
    # Projections keep the scale of their input, and the router's bias changes some choices.
    for weight in block.state_dict().values():
        weight.copy_(exact_in_16_bits(rng, weight.shape, weight.shape[-1] ** -0.5))
    return model.config, block


def gate_up_of(mlp):
    return torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])


def matrices_of(block):
    """Some versions of transformers stack the experts' weights, and others keep a module for each."""
    experts = block.experts
    if hasattr(experts, "gate_up_proj"):
        matrices = {"gate_up": experts.gate_up_proj, "down": experts.down_proj}
    else:
        matrices = {
            "gate_up": torch.stack([gate_up_of(expert) for expert in experts]),
            "down": torch.stack([expert.down_proj.weight for expert in experts]),
        }
    if shared := getattr(block, "shared_experts", None):
        matrices |= {"shared_gate_up": gate_up_of(shared), "shared_down": shared.down_proj.weight.T}
    return matrices | {"router": block.gate.weight}


def routing_of(config, block):
    """What an engine reads from the model, under kernrt's names."""
    routing = {"top_k": config.num_experts_per_tok, "renormalize": config.norm_topk_prob}
    if config.model_type == "deepseek_v3":
        routing |= {
            "scoring": "sigmoid",
            "bias": block.gate.e_score_correction_bias.numpy(),
            "num_groups": config.n_group,
            "top_groups": config.topk_group,
            "scale": config.routed_scaling_factor,
        }
    return routing


def on_kernrt(backend, dtype, make_model, **changes):
    """The block as a function of `[tokens, hidden]`."""
    config, block = block_of(make_model)
    matrices = {
        name: backend.array(matrix.numpy().astype(DTYPES[dtype], order="C"))
        for name, matrix in matrices_of(block).items()
    }
    routing = routing_of(config, block) | changes
    if routing.get("bias") is not None:
        routing["bias"] = backend.array(routing["bias"])

    def forward(x):
        weights, ids = kernrt.moe_route(kernrt.linear(x, matrices["router"], out_dtype="float32"), **routing)
        routed = kernrt.moe(x, ids, weights, matrices["gate_up"], matrices["down"])
        if "shared_down" not in matrices:
            return routed
        shared = kernrt.silu_and_mul(kernrt.linear(x, matrices["shared_gate_up"]))
        return kernrt.gemm(shared, matrices["shared_down"], routed, beta=1.0)

    return forward


def make_input(backend, rng, tokens, dtype):
    x = exact_in_16_bits(rng, (tokens, HIDDEN), 1)
    return x, backend.array(x.numpy().astype(DTYPES[dtype]))


def error_of(backend, out, make_model, x):
    """Of the worst token, relative to the length of its output."""
    expected = block_of(make_model)[1](x[None])
    expected = (expected[0] if isinstance(expected, tuple) else expected)[0].numpy()
    return np.max(
        np.linalg.norm(backend.float64(out) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    )


def tolerance(dtype):
    """Six roundings, of which SiLU may double the gate's, and two fp32 sums on either side."""
    return 7 * ROUNDING[dtype] + 4 * HIDDEN**0.5 * ROUNDING["float32"]


each_model = pytest.mark.parametrize("make_model", [deepseek_v3, qwen3_moe])


@each_model
def test_the_output_is_that_of_the_block(backend, rng, make_model):
    for dtype in ["float16", "bfloat16"] + ["float32"] * (not backend.on_gpu):
        forward = on_kernrt(backend, dtype, make_model)
        for tokens in TOKEN_COUNTS:
            x, array = make_input(backend, rng, tokens, dtype)
            assert error_of(backend, forward(array), make_model, x) < tolerance(dtype), (dtype, tokens)


@pytest.mark.parametrize(
    ("make_model", "change"),
    [
        (deepseek_v3, {"scoring": "softmax"}),
        (deepseek_v3, {"bias": None}),
        (deepseek_v3, {"top_groups": 4}),
        (deepseek_v3, {"renormalize": False}),
        (deepseek_v3, {"scale": 1.0}),
        (qwen3_moe, {"scoring": "sigmoid"}),
        (qwen3_moe, {"renormalize": False}),
    ],
)
def test_every_option_matters(rng, make_model, change):
    backend = Backend()
    x, array = make_input(backend, rng, 40, "float32")
    out = on_kernrt(backend, "float32", make_model, **change)(array)
    assert error_of(backend, out, make_model, x) > 2 * tolerance("bfloat16")


@pytest.mark.parametrize("backend", PRESENT.values(), ids=list(PRESENT))
@each_model
@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_one_graph_holds_the_block_and_follows_its_routing(backend, rng, make_model, tokens):
    streams, forward = STREAMS[backend.name](), on_kernrt(backend, "bfloat16", make_model)
    _, captured = make_input(backend, rng, tokens, "bfloat16")
    gc.collect()  # collecting an earlier test's arrays could end the capture
    replay, out = streams.capture(lambda: forward(captured))
    for _ in range(3):
        x, array = make_input(backend, rng, tokens, "bfloat16")
        streams.copy(captured, array)
        replay()
        streams.synchronize()
        assert error_of(backend, out, make_model, x) < tolerance("bfloat16")
