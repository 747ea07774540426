"""Users' variants of attention, beside the built-in soft cap and PyTorch's FlexAttention."""

from functools import partial

from benchmarks.attention import uniform
from benchmarks.harness import Suite
from benchmarks.variants import (
    BUILT_IN,
    FLEX,
    VariantCase,
    documents,
    items,
    relative_bias,
    sigmoid,
    soft_cap,
)

_DECODE, _PREFILL = uniform(64, 1, 4096), uniform(4, 4096, 4096)
_LONG, _LONG_FULL = uniform(1, 16384, 16384), uniform(1, 16384, 16384, causal=False)

SUITE = Suite(
    [
        VariantCase("cap decode b64 kv4096", _DECODE, soft_cap),
        VariantCase("cap decode b1 kv1024", uniform(1, 1, 1024), soft_cap),
        VariantCase("cap causal b4 s4096", _PREFILL, soft_cap),
        VariantCase(
            "cap causal b4 s4096 d64", uniform(4, 4096, 4096, num_qo_heads=64, head_dim=64), soft_cap
        ),
        VariantCase(
            "cap causal b4 s4096 d256", uniform(4, 4096, 4096, num_qo_heads=16, head_dim=256), soft_cap
        ),
        VariantCase("bias decode b64 kv4096", _DECODE, relative_bias),
        VariantCase("bias causal b4 s4096", _PREFILL, relative_bias),
        VariantCase(
            "bias full b4 s2048 mha", uniform(4, 2048, 2048, num_kv_heads=32, causal=False), relative_bias
        ),
        VariantCase("documents 8 causal s16384", _LONG, partial(documents, count=8)),
        VariantCase("documents 64 causal s16384", _LONG, partial(documents, count=64)),
        VariantCase("documents 8 full s16384", _LONG_FULL, partial(documents, count=8)),
        VariantCase("items 64 s8192", uniform(1, 8192, 8192), partial(items, count=64)),
        VariantCase("sigmoid causal b4 s4096", _PREFILL, sigmoid),
    ],
    peers=[BUILT_IN, FLEX],
)
