import numpy as np
import pytest

import fresh_process
import kernrt
from backends import DTYPES, FP8_DTYPES, normal, on
from reference import quantize as reference
from row_checks import Padded, huge_zeros

STORED = {**FP8_DTYPES, "int8": np.int8}
E4M3 = "float8_e4m3fn"
each_format = pytest.mark.parametrize("dtype", STORED)
each_scaling = pytest.mark.parametrize(
    "options", [{}, {"per_tensor": True}, {"group_size": 32}, {"group_size": 24}, {"scale": 0.01}], ids=str
)


def varied(rng, shape, dtype):
    """Magnitudes that differ widely, so that a wrong scale shows."""
    return (rng.standard_normal(shape) * 2 ** rng.uniform(-8, 4, shape)).astype(DTYPES[dtype])


def assert_quantised(backend, results, x, dtype, *, scale=None, **options):
    quantised, scales = results
    if scale is None:
        scale = reference.scales_of(x, dtype, **options).astype(np.float32)
        np.testing.assert_array_equal(backend.numpy(scales), scale, strict=True)
    scale = reference.spread(scale, x.shape[-1], options.get("group_size"))
    assert backend.numpy(quantised).dtype == STORED[dtype]
    np.testing.assert_array_equal(backend.float64(quantised), reference.stored(x, dtype, scale), strict=True)


def check(backend, x, dtype, **options):
    assert_quantised(backend, kernrt.quantize(backend.array(x), dtype, **options), x, dtype, **options)


@each_scaling
@pytest.mark.parametrize(
    ("x_dtype", "shape", "dtype"),
    [
        pytest.param("bfloat16", (37, 3, 96), E4M3, marks=pytest.mark.sanitizer),
        pytest.param("bfloat16", (3, 111), "int8", marks=pytest.mark.sanitizer),
        pytest.param("bfloat16", (3, 3592), "int8", marks=pytest.mark.sanitizer),
        ("bfloat16", (2, 28672), "float8_e5m2"),
        ("float16", (1100, 4104), E4M3),  # enough for four packs a thread
        ("float16", (2, 40000), "int8"),
        ("float16", (70001,), "float8_e5m2"),
        ("float32", (1,), E4M3),
        ("float32", (2, 4100), "int8"),
        ("float32", (5, 1027), "float8_e5m2"),
    ],
)
def test_quantize(backend, rng, x_dtype, shape, dtype, options):
    check(backend, varied(rng, shape, x_dtype), dtype, **options)


@pytest.mark.parametrize("group_size", [1, 7, 8, 16, 96, 128, 256, 512, 1535, 1536, 5000])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32"])
def test_group_sizes(backend, rng, x_dtype, group_size):
    check(backend, varied(rng, (5, 1536), x_dtype), E4M3, group_size=group_size)


@each_format
@pytest.mark.parametrize("scale", [1.0, 0.37, 0.0, 1e-42, 3e38])
def test_every_float16_under_a_given_scale(backend, dtype, scale):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.where(np.isnan(x), np.float16(np.nan), x)  # NumPy warns of signalling ones
    check(backend, x, dtype, scale=scale)


def test_ties_go_to_even_and_values_saturate(backend):
    x = backend.array(np.float32([1, 3, 5, -5, 34, 38, 1e4, -np.inf, np.nan]))
    assert backend.numpy(kernrt.quantize(x, "int8", scale=2.0)[0]).tolist() == [
        0,
        2,
        2,
        -2,
        17,
        19,
        127,
        -128,
        0,
    ]
    stored = backend.float64(kernrt.quantize(x, E4M3, scale=2.0)[0])
    np.testing.assert_array_equal(stored[4:], [16, 20, 448, -448, np.nan])


@each_format
@each_scaling
def test_zeros_and_values_that_are_not_finite(backend, rng, dtype, options):
    x = varied(rng, (5, 192), "bfloat16")
    x[0], x[1, 5], x[2, 100], x[3, 191] = 0, np.nan, np.inf, -np.inf
    check(backend, x, dtype, **options)
    check(backend, x[:1], dtype, **options)
    check(backend, x[2:], dtype, **options)


@each_format
def test_the_largest_float32(backend, dtype):
    check(backend, np.float32([np.finfo(np.float32).max, -1e38, 1e37, 0]), dtype)


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_a_scale_in_an_array(backend, rng, shape):
    x, scale = varied(rng, (3, 64), "float16"), backend.array(np.full(shape, 0.03, np.float32))
    results = kernrt.quantize(backend.array(x), E4M3, scale=scale)
    assert results[1] is scale
    assert_quantised(backend, results, x, E4M3, scale=0.03)


@pytest.mark.parametrize("value", [-1, np.inf, np.nan])
def test_a_bad_scale_in_an_array(backend, value):
    x, scale = backend.array(np.ones((2, 8), np.float32)), backend.array(np.float32([value]))
    if backend.on_gpu:
        assert np.isnan(backend.float64(kernrt.quantize(x, E4M3, scale=scale)[0])).all()
        assert not backend.numpy(kernrt.quantize(x, "int8", scale=scale)[0]).any()
    else:
        with backend.raises_for_bad_values("scales holds .*, expected a finite number, 0 or more"):
            backend.numpy(kernrt.quantize(x, E4M3, scale=scale)[0])


@on(views=True)
@each_scaling
@pytest.mark.parametrize(("x_shift", "out_shift"), [(0, 0), (1, 0), (0, 1)])
def test_views(backend, rng, options, x_shift, out_shift):
    x = varied(rng, (2, 3, 264), "bfloat16")
    out = Padded(backend, np.zeros(x.shape, np.int8), out_shift)
    results = kernrt.quantize(Padded(backend, x, x_shift).view, "int8", out=out.view, **options)
    assert results[0] is out.view
    assert_quantised(backend, (backend.array(out.read()), results[1]), x, "int8", **options)


@on(views=True)
@pytest.mark.parametrize(("group_size", "groups"), [(None, 1), (128, 3), (100, 4)])
def test_column_major_scales(backend, rng, group_size, groups):
    x = varied(rng, (17, 384), "bfloat16")
    scales = Padded(backend, np.zeros((groups, 17), np.float32))
    quantised, _ = kernrt.quantize(backend.array(x), E4M3, group_size=group_size, out_scales=scales.view.T)
    assert_quantised(backend, (quantised, backend.array(scales.read().T)), x, E4M3, group_size=group_size)


def test_a_scale_for_the_tensor_keeps_nothing_from_an_earlier_call(backend, rng):
    for x in (np.full((300, 2048), np.nan, np.float32), varied(rng, (1, 8), "float32")):
        stale = backend.array(np.array(1e30, np.float32))
        results = kernrt.quantize(backend.array(x), E4M3, per_tensor=True, out_scales=stale)
        assert_quantised(backend, results, x, E4M3, per_tensor=True)


@on(framework="torch", gpu=True)
@pytest.mark.parametrize("shape", [(2**19 + 3, 4096), (2**31 + 4096,)])
def test_more_than_2_to_the_31_elements(backend, shape):
    x = huge_zeros(backend, shape).fill_(6)
    x.view(-1)[-1] = 254
    quantised, scale = kernrt.quantize(x, "int8", per_tensor=True)
    quantised = quantised.view(-1)
    assert (scale.item(), quantised[-1].item()) == (2, 127)
    assert quantised[:-1].min() == quantised[:-1].max() == 3


@each_scaling
@pytest.mark.parametrize("shape", [(0, 4096), (3, 0)])
def test_empty(backend, rng, shape, options):
    check(backend, normal(rng, shape, "bfloat16"), E4M3, **options)


@on(framework="torch")
def test_no_rows_of_a_huge_width_have_the_scale_of_any_empty_array(backend):
    huge, small = (backend.array(np.empty((0, 8), np.float16)).view(0, width) for width in (2**58, 8))
    scales = [backend.numpy(kernrt.quantize(x, "int8", per_tensor=True)[1]) for x in (huge, small)]
    assert scales[0].item() == scales[1].item()


def test_a_name_of_fp8_needs_no_import():
    program = "import kernrt, numpy; print(kernrt.quantize(numpy.ones(2, 'f'), 'float8_e4m3fn')[0])"
    assert fresh_process.python("-c", program).strip() == "[448 448]"


def test_a_dtype_may_be_the_frameworks_own(backend):
    x = backend.array(np.ones(8, np.float32))
    for name in STORED:
        own = kernrt.quantize(x, name)[0].dtype
        assert backend.numpy(kernrt.quantize(x, own)[0]).dtype == STORED[name]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "float16"}, TypeError, "dtype is float16, expected float8_e4m3fn, float8_e5m2 or int8"),
        ({"dtype": 8}, TypeError, "dtype is 8, expected a dtype or its name"),
        ({"x": np.ones((2, 8), np.int8)}, TypeError, "x has dtype int8, expected float16"),
        ({"x": np.ones((), np.float32)}, ValueError, r"x has shape \[\], expected at least one axis"),
        ({"group_size": 0}, ValueError, "group_size is 0, expected 1 or more"),
        ({"group_size": 4.0}, TypeError, "group_size has type float"),
        ({"group_size": 4, "scale": 1.0}, ValueError, "scale and group_size are both given"),
        ({"group_size": 4, "per_tensor": True}, ValueError, "per_tensor and group_size are both given"),
        ({"scale": 1.0, "per_tensor": True}, ValueError, "per_tensor and scale are both given"),
        (
            {"scale": 1.0, "out_scales": np.ones((2, 1), "f")},
            ValueError,
            "scale and out_scales are both given",
        ),
        ({"scale": -1.0}, ValueError, "scale is -1, expected a finite number"),
        ({"scale": np.ones(2, "f")}, ValueError, r"scales has shape \[2\], expected one element"),
        ({"scale": np.ones(1, np.float16)}, TypeError, "scales has dtype float16, expected float32"),
        ({"out": np.ones((2, 8), np.uint8)}, TypeError, "out has dtype uint8, expected int8"),
        ({"out": np.ones((2, 4), np.int8)}, ValueError, r"out has shape \[2, 4\], expected that of x"),
        (
            {"out_scales": np.ones(2, "f")},
            ValueError,
            r"out_scales has shape \[2\], .* of x, \[2\], and then 1",
        ),
        ({"out_scales": np.ones((2, 2), "f"), "group_size": 3}, ValueError, "out_scales has .* and then 3"),
        ({"out_scales": np.ones((2, 1), np.float16)}, TypeError, "out_scales has dtype float16"),
        (
            {"out_scales": np.ones(2, "f"), "per_tensor": True},
            ValueError,
            "out_scales .* expected one element",
        ),
    ],
)
def test_bad_arguments(backend, options, error, message):
    options = {"x": np.ones((2, 8), np.float32), "dtype": "int8"} | options
    moved = {name: backend.array(each) for name, each in options.items() if isinstance(each, np.ndarray)}
    with pytest.raises(error, match=f"^quantize(_per_tensor)?: {message}"):
        kernrt.quantize(**options | moved)


@on(views=True)
def test_scales_may_not_lie_in_x(backend):
    x = backend.array(np.ones((2, 8), np.float32))
    with pytest.raises(ValueError, match="out_scales overlaps x"):
        kernrt.quantize(x, "int8", out_scales=x[:, :1])
