"""Attention variants under torch.compile, jax.jit and CUDA graphs, and in other processes."""

import pickle
import shutil

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import moved
from backends import BACKENDS, on
from variant_batches import EVERYTHING, EXAMPLES, VariantBatch

# kv_lens and qo_lens. The second step has the shapes of the first, and other values in every array.
STEPS = [([300, 280, 90], [1, 20, 3]), ([200, 410, 333], [9, 1, 14])]


def steps_of(backend):
    """Each batch with its lengths, its inputs and its extras' arrays; and the extras' scalars."""
    batches = [VariantBatch(EVERYTHING, *lengths, seed=seed) for seed, lengths in enumerate(STEPS)]
    scalars = {name: batches[0].extras[name] for name, _ in EVERYTHING.variant.scalars}
    return scalars, [
        (
            batch,
            [moved(backend, each) for each in (batch.lengths(), batch.inputs(pages=70, width=30), arrays)],
        )
        for batch in batches
        for arrays in [{name: each for name, each in batch.extras.items() if name not in scalars}]
    ]


def planned_and_run(batch, scalars):
    attention, bounds = batch.attention(), batch.bounds()

    def step(lengths, inputs, arrays):
        return attention.plan(**lengths, **bounds).run(
            **inputs, extras={**arrays, **scalars}, return_lse=True
        )

    return step


@on(framework="torch")
def test_torch_compiles_it_once(backend):
    import torch

    scalars, steps = steps_of(backend)
    torch.compiler.reset()
    step = torch.compile(planned_and_run(steps[0][0], scalars), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, arguments in steps:
            batch.check(backend, *map(backend.float64, step(*arguments)))
            VariantBatch(EXAMPLES["soft cap"], [1]).attention()  # another variant changes nothing


@on(framework="jax")
def test_jax_compiles_it_once(backend):
    import jax

    scalars, steps = steps_of(backend)
    step = jax.jit(planned_and_run(steps[0][0], scalars))
    for batch, arguments in steps:
        batch.check(backend, *map(backend.float64, step(*arguments)))
    assert step._cache_size() == 1


@on(framework="torch", gpu=True)
def test_a_graph_reads_the_extras_of_each_replay(backend):
    import torch

    scalars, [(first, held), (second, later)] = steps_of(backend)
    step, graph = planned_and_run(first, scalars), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = step(*held)
    for targets, sources in zip(held, later, strict=True):
        for name, target in targets.items():
            target.copy_(sources[name])
    graph.replay()
    second.check(backend, *map(backend.float64, results))


def run_pickled(path):
    batch = VariantBatch(EXAMPLES["soft cap"], [40, 7])
    with open(path, "rb") as file:
        plan = pickle.load(file).plan(**batch.lengths())
    batch.check(BACKENDS[0], *batch.run(BACKENDS[0], plan))


def test_a_pickled_handle_runs_from_the_cache_with_no_compiler(tmp_path):
    (tmp_path / "handle").write_bytes(pickle.dumps(VariantBatch(EXAMPLES["soft cap"], [1]).attention()))
    fresh_process.python(
        "-c",
        "import sys; sys.modules['jinja2'] = None; import test_variants_compiled as tests; "
        f"tests.run_pickled({str(tmp_path / 'handle')!r})",
        PATH=str(tmp_path),
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_variant_for_other_gpus_compiles_and_still_serves_the_cpu(monkeypatch):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "80;90")
    VariantBatch(EVERYTHING, [40, 7], [3, 2]).verify(BACKENDS[0])


def test_equal_variants_share_their_plans():
    def attention(**tensors):
        variant = kernrt.AttentionVariant(
            "relative_bias", score=EXAMPLES["relative bias"].variant.score, tensors=tensors
        )
        return kernrt.Attention(
            num_qo_heads=8, num_kv_heads=2, head_dim=128, dtype="bfloat16", variant=variant
        )

    first, second = attention(bias=("float32", 2)), attention(bias=[np.float32, 2])
    assert first == second
    assert hash(first) == hash(second)
    plan = first.plan(np.array([3]))
    assert second.plan(np.array([5]), out=plan) is plan
