import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from chi_squared import assert_distributed
from reference import sampling as reference
from row_checks import Padded
from sampling_rows import FILTERS, filters_by_row, make_logits, make_probs, moved, options_of


def sample(backend, logits, **options):
    tokens = backend.numpy(kernrt.sample(backend.array(logits), **moved(backend, options)))
    assert (tokens.dtype, tokens.shape) == (
        np.int32,
        options["indices"].shape if "indices" in options else logits.shape[:-1],
    )
    return tokens


def assert_drawn(tokens, logits, indices=None, **options):
    rows = logits.reshape(-1, logits.shape[-1])
    for draw, token in enumerate(tokens.ravel()):
        own = {"offset": 0} | options_of(draw, options)
        shares = reference.shares(
            own.pop("seed"), own.pop("offset"), draw if np.size(options["seed"]) == 1 else 0
        )
        row = reference.Row(rows[draw if indices is None else indices.flat[draw]], **own)
        assert token in row.possible_tokens(*shares), f"draw {draw} with {own}"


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


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "vocabulary"), [("float32", 66_000), ("bfloat16", 20_001), ("float16", 300)]
)
def test_filters(backend, rng, filters, dtype, vocabulary):
    logits, options = make_logits(rng, vocabulary, dtype), {"seed": 3, "temperature": 0.8} | filters
    assert_drawn(sample(backend, logits, **options), logits, **options)


@pytest.mark.parametrize("temperature", [1.0, 0.6, 0.0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_from_probabilities(backend, rng, dtype, temperature):
    probs = np.tile(make_probs(rng, 18_000, dtype), (3, 1))
    probs[:, 5] = -1
    for filters in ({}, filters_by_row(rng, len(probs))):
        options = {"seed": 4, "temperature": temperature, "from_probs": True} | filters
        assert_drawn(sample(backend, probs, **options), probs, **options)


@pytest.mark.parametrize("vocabulary", [1, 2, 33, 1023, 1024, 1025, 2**20, 2**20 + 5000])
def test_any_vocabulary(backend, rng, vocabulary):
    logits = 3 * normal(rng, (4, vocabulary), "float32")
    filters = {"top_k": np.int32([0, 0, 20, 5000]), "top_p": np.float32([1, 0.9, 0.9, 0.5])}
    assert_drawn(sample(backend, logits, seed=1, **filters), logits, seed=1, **filters)


@pytest.mark.parametrize("joint", [False, True])
def test_batch_invariance(backend, rng, joint):
    """Alone a row has a cluster and scalars, which may take other kernels."""
    logits = np.tile(make_logits(rng, 70_000), (32, 1))
    options = filters_by_row(rng, 256) | {
        "temperature": rng.choice([0, 0.7, 1, 1.3], 256).astype(np.float32),
        "joint": joint,
    }
    seeds = np.arange(256, dtype=np.int32)

    def draw(rows, **options):
        results = kernrt.sample(backend.array(logits[rows]), return_logprobs=True, **moved(backend, options))
        return [backend.numpy(each).tolist() for each in results]

    tokens, logprobs = draw(slice(None), seed=seeds, **options)
    for row in range(0, 256, 15 if backend.framework == "jax" else 3):
        assert draw(row, seed=row, **options_of(row, options)) == [tokens[row], logprobs[row]]


@pytest.mark.parametrize("varied", ["row", "seed", "offset"])
def test_distribution(backend, varied):
    draws, temperature = 70_001, 0.8
    logits = np.float32([2, 1, 0.5, -np.inf, 0, 0, -1, -2, -3, 1.5])
    options = {"seed": 1} | (
        {} if varied == "row" else {"seed": np.ones(draws, np.int32), varied: np.arange(draws)}
    )
    tokens = sample(backend, np.tile(logits, (draws, 1)), temperature=temperature, **options)
    assert_distributed(tokens, np.exp(logits.astype(np.float64) / temperature))


@pytest.mark.parametrize("from_probs", [False, True])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 40},
        {"top_k": 600, "top_p": 0.8},
        {"top_k": 90, "top_p": 0.2, "joint": True},
        {"top_p": 0.7},
        {"top_p": 0.06},
        {"min_p": 0.3},
    ],
    ids=str,
)
def test_the_distribution_under_each_filter(backend, rng, filters, from_probs):
    """The values have ties, which the cutoffs divide. Most proposals fail under the last two."""
    logits = (8 * normal(rng, 2100, "float32")).round() / 8
    row, options = (
        np.exp(logits) if from_probs else logits,
        {"temperature": 0.9, "from_probs": from_probs} | filters,
    )
    expected = reference.Row(row, **options)
    assert expected.least == expected.most > 1
    assert_distributed(
        sample(backend, row, seed=5, indices=np.zeros(12_000, np.int32), **options), expected.probabilities()
    )


def test_ties_and_a_filtered_token(backend):
    probs, indices = np.float32([0.5, 0.25, 0.25, 0]), np.zeros(30_000, np.int32)
    for filters in ({"top_k": 2}, {"top_p": 0.75}, {"top_p": 0.51}):
        assert_distributed(
            sample(backend, probs, seed=0, from_probs=True, indices=indices, **filters), [2, 1, 0, 0]
        )
    assert not sample(backend, probs, seed=0, from_probs=True, indices=indices, top_p=0.5).any()


def test_top_p_among_equals_in_many_slices(backend):
    tokens = sample(
        backend, np.zeros(4096, np.float32), seed=0, top_p=0.375, indices=np.zeros(20_000, np.int32)
    )
    assert_distributed(tokens, np.arange(4096) < 1536)


def test_joint_filters_keep_more(backend):
    probs, options = (
        np.float32([0.4, 0.3, 0.2, 0.1]),
        {"seed": 0, "from_probs": True, "indices": np.zeros(200, np.int32)},
    )
    drawn = [
        set(sample(backend, probs, top_k=2, top_p=0.5, joint=joint, **options).tolist())
        for joint in (False, True)
    ]
    assert drawn == [{0}, {0, 1}]


def test_mixed_index_dtypes(backend):
    probs, indices = np.tile(np.float32([0.4, 0.3, 0.2, 0.1]), (3, 1)), np.tile(np.int64([0, 1, 2]), (200, 1))
    tokens = sample(
        backend, probs, seed=0, from_probs=True, indices=indices, top_k=np.tile(np.int32([2, 1, 3]), (200, 1))
    )
    assert [set(column) for column in tokens.T.tolist()] == [{0, 1}, {0}, {0, 1, 2}]


@pytest.mark.parametrize("draws", [3, 30])
@pytest.mark.parametrize("shares_temperature", [False, True])
def test_indices(backend, rng, draws, shares_temperature):
    logits, indices = make_logits(rng, 5000).reshape(2, 4, -1), rng.integers(0, 8, draws)
    temperature = np.float32([0.5]) if shares_temperature else rng.uniform(0.5, 2, draws).astype(np.float32)
    for filters in ({}, filters_by_row(rng, draws)):
        options = {"seed": 2, "temperature": temperature, "indices": indices} | filters
        assert_drawn(sample(backend, logits, **options), logits, **options)


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_padding_and_bad_indices(backend, filters):
    logits = 99 * np.eye(2, 20_000, dtype=np.float32)
    assert sample(backend, logits, seed=0, indices=np.int32([1, -1, 0]), **filters).tolist() == [1, -1, 0]
    assert sample(backend, logits[:0], seed=0, indices=np.int32([-1]), **filters).tolist() == [-1]
    for bad in (2, -2):
        if backend.on_gpu:
            assert sample(backend, logits, seed=0, indices=np.int32([bad, 1]), **filters).tolist() == [-1, 1]
        else:
            with backend.raises_for_bad_values(
                f"indices holds {bad} for row 0, expected -1 or a row below 2"
            ):
                sample(backend, logits, seed=0, indices=np.int32([bad, 1]), **filters)


@pytest.mark.parametrize("from_probs", [False, True])
@pytest.mark.parametrize("filters", [{}, {"top_k": 20}, {"top_p": 0.5}], ids=str)
def test_log_probabilities(backend, rng, filters, from_probs):
    rows = (make_probs if from_probs else make_logits)(rng, 30_000)
    rows[6] = np.nan
    options = {"temperature": np.float32([0.5, 1, 2, 0, 0.7, 1, 1, 1]), "from_probs": from_probs} | filters
    tokens, logprobs = map(
        backend.numpy,
        kernrt.sample(backend.array(rows), seed=0, return_logprobs=True, **moved(backend, options)),
    )
    assert tokens[6] == -1
    expected = [
        np.nan if at == 6 else reference.Row(rows[at], **options_of(at, options)).log_probability(tokens[at])
        for at in range(8)
    ]
    np.testing.assert_allclose(logprobs, expected, rtol=2.0**-21, atol=reference.ARITHMETIC)


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.99, "min_p": 1e-30}], ids=str)
def test_extreme_temperatures_and_logits(backend, filters):
    logits = np.float32([[1, 1 + 2**-23, -3e38, 0], [3e38, -3e38, 2e38, 0]])
    for temperature in (1e-44, 1e-30):
        assert sample(backend, logits, seed=0, temperature=temperature, **filters).tolist() == [1, 0]
    tokens = sample(backend, logits, seed=0, temperature=1e30, indices=np.zeros(100, np.int32), **filters)
    assert set(tokens.tolist()) == ({0, 1} if "top_k" in filters else {0, 1, 3})


def test_neighbouring_floats_at_a_low_temperature(backend, rng):
    tops = rng.uniform(16, 32, 200).astype(np.float32)
    rows = np.stack([np.nextafter(tops, 0), tops], -1)
    assert sample(backend, rows, seed=0, temperature=1e-6, min_p=0.3).all()
    assert sample(backend, rows, seed=0, temperature=1e-10, from_probs=True).all()


@pytest.mark.parametrize("filters", [{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(("dtype", "vocabulary"), [("bfloat16", 1000), ("float32", 5001)])
def test_non_finite_logits(backend, dtype, vocabulary, temperature, filters):
    logits = np.zeros((5, vocabulary), DTYPES[dtype])
    logits[[0, 4]] = np.nan
    logits[[1, 3]] = -np.inf
    logits[2, [3, -1]] = np.inf
    logits[3, 9] = logits[4, -1] = -3e38
    assert sample(backend, logits, seed=0, temperature=temperature, **filters).tolist() == [
        -1,
        -1,
        3,
        9,
        vocabulary - 1,
    ]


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
    for top_p in (1.0, 0.5):
        assert sample(backend, np.zeros((2, 0), np.float32), seed=0, top_p=top_p).tolist() == [-1, -1]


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


@pytest.mark.parametrize("name", ["top_p", "min_p"])
@pytest.mark.parametrize("bad", [-0.5, 1.5, np.nan])
def test_bad_shares(backend, name, bad):
    logits, shares = 99 * np.eye(3, 3000, dtype=np.float32), {name: np.float32([0.5, bad, 1])}
    if backend.on_gpu:
        assert sample(backend, logits, seed=0, **shares).tolist() == [0, -1, 2]
    else:
        with backend.raises_for_bad_values(f"sample: {name}s holds {bad:g} for row 1, expected 0 to 1"):
            sample(backend, logits, seed=0, **shares)
    with pytest.raises(ValueError, match=f"sample: {name} is {bad:g}, expected 0 to 1"):
        sample(backend, logits, seed=0, **{name: bad})


@on(gpu=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("vocabulary", [77, 20_000])
def test_sampling_in_a_small_batch(backend, rng, vocabulary):
    logits = make_logits(rng, vocabulary)
    for filters in FILTERS:
        assert_drawn(sample(backend, logits, seed=1, **filters), logits, seed=1, **filters)


def test_bad_arguments(backend):
    logits = np.zeros((3, 8), np.float32)
    with pytest.raises(ValueError, match=r"seeds has shape \[2\], expected one element or one a row, \[3\]"):
        sample(backend, logits, seed=np.int32([1, 2]))
    with pytest.raises(TypeError, match="offsets has dtype float32, expected int32, int64, uint32 or uint64"):
        sample(backend, logits, seed=0, offset=np.float32([1]))
    with pytest.raises(TypeError, match="temperatures has dtype int32"):
        sample(backend, logits, seed=0, temperature=np.int32([1]))
    with pytest.raises(TypeError, match="top_ks has dtype float32"):
        sample(backend, logits, seed=0, top_k=np.float32([1]))
    with pytest.raises(TypeError, match="top_k has type float"):
        sample(backend, logits, seed=0, top_k=2.5)
    with pytest.raises(ValueError, match=r"top_ps has shape \[3\], expected one element or one a row, \[2\]"):
        sample(backend, logits, seed=0, top_p=np.ones(3, np.float32), indices=np.int32([0, 0]))
    with pytest.raises(TypeError, match="logprobs has dtype float16"):
        sample(backend, logits, seed=0, logprobs=np.zeros(3, np.float16))
    for seed in (None, 1.5, 2**64, [1, 2, 3]):
        with pytest.raises(TypeError, match=r"seed has type \w+, expected a 64-bit integer"):
            sample(backend, logits, seed=seed)
    with pytest.raises(TypeError, match="out has dtype float32, expected int32"):
        sample(backend, logits, seed=0, out=np.zeros(3, np.float32))
    with pytest.raises(ValueError, match=r"out has shape \[4\], expected the leading axes of logits, \[3\]"):
        sample(backend, logits, seed=0, out=np.zeros(4, np.int32))
    with pytest.raises(ValueError, match=r"logits has shape \[\]"):
        sample(backend, np.float32(0), seed=0)
