"""One step of Llama. The same text runs eagerly, in a CUDA graph and under jax.jit, whole or sharded."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import kernrt
from serving.batch import BatchShape, unpack
from serving.cache import Cache
from serving.config import Config
from serving.frameworks import Array
from serving.weights import Weights

# (this rank's x, residual, the norm's weight, eps) -> (x, residual)
SumAndAddRmsNorm: TypeAlias = Callable[[Array, Array, Array, float], tuple[Array, Array]]


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


class Llama:
    """A rank is a model with fewer heads and a narrower MLP, whose outputs are terms of a sum."""

    def __init__(
        self, config: Config, dtype: str, sampling: Sampling, sum_and_add_rmsnorm: SumAndAddRmsNorm
    ) -> None:
        self.config = config
        self.sampling = sampling
        self.sum_and_add_rmsnorm = sum_and_add_rmsnorm
        self.attention = kernrt.Attention(
            num_qo_heads=config.num_qo_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            dtype=dtype,
            causal=True,
        )

    def step(
        self, weights: Weights, caches: list[Cache], packed: Array, shape: BatchShape
    ) -> tuple[Array, Array, list[Cache]]:
        """Each request's next token and the logits that it came from, and the updated caches."""
        batch = unpack(packed, shape)
        eps = self.config.norm_eps
        plan = self.attention.plan(
            batch.kv_lens,
            qo_indptr=None if shape.is_decode else batch.qo_indptr,
            max_tokens=shape.tokens,
            max_kv_len=shape.max_kv_len,
        )

        residual = weights.embedding[batch.token_ids]
        x = kernrt.rmsnorm(residual, weights.layers[0].attention_norm, eps)
        # The norm that follows a layer is fused with that layer's last addition.
        next_norms = [layer.attention_norm for layer in weights.layers[1:]] + [weights.final_norm]
        followers = [layer.qkv for layer in weights.layers[1:]] + [weights.head]
        updated = []
        for layer, cache, next_norm, follower in zip(
            weights.layers, caches, next_norms, followers, strict=True
        ):
            qkv = layer.qkv(x, before=layer.attention_out).reshape(shape.tokens, -1, self.config.head_dim)
            q, k_cache, v_cache = kernrt.rope_and_append(
                qkv, None, None, batch.positions, cache.k, cache.v, batch.slots, **self.config.rope_options
            )
            updated.append(Cache(k_cache, v_cache))
            attended = plan.run(q, k_cache, v_cache, batch.page_table)
            x = layer.attention_out(attended.reshape(shape.tokens, -1), before=layer.gate_up)
            x, residual = self.sum_and_add_rmsnorm(x, residual, layer.mlp_norm, eps)
            x = layer.down(kernrt.silu_and_mul(layer.gate_up(x, before=layer.down)), before=follower)
            x, residual = self.sum_and_add_rmsnorm(x, residual, next_norm, eps)

        logits = weights.head(x if shape.is_decode else x[batch.last_rows])
        # With the length as the offset, a request draws the same numbers however it is batched.
        # All ranks have the same logits and seeds, so they draw the same tokens.
        tokens = kernrt.sample(logits, seed=batch.seeds, offset=batch.kv_lens, **self.sampling._asdict())
        return tokens, logits, updated
