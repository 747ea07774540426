"""The table of dtypes in docs/support.md is exactly what the ops accept."""

import re
from collections import defaultdict

import numpy as np

import kernrt
from backends import DTYPES, FP8_DTYPES
from doc_pages import PAGES

TRIED = {
    "fp16": np.float16,
    "bf16": DTYPES["bfloat16"],
    "fp32": np.float32,
    "fp64": np.float64,
    "e4m3": FP8_DTYPES["float8_e4m3fn"],
    "e5m2": FP8_DTYPES["float8_e5m2"],
    **{name: np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "int64")},
}


def table():
    """For each op and array, the dtypes that the CPU takes and those that a GPU does."""
    rows = re.search(r"(?s)\| Ops \| Array \|.*?-\|\n(.*?)\n\n", PAGES["support.md"].read_text())[1]
    listed, cells = defaultdict(lambda: (set(), set())), [""] * 7
    for row in rows.splitlines():
        cells = [cell.strip() or above for cell, above in zip(row.split("|")[1:-1], cells, strict=True)]
        ops, array, dtypes, cpu, *gpus = cells
        # Where a row depends on another array, its call makes that one bfloat16.
        names = TRIED if dtypes == "Any" else re.sub(r"That of [^,]*", "bf16", dtypes).split(", ")
        (gpu_refuses,) = {gpu == "Refused" for gpu in gpus}
        for op in re.findall(r"`(\w+)`", ops):
            for taken, refuses in zip(listed[op, array], (cpu == "Refused", gpu_refuses), strict=True):
                taken.update(() if refuses else names)
    return listed


class Zeros:
    """Makes a backend's arrays. Calling it gives zeros of the dtype that is being tried."""

    def __init__(self, backend, dtype):
        self.backend, self.dtype = backend, np.dtype(dtype).name
        self._dtype = dtype

    def __call__(self, *shape):
        return self.of(self._dtype, *shape)

    def of(self, dtype, *shape):
        return self.backend.array(np.zeros(shape, dtype))

    def bf16(self, *shape):
        return self.of(TRIED["bf16"], *shape)

    def i32(self, *shape):
        return self.of(np.int32, *shape)

    def ints(self, *values):
        return self.backend.array(np.array(values, np.int32))


def planned(z, q, kv):
    dtypes = {"dtype": q(1).dtype, "kv_dtype": kv(1).dtype}
    plan = kernrt.Attention(num_qo_heads=1, num_kv_heads=1, head_dim=128, **dtypes).plan(z.ints(1))
    return plan.run(q(1, 1, 128), kv(1, 16, 1, 128), kv(1, 16, 1, 128), z.i32(1, 1))


def latent(z, q, kv):
    plan = kernrt.MLA(num_heads=1, sm_scale=1.0, dtype=q(1).dtype, kv_dtype=kv(1).dtype).plan(z.ints(1))
    return plan.run(q(1, 1, 512), q(1, 1, 64), kv(1, 16, 576), z.i32(1, 1))


def appended(z, new, cache):
    return new(1, 1, 128), new(1, 1, 128), cache(1, 16, 1, 128), cache(1, 16, 1, 128), z.i32(1)


def rope_and_append(z, new, cache):
    k, v, *rest = appended(z, new, cache)
    return kernrt.rope_and_append(new(1, 1, 128), k, v, z.i32(1), *rest)


def moe(z, x, expert):
    gate_up, down, options = expert(1, 256, 128), expert(1, 128, 128), {}
    if gate_up.dtype != x(1).dtype:
        scales = {"gate_up_scale": z.of(np.float32, 1, 2, 1), "down_scale": z.of(np.float32, 1, 1, 1)}
        options = scales | {"block": (128, 128)}
    return kernrt.moe(x(1, 128), z.i32(1, 1), z.bf16(1, 1), gate_up, down, **options)


def all_reduce(z):
    device = "cuda:0" if z.backend.on_gpu else "cpu"
    with kernrt.AllReduce(rank=0, world_size=1, all_gather=lambda own: [own], device=device) as ranks:
        return z.backend.array(z.backend.numpy(ranks.sum(z(1, 128))))  # JAX must finish before it closes


def int4(z, *leading):
    return {"weight_scale": z(*leading, 16, 1), "block": (1, 128)}


QUANTISERS = {
    "quantize": lambda x, dtype: kernrt.quantize(x(1, 128), dtype),
    "rmsnorm_and_quantize": lambda x, dtype: kernrt.rmsnorm_and_quantize(x(1, 128), x(128), dtype),
    "gate_and_quantize": lambda x, dtype: kernrt.gate_and_quantize(x(1, 128), dtype),
    "add_rmsnorm_and_quantize": lambda x, dtype: kernrt.add_rmsnorm_and_quantize(
        x(1, 128), x(1, 128), x(128), dtype
    ),
}
OF_ONE_ARRAY = ["silu_and_mul", "gelu_and_mul", "clamped_swiglu", "pack_int4", "packbits"]
OF_ONE_ARRAY += ["softmax", "renormalize", "filter_logits"]
INT4 = "`x`, with 4-bit weights"
GATED = "gated_linear_and_quantize"
CALLS = {
    **{(op, "Input"): lambda z, op=op: getattr(kernrt, op)(z(1, 128)) for op in OF_ONE_ARRAY},
    **{(op, "Input"): lambda z, call=call: call(z, "int8") for op, call in QUANTISERS.items()},
    **{(op, "Result"): lambda z, call=call: call(z.bf16, z.dtype) for op, call in QUANTISERS.items()},
    ("Attention", "`q`"): lambda z: planned(z, z, z),
    ("Attention", "`k`, `v`"): lambda z: planned(z, z.bf16, z),
    ("attention", "`q`"): lambda z: kernrt.attention(z(1, 1, 128), z(1, 1, 128), z(1, 1, 128)),
    ("attention", "`k`, `v`"): lambda z: kernrt.attention(z.bf16(1, 1, 128), z(1, 1, 128), z(1, 1, 128)),
    ("MLA", "Queries"): lambda z: latent(z, z, z),
    ("MLA", "Cache"): lambda z: latent(z, z.bf16, z),
    ("append_kv", "Input"): lambda z: kernrt.append_kv(*appended(z, z, z)),
    ("append_kv", "Cache"): lambda z: kernrt.append_kv(*appended(z, z.bf16, z)),
    ("append_mla", "Input"): lambda z: kernrt.append_mla(z(1, 512), z(1, 64), z(1, 16, 576), z.i32(1)),
    ("append_mla", "Cache"): lambda z: kernrt.append_mla(
        z.bf16(1, 512), z.bf16(1, 64), z(1, 16, 576), z.i32(1)
    ),
    ("rope", "Input"): lambda z: kernrt.rope(z(1, 1, 128), z(1, 1, 128), z.i32(1)),
    ("rope_and_append", "Input"): lambda z: rope_and_append(z, z, z),
    ("rope_and_append", "Cache"): lambda z: rope_and_append(z, z.bf16, z),
    ("merge_states", "Input"): lambda z: kernrt.merge_states(z(2, 1, 128), z.of(np.float32, 2, 1), axis=0),
    ("locate_tokens", "Input"): lambda z: kernrt.locate_tokens(z(1), z(1, 1), page_size=16),
    ("kv_lens_from_pages", "Input"): lambda z: kernrt.kv_lens_from_pages(z(2), z(1), page_size=16),
    ("moe_sort", "Input"): lambda z: kernrt.moe_sort(z(1, 1), 1),
    ("build_tree", "Input"): lambda z: kernrt.build_tree(z.ints([-1]), z(1)),
    ("rmsnorm", "Input"): lambda z: kernrt.rmsnorm(z(1, 128), z(128)),
    ("add_rmsnorm", "Input"): lambda z: kernrt.add_rmsnorm(z(1, 128), z(1, 128), z(128)),
    ("layernorm", "Input"): lambda z: kernrt.layernorm(z(1, 128), z(128)),
    ("gemm", "Operands"): lambda z: kernrt.gemm(z(1, 128), z(128, 16)),
    ("linear", "Operands"): lambda z: kernrt.linear(z(1, 128), z(16, 128)),
    ("linear", INT4): lambda z: kernrt.linear(z(1, 128), z.i32(16, 16), **int4(z)),
    ("gated_linear", "Operands"): lambda z: kernrt.gated_linear(z(1, 128), z(16, 128)),
    ("gated_linear", INT4): lambda z: kernrt.gated_linear(z(1, 128), z.i32(16, 16), **int4(z)),
    (GATED, "Operands"): lambda z: kernrt.gated_linear_and_quantize(z(1, 128), z(16, 128), "int8"),
    (GATED, INT4): lambda z: kernrt.gated_linear_and_quantize(z(1, 128), z.i32(16, 16), "int8", **int4(z)),
    (GATED, "Result"): lambda z: kernrt.gated_linear_and_quantize(z.bf16(1, 128), z.bf16(16, 128), z.dtype),
    ("grouped_linear", "Operands"): lambda z: kernrt.grouped_linear(z(1, 128), z(1, 16, 128), z.ints(0, 1)),
    ("grouped_linear", INT4): lambda z: kernrt.grouped_linear(
        z(1, 128), z.i32(1, 16, 16), z.ints(0, 1), **int4(z, 1)
    ),
    ("repack_awq", "Scales"): lambda z: kernrt.repack_awq(z.i32(128, 2), z(1, 16), z.i32(1, 2)),
    ("repack_gptq", "Scales"): lambda z: kernrt.repack_gptq(z.i32(16, 16), z(1, 16), z.i32(1, 2)),
    ("dequantize_awq", "Scales"): lambda z: kernrt.dequantize_awq(z.i32(128, 2), z(1, 16), z.i32(1, 2)),
    ("moe_route", "Input"): lambda z: kernrt.moe_route(z(1, 8), 2),
    ("moe", "Input"): lambda z: moe(z, z, z),
    ("moe", "Experts"): lambda z: moe(z, z.bf16, z),
    ("moe_combine", "Input"): lambda z: kernrt.moe_combine(z(1, 128), z.i32(1, 1)),
    ("moe_permute", "Input"): lambda z: kernrt.moe_permute(z(1, 128), z.i32(1), 1),
    ("sample", "Input"): lambda z: kernrt.sample(z(1, 128), seed=0),
    ("top_k", "Input"): lambda z: kernrt.top_k(z(1, 128), 2),
    ("apply_token_bitmask", "Input"): lambda z: kernrt.apply_token_bitmask(z(1, 128), z.i32(1, 4)),
    ("verify_chain", "Probabilities"): lambda z: kernrt.verify_chain(None, z.i32(1, 1), z(1, 2, 128), seed=0),
    ("verify_tree", "Probabilities"): lambda z: kernrt.verify_tree(
        z.ints([-1, 0]), z.i32(1, 2), z(1, 2, 128), seed=0
    ),
    ("segment_packbits", "Input"): lambda z: kernrt.segment_packbits(z(128), z.ints(0, 128)),
    ("AllReduce", "Input"): all_reduce,
}


def accepts(backend, call, dtype):
    try:
        results = call(Zeros(backend, dtype))
    except TypeError:
        return False
    for result in results if isinstance(results, tuple) else [results]:
        backend.numpy(result)  # a GPU, and JAX, may fail only now
    return True


def test_the_table_has_every_op():
    no_ops = {"AttentionVariant", "CompileError", "MLAPlan", "Plan", "jit", "load_op"}
    assert {op for op, _ in table()} == set(kernrt.__all__) - no_ops
    assert table().keys() == CALLS.keys()


def test_the_ops_accept_the_listed_dtypes_and_no_others(backend):
    # JAX would narrow these.
    tried = TRIED.keys() - ({"fp64", "int64"} if backend.framework == "jax" else set())
    listed = {row: by_device[backend.on_gpu] & tried for row, by_device in table().items()}
    accepted = {row: {name for name in tried if accepts(backend, CALLS[row], TRIED[name])} for row in listed}
    assert accepted == listed
