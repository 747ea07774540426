"""examples/tensor_parallel.py and examples/context_parallel.py, against the same work unsharded."""

import pickle
import re
import sys
from typing import NamedTuple

import numpy as np
import pytest

import context_parallel
import fresh_process
import generate
import sharded_runs
import tensor_parallel
from backends import BACKENDS, ROUNDING, Backend, on
from generation_jobs import TINY_PROMPTS, Job, device_of
from reference.attention import attention
from serving.batch import pack
from serving.frameworks import open_ranks
from serving.frameworks.numpy import NumPy
from serving.linear import QUANTIZATIONS
from test_generate import MODEL, PROMPTS, reference_logits, reference_texts, save_tiny_model

HIDDEN, QO_HEADS, KV_HEADS, HEAD_DIM, MLP, LAYERS = 96, 12, 6, 32, 192, 2


class Setup(NamedTuple):
    backend: Backend
    ways: int
    dtype: str
    all_reduce: str | None = None

    def __str__(self):
        return "-".join(map(str, filter(None, [self.backend.name, *self[1:]])))


# One GPU serves several ranks of kernrt's all-reduce, but only one of NCCL or of JAX.
_SETUPS_BY_BACKEND = {
    "torch-cpu": [(3, "float16", "kernrt"), (2, "float32", "torch")],
    "torch-gpu": [(3, "float16", "kernrt"), (1, "float16", "torch")],
    "jax-cpu": [(2, "float32"), (2, "float16")],
    "jax-gpu": [(1, "float16")],
}
SETUPS = [Setup(backend, *rest) for backend in BACKENDS for rest in _SETUPS_BY_BACKEND.get(backend.name, [])]


def on_setups(*dtypes):
    chosen = [setup for setup in SETUPS if setup.dtype in (dtypes or [setup.dtype])]
    return pytest.mark.parametrize("setup", chosen, ids=str)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("divisible")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP}
    heads = {"num_attention_heads": QO_HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    return save_tiny_model(folder, attention_bias=True, mlp_bias=True, **sizes, **heads)


def completions_of(model):
    return reference_texts(model, tuple(TINY_PROMPTS))[1]


def logits_of(model, dtype="float32"):
    return reference_logits(model, tuple(TINY_PROMPTS), dtype)


@pytest.fixture(scope="module")
def results_by_setup():
    return {}


@pytest.fixture
def processes(setup, model, results_by_setup, tmp_path):
    """Each process's results. A launch is slow, so one serves all tests of a setup."""
    if setup not in results_by_setup:
        results_by_setup[setup] = None
        results_by_setup[setup] = launch(setup, model, tmp_path)
    assert results_by_setup[setup], "the launch failed, as an earlier test shows"
    return results_by_setup[setup]


def launch(setup, model, folder):
    backend, ways, dtype, all_reduce = setup
    if backend.framework == "jax":
        with open_ranks("jax", device_of(backend), dtype, ways) as framework:
            return [sharded_runs.run_all(backend, framework, model, completions_of(model))]
    (folder / "inputs").write_bytes(
        pickle.dumps((backend.on_gpu, dtype, all_reduce, model, completions_of(model)))
    )
    sharded_runs.torchrun(ways, sharded_runs.__file__, folder)
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(ways)]


@pytest.fixture
def run_main(monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
        example.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def error_of(run_main, capsys):
    def run(example, *arguments):
        with pytest.raises(SystemExit, match=r"^1$"):
            run_main(example, "--device", "cpu", *arguments)
        return capsys.readouterr().err

    return run


@on_setups()
def test_sharded_logits_are_those_of_transformers(setup, model, processes):
    exact = logits_of(model)
    bound = 1e-4 if setup.dtype == "float32" else 2 * abs(logits_of(model, setup.dtype) - exact).max()
    assert abs(processes[0]["logits"] - exact).max() <= bound


@pytest.mark.parametrize("setup", [each for each in SETUPS if each.all_reduce and each.ways > 1], ids=str)
def test_all_ranks_get_the_same_bits_and_draw_the_same_tokens(setup, processes):
    for results in processes[1:]:
        np.testing.assert_equal(results, processes[0])


@on_setups("float32")
def test_sharded_sampling_draws_the_unsharded_tokens(setup, model, processes):
    unsharded = Job(Backend(), model, TINY_PROMPTS, **sharded_runs.SAMPLING).completions()
    assert processes[0]["sampled"] == unsharded != completions_of(model)


@on_setups()
def test_a_rank_holds_only_its_share(setup, processes):
    qo_width, kv_width, mlp = (size // setup.ways for size in (QO_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, MLP))
    projections = [(qo_width + 2 * kv_width, HIDDEN), (HIDDEN, qo_width), (2 * mlp, HIDDEN), (HIDDEN, mlp)]
    for results in processes:
        assert results["weight_shapes"] == projections
        assert results["cache_shape"][2:] == (KV_HEADS // setup.ways, HEAD_DIM)


@pytest.mark.parametrize("quantize", QUANTIZATIONS)
@on_setups("float16")
def test_quantised_shares_have_the_noise_of_the_quantised_whole(setup, model, processes, quantize):
    whole = Job(Backend(), model, TINY_PROMPTS, "float16", quantize=quantize).logits_along(
        completions_of(model)
    )
    ours, theirs = (np.linalg.norm(each - logits_of(model)) for each in (processes[0][quantize], whole))
    # A share has scales of its own, which span fewer values.
    assert theirs / 2 < ours < 1.25 * theirs


@on_setups()
def test_context_parallel_chunks_and_decodes_equal_causal_attention(setup, processes):
    texts = context_parallel.random_texts(sharded_runs.TEXT_LENS, setup.dtype)
    for text, output in zip(texts, processes[0]["attended"], strict=True):
        # An output is a mean of values. A rank and two merges round it, and a GPU rounds its weights.
        bound = 1e-5 + 4 * ROUNDING[setup.dtype] * float(abs(text.v).max())
        assert abs(output - attention(*text, causal=True)[0]).max() <= bound


def run_command(framework, ways, example, *arguments):
    command = [example.__file__, "--framework", framework, "--device", "cpu", *map(str, arguments)]
    if framework == "torch":
        return sharded_runs.torchrun(ways, *command)
    return fresh_process.python(*command, JAX_NUM_CPU_DEVICES=str(ways))


on_cpu_ranks = pytest.mark.parametrize(
    "framework", [each.framework for each in BACKENDS if each.name in ("torch-cpu", "jax-cpu")]
)


@on_cpu_ranks
def test_three_ways_give_the_unsharded_text_once(framework, run_main):
    arguments = ["--model", MODEL, "--max-new-tokens", 12, "--max-batch", 3, "--token-budget", 24]
    arguments += [f"--prompt={prompt}" for prompt in PROMPTS]
    *unsharded, _ = run_main(generate, *arguments).splitlines()
    *sharded, speed = run_command(framework, 3, tensor_parallel, *arguments).splitlines()
    assert sharded == unsharded
    assert speed.endswith(f"({framework}, cpu, float32, 3 ways)")


@on_cpu_ranks
def test_the_context_parallel_command_prints_each_request_once(framework):
    output = run_command(framework, 2, context_parallel, "--prompt-len", 300, "--prompt-len", 1)
    lines = re.findall(r"(\d+) keys, 2 ways: within (\S+) of unsharded attention", output)
    assert [keys for keys, _ in lines] == ["308", "9"]
    assert all(float(difference) < 1e-5 for _, difference in lines)


@on(framework="jax", gpu=False)
@pytest.mark.parametrize("tokens", [1, 2], ids=["decode", "mixed"])
def test_the_jax_step_only_sums_and_updates_its_caches_in_place(backend, model, tokens):
    with open_ranks("jax", "cpu", ways=2) as framework:
        engine = Job(backend, model, TINY_PROMPTS, framework=framework).engine
    arrays = [array for cache in engine.caches for array in cache]
    shape = engine.shape_for(1, tokens)
    inputs = engine.weights, engine.caches, pack([], shape), shape
    hlo = engine.step.lower(*inputs).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", hlo)
    assert len(re.findall(r" all-reduce(?:-start)?\(", hlo)) == 2 * LAYERS
    assert len(re.findall(r"(?:may|must)-alias", hlo.splitlines()[0])) == len(arrays)
    share = arrays[0].sharding.shard_shape(arrays[0].shape)
    share_type = re.escape(str(list(share)).replace(" ", ""))
    producers = set(re.findall(rf"= (?:\([^)]*?)?\w+{share_type}.*? ([a-z-]+)\(", hlo))
    assert "custom-call" in producers
    assert producers <= {"parameter", "custom-call", "get-tuple-element", "tuple", "bitcast"}

    *_, updated = engine.step(*inputs)
    assert all(array.is_deleted() for array in arrays)
    assert {array.sharding.shard_shape(array.shape) for cache in updated for array in cache} == {share}


@on(framework="jax", gpu=False)
def test_the_sharded_jax_step_compiles_once_for_each_shape(backend, model, caplog):
    import jax

    with open_ranks("jax", "cpu", ways=2) as framework:
        job = Job(backend, model, TINY_PROMPTS, framework=framework)
    with jax.log_compiles():
        assert job.completions() == completions_of(model)
    assert sum(message.startswith("Finished XLA compilation") for message in caplog.messages) == 2


def test_a_lost_rank_is_not_reported_as_an_overflow(model):
    class Abandoned(NumPy):
        """As on a GPU, where a failed sum gives NaN and only `check` raises."""

        has_failed = False

        def sum_and_add_rmsnorm(self, x, residual, weight, eps):
            return (x * np.nan if self.has_failed else x), residual

        def check(self):
            if self.has_failed:
                raise RuntimeError("rank 1 is absent")

    job = Job(Backend(), model, TINY_PROMPTS, framework=Abandoned("cpu", "float32"))
    job.engine.framework.has_failed = True
    with pytest.raises(RuntimeError, match="rank 1 is absent"):
        job.engine.serve(job.scheduler)


@on(framework="jax", gpu=False)
@pytest.mark.parametrize(
    ("sizes", "arguments", "message"),
    [
        ({}, ["--ways", 2], "the model's 1 KV heads cannot be divided 2 ways"),
        (
            {"num_key_value_heads": 2, "intermediate_size": 81},
            ["--ways", 2],
            "81 MLP channels cannot be divided 2 ways",
        ),
        (
            {"num_key_value_heads": 2, "intermediate_size": 96},
            ["--ways", 2, "--quantize", "int4"],
            "multiples of 32, and the model, or a rank's share of it, has one of 48",
        ),
        ({}, ["--ways", 999], "999 ways need 999 cpu devices"),
        ({}, ["--all-reduce", "kernrt"], "--all-reduce is for torch"),
    ],
)
def test_what_cannot_be_sharded_is_refused(backend, error_of, tmp_path, sizes, arguments, message):
    model = save_tiny_model(tmp_path, **sizes)
    assert message in error_of(tensor_parallel, "--framework", "jax", "--model", model, *arguments)


@pytest.mark.parametrize("example", [tensor_parallel, context_parallel], ids=lambda each: each.__name__)
def test_torch_needs_torchrun_with_as_many_ranks(example, error_of, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert "start this with torchrun" in error_of(example)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "--ways is 3, and torchrun started 2 ranks" in error_of(example, "--ways", 3)


def test_nccl_is_refused_for_ranks_that_share_a_gpu(monkeypatch):
    from serving.frameworks import torch_rank

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(ValueError, match="needs a GPU for each of 3 ranks, and there are 1"):
        torch_rank._join_nccl()
