"""CUDA-graph mode: a run that was captured once serves later plans. The CPU runs the same steps eagerly."""

import numpy as np
import pytest

from backends import on

pytest.importorskip("torch")

import torch

import kernrt.compat.flashinfer as flashinfer
from compat_steps import (
    HEADS,
    PAGE_SIZE,
    PAGES,
    CascadeStep,
    LatentStep,
    Step,
    indices,
    latent_arguments,
    workspace,
)

# The first has the most queries and the fewest keys.
KV_LENS = [[12, 12, 16], [1, 300, 45], [0, 17, 700]]
QO_LENS = [[12, 12, 16], [1, 38, 1], [0, 3, 5]]
with_hosts = pytest.mark.parametrize("on_host", [False, True])


def buffers(backend, *lengths):
    return [indices(backend, np.zeros(length)) for length in lengths]


def captured(backend, run, warm_up=True):
    """A function that gives the results of `run` anew."""
    if not backend.on_gpu:
        return run
    if warm_up:
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()

    def replay():
        graph.replay()
        return results

    return replay


def serve(backend, steps, plan, run, check, inputs=lambda step: [step.queries(), step.cache()], warm_up=True):
    fixed = inputs(steps[0])
    plan(steps[0])
    replay = captured(backend, lambda: run(*fixed), warm_up)
    for step in [*steps[1:], steps[0]]:
        for buffer, tensor in zip(fixed, inputs(step), strict=True):
            buffer[: len(tensor)] = tensor
        plan(step)
        check(step, replay())


@on(framework="torch")
@with_hosts
def test_decode(backend, rng, on_host):
    fixed = buffers(backend, 4, PAGES, 3)
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(backend), *fixed)
    assert wrapper.is_cuda_graph_enabled
    steps = [Step(backend, rng, lengths) for lengths in KV_LENS]
    serve(
        backend,
        steps,
        lambda step: wrapper.plan(*step.pages(on_host), *HEADS, PAGE_SIZE),
        wrapper.run_return_lse,
        Step.check,
    )
    assert fixed[0].tolist() == steps[0].page_indptr.tolist()


@on(framework="torch")
@pytest.mark.parametrize("warm_up", [False, True])
def test_layers_that_give_forward_their_own_options(backend, rng, warm_up):
    fixed = buffers(backend, 4, PAGES, 3)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend), "NHD", True, False, *fixed)
    layers = [{"sm_scale": 0.2}, {"window_left": 9}]

    def plan(step):
        # Engines fill the buffers themselves, and pass them back.
        views = [buffer[: len(given)].copy_(given) for buffer, given in zip(fixed, step.pages(), strict=True)]
        wrapper.begin_forward(*views, *HEADS, PAGE_SIZE)

    def check(step, results):
        for out, options in zip(results, layers, strict=True):
            step.check(out, **options)

    steps = [Step(backend, rng, lengths) for lengths in KV_LENS]
    serve(
        backend,
        steps,
        plan,
        lambda *inputs: [wrapper.forward(*inputs, **each) for each in layers],
        check,
        warm_up=warm_up,
    )


@on(framework="torch")
@with_hosts
@pytest.mark.parametrize("mask", [None, "flat", "packed"])
def test_paged_prefill(backend, rng, on_host, mask):
    masks = [backend.array(np.zeros(2048, np.uint8)), *buffers(backend, 4)] if mask else []
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace(backend), "NHD", True, *buffers(backend, 4, 4, PAGES, 3), *masks
    )

    def plan(step):
        options = step.mask_options(mask) if mask else {}
        wrapper.plan(*step.prefill(on_host), *HEADS, PAGE_SIZE, causal=True, **options)

    steps = [Step(backend, rng, *lengths) for lengths in zip(KV_LENS, QO_LENS, strict=True)]
    serve(
        backend,
        steps,
        plan,
        wrapper.run_return_lse,
        lambda step, result: step.check(result, masked=mask, causal=not mask),
    )


@on(framework="torch")
def test_ragged_prefill(backend, rng):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
        workspace(backend), "NHD", True, *buffers(backend, 4, 4)
    )

    def inputs(step):
        room = 0, 0, 0, 0, 0, 800 - len(step.k)
        return [step.queries(), *[torch.nn.functional.pad(each, room) for each in step.keys_and_values()]]

    steps = [Step(backend, rng, *lengths) for lengths in zip(KV_LENS, QO_LENS, strict=True)]
    serve(
        backend,
        steps,
        lambda step: wrapper.plan(*step.ragged(), *HEADS, causal=True),
        wrapper.run,
        lambda step, out: step.check(out, causal=True),
        inputs,
    )


@on(framework="torch")
@pytest.mark.parametrize("qo_lens", [[None] * 3, QO_LENS])
def test_mla(backend, rng, qo_lens):
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(
        workspace(backend), True, *buffers(backend, 4, 4, PAGES, 3)
    )
    steps = [LatentStep(backend, rng, *lengths) for lengths in zip(KV_LENS, qo_lens, strict=True)]
    serve(
        backend,
        steps,
        lambda step: step.plan(wrapper, on_host=True),
        lambda *inputs: wrapper.run(*latent_arguments(*inputs), return_lse=True),
        LatentStep.check,
    )


@on(framework="torch")
def test_cascade(backend, rng):
    fixed = zip(*[buffers(backend, batch + 1, batch + 1, PAGES, batch) for batch in (1, 2, 3)], strict=True)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(3, workspace(backend), "NHD", True, *fixed)
    steps = [
        CascadeStep(backend, rng, [12, 12, 16], [12, 12, 16]),
        CascadeStep(backend, rng, [1, 200, 45], [1, 30, 2]),
    ]
    serve(
        backend,
        steps,
        lambda step: step.plan(wrapper, causal=True),
        wrapper.run,
        lambda step, out: step.check(out, causal=True),
    )


@on(framework="torch")
def test_pod(backend, rng):
    wrapper = flashinfer.PODWithPagedKVCacheWrapper(
        workspace(backend), "NHD", True, *buffers(backend, 4, PAGES, 3)
    )
    prompt = Step(backend, rng, [77], [33])
    arguments, mask = (
        [prompt.queries(), *prompt.keys_and_values()],
        prompt.mask_options("packed")["packed_custom_mask"],
    )

    def check(step, results):
        prompt.check(results[0], masked=True)
        step.check(results[1])

    serve(
        backend,
        [Step(backend, rng, lengths) for lengths in KV_LENS],
        lambda step: wrapper.plan(*step.pages(), *HEADS, PAGE_SIZE),
        lambda *inputs: wrapper.run(*arguments, *inputs, packed_custom_mask_p=mask),
        check,
    )


@on(framework="torch")
def test_appending(backend, rng):
    fixed = buffers(backend, 4, 4, PAGES, 3)
    steps = [Step(backend, rng, lengths, lengths) for lengths in ([12, 12, 16], [1, 0, 35])]

    def append(k, v, cache):
        lengths = flashinfer.get_seq_lens(fixed[1], fixed[3], PAGE_SIZE)
        places = flashinfer.get_batch_indices_positions(fixed[0], lengths, len(k))
        flashinfer.append_paged_kv_cache(k, v, *places, cache, fixed[2], fixed[1], fixed[3])
        return cache

    def plan(step):
        for buffer, given in zip(fixed, step.prefill(), strict=True):
            buffer[: len(given)] = given

    def check(step, cache):
        np.testing.assert_array_equal(backend.numpy(cache), backend.numpy(step.cache()))

    serve(
        backend,
        steps,
        plan,
        append,
        check,
        lambda step: [*step.keys_and_values(), step.cache().fill_(np.nan)],
    )


@on(framework="torch")
def test_each_replay_draws_anew_and_follows_the_seed(backend):
    probs = backend.array(np.full((4, 50000), 1 / 50000, np.float32))
    replay = captured(backend, lambda: flashinfer.top_k_top_p_sampling_from_probs(probs, 1000, 0.9))
    draws = []
    for _ in range(2):
        torch.manual_seed(5)
        draws.append([tuple(replay().tolist()) for _ in range(5)])
    assert draws[0] == draws[1]
    assert len(set(draws[0])) == 5


@on(framework="torch", gpu=True)
def test_pinned_indices_may_change_once_plan_returns(backend, rng):
    step, wrapper = (
        Step(backend, rng, KV_LENS[1]),
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(backend)),
    )
    pages, inputs = [each.pin_memory() for each in step.pages(on_host=True)], (step.queries(), step.cache())
    wrapper.plan(*pages, *HEADS, PAGE_SIZE)
    torch.cuda._sleep(100_000_000)
    wrapper.plan(*pages, *HEADS, PAGE_SIZE)
    for each in pages:
        each.zero_()
    step.check(wrapper.run(*inputs))
