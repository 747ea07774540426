"""A checkpoint's tensors on the framework's device. Named tuples, which JAX takes as pytrees."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.checkpoint import Checkpoint
from serving.frameworks import Array, Framework
from serving.linear import Linear, load_linear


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


def load_weights(checkpoint: Checkpoint, framework: Framework, quantization: str | None) -> Weights:
    """The embedding and the head are never quantised."""
    config = checkpoint.config
    hidden, mlp = config.hidden_size, config.mlp_size
    q_width, kv_width = config.num_qo_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def stacked(rows_by_name: dict[str, int], suffix: str, *columns: int) -> NDArray[Any]:
        parts = [checkpoint.tensor(f"{name}.{suffix}", rows, *columns) for name, rows in rows_by_name.items()]
        return np.concatenate([part.astype(framework.dtype, copy=False) for part in parts])

    def norm(name: str) -> Array:
        return framework.array(stacked({name: hidden}, "weight"))

    def table(name: str) -> Array:
        return framework.array(stacked({name: config.vocab_size}, "weight", hidden))

    def linear(prefix: str, columns: int, has_bias: bool, **rows_by_name: int) -> Linear:
        """Projections of one input are stacked, to take one product."""
        parts = {prefix + name: rows for name, rows in rows_by_name.items()}
        bias = stacked(parts, "bias") if has_bias else None
        return load_linear(framework, stacked(parts, "weight", columns), bias, quantization)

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

    embedding = table("model.embed_tokens")
    return Weights(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_layers)],
        final_norm=norm("model.norm"),
        head=Linear(embedding if config.has_tied_head else table("lm_head")),
    )
