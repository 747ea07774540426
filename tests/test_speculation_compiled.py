"""Speculative decoding under torch.compile and jax.jit, and in CUDA graphs."""

import gc

import numpy as np
import pytest

import kernrt
from backends import on
from drafts import assert_equal, make_chain, make_tree, moved
from reference import speculation as reference
from test_streams import PRESENT, STREAMS


def speculate(chain, tree, target_ids, prefix_lens, offset):
    parents, draft_ids, target_probs = tree
    parents, positions, mask = kernrt.build_tree(parents, prefix_lens)
    return (
        *kernrt.verify_chain(*chain, seed=7, offset=offset, return_passed=True),
        *kernrt.verify_chain(None, *chain[1:], seed=7, offset=offset),
        positions,
        mask,
        *kernrt.verify_tree(parents, draft_ids, target_probs, seed=7, offset=offset, max_depth=3),
        *kernrt.verify_tree(parents, draft_ids, target_ids),
    )


def make_inputs(rng, batch):
    tree = make_tree(rng, batch, 7, 3000)
    target_ids = tree[2].argmax(axis=-1).astype(np.int32)
    return make_chain(rng, batch, 3, 3000), tree, target_ids, np.arange(batch, dtype=np.int32)


def check(backend, results, inputs, offset):
    chain, tree, target_ids, prefix_lens = inputs
    expected = (
        *reference.verify_chain(*chain, 7, offset),
        *reference.verify_chain(None, *chain[1:], 7, offset)[:2],
        *reference.build_tree(tree[0], prefix_lens)[1:],
        *reference.verify_tree(*tree, 7, offset, max_depth=3),
        *reference.verify_tree(*tree[:2], target_ids),
    )
    assert_equal([backend.numpy(result) for result in results], expected)


def check_two_batches(backend, rng, compiled):
    for batch, offset in [(5, 10), (9, 11)]:
        inputs = make_inputs(rng, batch)
        check(backend, compiled(*moved(backend, (*inputs, np.int32([offset])))), inputs, offset)


@on(framework="torch")
def test_torch_compile(backend, rng):
    import torch

    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        check_two_batches(
            backend, rng, torch.compile(speculate, fullgraph=True, dynamic=True, backend="aot_eager")
        )


@on(framework="jax")
def test_jax_jit(backend, rng):
    import jax

    check_two_batches(backend, rng, jax.jit(speculate))


@pytest.mark.parametrize("backend", PRESENT.values(), ids=list(PRESENT))
def test_a_graph_draws_new_tokens_as_its_offset_advances(backend, rng):
    gc.collect()  # collecting an earlier test's arrays could end the capture
    inputs, streams = make_inputs(rng, 5), STREAMS[backend.name]()
    *arrays, offset = moved(backend, (*inputs, np.int64([0])))
    replay, results = streams.capture(lambda: speculate(*arrays, offset))
    for step in range(10):
        replay()
        streams.synchronize()
        check(backend, results, inputs, step)
        offset += 1
