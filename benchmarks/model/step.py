"""kernrt's step, from token ids to the next ones. Its text is the same in every framework."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import kernrt
from benchmarks.model.cases import NORM_EPS, ROPE_THETA, Case
from benchmarks.model.inputs import Array, Batch, Cache, Projection, Weights

FP8 = "float8_e4m3fn"


class Outputs(NamedTuple):
    tokens: Array
    logits: Array
    caches: list[Cache]


Step: TypeAlias = Callable[[Weights, list[Cache], Batch], Outputs]


def kernrt_step(case: Case) -> Step:
    model = case.model
    attention = kernrt.Attention(
        num_qo_heads=model.qo_heads,
        num_kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        dtype="bfloat16",
        causal=True,
    )

    def step(weights: Weights, caches: list[Cache], batch: Batch) -> Outputs:
        residual = weights.embedding[batch.token_ids]
        qo_indptr = None if case.is_decode else batch.qo_indptr
        plan = attention.plan(
            batch.kv_lens, qo_indptr=qo_indptr, max_tokens=case.tokens, max_kv_len=case.kv_len
        )
        x, updated = None, []
        followers = [*(layer.qkv for layer in weights.layers[1:]), weights.head]
        for layer, cache, follower in zip(weights.layers, caches, followers, strict=True):
            x, residual = _add_and_norm(x, residual, layer.attention_norm, layer.qkv)
            qkv = _project(x, layer.qkv, layer.attention_out).reshape(case.tokens, -1, model.head_dim)
            q, k, v = kernrt.rope_and_append(
                qkv, None, None, batch.positions, cache.k, cache.v, batch.slots, theta=ROPE_THETA
            )
            updated.append(Cache(k, v))
            x = plan.run(q, k, v, batch.page_table).reshape(case.tokens, -1)
            if case.is_fp8:
                x, _ = kernrt.quantize(x, FP8, scale=layer.attention_out.input_scale)
            x = _project(x, layer.attention_out, layer.gate_up)
            x, residual = _add_and_norm(x, residual, layer.mlp_norm, layer.gate_up)
            x = _project(_project_and_gate(x, layer.gate_up, layer.down), layer.down, follower)
        x, _ = _add_and_norm(x, residual, weights.final_norm, weights.head)
        logits = _project(x[-case.requests :], weights.head)
        return Outputs(kernrt.sample(logits, seed=0, temperature=0.0), logits, updated)

    return step


def _project(x: Array, by: Projection, before: Projection | None = None) -> Array:
    next_weight = before.weight if before else None
    return kernrt.linear(
        x, by.weight, x_scale=by.input_scale, weight_scale=by.weight_scale, next_weight=next_weight
    )


def _add_and_norm(x: Array | None, residual: Array, weight: Array, feeds: Projection) -> tuple[Array, Array]:
    scale = feeds.input_scale
    if x is None and scale is None:
        return kernrt.rmsnorm(residual, weight, NORM_EPS), residual
    if x is None:
        return kernrt.rmsnorm_and_quantize(residual, weight, FP8, NORM_EPS, scale=scale)[0], residual
    if scale is None:
        return kernrt.add_rmsnorm(x, residual, weight, NORM_EPS)
    x, _, residual = kernrt.add_rmsnorm_and_quantize(x, residual, weight, FP8, NORM_EPS, scale=scale)
    return x, residual


def _project_and_gate(x: Array, by: Projection, feeds: Projection) -> Array:
    if feeds.input_scale is None:
        return kernrt.gated_linear(x, by.weight)
    return kernrt.gated_linear_and_quantize(
        x, by.weight, FP8, x_scale=by.input_scale, weight_scale=by.weight_scale, scale=feeds.input_scale
    )[0]
