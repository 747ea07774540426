"""A checkpoint's tensors on the framework's device. Named tuples, which JAX takes as pytrees."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from serving.checkpoint import Checkpoint
from serving.frameworks import Array, Framework
from serving.linear import Linear, load_linear
from serving.shard import Shard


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
    """The embedding and the head are never quantised. Every rank has them whole, and the norms."""
    config = checkpoint.config
    hidden, mlp = config.hidden_size, config.mlp_size
    q_width, kv_width = config.num_qo_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def tensor(name: str, *shape: int) -> NDArray[Any]:
        return checkpoint.tensor(name, *shape).astype(framework.dtype, copy=False)

    def norm(name: str) -> Array:
        return framework.array(tensor(f"{name}.weight", hidden))

    def table(name: str) -> Array:
        return framework.array(tensor(f"{name}.weight", config.vocab_size, hidden))

    def split_by_output(prefix: str, has_bias: bool, **rows_by_name: int) -> Linear:
        """Projections of one input are stacked, to take one product. A rank has its rows of each."""
        parts = {prefix + name: rows for name, rows in rows_by_name.items()}
        weights = [tensor(f"{name}.weight", rows, hidden) for name, rows in parts.items()]
        biases = [tensor(f"{name}.bias", rows) for name, rows in parts.items() if has_bias]

        def load(device: Framework, shard: Shard) -> Linear:
            bias = shard.rows_of(biases) if has_bias else None
            return load_linear(device, shard.rows_of(weights), bias, quantization)

        return framework.sharded(load, axis=0)

    def split_by_input(name: str, has_bias: bool, columns: int) -> Linear:
        weight = tensor(f"{name}.weight", hidden, columns)
        bias = tensor(f"{name}.bias", hidden) if has_bias else None

        def load(device: Framework, shard: Shard) -> Linear:
            term = None if bias is None else shard.term_of(bias)
            return load_linear(device, shard.columns_of(weight), term, quantization)

        return framework.sharded(load, axis=0)

    def layer(prefix: str) -> Layer:
        in_attention, in_mlp = f"{prefix}.self_attn.", f"{prefix}.mlp."
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=split_by_output(
                in_attention, config.has_attention_bias, q_proj=q_width, k_proj=kv_width, v_proj=kv_width
            ),
            attention_out=split_by_input(f"{in_attention}o_proj", config.has_attention_bias, q_width),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=split_by_output(in_mlp, config.has_mlp_bias, gate_proj=mlp, up_proj=mlp),
            down=split_by_input(f"{in_mlp}down_proj", config.has_mlp_bias, mlp),
        )

    embedding = table("model.embed_tokens")
    return Weights(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_layers)],
        final_norm=norm("model.norm"),
        head=Linear(embedding if config.has_tied_head else table("lm_head")),
    )
