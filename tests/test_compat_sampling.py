"""FlashInfer's samplers and filters, against the reference."""

import numpy as np
import pytest

from backends import on
from reference import speculation
from reference.sampling import Row, shares

pytest.importorskip("torch")

import torch

from compat_steps import indices
from kernrt.compat.flashinfer import sampling

pytestmark = on(framework="torch")

FALLING = np.float32([0.4, 0.3, 0.2, 0.1])


def generator(backend, seed=1):
    return torch.Generator("cuda" if backend.on_gpu else "cpu").manual_seed(seed)


def first_seed(backend):
    """The seed that a call takes from a fresh `generator`."""
    source = generator(backend)
    return torch.randint(2**62, (1,), generator=source, device=source.device).item()


def distributions(rng, *shape):
    return rng.dirichlet(np.full(shape[-1], 0.5), shape[:-1]).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sampling_from_logits", {}),
        ("sampling_from_probs", {}),
        ("top_p_sampling_from_probs", {"top_p": 0.5}),
        ("top_k_sampling_from_probs", {"top_k": 5}),
        ("min_p_sampling_from_probs", {"min_p": 0.3}),
        ("top_k_top_p_sampling_from_logits", {"top_k": 20, "top_p": 0.4}),
        ("top_k_top_p_sampling_from_probs", {"top_k": 20, "top_p": 0.4}),
        ("top_k_top_p_sampling_from_logits", {"top_k": 20, "top_p": 0.4, "joint": True}),
        ("top_k_top_p_sampling_from_probs", {"top_k": 20, "top_p": 0.4, "joint": True}),
    ],
)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_draws(backend, rng, name, options, as_tensors):
    from_probs = name.endswith("probs")
    rows = distributions(rng, 24, 200) if from_probs else np.log(distributions(rng, 24, 200))
    theirs = {key: value for key, value in options.items() if key != "joint"}
    if as_tensors:
        theirs = {
            key: backend.array(np.full(24, value, np.int32 if key == "top_k" else np.float32))
            for key, value in theirs.items()
        }
    if "joint" in options:
        theirs["filter_apply_order"] = "joint"
    tokens = getattr(sampling, name)(
        backend.array(rows), **theirs, generator=generator(backend), check_nan=True
    )
    assert (tokens.shape, tokens.dtype) == ((24,), torch.int32)
    seed = first_seed(backend)
    for number, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
        assert token in Row(row, from_probs=from_probs, **options).possible_tokens(*shares(seed, 0, number))


def test_a_generator_advances_and_repeats(backend):
    probs = backend.array(np.full((4, 5000), 1 / 5000, np.float32))
    first, second = generator(backend), generator(backend)
    draws = [sampling.sampling_from_probs(probs, generator=each).tolist() for each in (first, first, second)]
    assert draws[0] == draws[2] != draws[1]
    assert len(set(draws[0])) > 1


def drawn(backend, function, *thresholds, **options):
    """The tokens that 300 draws from each of two rows give, the second row first."""
    probs, rows = backend.array(np.stack([FALLING, FALLING[::-1]])), indices(backend, [1] * 300 + [0] * 300)
    thresholds = [backend.array(each) if isinstance(each, np.ndarray) else each for each in thresholds]
    tokens = function(probs, *thresholds, rows, generator=generator(backend), **options).tolist()
    return set(tokens[:300]), set(tokens[300:])


def test_thresholds_that_go_by_row(backend):
    assert drawn(backend, sampling.top_p_sampling_from_probs, np.float32([0.1, 0.6])) == ({3, 2}, {0})
    assert drawn(backend, sampling.top_k_top_p_sampling_from_probs, np.int32([3, 1]), 1.0) == ({3}, {0, 1, 2})


def test_thresholds_that_go_by_draw(backend):
    assert drawn(backend, sampling.top_k_sampling_from_probs, np.int32([3, 1]).repeat(300)) == (
        {3, 2, 1},
        {0},
    )
    assert drawn(backend, sampling.min_p_sampling_from_probs, np.float32([0.9, 0.6]).repeat(300)) == (
        {3},
        {0, 1},
    )


def test_the_order_of_the_filters(backend):
    function = sampling.top_k_top_p_sampling_from_probs
    assert drawn(backend, function, 2, 0.5) == ({3}, {0})
    assert drawn(backend, function, 2, 0.5, filter_apply_order="joint") == ({3, 2}, {0, 1})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("options", [{"top_k": 7}, {"top_p": 0.6}])
def test_renormalising(backend, rng, dtype, options):
    probs = distributions(rng, 3, 200).astype(dtype)
    out = getattr(sampling, f"{next(iter(options))}_renorm_probs")(backend.array(probs), **options)
    assert out.dtype == torch.float32
    for got, given in zip(backend.numpy(out), probs, strict=True):
        row = Row(given, from_probs=True, **options)
        assert row.least == row.most
        np.testing.assert_allclose(got, row.probabilities(), rtol=2 * row.error)


def test_masking_keeps_exactly_k_and_the_lower_ids(backend):
    out = sampling.top_k_mask_logits(
        backend.array(np.float16([[1, 2, 1, 1], [3, 0, 5, 4]])), indices(backend, [2, 3])
    )
    assert out.dtype == torch.float32
    assert out.tolist() == [[1, 2, -np.inf, -np.inf], [3, -np.inf, 5, 4]]


def test_a_chain_adds_into_its_counters(backend, rng):
    arrays = (
        distributions(rng, 16, 4, 6),
        rng.integers(6, size=(16, 4), dtype=np.int32),
        distributions(rng, 16, 5, 6),
    )
    tokens, emitted, passed = map(np.array, speculation.verify_chain(*arrays, first_seed(backend)))
    assert (passed != emitted).any()
    tensors = list(map(backend.array, arrays))
    results = sampling.chain_speculative_sampling(*tensors, generator=generator(backend))
    assert [each.tolist() for each in results] == [tokens.tolist(), passed.tolist(), emitted.tolist()]

    totals = indices(backend, [10] * 16), indices(backend, [20] * 16)
    results = sampling.chain_speculative_sampling(*tensors, *totals, generator=generator(backend))
    assert results[1] is totals[0]
    assert results[2] is totals[1]
    assert [each.tolist() for each in totals] == [(passed + 10).tolist(), (emitted + 20).tolist()]
