import gc

import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import route as reference
from row_checks import UNIT, Padded, assert_same_bits, huge_zeros
from test_streams import PRESENT, STREAMS

DEEPSEEK = {"scoring": "sigmoid", "renormalize": True, "num_groups": 8, "top_groups": 4, "scale": 2.5}
NAN, INF = np.nan, np.inf


def route(backend, logits, top_k, *, bias=None, **options):
    bias = None if bias is None else backend.array(bias)
    weights, ids = kernrt.moe_route(backend.array(logits), top_k, bias=bias, **options)
    return backend.numpy(weights), backend.numpy(ids)


def score_error(logits, scoring):
    """Relative. An exponential is off by three roundings of its argument, and a sum by one for each level."""
    finite = np.where(np.isfinite(logits), logits, 0).astype(np.float64)
    if scoring == "sigmoid":
        return (3 * np.abs(finite).max(initial=0) + 8) * UNIT
    return (2 * 3 * np.ptp(np.append(finite, 0)) + logits.shape[-1] / 8 + 16) * UNIT


def is_decided(logits, top_k, *, scoring="softmax", bias=None, num_groups=1, top_groups=1, **_):
    """For each row, whether no comparison that matters is within the rounding of the scores."""
    scores = reference.scores_of(logits, scoring)
    biased = scores if bias is None else scores + bias.astype(np.float64)
    margin = 2 * (score_error(logits, scoring) * scores.max(-1) + 2 * UNIT * np.abs(biased).max(-1))
    decided = np.ones(logits.shape[:-1], bool)
    if top_groups < num_groups:
        groups = -np.sort(-reference.group_scores(biased, num_groups))
        decided &= groups[..., top_groups - 1] - groups[..., top_groups] > 2 * margin
    if bias is not None:
        groups = {"num_groups": num_groups, "top_groups": top_groups}
        count = min(top_k + 1, logits.shape[-1] // num_groups * top_groups)
        _, ids = reference.moe_route(logits, count, scoring=scoring, bias=bias, **groups)
        decided &= (-np.diff(np.take_along_axis(biased, ids, -1)) > margin[..., None]).all(-1)
    return decided


def assert_valid(ids, experts):
    assert ids.dtype == np.int32
    assert ((ids >= 0) & (ids < experts)).all()
    assert (np.diff(np.sort(ids)) > 0).all()


def assert_routed(results, logits, top_k, *, rows=..., **options):
    (weights, ids), expected = results, reference.moe_route(logits, top_k, **options)
    assert weights.dtype == np.float32
    assert weights.shape == ids.shape == expected[1].shape
    assert_valid(ids, logits.shape[-1])
    np.testing.assert_array_equal(ids[rows], expected[1][rows])
    error = score_error(logits, options.get("scoring", "softmax"))
    error += (error + (top_k + 1) * UNIT) * options.get("renormalize", False) + UNIT
    np.testing.assert_allclose(weights[rows], expected[0][rows], rtol=error, atol=0)


def check(backend, logits, top_k, **options):
    decided = is_decided(logits, top_k, **options)
    assert decided.mean() > 0.5
    assert_routed(route(backend, logits, top_k, **options), logits, top_k, rows=decided, **options)


def bias_for(rng, experts, dtype="float32"):
    return (0.1 * normal(rng, experts, "float32")).astype(DTYPES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_without_groups(backend, rng, dtype, scoring, renormalize):
    logits = normal(rng, (301, 128), dtype)
    for bias in (None, bias_for(rng, 128, dtype)):
        check(backend, logits, 8, scoring=scoring, renormalize=renormalize, bias=bias)


@pytest.mark.parametrize(("dtype", "bias_dtype"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_gate_of_deepseek(backend, rng, dtype, bias_dtype):
    check(backend, normal(rng, (301, 256), dtype), 8, bias=bias_for(rng, 256, bias_dtype), **DEEPSEEK)


@pytest.mark.sanitizer
@pytest.mark.parametrize("experts", [1, 2, 31, 32, 33, 64, 65, 129, 160, 257, 384, 511, 512])
def test_sizes(backend, rng, experts):
    logits = normal(rng, (7, experts), "bfloat16")
    for top_k in {1, experts // 3, experts}:
        check(backend, logits, top_k, renormalize=True, scale=-0.3)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("num_groups", "size", "top_groups", "top_k"),
    [
        (2, 2, 1, 2),
        (2, 256, 1, 8),
        (3, 5, 2, 10),
        (3, 170, 1, 33),
        (5, 7, 5, 6),
        (8, 20, 3, 6),
        (8, 32, 4, 8),
        (9, 3, 4, 1),
        (16, 24, 15, 8),
        (17, 30, 2, 40),
        (32, 16, 4, 8),
        (33, 3, 32, 9),
        (256, 2, 5, 10),
        (40, 1, 6, 4),
        (512, 1, 8, 8),
    ],
)
def test_groups(backend, rng, num_groups, size, top_groups, top_k):
    logits, bias = normal(rng, (41, num_groups * size), "float32"), bias_for(rng, num_groups * size)
    groups = {"num_groups": num_groups, "top_groups": top_groups}
    check(backend, logits, top_k, scoring="sigmoid", bias=bias, **groups)
    check(backend, logits, top_k, **groups)


@on(framework="numpy")
def test_every_number_of_experts(backend, rng):
    for experts in range(1, 513):
        check(backend, normal(rng, (2, experts), "float16"), min(experts, 4))


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8)])
def test_leading_axes(backend, rng, shape):
    logits = normal(rng, shape, "float32")
    assert_routed(route(backend, logits, 2), logits, 2)


def test_the_bias_chooses_and_does_not_weigh(backend):
    logits = np.log(np.float32([[4, 2, 1, 1]]))
    weights, ids = route(backend, logits, 2, bias=np.float32([-INF, 0, 0, 1]))
    assert ids.tolist() == [[3, 1]]
    np.testing.assert_allclose(weights, [[1 / 8, 2 / 8]], rtol=score_error(logits, "softmax"))


def test_a_group_ranks_by_its_two_best(backend):
    """The first has the best expert, and the second the greatest sum of all."""
    bias = np.float32([9, 0, 0, 4, 4, 4, 5, -9, 5])
    _, ids = route(backend, np.zeros((1, 9), np.float32), 3, bias=bias, num_groups=3, top_groups=1)
    assert ids.tolist() == [[6, 8, 7]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_lower_id_wins_ties(backend, rng, scoring, has_bias):
    logits = rng.choice(np.float32([-2, -0.0, 0.0, 1]), (20, 320), p=[0.5, 0.22, 0.22, 0.06])
    logits[0] = 0
    options = {"scoring": scoring, "bias": np.ones(320, np.float32) if has_bias else None}
    for more in ({}, {"num_groups": 10, "top_groups": 3}, {"num_groups": 40, "top_groups": 9}):
        assert_routed(route(backend, logits, 40, **options, **more), logits, 40, **options, **more)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_that_round_alike_are_no_ties(backend, scoring):
    logits = np.float32([[-3e38, -300, -200, 200, 500, 3e38]])
    weights, ids = route(backend, logits, 6, scoring=scoring)
    assert ids.tolist() == [[5, 4, 3, 2, 1, 0]]
    assert weights.tolist() == [[1, 1, 1, 0, 0, 0] if scoring == "sigmoid" else [1, 0, 0, 0, 0, 0]]


def test_renormalising_scores_that_underflow_gives_zeros(backend):
    weights, _ = route(backend, np.full((1, 4), -200, np.float32), 2, scoring="sigmoid", renormalize=True)
    assert weights.tolist() == [[0, 0]]


@pytest.mark.sanitizer
@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "num_groups": 4, "top_groups": 1}])
def test_a_row_of_nan_has_valid_ids_and_touches_no_other(backend, rng, options):
    logits = normal(rng, (4, 8), "float32")
    clean = route(backend, logits, 2, **options)
    logits[3] = NAN
    weights, ids = route(backend, logits, 2, **options)
    assert ids[3].tolist() == [0, 1]
    assert np.isnan(weights[3]).all()
    assert_same_bits(weights[:3], clean[0][:3])
    assert_same_bits(ids[:3], clean[1][:3])


@pytest.mark.parametrize(
    ("row", "options", "ids", "weights"),
    [
        ([0, 1, -NAN, 2], {}, [2, 3], [NAN, NAN]),
        ([0, 1, INF, 2], {}, [2, 3], [NAN, NAN]),
        ([-INF] * 4, {}, [0, 1], [NAN, NAN]),
        ([-INF, -INF, 3, -INF], {}, [2, 0], [1, 0]),
        ([INF, 0, NAN, 0], {"scoring": "sigmoid"}, [2, 0], [NAN, 1]),
        ([INF, 0, NAN, 0], {"scoring": "sigmoid", "renormalize": True}, [2, 0], [NAN, NAN]),
        ([9, 9, 0, NAN], {"scoring": "sigmoid", "num_groups": 2, "top_groups": 1}, [3, 2], [NAN, 0.5]),
        ([-INF, -INF, -INF, INF], {"scoring": "sigmoid"}, [3, 0], [1, 0]),
    ],
)
def test_weights_of_logits_that_are_not_finite(backend, row, options, ids, weights):
    np.testing.assert_array_equal(route(backend, np.float32(row), 2, **options), [weights, ids])


@pytest.mark.sanitizer
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("experts", "num_groups"), [(6, 3), (150, 1), (150, 10), (510, 255)])
def test_ids_are_valid_whatever_the_values(backend, rng, scoring, experts, num_groups):
    values = np.float32([NAN, INF, -INF, 3e38, -3e38, 0])
    logits = np.concatenate([values[:, None].repeat(experts, 1), rng.choice(values, (20, experts))])
    options = {"scoring": scoring, "num_groups": num_groups, "top_groups": (num_groups + 1) // 2}
    candidates = experts // num_groups * options["top_groups"]
    for bias in (None, rng.choice(values, experts), np.full(experts, -INF, np.float32)):
        assert_valid(route(backend, logits, candidates, bias=bias, **options)[1], experts)


@pytest.mark.parametrize("options", [{}, DEEPSEEK], ids=["softmax", "grouped"])
def test_a_row_does_not_depend_on_its_batch(backend, rng, options):
    logits, bias = normal(rng, (1000, 256), "bfloat16"), bias_for(rng, 256)
    together = route(backend, logits, 8, bias=bias, **options)
    for rows in (slice(0, 1), slice(501, 504), slice(999, None)):
        for part, whole in zip(route(backend, logits[rows], 8, bias=bias, **options), together, strict=True):
            assert_same_bits(part, whole[rows])


def test_out(backend, rng):
    logits = normal(rng, (5, 16), "float16")
    out = backend.array(np.zeros((5, 3), np.float32)), backend.array(np.zeros((5, 3), np.int32))
    weights, ids = kernrt.moe_route(backend.array(logits), 3, out=out)
    assert (weights is out[0] and ids is out[1]) == backend.updates_in_place
    assert_routed((backend.numpy(weights), backend.numpy(ids)), logits, 3)


@on(views=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_layout_changes_no_bit(backend, rng, dtype):
    logits, bias = normal(rng, (3, 5, 72), dtype), bias_for(rng, 72, dtype)
    expected = route(backend, logits, 5, bias=bias, **DEEPSEEK)
    out = [Padded(backend, np.zeros_like(each), 3) for each in expected]
    views = Padded(backend, logits, 1).view, Padded(backend, bias, 1).view
    kernrt.moe_route(views[0], 5, bias=views[1], out=[each.view for each in out], **DEEPSEEK)
    for padded, each in zip(out, expected, strict=True):
        assert_same_bits(padded.read(), each)


@on(views=True)
def test_weights_may_replace_the_logits(backend, rng):
    logits = normal(rng, (9, 100), "float32")
    array, ids = backend.array(logits), backend.array(np.zeros((9, 40), np.int32))
    results = kernrt.moe_route(array, 40, out=(array[:, :40], ids))
    assert_routed([backend.numpy(each) for each in results], logits, 40)


@on(views=True)
def test_rows_beyond_32_bits(backend, rng):
    logits = normal(rng, (2, 128), "float16")
    spread = huge_zeros(backend, (2**24 + 1, 128))[:: 2**24]  # rows 2^31 elements apart
    spread[...] = backend.array(logits)
    assert_routed([backend.numpy(each) for each in kernrt.moe_route(spread, 4)], logits, 4)


def both_gates(logits, bias):
    return kernrt.moe_route(logits, 4), kernrt.moe_route(logits, 6, bias=bias, **DEEPSEEK)


def assert_as_eager(backend, results, logits, bias):
    expected = route(backend, logits, 4), route(backend, logits, 6, bias=bias, **DEEPSEEK)
    for pair, expected_pair in zip(results, expected, strict=True):
        for result, each in zip(pair, expected_pair, strict=True):
            assert_same_bits(backend.numpy(result), each)


def check_compiled(backend, rng, compiled, shapes):
    for shape in shapes:
        inputs = normal(rng, shape, "bfloat16"), bias_for(rng, shape[-1])
        assert_as_eager(backend, compiled(*map(backend.array, inputs)), *inputs)


@on(framework="torch")
def test_torch_compile(backend, rng):
    import torch

    torch.compiler.reset()
    compiled = torch.compile(both_gates, fullgraph=True, dynamic=True, backend="aot_eager")
    check_compiled(backend, rng, compiled, [(5, 64), (9, 64)])


@on(framework="jax")
def test_jax_jit_and_vmap(backend, rng):
    import jax

    check_compiled(backend, rng, jax.jit(both_gates), [(5, 64)])
    check_compiled(backend, rng, jax.jit(jax.vmap(both_gates, (0, None))), [(3, 5, 64)])


@pytest.mark.parametrize("backend", PRESENT.values(), ids=list(PRESENT))
def test_a_graph_follows_its_inputs(backend, rng):
    gc.collect()  # collecting an earlier test's arrays could end the capture
    streams = STREAMS[backend.name]()
    arrays = backend.array(np.zeros((5, 64), np.float32)), backend.array(np.zeros(64, np.float32))
    replay, results = streams.capture(lambda: both_gates(*arrays))
    for _ in range(2):
        inputs = normal(rng, (5, 64), "float32"), bias_for(rng, 64)
        for array, values in zip(arrays, inputs, strict=True):
            streams.copy(array, backend.array(values))
        replay()
        streams.synchronize()
        assert_as_eager(backend, results, *inputs)


def test_bad_arguments(backend):
    def zeros(*shape, dtype=np.float32):
        return backend.array(np.zeros(shape, dtype))

    weights, ids = zeros(3, 2), zeros(3, 2, dtype=np.int32)
    for options, error, message in [
        ({"logits": zeros(3, 8, dtype=np.int32)}, TypeError, "logits has dtype int32, expected float16"),
        ({"logits": zeros(3, 513)}, ValueError, r"logits has shape \[3, 513\], expected 1 to 512 experts"),
        ({"logits": zeros(3, 0)}, ValueError, r"logits has shape \[3, 0\], expected 1 to 512 experts"),
        ({"logits": zeros()}, ValueError, r"logits has shape \[\], expected at least one axis"),
        ({"top_k": 9}, ValueError, "top_k is 9, expected at most the 8 experts"),
        ({"top_k": 10**12}, ValueError, "top_k is 1000000000000, expected at most the experts"),
        ({"top_k": -1}, ValueError, "top_k is -1, expected 0 or more"),
        ({"top_k": 2.0}, TypeError, "top_k has type float, expected an integer"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh', expected 'softmax' or 'sigmoid'"),
        ({"scale": NAN}, ValueError, "scale is nan, expected a number that is finite"),
        ({"scale": 1e39}, ValueError, r"scale is 1e\+39, expected a number that is finite"),
        ({"bias": zeros(7)}, ValueError, r"bias has shape \[7\], expected \[experts\] = \[8\]"),
        ({"bias": zeros(8, dtype=np.int32)}, TypeError, "bias has dtype int32, expected float16"),
        ({"num_groups": 2}, ValueError, "top_groups is missing, expected 1 to num_groups, 2"),
        ({"num_groups": 0}, ValueError, "num_groups is 0, expected a divisor of the 8 experts"),
        ({"num_groups": 3, "top_groups": 1}, ValueError, "num_groups is 3, expected a divisor of the 8"),
        ({"top_groups": 2}, ValueError, "top_groups is 2, expected 1 to num_groups, 1"),
        ({"num_groups": 4, "top_groups": 0}, ValueError, "top_groups is 0, expected 1 to num_groups, 4"),
        ({"num_groups": 8, "top_groups": 1}, ValueError, "top_k is 2, .* the 1 experts in top_groups groups"),
        ({"out": weights}, TypeError, "out has type .*, expected a pair of arrays"),
        ({"out": (zeros(3, 4), ids)}, ValueError, r"out has shape \[3, 4\], expected \[3, 2\]"),
        (
            {"out": (zeros(4, 2), ids)},
            ValueError,
            r"weights has shape \[4, 2\], expected .* of logits, \[3\]",
        ),
        ({"out": (zeros(3, 2, dtype=np.float16), ids)}, TypeError, "weights has dtype float16, expected"),
        ({"out": (weights, zeros(3, 2))}, TypeError, "ids has dtype float32, expected int32"),
        ({"out": (weights, ids[:2])}, ValueError, r"ids has shape \[2, 2\], expected that of weights"),
    ]:
        with pytest.raises(error, match=f"moe_route: {message}"):
            kernrt.moe_route(**{"logits": zeros(3, 8), "top_k": 2} | options)


@on(views=True)
def test_rows_must_be_dense(backend):
    wide = backend.array(np.zeros((3, 16), np.float32))
    with pytest.raises(ValueError, match="logits has stride 2 on its last axis, expected 1"):
        kernrt.moe_route(wide[:, ::2], 2)
    with pytest.raises(ValueError, match="bias has stride 2 on its last axis, expected 1"):
        kernrt.moe_route(wide[:, :8], 2, bias=wide[0, ::2])
