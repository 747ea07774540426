"""What is particular to PyTorch: autograd, tracing and compilation."""

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import Batch, moved
from backends import Torch, normal, on
from decode_step import (
    ATTENTION,
    assert_equals_eager,
    assert_same,
    fp8_step,
    fp8_step_inputs,
    step,
    step_inputs,
)

torch = pytest.importorskip("torch")
on_torch = on(framework="torch")


def compile_from_a_cold_start(on_gpu):
    backend, compiled = Torch(on_gpu), torch.compile(step, fullgraph=True)
    inputs = moved(backend, step_inputs([5, 17, 1, 100]))
    assert_equals_eager(backend, compiled(**inputs), [5, 17, 1, 100])

    from kernrt.adapters import torch as adapter

    run, addresses = adapter._run, {}

    def recording(op, args):
        addresses[op.name] = {arg.data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        return run(op, args)

    adapter._run = recording
    # The first other number of tokens makes that size symbolic. Nothing else may compile.
    for kv_lens, may_compile in [([9, 1, 128, 64], False), ([3, 40] * 3 + [7], True), ([33] * 11, False)]:
        inputs = moved(backend, step_inputs(kv_lens))
        with torch._dynamo.config.patch(error_on_recompile=not may_compile):
            out, k_cache, v_cache = compiled(**inputs)
        caches = {inputs["k_cache"].data_ptr(), inputs["v_cache"].data_ptr()}
        assert caches == {k_cache.data_ptr(), v_cache.data_ptr()}
        assert caches <= addresses["append_kv"] & addresses["plan_run"]
        assert_equals_eager(backend, (out, k_cache, v_cache), kv_lens)


@on_torch
def test_inductor_compiles_a_step_whole_and_copies_no_cache(backend, tmp_path):
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    fresh_process.call(compile_from_a_cold_start, backend.on_gpu, **settings)


def traced(function):
    """Through Dynamo and functionalisation, without the time that generating code takes."""
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.fixture
def compiles_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@on_torch
def test_a_plan_passes_between_compiled_functions(backend, compiles_once):
    plan = traced(
        lambda q, kv_lens, qo_indptr: ATTENTION.plan(kv_lens, qo_indptr=qo_indptr, max_tokens=len(q))
    )
    run = traced(lambda plan, inputs: plan.run(**inputs, return_lse=True))
    for batch in (Batch([40, 9, 70], [1, 9, 20]), Batch([5, 200, 33, 1, 8], [5, 1, 33, 1, 2])):
        inputs = moved(backend, batch.inputs())
        results = run(plan(inputs["q"], **moved(backend, batch.lengths())), inputs)
        batch.check(backend, *map(backend.float64, results))


@on_torch
def test_planning_in_place_when_compiled(backend, compiles_once):
    plan, batch = Batch([1] * 5).plan(backend), Batch([40, 9, 70])
    assert traced(lambda kv_lens: ATTENTION.plan(kv_lens, out=plan))(backend.array(batch.kv_lens)) is plan
    batch.check(backend, *batch.run(backend, plan))


@on_torch
def test_tracing_reads_no_table_of_modules(backend, compiles_once, monkeypatch):
    # Dynamo fails if the table grows while it reads it, as its own imports can make it.
    x = backend.array(np.ones((2, 8), np.float32))
    expected = kernrt.silu_and_mul(x)
    monkeypatch.setattr(kernrt.adapters, "sys", None)
    assert_same(backend, [traced(lambda x: kernrt.silu_and_mul(x))(x)], [expected])


@on_torch
def test_the_other_ops_when_compiled(backend, rng, compiles_once):
    def ops(x, residual, weight, offset):
        x, residual = kernrt.add_rmsnorm(x, residual, weight, 1e-5)
        state = kernrt.attention(x, residual, residual, causal=True, sm_scale=0.1, return_lse=True)
        merged, _ = kernrt.merge_states(*state, *state)
        return kernrt.sample(
            kernrt.silu_and_mul(merged), seed=3, offset=offset, temperature=0.7, top_k=9
        ), residual

    compiled = traced(ops)
    for tokens, offset in [(5, 10), (9, 11)]:
        arrays = [normal(rng, shape, "float16") for shape in [(tokens, 2, 64), (tokens, 2, 64), 64]]
        results = [function(*map(backend.array, arrays), offset) for function in (compiled, ops)]
        assert_same(backend, *results)


@on_torch
def test_an_fp8_step_when_compiled(backend, compiles_once):
    compiled = traced(fp8_step)
    for tokens in (9, 11):
        results = [function(**moved(backend, fp8_step_inputs(tokens))) for function in (compiled, fp8_step)]
        assert_same(backend, *results)


@on_torch
def test_a_bad_argument_is_named_when_compiled(backend, compiles_once):
    x = backend.array(np.ones((3, 8), np.float32))
    with pytest.raises(ValueError, match="rmsnorm: weight has shape"):
        traced(kernrt.rmsnorm)(x, x)


@on_torch
def test_export_and_make_fx_record_the_ops(backend):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Step(torch.nn.Module):
        def forward(self, *inputs):
            return step(*inputs)

    def inputs(kv_lens):
        return tuple(map(backend.array, step_inputs(kv_lens).values()))

    for graph in (torch.export.export(Step(), inputs([4, 30])).module(), make_fx(step)(*inputs([4, 30]))):
        assert_equals_eager(backend, graph(*inputs([70, 2])), [70, 2])


@on_torch
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_as_a_weight(backend, mode):
    weight = torch.nn.Parameter(backend.array(np.full(128, 3, np.float32)))
    with mode():
        out = kernrt.rmsnorm(backend.array(np.full((2, 128), 2, np.float16)).float(), weight, 0.0)
    np.testing.assert_allclose(backend.numpy(out), 3, rtol=2.0**-21)
    assert not out.requires_grad
    assert (backend.numpy(weight) == 3).all()


@on_torch
def test_asking_for_a_gradient_raises(backend):
    x, weight = backend.array(np.ones((2, 8), np.float32)), backend.array(np.ones(8, np.float32))
    with pytest.raises(ValueError, match="rmsnorm: weight requires a gradient"):
        kernrt.rmsnorm(x, torch.nn.Parameter(weight))
    with pytest.raises(ValueError, match="rmsnorm: out requires a gradient"):
        kernrt.rmsnorm(x, weight, out=x.clone().requires_grad_())


def test_autograd_notices_a_saved_tensor_that_was_overwritten():
    x, weight = torch.ones(2, 8), torch.ones(8, requires_grad=True)
    loss = (x * weight).sum()
    kernrt.rmsnorm(x, weight.detach(), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_plain_memory_are_refused():
    x, weight = torch.ones(2, 8), torch.ones(8)
    for odd in (x.to_sparse(), x.to("meta"), x.to(torch.complex64)):
        with pytest.raises((TypeError, ValueError), match=r"^rmsnorm: x "):
            kernrt.rmsnorm(odd, weight, out=x)
    with pytest.raises((TypeError, ValueError), match=r"^rmsnorm: x "):
        torch.func.vmap(lambda row: kernrt.rmsnorm(row, weight))(x)
    with pytest.raises(ValueError, match="out is written, and has stride 0"):
        kernrt.rmsnorm(x, weight, out=torch.ones(8).expand(2, 8))


@on(framework="torch", gpu=True)
def test_tensors_on_the_cpu_and_a_gpu_do_not_mix(backend):
    batch = Batch([5, 20])
    inputs = moved(backend, batch.inputs())
    with pytest.raises(ValueError, match="page_table is on cpu, expected the device of q, cuda:0"):
        batch.plan(backend).run(**inputs | {"page_table": inputs["page_table"].cpu()})
    with pytest.raises(ValueError, match="plan is on cpu"):
        batch.plan(Torch()).run(**inputs)
    batch.verify(backend)


if torch.cuda.device_count() > 1:

    @on(framework="torch", gpu=True)
    def test_tensors_on_a_gpu_that_is_not_current(backend):
        batch = Batch([5, 300], [5, 1])
        with torch.cuda.device(1):
            lengths, inputs = moved(backend, batch.lengths()), moved(backend, batch.inputs())
        plan = ATTENTION.plan(**lengths, **batch.bounds())
        out = plan.run(**inputs)
        assert (torch.cuda.current_device(), out.device.index) == (0, 1)
        batch.check(backend, backend.float64(out))
        with pytest.raises(ValueError, match="k is on cuda:1, expected the device of q, cuda:0"):
            plan.run(**inputs | {"q": inputs["q"].to("cuda:0")})
