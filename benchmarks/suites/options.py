"""What each option of attention costs or saves. A plain case comes first, and then its options."""

from dataclasses import replace
from typing import Any

from benchmarks.attention import E4M3, E5M2, Shape, uniform
from benchmarks.attention_case import AttentionCase
from benchmarks.harness import Suite
from benchmarks.suites import decode, prefill

VARIANTS: dict[str, dict[str, Any]] = {
    "fp8kv": {"kv_dtype": E4M3},
    "e5m2kv": {"kv_dtype": E5M2},
    "fp8": {"dtype": E4M3},
    "invariant": {"batch_invariant": True},
    "cap": {"soft_cap": 50.0},
    "sinks": {"sinks": True},
    "alibi": {"alibi": True},
    "rope": {"rope_theta": 1e4},
    "tree": {"tree_mask": True},
    "sparse25": {"block": (128, 128), "block_density": 0.25},
    "d80": {"head_dim": 80},
    "d96": {"head_dim": 96},
    # With the bytes and the arithmetic of the plain case.
    "d512": {"head_dim": 512, "num_qo_heads": 8, "num_kv_heads": 2},
    "shared": {"shared_keys": 16384},
    "prefix": {"shared_keys": 16384, "prefix_hint": True},
}

_PLAIN = {
    **decode.SHAPES,
    **prefill.SHAPES,
    "decode b64 kv4096 d64": uniform(64, 1, 4096, num_qo_heads=64, head_dim=64),
    "decode b64 kv4096 d256": uniform(64, 1, 4096, num_qo_heads=16, head_dim=256),
    "decode b64 kv16384+128": uniform(64, 1, 16384 + 128),
    "full q1024 kv1024": uniform(1, 1024, 1024, causal=False),
    "full q32768 kv1024": uniform(1, 32768, 1024, causal=False),
}


def _with(name: str, *variants: str) -> dict[str, Shape]:
    plain = _PLAIN[name]
    return {name: plain} | {f"{name} {each}": replace(plain, **VARIANTS[each]) for each in variants}


def _windowed(batch: int, qo_len: int) -> Shape:
    return uniform(batch, qo_len, 32768, window_left=1023)


SHAPES = {
    **_with("decode b1 kv1024"),
    "decode b1 kv32768 window1024": _windowed(1, 1),
    **_with("decode b1 kv32768", "fp8kv", "invariant"),
    **_with("decode b64 kv1024", "fp8kv", "invariant"),
    "decode b64 kv32768 window1024": _windowed(64, 1),
    **_with("decode b64 kv4096", "fp8kv", "e5m2kv", "invariant", "alibi", "rope", "d80", "d96", "d512"),
    **_with("decode b64 kv4096 d64", "fp8kv", "sinks"),
    **_with("decode b64 kv4096 d256", "fp8kv", "cap"),
    **_with("decode skewed b64", "invariant"),
    **_with("decode b64 kv16384+128", "shared", "prefix"),
    **_with("verify b32 q4 kv4096", "tree"),
    **_with("prefill full b2 s8192", "fp8", "fp8kv", "sparse25"),
    **_with("prefill causal b4 s4096", "fp8", "fp8kv", "invariant", "alibi", "rope", "d80", "d96", "d512"),
    **_with("prefill causal b4 s4096 d64", "sinks"),
    **_with("prefill causal b4 s4096 d256", "cap"),
    **_with("full q1024 kv1024"),
    "chunk q1024 kv32768 window1024": _windowed(1, 1024),
    **_with("full q32768 kv1024"),
    "prefill s32768 window1024": _windowed(1, 32768),
}

SUITE = Suite([AttentionCase(name, shape) for name, shape in SHAPES.items()], peers=[])
