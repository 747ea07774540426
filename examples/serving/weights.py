"""A checkpoint's tensors on the framework's device. Named tuples, which JAX takes as pytrees."""

from typing import NamedTuple

import numpy as np

from serving.checkpoint import Checkpoint
from serving.frameworks import Array, Framework


class Linear(NamedTuple):
    weight: Array
    bias: Array | None


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Linear
    attention_out: Linear
    mlp_norm: Array
    gate_up: Linear
    down: Linear


class Weights(NamedTuple):
    embedding: Array
    layers: list[Layer]
    final_norm: Array
    head: Linear


def load_weights(checkpoint: Checkpoint, framework: Framework) -> Weights:
    config = checkpoint.config
    hidden, mlp = config.hidden_size, config.mlp_size
    q_width, kv_width = config.num_qo_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def stacked(rows_by_name: dict[str, int], suffix: str, *columns: int) -> Array:
        parts = [checkpoint.tensor(f"{name}.{suffix}", rows, *columns) for name, rows in rows_by_name.items()]
        return framework.array(np.concatenate([part.astype(framework.dtype, copy=False) for part in parts]))

    def norm(name: str) -> Array:
        return stacked({name: hidden}, "weight")

    def linear(prefix: str, columns: int, has_bias: bool, **rows_by_name: int) -> Linear:
        """Projections of one input are stacked, to take one matmul."""
        parts = {prefix + name: rows for name, rows in rows_by_name.items()}
        weight = framework.for_matmul(stacked(parts, "weight", columns))
        return Linear(weight, stacked(parts, "bias") if has_bias else None)

    def layer(prefix: str) -> Layer:
        in_attention, in_mlp = f"{prefix}.self_attn.", f"{prefix}.mlp."
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=linear(
                in_attention,
                hidden,
                config.has_attention_bias,
                q_proj=q_width,
                k_proj=kv_width,
                v_proj=kv_width,
            ),
            attention_out=linear(in_attention, q_width, config.has_attention_bias, o_proj=hidden),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=linear(in_mlp, hidden, config.has_mlp_bias, gate_proj=mlp, up_proj=mlp),
            down=linear(in_mlp, mlp, config.has_mlp_bias, down_proj=hidden),
        )

    embedding = stacked({"model.embed_tokens": config.vocab_size}, "weight", hidden)
    head = embedding if config.has_tied_head else stacked({"lm_head": config.vocab_size}, "weight", hidden)
    return Weights(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_layers)],
        final_norm=norm("model.norm"),
        head=Linear(framework.for_matmul(head), None),
    )
