"""Attention with one query a request, or a few. Named by requests, queries, keys, and query / KV heads."""

from benchmarks.attention import E4M3, Shape, skewed_lengths, uniform
from benchmarks.attention_case import AttentionCase
from benchmarks.harness import Suite

SHAPES = {
    "decode b1 kv1024": uniform(1, 1, 1024),
    "decode b1 kv32768": uniform(1, 1, 32768),
    "decode b8 kv4096": uniform(8, 1, 4096),
    "decode b64 kv1024": uniform(64, 1, 1024),
    "decode b64 kv4096": uniform(64, 1, 4096),
    "decode b256 kv512": uniform(256, 1, 512),
    "decode skewed b64": Shape((1,) * 64, skewed_lengths(64, 128, 32768)),
    "decode b64 kv4096 page1": uniform(64, 1, 4096, page_size=1),
    "decode b64 kv4096 h8/1": uniform(64, 1, 4096, num_qo_heads=8, num_kv_heads=1),
    "decode b32 kv4096 h28/4": uniform(32, 1, 4096, num_qo_heads=28, num_kv_heads=4),
    "verify b32 q4 kv4096": uniform(32, 4, 4096),
    "decode b64 kv4096 fp8kv": uniform(64, 1, 4096, kv_dtype=E4M3),
}

SUITE = Suite(
    [AttentionCase(name, shape) for name, shape in SHAPES.items()],
    peers=["FlashInfer FA2", "FlashInfer XQA", "FlashInfer BatchAttention", "cuDNN, contiguous"],
)
