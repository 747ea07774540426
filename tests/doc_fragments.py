"""For each fragment of Python in the docs: small inputs on the CPU, and a check of what it computes.

A function yields the names that its section uses, and gets back all that the section leaves.
"""

import contextlib
import os
from unittest import mock

import torch
from torch.nn.functional import rms_norm, silu

import kernrt

FRAGMENTS = {}


def given(section):
    return lambda function: FRAGMENTS.setdefault(section, function)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def assert_near(got, expected, share=1e-4):
    """Within a share of the greatest expected magnitude."""
    torch.testing.assert_close(
        got.float(), expected.float(), rtol=0, atol=share * expected.abs().max().item()
    )


def normed(x, weight):
    return rms_norm(x, weight.shape, weight, 1e-6)


def attend(q, k, v, visible=True, bias=0):
    """Causal attention of one request, with a mask over its last keys."""
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    sees = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    if visible is not True:
        sees[:, -visible.shape[1] :] &= visible
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[-1] ** -0.5 + bias
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), v)


def request(tokens=5, heads=(32, 8)):
    """One request of 20 keys, on two pages in order."""
    k_cache, v_cache = (randn(2, 16, heads[1], 128, dtype=torch.bfloat16) for _ in range(2))
    attn = kernrt.Attention(
        num_qo_heads=heads[0], num_kv_heads=heads[1], head_dim=128, dtype="bfloat16", causal=True
    )
    kv_lens, qo_indptr = torch.tensor([20]), torch.tensor([0, tokens])
    return {
        "attn": attn,
        "plan": attn.plan(kv_lens, qo_indptr=qo_indptr, max_tokens=tokens),
        "kv_lens": kv_lens,
        "qo_indptr": qo_indptr,
        "q": randn(tokens, heads[0], 128, dtype=torch.bfloat16),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": torch.tensor([[0, 1]]),
    }


def assert_attended(ran, **options):
    k, v = (cache.flatten(0, 1)[:20] for cache in (ran.k_cache, ran.v_cache))
    assert_near(ran.out, attend(ran.q, k, v, **options), 0.01)


@contextlib.contextmanager
def one_rank():
    store = torch.distributed.HashStore()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@given("all-reduce.md#use")
def all_reduce():
    x, residual, weight = randn(3, 64), randn(3, 64), randn(64)
    with one_rank():
        ran = yield {"x": x.clone(), "residual": residual.clone(), "weight": weight}
    assert_near(ran.total, x)
    assert_near(ran.x, normed(x + residual, weight))


@given("attention.md#attention")
def attention():
    assert_attended((yield request()))


@given("attention-options.md#masks")
def masks():
    ancestors = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    assert_attended((yield request(3) | {"ancestors": ancestors}), visible=ancestors)


@given("attention-options.md#shared-prefixes")
def shared_prefixes():
    attn = kernrt.Attention(num_qo_heads=2, num_kv_heads=1, head_dim=16, dtype="float32")
    kv_lens = torch.full((6,), 5500)
    ran = yield {"attn": attn, "kv_lens": kv_lens, "array": torch.tensor}
    # Pages of 500, shared as the page's comment says.
    own_pages = [[8, 9, 11], [8, 9, 12], [8, 9, 13], [8, 9, 14], [10, 15, 16], [10, 17, 18]]
    table = torch.tensor([[*range(8), *own] for own in own_pages])
    arrays = randn(6, 2, 16), randn(19, 500, 1, 16), randn(19, 500, 1, 16), table
    assert_near(ran.plan.run(*arrays), attn.plan(kv_lens).run(*arrays))


@given("bits.md#apply_token_bitmask")
def grammar():
    bitmask = torch.tensor([[1 << 5, 0], [0, 1 << 2]], dtype=torch.int32)
    ran = yield {"logits": randn(2, 64), "bitmask": bitmask, "seeds": torch.arange(2)}
    assert ran.tokens.tolist() == [5, 34]


@given("bits.md#packbits")
def packed_mask():
    visible = randn(5, 11) > 0
    assert_attended((yield request() | {"visible": visible}), visible=visible)


@given("c.md#tvm-ffi")
def tvm_ffi_module():
    import tvm_ffi

    names, x, weight = request(), randn(5, 32, 128, dtype=torch.bfloat16), randn(128, dtype=torch.bfloat16)
    names |= {"k": names["k_cache"], "v": names["v_cache"], "batch": 1, "tokens": 5}
    scratch = torch.empty(1 << 24, dtype=torch.uint8)
    outputs = {"out": torch.empty_like(x), "scratch": scratch}
    assert_attended((yield names | outputs | {"tvm_ffi": tvm_ffi, "x": x, "weight": weight}))


@given("gemm.md#linear")
def fp8_linear():
    x, norm, weight, bias = randn(4, 256), randn(256), randn(32, 256), randn(32)
    ran = yield {"x": x, "norm": norm, "weight": weight, "bias": bias}
    assert_near(ran.y, normed(x, norm) @ weight.T + bias, 0.08)


@given("gemm.md#between-two-products")
def next_weight():
    x, norm, first, gate_up = randn(4, 64), randn(64), randn(64, 64), randn(96, 64) / 8
    ran = yield {"x": x, "norm": norm, "attention_out": first, "gate_up": gate_up}
    gate, up = (normed(x @ first.T, norm) @ gate_up.T).chunk(2, dim=-1)
    assert_near(ran.x, torch.nn.functional.silu(gate) * up, 0.01)


def checkpoint(qweight_shape):
    """A layer of 256 inputs and 16 outputs, in groups of 128."""
    qweight, qzeros = (torch.randint(-(2**31), 2**31, shape).int() for shape in (qweight_shape, (2, 2)))
    return {"x": randn(3, 256).half(), "qweight": qweight, "scales": randn(2, 16).half(), "qzeros": qzeros}


def nibbles(words):
    return words[..., None] >> torch.arange(0, 32, 4) & 15


@given("int4.md#4-bit-weights")
def awq():
    ran = yield checkpoint((256, 2))
    weights = kernrt.dequantize_awq(ran.qweight, ran.scales, ran.qzeros)
    assert_near(ran.y, ran.x.float() @ weights.float(), 0.01)


@given("int4.md#the-packed-layout")
def packed_layout():
    values = torch.randint(16, (1, 96), dtype=torch.uint8)
    ran = yield {"row": kernrt.pack_int4(values)[0], "k": torch.arange(96)}
    assert ran.value.tolist() == values[0].tolist()


@given("int4.md#act-order")
def act_order():
    g_idx = torch.randperm(256) // 128
    ran = yield checkpoint((32, 16)) | {"g_idx": g_idx}
    values, zeros = nibbles(ran.qweight).mT.flatten(0, 1), (nibbles(ran.qzeros).flatten(1) + 1) % 16
    assert_near(ran.y, ran.x.float() @ ((values - zeros[g_idx]) * ran.scales[g_idx].float()), 0.01)


@given("mla.md#multi-head-latent-attention")
def mla():
    shapes = {"latent": (1, 512), "k_pe": (1, 64), "q_nope": (1, 16, 512), "q_pe": (1, 16, 64)}
    names = {name: randn(*shape).bfloat16() for name, shape in (shapes | {"cache": (1, 16, 576)}).items()}
    ran = yield names | {"kv_lens": torch.tensor([9]), "slots": torch.tensor([8])} | one_page()
    rows = torch.cat([ran.cache[0, :8], torch.cat([ran.latent, ran.k_pe], -1)]).float()
    scores = torch.cat([ran.q_nope, ran.q_pe], -1).float() @ rows.T * 192**-0.5
    assert_near(ran.out, scores.softmax(-1) @ rows[:, :512], 0.01)


def one_page():
    return {"page_table": torch.tensor([[0]])}


@given("mla.md#a-deepseek-v3-block")
def deepseek_block():
    q, kv, norm, table, positions = randn(5, 4, 192), randn(5, 576), randn(512), randn(5, 64), torch.arange(5)
    to_key, to_value = randn(2, 4, 128, 512) / 20
    mla = kernrt.MLA(num_heads=4, dtype="float32", sm_scale=192**-0.5)
    ran = yield one_page() | {
        "plan": mla.plan(torch.tensor([5]), qo_indptr=torch.tensor([0, 5]), max_tokens=5),
        "q": q,
        "kv": kv,
        "kv_a_layernorm": norm,
        "yarn_table": table,
        "positions": positions,
        "slots": positions,
        "cache": torch.zeros(1, 16, 576),
        "to_key": to_key,
        "to_value": to_value,
    }
    # Without absorption. The fragment has rotated q and kv in place.
    k, v = (torch.einsum("tl,hdl->thd", normed(kv[:, :512], norm), each) for each in (to_key, to_value))
    assert_near(ran.values, attend(q, torch.cat([k, kv[:, None, 512:].expand(5, 4, 64)], -1), v))


def experts(count):
    return {"x": randn(6, 32), "gate_up": randn(count, 16, 32), "down": randn(count, 32, 8)}


def choices(count):
    return {"ids": randn(6, count).topk(8).indices, "weights": randn(6, 8)}


def assert_mixed(ran, first=0):
    """`first` is the id of the first expert that is present."""
    gate, up = torch.einsum("th,eih->tei", ran.x, ran.gate_up).chunk(2, -1)
    shares = torch.zeros(6, 256).scatter(1, ran.ids.long(), ran.weights)[:, first : first + len(ran.down)]
    assert_near(ran.out, torch.einsum("te,tei,ehi->th", shares, silu(gate) * up, ran.down))


@given("moe.md#mixture-of-experts")
def routed_experts():
    ran = yield experts(256) | {"router": randn(256, 32), "bias": randn(256)}
    assert_near(ran.weights.sum(1), torch.full((6,), 2.5))
    assert_mixed(ran)


@given("moe.md#expert-parallelism")
def expert_parallelism():
    with one_rank():
        assert_mixed((yield experts(32) | choices(256) | {"rank": 3}), first=96)


@given("moe.md#a-layer-from-its-parts")
def layer_from_parts():
    assert_mixed((yield experts(16) | choices(16)))


@given("ops.md#locate_tokens")
def locate_tokens():
    k, v = randn(2, 5, 8, 128, dtype=torch.bfloat16)
    ran = yield request() | {"k": k, "v": v, "page_table": torch.tensor([[1, 0]])}
    assert ran.positions.tolist() == [15, 16, 17, 18, 19]
    assert ran.slots.tolist() == [31, 0, 1, 2, 3]
    assert torch.equal(ran.v_cache.flatten(0, 1)[ran.slots], v)


def rotated(x, positions, frequencies):
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * positions[:, None, None] * frequencies)
    return torch.cat([turned.real, turned.imag], -1)


def frequencies_of(theta):
    return theta ** -(torch.arange(64, dtype=torch.float64) / 64)


@given("rope.md#rope")
def llama_rope():
    q, positions, plain = randn(2, 4, 128), torch.tensor([3, 20000]), frequencies_of(5e5)
    ran = yield {"q": q.clone(), "k": randn(2, 1, 128), "positions": positions}
    share = ((8192 * plain / (2 * torch.pi) - 1) / (4 - 1)).clamp(0, 1)
    assert_near(ran.q, rotated(q, positions, share * plain + (1 - share) * plain / 8))


@given("rope.md#rope_and_append")
def rope_and_append():
    sizes, positions = {"tokens": 3, "heads": 4, "kv_heads": 2, "dim": 128}, torch.arange(3)
    shapes = {"x": (3, 16), "w_qkv": (16, 8 * 128), "q_norm": (128,), "k_norm": (128,)}
    shapes |= dict.fromkeys(["k_cache", "v_cache"], (1, 16, 2, 128))
    arrays = {name: randn(*shape) for name, shape in shapes.items()}
    ran = yield sizes | arrays | {"positions": positions, "slots": positions}
    q, k, v = ran.qkv.split([4, 2, 2], 1)
    assert_near(ran.q, rotated(normed(q, ran.q_norm), positions, frequencies_of(1e6)))
    assert_near(ran.k_cache[0, :3], rotated(normed(k, ran.k_norm), positions, frequencies_of(1e6)))
    assert torch.equal(ran.v_cache[0, :3], v)


@given("rows.md#norms")
def norm_in_place():
    qkv, weight = randn(3, 8, 64), randn(64)
    ran = yield {"qkv": qkv.clone(), "num_qo_heads": 4, "q_weight": weight}
    assert_near(ran.qkv, torch.cat([normed(qkv[:, :4], weight), qkv[:, 4:]], 1))


@given("rows.md#quantize")
def column_major_scales():
    ran = yield {"x": randn(3, 256), "tokens": 3, "width": 256}
    assert ran.scales.stride() == (1, 3)
    assert_near(ran.quantised.float() * ran.scales.repeat_interleave(128, 1), ran.x, 2**-4)


@given("speculation.md#trees")
def tree():
    names = request(4) | {"batch": 1, "nodes": 4, "seeds": torch.tensor([1]), "steps": torch.tensor([0])}
    ran = yield names | {
        "parents": torch.tensor([[-1, 0, 0, 2]]),
        "prefix_lens": torch.tensor([16]),
        "draft_ids": torch.tensor([[0, 4, 5, 6]]),
        "target_probs": torch.eye(8)[None, [5, 1, 6, 7]],
    }
    assert ran.positions.tolist() == [16, 17, 17, 18]
    assert (ran.tokens.tolist(), ran.path.tolist()) == ([[5, 6, 7, -1]], [[0, 2, 3, -1]])
    ran.out = ran.plan.run(ran.q, ran.k_cache, ran.v_cache, ran.page_table, mask=ran.mask)
    assert_attended(ran, visible=ran.mask)


@given("variants.md#attention-variants")
def variant():
    names, bias = request(heads=(8, 2)), randn(8, 20)
    with mock.patch.dict(os.environ, KERNRT_CUDA_ARCHS="none"):
        ran = yield names | {"k": names["k_cache"], "v": names["v_cache"], "bias": bias}
    distances = (torch.arange(15, 20)[:, None] - torch.arange(20)).clamp(0)
    assert_attended(ran, bias=0.5 * bias[:, distances])
