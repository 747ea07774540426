"""Every tile, width, split and pairing of the Hopper kernel, on data whose sums are exact."""

import itertools

import numpy as np
import pytest

import kernrt
from backends import BACKENDS, HAS_HOPPER
from gemm_problems import PADDED, Held, Layout, Problem, assert_stored, blank, values_of
from kernrt._gemm import overridden

BACKEND = next((backend for backend in BACKENDS if backend.on_gpu and backend.has_views), None)
pytestmark = pytest.mark.skipif(not (BACKEND and HAS_HOPPER), reason="needs a Hopper GPU")

TILES = range(1, 6)
SHARINGS = range(1, 4)
KINDS = [
    "bfloat16",
    "float16",
    "e4m3-e4m3-row",
    "e4m3-e5m2-tensor",
    "e4m3-e4m3-1x128",
    "int8-row",
    "bfloat16-int4-128-zeros",
    "float16-int4-32-zeros",
]
each_kind = pytest.mark.parametrize("kind", KINDS)


def verify_each(problem, choices, layout=PADDED):
    """The first result is checked against float64, and the others against the first."""
    inputs, first = problem.inputs(BACKEND, layout), None
    for choice in choices:
        out = blank(BACKEND, problem.out_shape, problem.out_dtype, layout)
        with overridden(**choice):
            problem.call(inputs, out=out.view)
        result = out.read()
        if first is None or result.tobytes() != first:
            problem.check(BACKEND, result, str(choice))
            first = result.tobytes()


def combinations(**values):
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


@each_kind
def test_every_width_on_gpu(kind):
    for rows in (5, *range(13, 257, 16)):
        tiles = TILES if rows < 128 else [3, 5]
        problem = Problem(kind, rows, 136, 300, exact=True)
        verify_each(problem, combinations(tile=tiles, width=[rows], split=[1, 2], sharing=[1]))


@each_kind
def test_pairs_and_splits_on_gpu(kind):
    choices = combinations(tile=TILES, width=[8, 48, 128], split=[1, 3, 8], sharing=SHARINGS)
    verify_each(Problem(kind, 139, 328, 1100, exact=True), choices)


@each_kind
@pytest.mark.parametrize("depth", [64, 2200])
def test_a_few_ctas_take_many_tiles_on_gpu(kind, depth):
    choices = combinations(tile=TILES, width=[32, 256], split=[1], sharing=SHARINGS, ctas=[4])
    verify_each(Problem(kind, 530, 392, depth, exact=True), choices)


@each_kind
def test_groups_on_gpu(kind):
    indptr = np.cumsum([3, 0, 1, 140, 17, 0, 64, 300, 16])
    problem = Problem(
        kind, 560, 200, 700, matrices=3, indptr=indptr, weight_indices=[0, 2, 1, -1, 0, 0, 1, 2], exact=True
    )
    verify_each(
        problem, combinations(tile=TILES, width=[16, 48, 256], split=[1, 2], sharing=SHARINGS, ctas=[6])
    )


@pytest.mark.parametrize("kind", ["bfloat16", "e4m3-e4m3-1x128", "int8-sums", "float16-int4-64"])
def test_results_that_cannot_be_staged_on_gpu(kind):
    out_dtype = None if kind == "int8-sums" else "float32"
    problem = Problem(kind, (2, 261), 131, 520, matrices=2, out_dtype=out_dtype, exact=True)
    verify_each(problem, combinations(tile=TILES, width=[256], split=[1, 2], sharing=SHARINGS))


@pytest.mark.parametrize("transposes", [(False, True), (True, False), (True, True)])
def test_transposed_operands_on_gpu(rng, transposes):
    a, b = (values_of(rng, shape, "float16", exact=True) for shape in ((203, 330), (264, 330)))
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    held = [
        Held(BACKEND, each, Layout(transposed=flag)) for each, flag in zip((a, b), transposes, strict=True)
    ]
    for choice in combinations(tile=TILES, width=[16, 128, 256], split=[1, 2], sharing=SHARINGS):
        with overridden(**choice):
            result = kernrt.gemm(held[0].view, held[1].view, transpose_b=True)
        assert_stored(BACKEND.numpy(result), expected, None, str(choice))


@pytest.mark.parametrize("kind", ["bfloat16", "e4m3-e4m3-row", "e4m3-e4m3-1x128", "bfloat16-int4-128-zeros"])
def test_only_a_split_changes_bits_on_gpu(kind):
    problem = Problem(kind, 150, 264, 1500)
    choices = combinations(tile=TILES, width=[8, 64, 256], split=[1], sharing=[1, 2])
    results = [problem.run(BACKEND, **choice) for choice in choices]
    problem.check(BACKEND, results[0])
    assert [
        choice
        for choice, each in zip(choices, results, strict=True)
        if each.tobytes() != results[0].tobytes()
    ] == []


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_misaligned_rows_keep_invariant_bits_on_gpu(kind):
    """They take the portable kernel, though one of them alone may not."""
    problem = Problem(kind, 40, 136, 1500)
    aligned, skewed = (problem.run(BACKEND, each, batch_invariant=True) for each in (PADDED, Layout(skew=1)))
    assert aligned.tobytes() == skewed.tobytes()


@pytest.mark.parametrize(
    ("kind", "out_dtype"),
    [("float16", "bfloat16"), ("bfloat16-int4-128", "float16"), ("int8-row", "float16")],
)
def test_the_other_16_bit_result_on_gpu(kind, out_dtype):
    problem = Problem(kind, 70, 128, 256, out_dtype=out_dtype, exact=True)
    verify_each(problem, combinations(tile=TILES, split=[1, 2]))


def test_runs_beyond_the_depth_cannot_overflow_on_gpu():
    problem = Problem("float16-int4-row", 3, 64, 32, exact=True)
    problem.arrays["weight"][...] = 8
    problem.arrays["weight_scale"][...] = 8192
    problem.verify(BACKEND)


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", ["bfloat16", "e4m3-e4m3-1x128", "float16-int4-32-zeros"])
def test_rings_turn_on_gpu(kind):
    problem = Problem(kind, 150, 264, 1200, matrices=2, indptr=[2, 20, 140], exact=True)
    verify_each(problem, combinations(tile=TILES, width=[80], split=[1, 2], sharing=[1, 2], ctas=[2]))
