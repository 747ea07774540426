"""linear against float64, for every kind of operand."""

import numpy as np
import pytest

import fresh_process
import kernrt
from backends import DTYPES, normal, on
from gemm_problems import (
    DENSE,
    E4M3,
    KINDS,
    MAIN_KINDS,
    STORED,
    Kind,
    Problem,
    assert_stored,
    each_gpu_kernel,
    each_kernel,
    each_kind,
    each_main_kind,
    sum_error,
)
from reference import gemm as reference

# Rows, columns and depth.
SHAPES = [
    (1, 1, 1),
    (1, 129, 160),
    (3, 7, 33),
    (8, 64, 128),
    (17, 255, 300),
    (33, 136, 520),
    (64, 128, 256),
    (100, 77, 129),
    (129, 264, 97),
    (300, 200, 400),
]
FLOAT_KINDS = [kind for kind in MAIN_KINDS if kind != "int8-sums"]
each_float_kind = pytest.mark.parametrize("kind", FLOAT_KINDS)


def widest(kind):
    return "int32" if kind == "int8-sums" else "float32"


@each_kernel
@each_kind
def test_random_values_on_ragged_shapes(kernels, kind):
    for seed, shape in enumerate(SHAPES):
        kernels.verify(Problem(kind, *shape, out_dtype=widest(kind) if seed % 2 else None, seed=seed))


@each_kernel
@each_kind
def test_small_integers_give_exact_results(kernels, kind):
    for seed, shape in enumerate(SHAPES):
        out_dtype = None if seed % 2 else widest(kind)
        kernels.verify(Problem(kind, *shape, out_dtype=out_dtype, bias=seed % 3 > 0, exact=True, seed=seed))


@each_kernel
@each_main_kind
def test_any_number_of_rows(kernels, kind):
    around_tiles = [
        size + excess for size in (24, 32, 48, 64, 96, 128, 192, 256, 384) for excess in (-1, 0, 1)
    ]
    for rows in [*range(1, 18), *around_tiles, 640]:
        kernels.verify(Problem(kind, rows, 136, 160, exact=True, seed=rows))


@each_kernel
@each_main_kind
def test_any_depth(kernels, kind):
    depths = [2, 7, 15, 16, 17, 31, 32, 48, 63, 64, 65, 96, 127, 144, 255, 257, 384, 640, 896, 1040, 1153]
    for depth in depths:
        for rows in (2, 130):
            kernels.verify(Problem(kind, rows, 24, depth, exact=True, seed=depth))


@each_kernel
@each_main_kind
@pytest.mark.parametrize("exact", [False, True], ids=["random", "exact"])
def test_long_sums_of_few_results(kernels, kind, exact):
    for shape in [(1, 40, 4096), (5, 131, 8200), (70, 24, 4100), (150, 9, 6000)]:
        kernels.verify(Problem(kind, *shape, out_dtype=widest(kind), exact=exact))


@each_kernel
@each_main_kind
def test_more_tiles_than_workers(kernels, kind):
    """On a GPU, each of 132 CTAs gets three of the largest tiles, or more."""
    on_gpu = kernels.backend.on_gpu
    for shape in [(2100, 6152, 288), (5, 70001, 160)] if on_gpu else [(1030, 300, 160), (5, 3001, 160)]:
        kernels.verify(Problem(kind, *shape, exact=True))


@each_main_kind
def test_every_framework(backend, kind):
    for problem in [Problem(kind, 19, 40, 160), Problem(kind, (2, 3), 131, 288, matrices=2)]:
        options = {"out_dtype": "int32"} if kind == "int8-sums" else {}
        problem.check(backend, backend.numpy(problem.call(problem.inputs(backend), **options)))
        problem.verify(backend)


@each_kernel
@each_float_kind
def test_every_dtype_of_result_and_bias(kernels, kind):
    for out_dtype in DTYPES:
        for rows, bias in zip((3, 40, 140, 9), [*DTYPES, False], strict=True):
            kernels.verify(Problem(kind, rows, 72, 96, out_dtype=out_dtype, bias=bias))


def test_the_result_has_the_dtype_that_is_asked_for(backend):
    problem = Problem("int8-sums", 2, 3, 16)
    inputs = problem.inputs(backend)
    assert backend.numpy(problem.call(inputs)).dtype == STORED["bfloat16"]
    for name in (*DTYPES, "int32"):
        own = backend.array(np.zeros(1, STORED[name])).dtype
        for out_dtype in (name, own):
            assert problem.call(inputs, out_dtype=out_dtype).dtype == own


def test_the_default_bfloat16_needs_no_import():
    program = "import kernrt, numpy; x = numpy.ones((1, 4), 'i1'); print(kernrt.linear(x, x).dtype)"
    assert fresh_process.python("-c", program).strip() == "bfloat16"


@each_kernel
@each_kind
def test_batches(kernels, kind):
    for batches, shape in [(3, (17, 72, 160)), (2, (140, 137, 272)), (37, (1, 9, 48)), (1, (5, 16, 32))]:
        rows, *sizes = shape
        kernels.verify(Problem(kind, (batches, rows), *sizes, matrices=batches, exact=True))


@each_kernel
def test_more_batches_than_a_grid_axis_holds(kernels):
    for kind in ("float32", "bfloat16", "e4m3-e4m3-row"):
        kernels.verify(Problem(kind, (66000, 1), 2, 16, matrices=66000, exact=True), DENSE)


@each_kernel
@pytest.mark.parametrize("scaling", ["tensor", "row", "1x128", "128x128"])
def test_a_ragged_batch_takes_no_scale_of_the_next(kernels, scaling):
    problem = Problem(f"e4m3-e4m3-{scaling}", (2, 17), 128, 128, matrices=2, bias=False)
    for array in problem.arrays.values():
        array[...] = 1
    problem.arrays["x_scale"][1] = 2
    result = kernels.run(problem).astype(np.float64)
    assert [np.unique(batch).tolist() for batch in result] == [[128], [256]]


@each_kernel
@pytest.mark.parametrize("dtype", [E4M3, "int8"])
def test_each_form_of_a_scale(kernels, dtype):
    batches, rows, columns = 3, 21, 40

    def forms(count):
        shared = [(), (1,), (1, 1, 1, 1), (batches,), (batches, 1, 1)]
        return [None, 0.5, *shared, (1, count), (1, count, 1), (batches, count), (batches, count, 1)]

    for of_x, of_weight in zip(forms(rows) * 2, [*forms(columns), *reversed(forms(columns))], strict=True):
        kind = Kind(dtype, dtype)
        problem = Problem(
            kind, (batches, rows), columns, 48, matrices=batches, out_dtype="float32", exact=True
        )
        for name, form in (("x_scale", of_x), ("weight_scale", of_weight)):
            if form is not None:
                problem.arrays[name] = problem.scales(form) if isinstance(form, tuple) else form
        kernels.verify(problem)


@each_kernel
@pytest.mark.parametrize("rows", [5, 200])
def test_block_scales_broadcast(kernels, rows):
    of_x = [None, 0.5, (), (rows,), (rows, 1), (1, 3), ((rows + 127) // 128, 1)]
    of_weight = [(2, 3), (2, 3), (2, 3), (2, 3), (), (2, 1), (1, 3)]
    for x_form, weight_form in zip(of_x, of_weight, strict=True):
        problem = Problem("e4m3-e4m3-1x128", rows, 150, 300, exact=True)
        problem.arrays["weight_scale"] = problem.scales(weight_form)
        problem.arrays["x_scale"] = problem.scales(x_form) if isinstance(x_form, tuple) else x_form
        if x_form is None:
            del problem.arrays["x_scale"]
        kernels.verify(problem)


@each_kernel
def test_a_batch_may_share_its_bias(kernels):
    for index in (0, slice(1)):
        problem = Problem("float16", (3, 5), 24, 40, matrices=3, exact=True)
        problem.arrays["bias"] = problem.arrays["bias"][index]
        kernels.verify(problem)


@each_kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [3, 150])
def test_4_bit_groups_of_any_size_and_any_zero_points(kernels, rng, dtype, rows):
    for group_size in (96, 160, 384, 4096):
        kind = Kind(dtype, "int4", "group", group_size, has_zeros=True)
        kernels.verify(Problem(kind, rows, 70, 1056, exact=True))
    problem = Problem(f"{dtype}-int4-32-zeros", rows, 70, 96, out_dtype="float32")
    problem.arrays["weight_zero"] = rng.integers(-128, 128, (70, 3), np.int8)
    problem.arrays["weight_zero"][0] = -128, 127, 16
    problem.arrays["weight_scale"][::2] *= -1
    kernels.verify(problem)
    for scales, zeros in [((70,), (70, 3)), ((70, 3), ()), ((), (1, 3))]:
        problem = Problem(f"{dtype}-int4-32-zeros", rows, 70, 96, exact=True)
        problem.arrays["weight_scale"] = problem.scales(scales, dtype)
        problem.arrays["weight_zero"] = np.asarray(rng.integers(16, size=zeros), np.int8)
        kernels.verify(problem)


@each_kernel
@each_main_kind
def test_empty_axes(kernels, kind):
    for rows, columns, depth in [(0, 24, 32), (5, 0, 32), (5, 24, 0), (140, 24, 0), (0, 0, 0)]:
        kernels.verify(Problem(kind, rows, columns, depth, exact=True))
        kernels.verify(Problem(kind, (2, rows), columns, depth, matrices=2, exact=True), DENSE)
    kernels.verify(Problem(kind, (0, 5), 24, 32, matrices=0))


def test_empty_axes_in_every_framework(backend):
    for shape in [(0, 24, 32), (5, 0, 32), (5, 24, 0)]:
        Problem("e4m3-e4m3-1x128", *shape).verify(backend, DENSE)


@each_kernel
@each_float_kind
@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16"])
def test_16_bit_results_saturate(kernels, kind, out_dtype):
    for rows in (2, 140):
        problem = Problem(kind, rows, 24, 32, bias="float32", out_dtype=out_dtype)
        problem.arrays["bias"][:6] = 3.4e38, -3.4e38, 1e5, -1e5, np.inf, -np.inf
        result = kernels.run(problem)
        assert np.isfinite(result.astype(np.float64)).all()
        problem.check(kernels.backend, result)


@each_kernel
def test_float16_operands_may_have_sums_beyond_float16(kernels):
    problem = Problem("float16", 3, 8, 64, bias=False, out_dtype="float32", exact=True)
    problem.arrays["x"] *= 4096
    problem.arrays["weight"] *= 4096
    kernels.verify(problem)


@each_kernel
@each_float_kind
@pytest.mark.parametrize("rows", [6, 140])
def test_nan_and_infinity_stay_in_their_rows_and_columns(kernels, kind, rows):
    sound = Problem(kind, rows, 150, 300, exact=True).arrays
    for name in [name for name, array in sound.items() if array.dtype.kind not in "iu" and array.size > 1]:
        has_infinity = name in ("x", "weight") and sound[name].dtype.name != E4M3
        for place, value in [(0, np.nan), (-1, np.nan), *[(0, np.inf), (-1, -np.inf)] * has_infinity]:
            problem = Problem(kind, rows, 150, 300, out_dtype="float32", exact=True)
            problem.arrays[name].reshape(-1)[place] = value
            kernels.verify(problem)


@each_kernel
@pytest.mark.parametrize("kind", ["e4m3-e4m3-row", "e4m3-e5m2-row", "e5m2-e4m3-row", "e5m2-e5m2-row"])
def test_every_fp8_value_is_read_exactly(kernels, kind):
    for name, other in (("x", "weight"), ("weight", "x")):
        sizes = (256, 4) if name == "x" else (4, 256)
        problem = Problem(kind, *sizes, 16, bias=False, out_dtype="float32", exact=True)
        problem.arrays[name][...] = 0
        problem.arrays[name].view(np.uint8)[np.arange(256), np.arange(256) % 16] = np.arange(256)
        problem.arrays[other][...] = np.float32([[1], [-2], [0.5], [4]])
        kernels.verify(problem)


@each_kernel
@pytest.mark.parametrize("kind", ["e4m3-e4m3-row", "e5m2-e5m2-tensor", "e4m3-e4m3-1x128"])
@pytest.mark.parametrize("rows", [1, 200])
def test_fp8_blocks_are_added_in_fp32(kernels, kind, rows):
    """Blocks of 2^15 alternate with blocks of ones, which an accumulator of 13 bits would drop."""
    problem = Problem(kind, rows, 136, 8192, bias=False, out_dtype="float32", exact=True)
    for name, array in problem.arrays.items():
        array[...] = np.where(np.arange(8192) // 128 % 2, 1.0, 16.0) if name in ("x", "weight") else 1
    assert np.unique(kernels.run(problem)).tolist() == [32 * 2**15 + 32 * 128]


@each_kernel
@pytest.mark.parametrize("rows", [3, 70])
def test_the_greatest_int8_sums_are_exact(kernels, rows):
    depth = 2**17 - 1
    problem = Problem("int8-sums", rows, 4, depth)
    problem.arrays["x"][:2] = problem.arrays["weight"][:2] = [[-128], [127]]
    result = kernels.run(problem)
    assert result[:2, :2].tolist() == (depth * np.outer([-128, 127], [-128, 127])).tolist()
    problem.check(kernels.backend, result)


@on(views=True)
@pytest.mark.parametrize(("dtype", "group_size"), [(E4M3, None), (E4M3, 128), ("int8", None)])
def test_it_takes_what_quantize_returns(backend, rng, dtype, group_size):
    x, x_scale = kernrt.quantize(
        backend.array(normal(rng, (2, 5, 400), "float16")), dtype, group_size=group_size
    )
    weight, weight_scale = kernrt.quantize(
        backend.array(normal(rng, (24, 400), "float16")), dtype, per_tensor=group_size is not None
    )
    block = group_size and (128, 128)
    result = kernrt.linear(x, weight, x_scale=x_scale, weight_scale=weight_scale, block=block)
    real = reference.dequantized(*map(backend.numpy, (x, weight, x_scale, weight_scale)), block=block)
    error = sum_error(dtype, 400, backend.on_gpu) * reference.linear(*map(np.abs, real))
    assert_stored(backend.numpy(result), reference.linear(*real), error, dtype)


@each_gpu_kernel
@each_main_kind
@pytest.mark.sanitizer
def test_small_products_that_end_with_their_allocations(kernels, kind):
    depth = 176 if KINDS[kind].is_quantised else 168
    kernels.verify(Problem(kind, 3, 41, depth), DENSE)
    kernels.verify(Problem(kind, 1, 8, 2048), DENSE)
    kernels.verify(Problem(kind, (2, 131), 136, depth, matrices=2), DENSE)
