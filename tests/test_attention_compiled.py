"""Attention's options under torch.compile and jax.jit: traced once, and right for other values."""

import pytest

import kernrt
from attention_batches import E4M3, E5M2, Batch, moved
from backends import BACKENDS

# kv_lens and qo_lens. The second step has the shapes of the first, and other values in every array.
STEPS = [([300, 280, 90], [1, 20, 3]), ([200, 410, 333], [9, 1, 14])]
PREFIXES = [([0, 2, 3], [250, 0]), ([0, 1, 3], [7, 300])]
SIZES = {"pages": 70, "width": 30}

BATCHES = {
    "scores": lambda *lengths, seed: (
        Batch(*lengths, seed=seed, window_left=100, soft_cap=5.0, alibi=True, rope_theta=1e4, rope_scale=2.0)
        .with_slopes()
        .with_sinks()
        .with_mask(13, packed=True)
    ),
    "FP8": lambda *lengths, seed: Batch(*lengths, seed=seed, dtype=E4M3, out_dtype="float16").with_scales(),
    "prefixes": lambda *lengths, seed: (
        Batch(*lengths, seed=seed, kv_dtype=E5M2).with_prefixes(*PREFIXES[seed]).with_values(v_scale=0.5)
    ),
    "blocks": lambda *lengths, seed: (
        Batch(*lengths, seed=seed, batch_invariant=True).with_blocks((8, 32), capacity=(9, 60)).with_mask(9)
    ),
}

pytestmark = pytest.mark.parametrize(
    "backend",
    [backend for backend in BACKENDS if backend.framework in ("torch", "jax")],
    ids=lambda backend: getattr(backend, "name", "absent"),
)


@pytest.fixture
def compile_once(backend):
    if backend.framework == "torch":
        import torch

        torch.compiler.reset()
        with torch._dynamo.config.patch(error_on_recompile=True):
            yield lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")
    else:
        import jax

        jitted = []
        yield lambda function: jitted.append(jax.jit(function)) or jitted[-1]
        assert [function._cache_size() for function in jitted] == [1]


def split(backend, arguments):
    """The arrays, which are traced, and the rest."""
    arrays = {name: each for name, each in arguments.items() if hasattr(each, "shape")}
    return moved(backend, arrays), {name: each for name, each in arguments.items() if name not in arrays}


@pytest.mark.parametrize("name", BATCHES)
def test_planning_and_running(backend, compile_once, name):
    batches = [BATCHES[name](*lengths, seed=seed) for seed, lengths in enumerate(STEPS)]
    attention, bounds = batches[0].attention(), batches[0].bounds()
    _, constants = split(backend, batches[0].inputs())

    @compile_once
    def step(lengths, inputs):
        return attention.plan(**lengths, **bounds).run(**inputs, **constants, return_lse=True)

    for batch in batches:
        results = step(moved(backend, batch.lengths()), split(backend, batch.inputs(**SIZES))[0])
        batch.check(backend, *map(backend.float64, results))


@pytest.mark.parametrize("name", ["scores", "FP8", "blocks"])
def test_one_request_without_a_plan(backend, compile_once, name):
    batches = [BATCHES[name]([300], [20], seed=seed) for seed in range(2)]
    for batch in batches:
        batch.form = "packed"
    _, constants = split(backend, batches[0].unplanned())
    attend = compile_once(lambda arrays: kernrt.attention(**arrays, **constants, return_lse=True))
    for batch in batches:
        batch.check(backend, *map(backend.float64, attend(split(backend, batch.unplanned())[0])))
