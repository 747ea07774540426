"""Small calls that are valid on the CPU and on a GPU, and between them pass every array of every op.

Axes that mean different things mostly differ in size, so that one can be resized in all arrays at once.
"""

from collections import defaultdict
from functools import partial

import ml_dtypes
import numpy as np

import kernrt
from bad_arguments.recording import record
from kernrt import _gemm, _moe

BF16, F16, F32, E4M3 = ml_dtypes.bfloat16, np.float16, np.float32, ml_dtypes.float8_e4m3fn


class Values:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, *shape, dtype=BF16, scale=1):
        return np.asarray(scale * self.rng.standard_normal(shape)).astype(dtype)

    def scales(self, *shape, dtype=F32):
        return np.asarray(self.rng.uniform(0.25, 1, shape)).astype(dtype)

    def below(self, end, *shape, dtype=np.int32):
        return self.rng.integers(0, end, shape).astype(dtype)

    def probabilities(self, *shape):
        return self.rng.dirichlet(np.ones(shape[-1]), shape[:-1]).astype(F32)


def ints(*values):
    return np.array(values, np.int32)


def rows(x):
    groups, given = (E4M3, {"group_size": 32}), ("int8", {"scale": x.scales(1)})
    for leading, width, dtype, quantisers in (((3, 5), 64, BF16, [groups, given]), ((), 37, F32, [groups])):
        one, other = x(*leading, width, dtype=dtype), x(*leading, width, dtype=dtype)
        gated, weight = x(*leading, 2 * width, dtype=dtype), x(width, dtype=dtype)
        kernrt.rmsnorm(one, weight)
        kernrt.add_rmsnorm(one, other, weight)
        kernrt.layernorm(one, weight, x(width, dtype=dtype))
        kernrt.silu_and_mul(gated)
        kernrt.gelu_and_mul(gated)
        kernrt.clamped_swiglu(gated, interleave=not leading)
        kernrt.quantize(one, E4M3, per_tensor=True)
        for stored, options in quantisers:
            kernrt.quantize(one, stored, **options)
            kernrt.rmsnorm_and_quantize(one, weight, stored, **options)
            kernrt.add_rmsnorm_and_quantize(one, other, weight, stored, **options)
            kernrt.gate_and_quantize(gated, stored, **options)
    kernrt.merge_states(x(3, 5, 64), x(3, 5, dtype=F32), x(3, 5, 64), x(3, 5, dtype=F32))
    kernrt.merge_states(x(6, dtype=F32), x(dtype=F32), x(6, dtype=F32), x(dtype=F32))
    kernrt.merge_states(x(3, 4, 5, 64), x(3, 4, 5, dtype=F32), axis=1)


def collectives(x, group):
    group.sum(x(3, 64))
    group.sum(x(37, dtype=F32))
    group.sum_and_add_rmsnorm(x(3, 64), x(3, 64), x(64))
    group.sum_and_add_rmsnorm(x(37, dtype=F32), x(37, dtype=F32), x(37, dtype=F32))


def caches(x):
    q, k, v = x(5, 6, 32), x(5, 2, 32), x(5, 2, 32)
    positions, slots = ints(0, 8, -1, 3, 4), ints(27, 0, -1, 9, 5)
    plain = x(7, 4, 2, 32), x(7, 4, 2, 32), slots
    narrow = x(7, 2, 4, 32, dtype=E4M3), x(7, 2, 4, 32, dtype=E4M3), slots
    scaled = {"layout": "HND", "k_scale": x.scales(2), "v_scale": x.scales(1)}
    everything = {"cos_sin": x(9, 16, dtype=F32), "q_weight": x(32), "k_weight": x(32), **scaled}
    kernrt.rope(q, k, positions, rope_scale=8.0, original_context=64)
    kernrt.rope(q, k, positions, cos_sin=x(9, 16, dtype=F32), interleave=True)
    kernrt.append_kv(k, v, *plain)
    kernrt.append_kv(k, v, *narrow, **scaled)
    for sources in ((q, k, v), (x(5, 10, 32), None, None)):
        kernrt.rope_and_append(*sources, positions, *plain)
        kernrt.rope_and_append(*sources, positions, *narrow, **everything)
    kernrt.append_mla(x(5, 512), x(5, 64), x(7, 4, 576), slots)
    parts = x(7, 4, 512, dtype=E4M3), x(7, 4, 64, dtype=E4M3)
    kernrt.append_mla(x(5, 512), x(5, 64), parts, slots, kv_scale=x.scales(1))

    lens, page_indptr = ints(5, 0, 17), ints(0, 2, 2, 7)
    kernrt.locate_tokens(lens, x.below(7, 3, 5), page_size=4)
    kernrt.locate_tokens(
        lens, x.below(7, 7), page_size=4, page_indptr=page_indptr, qo_indptr=ints(0, 2, 2, 8), max_tokens=9
    )
    kernrt.kv_lens_from_pages(page_indptr, ints(1, 0, 4), page_size=4)


def attention(x):
    def planner(portable=0, **options):
        sizes = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 64, "dtype": "bfloat16", "causal": True}
        return kernrt.Attention(**sizes | options, _tuning=(("portable", portable),))

    def options(tokens):
        scales = {"q_scale": x.scales(8), "k_scale": x.scales(2), "v_scale": x.scales(1)}
        return {
            "sinks": x(8),
            "alibi_slopes": x.scales(8),
            "mask": x.below(2, tokens, 12, dtype=bool),
            **scales,
        }

    lens, table = ints(70, 0, 37), x.below(7, 3, 8)
    entries = {"page_table": x.below(7, 9), "page_indptr": ints(0, 5, 5, 9)}
    mixed = {"qo_indptr": ints(0, 20, 20, 21), "max_tokens": 22}
    q, paged, packed = x(22, 8, 64), (x(7, 16, 2, 64), x(7, 16, 2, 64)), (x(107, 2, 64), x(107, 2, 64))
    planner().plan(lens, max_kv_len=80).run(x(3, 8, 64), *paged, table, return_lse=True)
    for portable in (0, 1):
        planner(portable).plan(lens, **mixed).run(q, *paged, **entries)
    planner(batch_invariant=True).plan(lens, max_kv_len=80, **mixed).run(q, *packed)
    planner(alibi=True, window_left=30, soft_cap=5.0, layout="HND", kv_dtype=E4M3).plan(lens, **mixed).run(
        q, x(7, 2, 16, 64, dtype=E4M3), x(7, 2, 16, 64, dtype=E4M3), table, return_lse=True, **options(22)
    )
    planner(dtype=E4M3, head_dim=128).plan(lens, **mixed).run(
        x(22, 8, 128, dtype=E4M3), x(7, 16, 2, 128, dtype=E4M3), x(7, 16, 2, 128, dtype=E4M3), table
    )
    prefixes = {"prefix_indptr": ints([0, 2, 3]), "prefix_lens": ints([32, 0])}
    planner().plan(ints(70, 40, 37), **prefixes).run(x(3, 8, 64), *paged, table[[0, 0, 2]], return_lse=True)
    pattern = {"block": (16, 16), "block_indptr": ints(0, 2, 4, 6), "block_indices": ints(0, 3, 1, 4, 0, 2)}
    planner().plan(lens, **mixed, **pattern).run(q, *paged, table)

    kernrt.attention(q, *packed, causal=True, return_lse=True)
    kernrt.attention(x(3, 8, 64), *packed, alibi=True, **options(3))
    kernrt.attention(q, *packed, rope_theta=1e4, mask=x.below(256, 22, 3, dtype=np.uint8), mask_width=20)
    kernrt.attention(q, *packed, **pattern | {"block_indptr": ints(0, 2, 4)})

    for portable in (0, 1):
        latent = {"num_heads": 6, "dtype": "bfloat16", "sm_scale": 0.07, "_tuning": (("portable", portable),)}
        kernrt.MLA(**latent).plan(lens).run(x(3, 6, 512), x(3, 6, 64), x(7, 16, 576), table, return_lse=True)
        parts = x(7, 16, 512, dtype=E4M3), x(7, 16, 64, dtype=E4M3)
        kernrt.MLA(**latent, kv_dtype=E4M3).plan(lens, qo_indptr=ints(0, 3, 3, 4), max_tokens=5).run(
            x(5, 6, 512), x(5, 6, 64), parts, **entries, kv_scale=x.scales(1)
        )


def products(x):
    def quantised(function, experts, *third, **options):
        function(
            x(19, 256, dtype=E4M3), x(*experts, 136, 256, dtype=E4M3), *third, block=(128, 128),
            x_scale=x.scales(19, 2), weight_scale=x.scales(*experts, 2, 2), **options,
        )  # fmt: skip
        function(
            x(19, 128), x.below(1 << 31, *experts, 24, 16), *third, block=(1, 32), **options,
            weight_scale=x.scales(*experts, 24, 4, dtype=BF16),
            weight_zero=x.below(16, *experts, 24, 4, dtype=np.int8),
        )  # fmt: skip

    indptr, indices = ints(0, 7, 7, 12, 18), ints(2, 0, -1, 1)
    kernrt.gemm(x(5, 7, dtype=F32), x(7, 9, dtype=F32), x(9, dtype=F32), beta=0.5)
    kernrt.linear(x(1, 64), x(24, 64), next_weight=x(128, 64))
    kernrt.linear(x(2, 3, 5, 64, dtype=F16), x(3, 24, 64, dtype=F16), bias=x(3, 24))
    kernrt.linear(x.below(9, 5, 64, dtype=np.int8), x.below(9, 24, 64, dtype=np.int8), x_scale=x.scales(5))
    for portable in (0, 1):
        with _gemm.overridden(portable=portable):
            kernrt.gemm(x(3, 16, 64), x(64, 24), x(3, 16, 24), beta=0.5)
            kernrt.linear(x(19, 64), x(24, 64), bias=x(24))
            quantised(kernrt.linear, ())
            kernrt.gated_linear(x(19, 64), x(48, 64), bias=x(48))
            kernrt.gated_linear(x(2, 3, 64), x(10, 64), activation="clamped_swiglu", interleave=True)
            quantised(kernrt.gated_linear, ())
            kernrt.gated_linear_and_quantize(
                x(19, 64, dtype=E4M3), x(96, 64, dtype=E4M3), E4M3, x_scale=x.scales(19),
                weight_scale=x.scales(96), bias=x(96), scale=x.scales(1),
            )  # fmt: skip
            quantised(kernrt.gated_linear_and_quantize, (), "int8", group_size=8)
            kernrt.grouped_linear(x(19, 64), x(4, 24, 64), indptr, bias=x(4, 24))
            quantised(kernrt.grouped_linear, (3,), indptr, weight_indices=indices)

    kernrt.pack_int4(x.below(16, 3, 5, 64, dtype=np.uint8))
    groups = x.scales(2, 24, dtype=F16), x.below(1 << 31, 2, 3)
    kernrt.repack_awq(x.below(1 << 31, 64, 3), *groups)
    kernrt.dequantize_awq(x.below(1 << 31, 64, 3), *groups)
    kernrt.repack_gptq(x.below(1 << 31, 8, 24), *groups, order=x.rng.permutation(64).astype(np.int32))


def experts(x):
    ids, weights, local = ints([0, 2], [1, -1], [2, 1], [0, 1], [1, 2]), x.scales(5, 2), ints(2, -1, 0, 1)
    kernrt.moe_route(x(5, 16), 3, renormalize=True)
    kernrt.moe_route(x(5, 16, dtype=F32), 3, scoring="sigmoid", bias=x(16), num_groups=4, top_groups=2)
    kernrt.moe_sort(ids, 3)
    kernrt.moe_sort(ids, 3, block=4, expert_map=local)
    kernrt.moe_permute(x(5, 24), ints(0, 9, -1, 4, 3, 7, 1), 2)
    kernrt.moe_combine(x(3, 24), ids, weights)
    for choices in (
        {"few_tokens": 1},
        {"few_tokens": -1, "fuses_gate": 1},
        {"few_tokens": -1, "portable": 1},
    ):
        with _moe.overridden(**choices):
            kernrt.moe(
                x(5, 128), ids, weights, x(3, 128, 128, scale=0.1), x(3, 128, 64, scale=0.1),
                expert_map=local, gate_up_bias=x(3, 128), down_bias=x(3, 128),
            )  # fmt: skip
    kernrt.moe(
        x(5, 128), ids, weights, x(3, 256, 128, dtype=E4M3), x(3, 128, 128, dtype=E4M3), block=(128, 128),
        gate_up_scale=x.scales(3, 2, 1) / 8, down_scale=x.scales(3, 1, 1) / 8,
    )  # fmt: skip


def sampling(x):
    def filters(count):
        return {"top_k": x.below(20, count), "top_p": x.scales(count), "min_p": x.scales(count) / 64}

    def seeds(count):
        return {"seed": x.below(99, count), "offset": x.below(99, count)}

    logits, long_row, probs = x(3, 200), x(9001, dtype=F32), x.probabilities(3, 200)
    kernrt.sample(long_row, seed=1, top_p=0.9)
    kernrt.sample(probs, seed=1, from_probs=True)
    each_row = {"temperature": x.scales(4), **seeds(4), **filters(4)}
    kernrt.sample(logits, indices=ints(2, 0, -1, 2), return_logprobs=True, **each_row)
    for function in (kernrt.softmax, kernrt.filter_logits):
        function(long_row, top_k=5)
        function(logits, temperature=x.scales(3), **filters(3))
    kernrt.renormalize(probs, **filters(3))
    kernrt.top_k(logits, 5)
    kernrt.top_k(long_row, 40)

    drafts, parents = x.below(200, 3, 5), ints([-1, 0, 0, 1, 3], [-1, 0, 1, 2, -1], [-1, 0, 0, 0, 2])
    target = x.probabilities(3, 5, 200)
    kernrt.verify_chain(
        x.probabilities(3, 4, 200), x.below(200, 3, 4), target, return_passed=True, **seeds(3)
    )
    kernrt.verify_chain(None, target.argmax(-1)[:, :4], target, seed=1)
    kernrt.verify_tree(parents, drafts, target, threshold_acc=0.01, **seeds(3))
    kernrt.verify_tree(parents, drafts % 2, drafts[::-1] % 2, max_depth=3)
    kernrt.build_tree(parents, ints(4, 0, 9))
    selected = np.tile(ints(0, 1, 2, 5), (3, 1))
    kernrt.build_tree(np.tile(ints(-1, 0, 1), (3, 1)), ints(4, 0, 9), selected=selected, top_k=2, packed=True)

    kernrt.apply_token_bitmask(logits, x.below(1 << 31, 3, 7))
    kernrt.apply_token_bitmask(x(3, 201, dtype=F32), x.below(1 << 31, 4, 6), indices=ints(2, -1))
    kernrt.packbits(x.below(2, 3, 37, dtype=bool))
    kernrt.segment_packbits(x.below(2, 37, dtype=bool), ints(0, 9, 9, 35))


def lookalikes(x):
    """An output has the shape of an input that other rows read, so that it can be the very same view."""
    slots = x.rng.permutation(12).astype(np.int32).reshape(3, 4)
    kernrt.append_kv(*(x(3, 4, 2, 32) for _ in range(4)), slots)
    kernrt.append_mla(x(3, 4, 512), x(3, 4, 64), (x(3, 4, 512), x(3, 4, 64)), slots)
    position, table = np.array(3, np.int32), x(4, 32)
    kernrt.rope(x(4, 32), x(4, 32), position, cos_sin=table)
    for sources in ((x(4, 32), x(2, 32), x(2, 32)), (x(8, 32), None, None)):
        kernrt.rope_and_append(*sources, position, x(3, 4, 2, 32), x(3, 4, 2, 32), position, cos_sin=table)
    kernrt.sample(x(4, 4, dtype=F32), indices=x.below(4, 4, 4), seed=1, return_logprobs=True)
    kernrt.moe_route(x(16, dtype=F32), 3, bias=x(16, dtype=F32))


def valid_calls(group):
    """By op. `group` is an all-reduce of one rank."""
    by_op = defaultdict(list)
    sums = partial(collectives, group=group)
    for family in (rows, sums, caches, attention, products, experts, sampling, lookalikes):
        for recorded in record(family, Values()):
            by_op[recorded.call.op.name].append(recorded)
    return by_op
