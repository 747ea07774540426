"""Attention with long queries, alone and among decodes. `s` is the number of both queries and keys."""

from benchmarks.attention import Shape, skewed_lengths, uniform
from benchmarks.attention_case import AttentionCase
from benchmarks.harness import Suite

_RAGGED = skewed_lengths(32, 32, 4096)

SHAPES = {
    "prefill causal b1 s512": uniform(1, 512, 512),
    "prefill causal b16 s1024": uniform(16, 1024, 1024),
    "prefill causal b4 s4096": uniform(4, 4096, 4096),
    "prefill causal b1 s16384": uniform(1, 16384, 16384),
    "prefill full b2 s8192": uniform(2, 8192, 8192, causal=False),
    "prefill ragged b32": Shape(_RAGGED, _RAGGED),
    "chunk q512 kv16384": uniform(1, 512, 16384),
    "prefill causal b4 s4096 d64": uniform(4, 4096, 4096, num_qo_heads=64, head_dim=64),
    "prefill causal b4 s4096 d256": uniform(4, 4096, 4096, num_qo_heads=16, head_dim=256),
    "mixed 1x2048 + 128 decodes": Shape((2048, *[1] * 128), (4096, *[2048] * 128)),
}

SUITE = Suite(
    [AttentionCase(name, shape) for name, shape in SHAPES.items()],
    peers=[
        "FlashInfer FA2",
        "FlashInfer FA3",
        "FlashInfer BatchAttention",
        "FlashInfer FA3, contiguous",
        "cuDNN, contiguous",
    ],
)
