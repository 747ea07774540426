import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from backends import BACKENDS
from benchmarks.harness import Result, relative_error
from benchmarks.model.__main__ import BF16_TOLERANCE, FP8_TOLERANCE, compare
from benchmarks.model.cases import CASES, NORM_EPS, ROPE_THETA, Case, Model
from benchmarks.model.contender import OWN, PEER, Measured
from benchmarks.model.frameworks import CuPy, Jax, JaxWithoutChain, PyTorch
from benchmarks.model.inputs import make_requests, make_weights
from benchmarks.model.step import kernrt_step

FRAMEWORKS = {"torch": [PyTorch], "jax": [Jax, JaxWithoutChain], "cupy": [CuPy]}
RUNNERS = [
    pytest.param(backend, kind(), id=f"{backend.name}-{kind.__name__}")
    for backend in BACKENDS
    for kind in FRAMEWORKS.get(backend.framework, [])
]
SMALL = Model(layers=2, hidden=256, mlp=384, qo_heads=4, kv_heads=2, head_dim=64, vocabulary=512)
SMALL_CASES = [
    Case(requests, 48, requests > 1, is_fp8, SMALL) for is_fp8 in (False, True) for requests in (1, 3)
]


def inputs_of(case, device, convert):
    return make_weights(case.model, case.is_fp8, device, convert), *make_requests(case, device, convert)


def reference_logits(case, device):
    """In float64, with no input quantised."""
    model = case.model
    weights, caches, batch = inputs_of(case, device, lambda t: t.double() if t.is_floating_point() else t)

    def project(x, by):
        return x @ by.weight.T * (1 if by.weight_scale is None else by.weight_scale)

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, NORM_EPS)

    def rotate(x):
        exponents = torch.arange(0, model.head_dim, 2, device=device) / model.head_dim
        angles = batch.positions[:, None, None].double() * ROPE_THETA**-exponents
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = weights.embedding[batch.token_ids]
    for layer, cache in zip(weights.layers, caches, strict=True):
        qkv = project(norm(x, layer.attention_norm), layer.qkv).unflatten(1, (-1, model.head_dim))
        q, k, v = qkv.split([model.qo_heads, model.kv_heads, model.kv_heads], 1)
        cache.k.flatten(0, 1)[batch.slots], cache.v.flatten(0, 1)[batch.slots] = rotate(k), v
        k, v = (pages[batch.page_table].flatten(1, 2).transpose(1, 2) for pages in cache)
        q = rotate(q).unflatten(0, (case.requests, -1)).transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=not case.is_decode, enable_gqa=True
        )
        x = x + project(attended.transpose(1, 2).reshape(case.tokens, -1), layer.attention_out)
        gate, up = project(norm(x, layer.mlp_norm), layer.gate_up).chunk(2, -1)
        x = x + project(torch.nn.functional.silu(gate) * up, layer.down)
    return project(norm(x[-case.requests :], weights.final_norm), weights.head).cpu()


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(("backend", "framework"), RUNNERS)
def test_the_step_is_llamas(backend, framework, case):
    device = "cuda" if backend.on_gpu else "cpu"
    step, inputs = kernrt_step(case), inputs_of(case, device, framework.array)
    outputs = (
        framework.compile(step, *inputs)(2) if backend.on_gpu or backend.framework == "jax" else step(*inputs)
    )
    logits = framework.float32(outputs.logits)
    error = relative_error(torch.from_numpy(logits), reference_logits(case, device))
    assert error < (FP8_TOLERANCE if case.is_fp8 else BF16_TOLERANCE) / 2
    assert outputs.tokens.tolist() == logits.argmax(-1).tolist()


def test_the_floor_of_one_token_is_the_time_to_read_15_gb():
    assert CASES[0].floor_us == pytest.approx((15.01e9 + 2**28) / 3113e3, rel=1e-3)


def test_only_the_peer_may_differ_from_the_first_contender():
    case, logits = CASES[0], np.ones((1, 8), np.float32)
    runs = {
        name: {case.name: Measured(1.0, logits * factor, {})}
        for name, factor in [(OWN, 1), ("kernrt, JAX", 1.01), (PEER, 1.01)]
    }
    results = compare(case, runs | {"kernrt, CuPy": Result(failure="cupy is not installed")})
    assert [result.is_right for result in results.values()] == [True, False, True, False]
