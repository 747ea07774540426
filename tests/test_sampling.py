import numpy as np
import pytest
from row_checks import Padded

import kernrt
from backends import DTYPES, normal, on
from reference import sampling as reference

# The GPU's logarithm costs the noise 2^-17, and a score under 64 rounds by 2^-19. Two scores are compared, at
# temperatures of up to 2.
NEAR_TIE = 2 * (2 * 2.0**-17 + 2 * 2.0**-19)


def sample(backend, logits, **options):
    options = {
        name: backend.array(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }
    tokens = backend.numpy(kernrt.sample(backend.array(logits), **options))
    assert (tokens.dtype, tokens.shape) == (np.int32, logits.shape[:-1])
    return tokens


def assert_drawn(tokens, logits, **options):
    scores = reference.scores(logits.reshape(tokens.size, -1), **options)
    assert (tokens >= 0).all()
    np.testing.assert_array_less(
        scores.max(axis=1) - scores[np.arange(tokens.size), tokens.ravel()], NEAR_TIE
    )


def test_reference_philox_gives_the_published_answers():
    assert reference.philox(0, [0] * 4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert reference.philox(2**64 - 1, [2**32 - 1] * 4).tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float32", (3, 128_256)), ("bfloat16", (2, 4, 50_257)), ("float16", (40, 2048)), ("float32", (7,))],
)
def test_sample(backend, rng, dtype, shape):
    logits, options = normal(rng, shape, dtype), {"seed": 2**40 + 5, "offset": 2**33 + 1, "temperature": 0.7}
    assert_drawn(sample(backend, logits, **options), logits, **options)


@pytest.mark.parametrize(
    ("integer", "dtype"),
    [(np.int32, "float32"), (np.uint32, "float16"), (np.int64, "bfloat16"), (np.uint64, "float32")],
)
def test_an_option_for_each_row(backend, rng, integer, dtype):
    limits = np.iinfo(integer)
    if backend.framework == "jax" and limits.bits == 64:
        limits = np.iinfo(integer.__name__.replace("64", "32"))  # JAX narrows them
    seed, offset = rng.integers(limits.min, limits.max, (2, 16), integer, endpoint=True)
    options = {"seed": seed, "offset": offset, "temperature": np.linspace(0, 2, 16).astype(DTYPES[dtype])}
    logits = normal(rng, (16, 3000), "float32")
    assert_drawn(sample(backend, logits, **options), logits, **options)


def test_one_element_is_a_scalar(backend):
    logits = np.zeros((4, 50_000), np.float32)
    expected = sample(backend, logits, seed=-3, offset=9, temperature=0.5)
    assert len(set(expected.tolist())) == 4
    options = {"seed": np.int32([-3]), "offset": np.array(9, np.uint32), "temperature": np.float32([[0.5]])}
    np.testing.assert_array_equal(sample(backend, logits, **options), expected)
    for seed in (2**64 - 3, np.uint64(2**64 - 3), np.int8(-3)):
        tokens = sample(backend, logits, seed=seed, offset=np.int64(9), temperature=np.float32(0.5))
        np.testing.assert_array_equal(tokens, expected)


def test_a_token_follows_its_seed(backend):
    logits, seeds, order = np.zeros((4, 50_000), np.float32), np.int32([1, 2, 3, 1]), [2, 0, 3, 1]
    tokens = sample(backend, logits, seed=seeds)
    assert tokens[0] == tokens[3]
    assert len(set(tokens.tolist())) == 3
    np.testing.assert_array_equal(sample(backend, logits, seed=seeds[order]), tokens[order])


def test_batch_invariance(backend, rng):
    """At this batch an H100's slices are several steps long, and alone they are one."""
    logits, seeds = normal(rng, (1800, 8200), "float16"), np.arange(1800, dtype=np.int32)
    together = sample(backend, logits, seed=seeds)
    for row in range(0, 1800, 60):
        assert sample(backend, logits[row : row + 1], seed=seeds[row : row + 1]) == together[row]


@pytest.mark.parametrize("varied", ["row", "seed", "offset"])
def test_distribution(backend, varied):
    draws, temperature = 70_001, 0.8
    logits = np.float32([2, 1, 0.5, -np.inf, 0, 0, -1, -2, -3, 1.5])
    options = {"seed": 1} | (
        {} if varied == "row" else {"seed": np.ones(draws, np.int32), varied: np.arange(draws)}
    )
    counts = np.bincount(sample(backend, np.tile(logits, (draws, 1)), temperature=temperature, **options))
    weights = np.exp(logits.astype(np.float64) / temperature)
    expected = draws * weights[weights > 0] / weights.sum()
    assert counts[3] == 0
    # The 99.9th percentile of chi-squared with 8 degrees of freedom.
    assert ((counts[weights > 0] - expected) ** 2 / expected).sum() < 26.12


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(("dtype", "vocabulary"), [("bfloat16", 1000), ("float32", 5001)])
def test_non_finite_logits(backend, dtype, vocabulary, temperature):
    logits = np.zeros((5, vocabulary), DTYPES[dtype])
    logits[[0, 4]] = np.nan
    logits[[1, 3]] = -np.inf
    logits[2, [3, -1]] = np.inf
    logits[3, 9] = logits[4, -1] = -3e38
    assert sample(backend, logits, seed=0, temperature=temperature).tolist() == [-1, -1, 3, 9, vocabulary - 1]


def test_greedy_takes_the_lowest_of_equals(backend):
    logits = np.full((4, 9000), -5, np.float32)
    logits[1, [8999, 700, 2050]] = -1
    logits[2, [600, 130]] = 3e38
    logits[3, [5, 4000]] = -0.0, 0.0
    assert sample(backend, logits, seed=0, temperature=0).tolist() == [0, 700, 130, 5]


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_padded_logits_and_strided_options(backend, rng, shift):
    logits, seeds = normal(rng, (2, 3, 4099), "bfloat16"), rng.integers(0, 100, (2, 3))
    temperatures = rng.uniform(0, 1, (2, 3)).astype(np.float32)
    out = Padded(backend, np.zeros((2, 3), np.int32))
    options = {"seed": backend.array(seeds.T).T, "temperature": Padded(backend, temperatures).view}
    assert kernrt.sample(Padded(backend, logits, shift).view, out=out.view, **options) is out.view
    assert_drawn(out.read(), logits, seed=seeds.ravel(), temperature=temperatures)


def test_empty(backend):
    assert sample(backend, np.zeros((0, 5000), np.float32), seed=np.int32([])).tolist() == []
    assert sample(backend, np.zeros((2, 0), np.float32), seed=0).tolist() == [-1, -1]


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_bad_temperature(backend, bad):
    logits, temperatures = np.eye(3, 3000, dtype=np.float32), np.float32([0, bad, 0])
    if backend.on_gpu:
        assert sample(backend, logits, seed=0, temperature=temperatures).tolist() == [0, -1, 2]
    else:
        with backend.raises_for_bad_values(f"sample: temperatures holds {bad:g} for row 1, expected 0 to"):
            sample(backend, logits, seed=0, temperature=temperatures)
    with pytest.raises(ValueError, match=f"sample: temperature is {bad:g}, expected 0 to"):
        sample(backend, logits, seed=0, temperature=bad)


def test_bad_arguments(backend):
    logits = np.zeros((3, 8), np.float32)
    with pytest.raises(ValueError, match=r"seeds has shape \[2\], expected one element or one a row, \[3\]"):
        sample(backend, logits, seed=np.int32([1, 2]))
    with pytest.raises(TypeError, match="offsets has dtype float32, expected int32, int64, uint32 or uint64"):
        sample(backend, logits, seed=0, offset=np.float32([1]))
    with pytest.raises(TypeError, match="temperatures has dtype int32"):
        sample(backend, logits, seed=0, temperature=np.int32([1]))
    for seed in (None, 1.5, 2**64, [1, 2, 3]):
        with pytest.raises(TypeError, match=r"seed has type \w+, expected a 64-bit integer"):
            sample(backend, logits, seed=seed)
    with pytest.raises(TypeError, match="out has dtype float32, expected int32"):
        sample(backend, logits, seed=0, out=np.zeros(3, np.float32))
    with pytest.raises(ValueError, match=r"out has shape \[4\], expected the leading axes of logits, \[3\]"):
        sample(backend, logits, seed=0, out=np.zeros(4, np.int32))
    with pytest.raises(ValueError, match=r"logits has shape \[\]"):
        sample(backend, np.float32(0), seed=0)
