"""gemm against float64."""

import itertools

import numpy as np
import pytest

import kernrt
from backends import DTYPES, on
from gemm_problems import (
    DENSE,
    PADDED,
    Held,
    Layout,
    assert_stored,
    blank,
    broadcast,
    each_gpu_kernel,
    each_kernel,
    on_kernels,
    sum_error,
    values_of,
    with_negative_strides,
)
from reference import gemm as reference
from row_checks import assert_same_bits

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_transposition = pytest.mark.parametrize(
    "transposed", list(itertools.product([False, True], repeat=2)), ids=["nn", "nt", "tn", "tt"]
)


class Product:
    """Exact values, with factors that keep them so, unless `exact` is False."""

    def __init__(self, dtype, a_shape, b_shape, c_shape=None, *, c_dtype=None, out_dtype=None, exact=True):
        rng = np.random.default_rng(0)
        self.a, self.b = (values_of(rng, shape, dtype, exact) for shape in (a_shape, b_shape))
        self.c = None if c_shape is None else values_of(rng, c_shape, c_dtype or dtype, exact)
        alpha, beta = (-0.5, 3.0) if exact else (0.3, -1.7)
        self.factors = {"alpha": alpha, "beta": 0.0 if c_shape is None else beta}
        self.out_dtype, self.exact = out_dtype or dtype, exact

    def check(self, backend, result, subject=""):
        a, b, c = self.a, self.b, self.c
        error = None
        if not self.exact:
            magnitudes = reference.gemm(
                abs(a), abs(b), c if c is None else abs(c), *map(abs, self.factors.values())
            )
            error = sum_error(a.dtype.name, a.shape[-1], backend.on_gpu) * magnitudes
        assert result.dtype == DTYPES[self.out_dtype]
        expected = reference.gemm(a, b, c, **self.factors)
        assert_stored(result, expected, error, f"{a.shape} @ {b.shape} + {np.shape(c)} {subject}")

    def verify(self, kernels, layout=PADDED, transposed=(False, False)):
        backend = kernels.backend
        a, b = (
            Held(backend, values, layout._replace(transposed=flag)).view
            for values, flag in zip((self.a, self.b), transposed, strict=True)
        )
        c = None if self.c is None else Held(backend, self.c, layout)
        leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        out = blank(backend, (*leading, a.shape[-2], b.shape[-1]), self.out_dtype, layout)
        with kernels.chosen():
            assert kernrt.gemm(a, b, c and c.view, **self.factors, out=out.view) is out.view
        self.check(backend, out.read(), f"{layout} {transposed}")
        if c:
            assert_same_bits(c.read(), self.c)


def plain(dtype, rows, columns, depth, **options):
    return Product(dtype, (rows, depth), (depth, columns), (rows, columns), **options)


SHAPES = [(1, 1, 1), (1, 130, 77), (7, 1, 40), (9, 33, 1), (17, 255, 300), (64, 128, 256), (300, 201, 131)]


@each_kernel
@each_dtype
@each_transposition
@pytest.mark.parametrize("exact", [False, True], ids=["random", "exact"])
def test_ragged_shapes(kernels, dtype, transposed, exact):
    for shape in [*SHAPES, (5, 40, 4100), (140, 24, 4200)]:
        plain(dtype, *shape, exact=exact).verify(kernels, PADDED, transposed)


@each_kernel
@each_dtype
@each_transposition
def test_any_number_of_rows(kernels, dtype, transposed):
    for rows in (2, 8, 9, 16, 24, 33, 48, 65, 96, 127, 129, 193, 257):
        Product(dtype, (rows, 136), (136, 72)).verify(kernels, PADDED, transposed)


@each_kernel
@each_dtype
@each_transposition
def test_dense_and_misaligned_operands(kernels, dtype, transposed):
    for layout in (DENSE, Layout(shift=1), Layout(skew=1), Layout(shift=2, skew=2)):
        for shape in [(5, 71, 99), (136, 136, 200)]:
            plain(dtype, *shape).verify(kernels, layout, transposed)


@each_gpu_kernel
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [(False, False), (True, True)], ids=["nn", "tt"])
def test_more_tiles_than_ctas(kernels, dtype, transposed):
    plain(dtype, 2100, 6152, 200).verify(kernels, PADDED, transposed)


@with_negative_strides
@each_dtype
@each_transposition
def test_negative_strides(kernels, dtype, transposed):
    Product(dtype, (2, 70, 40), (2, 40, 33), (2, 70, 33)).verify(kernels, Layout(backwards=True), transposed)


@on_kernels("numpy-cpu", "torch-gpu")
@each_dtype
def test_strides_of_zero(kernels, dtype):
    backend = kernels.backend
    for a_shape, b_shape in itertools.product(
        [(1, 24, 40), (3, 1, 40), (3, 24, 40)], [(1, 40, 16), (3, 1, 16)]
    ):
        product = Product(dtype, a_shape, b_shape)
        a, b = broadcast(backend, product.a, (3, 24, 40)), broadcast(backend, product.b, (3, 40, 16))
        product.a, product.b = backend.numpy(a), backend.numpy(b)
        with kernels.chosen():
            product.check(backend, backend.numpy(kernrt.gemm(a, b, **product.factors)))


@each_kernel
@each_dtype
def test_a_batch_stride_that_alone_is_misaligned(kernels, dtype):
    backend, product = kernels.backend, Product(dtype, (3, 16, 32), (3, 32, 24))
    a, b = (
        Held(backend, values.reshape(3, -1), Layout(skew=1, shift=-1)).view.reshape(values.shape)
        for values in (product.a, product.b)
    )
    with kernels.chosen():
        product.check(backend, backend.numpy(kernrt.gemm(a, b, **product.factors)))


@each_kernel
@each_dtype
@each_transposition
def test_leading_axes_broadcast(kernels, dtype, transposed):
    for of_a, of_b, of_c in [
        ((3,), (3,), (3,)),
        ((3,), (), ()),
        ((), (3,), (1,)),
        ((2, 1), (3,), (2, 1)),
        ((2, 3), (2, 3), (3,)),
        ((2, 3), (2, 1), (2, 3)),
        ((2, 1, 2), (1, 3, 2), (2, 3, 2)),
    ]:
        for rows, layout in [(16, DENSE), (1, DENSE), (21, PADDED)]:
            Product(dtype, (*of_a, rows, 40), (*of_b, 40, 24), (*of_c, rows, 24)).verify(
                kernels, layout, transposed
            )


@each_kernel
@each_dtype
@pytest.mark.parametrize("rows", [5, 140])
def test_c_broadcasts_with_any_strides(kernels, dtype, rows):
    for c_shape in [(), (1,), (40,), (rows, 1), (2, 1, 1), (2, 1, 40), (2, rows, 40)]:
        for layout in (PADDED, Layout(transposed=True)):
            Product(dtype, (2, rows, 24), (2, 24, 40), c_shape).verify(kernels, layout)


@each_kernel
@each_dtype
def test_every_dtype_of_c_and_the_result(kernels, dtype):
    for c_dtype, out_dtype, rows in itertools.product(DTYPES, DTYPES, (3, 140)):
        plain(dtype, rows, 40, 24, c_dtype=c_dtype, out_dtype=out_dtype, exact=False).verify(kernels)


@each_kernel
@each_dtype
def test_out_may_be_c(kernels, dtype):
    backend = kernels.backend
    for shape in [(3, 40, 4100), (300, 264, 72), (33, 41, 24)]:
        product = plain(dtype, *shape)
        a, b, c = (Held(backend, values) for values in (product.a, product.b, product.c))
        with kernels.chosen():
            kernrt.gemm(a.view, b.view, c.view, **product.factors, out=c.view)
        product.check(backend, c.read())


@each_kernel
@each_dtype
def test_c_is_not_read_when_beta_is_0(kernels, dtype):
    for rows in (3, 140):
        product = plain(dtype, rows, 40, 24)
        product.c[...], product.factors["beta"] = np.nan, 0.0
        product.verify(kernels)


@each_kernel
@each_dtype
def test_empty_axes(kernels, dtype):
    for shape in [(0, 8, 8), (8, 0, 8), (8, 9, 0), (140, 9, 0)]:
        plain(dtype, *shape).verify(kernels)
    Product(dtype, (3, 0), (0, 5)).verify(kernels, DENSE)
    Product(dtype, (0, 3, 4), (1, 4, 5)).verify(kernels)


@each_kernel
@each_transposition
@pytest.mark.parametrize("rows", [1, 150])
def test_float32_keeps_every_bit_of_its_operands(kernels, rng, transposed, rows):
    """TF32 would keep 11."""
    of_a = Product("float32", (rows, 72), (72, 72))
    of_a.a, of_a.b = values_of(rng, (rows, 72), "float32", exact=False), np.eye(72, dtype=np.float32)
    of_b = Product("float32", (rows, 72), (72, 72))
    of_b.a, of_b.b = np.eye(rows, 72, dtype=np.float32), values_of(rng, (72, 72), "float32", exact=False)
    for product in (of_a, of_b):
        product.verify(kernels, PADDED, transposed)


@each_kernel
def test_only_the_whole_result_is_rounded_and_saturates(kernels):
    product = plain("float16", 2, 3, 64, c_dtype="float32")
    product.a[...], product.b[...], product.factors = 64, 64, {"alpha": 1.0, "beta": 1.0}
    product.c[...] = 1 - 2**18, 0, -(2**20)
    product.verify(kernels)


@each_dtype
@each_transposition
def test_every_framework(backend, dtype, transposed):
    product = Product(dtype, (2, 19, 40), (40, 27), (27,), exact=False)
    a, b = (
        backend.array(np.ascontiguousarray(values.swapaxes(-1, -2) if flag else values))
        for values, flag in zip((product.a, product.b), transposed, strict=True)
    )
    flags = {"transpose_a": transposed[0], "transpose_b": transposed[1]}
    product.check(
        backend, backend.numpy(kernrt.gemm(a, b, backend.array(product.c), **product.factors, **flags))
    )


def test_the_defaults_and_an_update_in_every_framework(backend):
    product = plain("bfloat16", 4, 6, 8, c_dtype="float32", out_dtype="float32")
    a, b, c = map(backend.array, (product.a, product.b, product.c))
    result = backend.numpy(kernrt.gemm(a, b, out_dtype="float32"))
    assert_stored(result, reference.gemm(product.a, product.b), None, "a @ b")
    result = kernrt.gemm(a, b, c, **product.factors, out=c)
    assert (result is c) == backend.updates_in_place
    product.check(backend, backend.numpy(result))


@on(views=True)
def test_a_flag_undoes_a_transposed_view(backend):
    product = Product("float16", (9, 24), (24, 17))
    a, b = (backend.array(values).swapaxes(0, 1) for values in (product.a, product.b))
    result = kernrt.gemm(a, b, **product.factors, transpose_a=True, transpose_b=True)
    product.check(backend, backend.numpy(result))


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_transposition
def test_small_products_that_end_with_their_allocations(kernels, dtype, transposed):
    for shape in [(8, 40, 72), (136, 136, 72), (35, 41, 67)]:
        plain(dtype, *shape).verify(kernels, DENSE, transposed)
