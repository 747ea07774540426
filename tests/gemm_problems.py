"""Products of every kind of operand: their inputs, their layouts in memory, and the check of a result."""

import copy
import math
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import kernrt
from backends import BACKENDS, DTYPES, FP8_DTYPES, ROUNDING
from kernrt._gemm import overridden
from reference import gemm as reference
from reference.int4 import pack_int4

E4M3, E5M2 = FP8_DTYPES
STORED = {**DTYPES, **FP8_DTYPES, "int8": np.int8, "int32": np.int32}
BLOCK = 128


class Kind(NamedTuple):
    x: str
    weight: str
    # "number", "tensor", "row", "1x128" or "128x128", which are blocks of x; for 4 bits, "row" or "group"
    scaling: str | None = None
    group_size: int | None = None
    has_zeros: bool = False

    @property
    def is_quantised(self):
        return self.weight not in DTYPES

    @property
    def block(self):
        if self.scaling == "group":
            return 1, self.group_size
        return (BLOCK, BLOCK) if self.scaling in ("1x128", "128x128") else None

    @property
    def out_dtype(self):
        return self.x if self.x in DTYPES else "bfloat16" if self.scaling else "int32"


_FP8 = {"e4m3": E4M3, "e5m2": E5M2}
KINDS = {
    **{name: Kind(name, name) for name in DTYPES},
    **{
        f"{x}-{weight}-{scaling}": Kind(_FP8[x], _FP8[weight], scaling)
        for x in _FP8
        for weight in _FP8
        for scaling in ("tensor", "row", "1x128")
    },
    "e4m3-e4m3-128x128": Kind(E4M3, E4M3, "128x128"),
    "e4m3-e4m3-number": Kind(E4M3, E4M3, "number"),
    **{f"int8-{scaling}": Kind("int8", "int8", scaling) for scaling in ("number", "tensor", "row")},
    "int8-sums": Kind("int8", "int8"),
    **{
        f"{x}-int4-{size or 'row'}{'-zeros' * has_zeros}": Kind(
            x, "int4", "group" if size else "row", size, has_zeros
        )
        for x in ("float16", "bfloat16")
        for size in (32, 64, 128, 256, None)
        for has_zeros in (False, True)
    },
}
# Between them they take each instruction and each way to scale.
MAIN_KINDS = [
    *DTYPES,
    "e4m3-e4m3-row",
    "e5m2-e4m3-tensor",
    "e4m3-e4m3-1x128",
    "e4m3-e4m3-128x128",
    "int8-row",
    "int8-sums",
    "float16-int4-128-zeros",
    "bfloat16-int4-32",
]
each_kind = pytest.mark.parametrize("kind", KINDS)
each_main_kind = pytest.mark.parametrize("kind", MAIN_KINDS)


class Layout(NamedTuple):
    """How an array lies within a larger one. Without a margin it is all of it."""

    margin: int = 1  # rows before and after each matrix
    shift: int = 0  # elements by which the first line misses 16 bytes
    skew: int = 0  # elements by which the distance between lines does
    transposed: bool = False
    backwards: bool = False  # negative strides on all but the dense axis


DENSE, PADDED = Layout(margin=0), Layout()


class Held:
    """`view` holds `values` on a backend, with `fill` all around. The default spoils any sum."""

    def __init__(self, backend, values, layout=PADDED, fill=None):
        self._backend = backend
        self._layout = layout = layout if backend.has_views and values.ndim else DENSE
        self._is_transposed = layout.transposed and values.ndim > 1
        self._shape = (values.swapaxes(-1, -2) if self._is_transposed else values).shape
        self._starts, shape = [0] * values.ndim, self._shape
        if layout.margin:
            pack = 16 // values.itemsize
            margins = ([1] * values.ndim + [layout.margin])[2:]
            self._starts = [*margins, pack + layout.shift]
            line = (shape[-1] // pack + 4) * pack + layout.skew
            shape = [*(size + 2 * margin for size, margin in zip(shape[:-1], margins, strict=True)), line]
        self._fill = fill if fill is not None else 119 if values.dtype.kind == "i" else np.nan
        whole = np.full(shape, self._fill, values.dtype)
        self._inside(whole)[...] = values
        self._whole = backend.array(whole)
        self.view = self._inside(self._whole)

    def _inside(self, whole):
        if self._layout.margin:
            whole = whole[
                tuple(slice(at, at + size) for at, size in zip(self._starts, self._shape, strict=True))
            ]
        if self._layout.backwards:
            whole = whole[(slice(None, None, -1),) * (whole.ndim - 1)]
        return whole.swapaxes(-1, -2) if self._is_transposed else whole

    def read(self):
        """The view's values. Nothing around them may have changed."""
        whole = self._backend.numpy(self._whole)
        values = self._inside(whole).copy()
        self._inside(whole)[...] = self._fill
        bits, fill = (
            array.view(f"u{whole.itemsize}") for array in (whole, np.array(self._fill, whole.dtype))
        )
        assert (bits == fill).all(), "memory around the array was written"
        return values


def blank(backend, shape, dtype, layout=PADDED):
    """An output. It holds what no result is likely to be, since some should be NaN."""
    return Held(
        backend, np.full(shape, -23456, STORED[dtype]), layout._replace(transposed=False), fill=-23456
    )


def values_of(rng, shape, dtype, exact):
    """Exact values are integers so small that not even FP8 tensor cores round a sum of their products."""
    if dtype == "int4":
        return rng.integers(16, size=shape, dtype=np.uint8)
    if exact:
        return rng.integers(-3, 4, shape, np.int8).astype(np.float32).astype(STORED[dtype])
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(STORED[dtype])


def sum_error(dtype, depth, on_gpu):
    """A bound on the error of a result before it is stored, relative to the sum of its terms' magnitudes."""
    # Scales, the bias and partial sums join with a rounding each.
    error = 16 * ROUNDING["float32"]
    if dtype == "int8":
        return error
    # Tensor cores truncate, so adding a term may cost a whole unit in the last place of the partial sum.
    error += 2 * ROUNDING["float32"] * depth
    if dtype in FP8_DTYPES and on_gpu:
        # Within a block they keep 13 bits below the largest term or partial sum, of each product, and of the
        # sum after each instruction of 32.
        terms = min(depth, BLOCK)
        error += 2.0**-13 * (terms + math.ceil(terms / 32))
    return error


def assert_stored(actual, expected, error, subject):
    """`actual` is what storing gives, of a value within `error` of `expected`. None is no error at all."""
    assert actual.shape == expected.shape, subject
    if actual.dtype == np.int32:
        wanted, bound = np.nan_to_num(expected, nan=-1), 0
    else:
        limits = ml_dtypes.finfo(actual.dtype)
        wanted = expected if actual.itemsize == 4 else expected.clip(-float(limits.max), float(limits.max))
        if error is None:
            wanted, bound = wanted.astype(np.float32).astype(actual.dtype).astype(np.float64), 0
        else:
            rounding = ROUNDING[actual.dtype.name] * (np.abs(wanted) + error) + float(
                limits.smallest_subnormal
            )
            bound = np.where(np.isfinite(expected), error + rounding, 0)
    got = actual.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_right = (np.abs(got - wanted) <= bound) | (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    if not is_right.all():
        wrong = np.argwhere(~is_right)
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{subject}: {len(wrong)} of {got.size} are wrong, within {wrong.min(0)} to {wrong.max(0)}. "
            f"At {first} it is {got[first]}, expected {wanted[first]}"
        )


class Problem:
    """A call of `linear`, or with `indptr` of `grouped_linear`. Change `arrays` before the first check.

    `rows` is a number or the leading axes of x. With `matrices` the weight has a leading axis, which by
    default has one for each group. The depth of a 4-bit weight is rounded up to a multiple of 32.
    """

    def __init__(
        self,
        kind,
        rows,
        columns,
        depth,
        *,
        matrices=None,
        indptr=None,
        weight_indices=None,
        bias=True,
        out_dtype=None,
        exact=False,
        seed=0,
    ):
        self.kind = kind = KINDS[kind] if isinstance(kind, str) else kind
        self.exact = exact
        self.out_dtype = out_dtype or kind.out_dtype
        self._rng = rng = np.random.default_rng(seed)
        rows = rows if isinstance(rows, tuple) else (rows,)
        depth += -depth % 32 if kind.weight == "int4" else 0
        if matrices is None and indptr is not None:
            matrices = len(indptr) - 1
        outputs = (columns,) if matrices is None else (matrices, columns)
        # All that is not `block` or `out`, with a 4-bit weight unpacked.
        self.arrays = {
            "x": values_of(rng, (*rows, depth), kind.x, exact),
            "weight": values_of(rng, (*outputs, depth), kind.weight, exact),
            **self._scales(rows, outputs, depth),
        }
        if bias and self.out_dtype != "int32":
            self.arrays["bias"] = values_of(rng, outputs, self.out_dtype if bias is True else bias, exact)
        for name, indices in (("indptr", indptr), ("weight_indices", weight_indices)):
            if indices is not None:
                self.arrays[name] = np.asarray(indices, getattr(indices, "dtype", np.int32))

    def _scales(self, rows, outputs, depth):
        kind = self.kind
        blocks = math.ceil(depth / kind.block[1]) if kind.block else 1
        if kind.weight == "int4":
            shape = (*outputs, blocks)
            zeros = (
                {"weight_zero": self._rng.integers(16, size=shape, dtype=np.int8)} if kind.has_zeros else {}
            )
            return {"weight_scale": self.scales(shape, kind.x), **zeros}
        if kind.scaling == "number":
            return (
                {"x_scale": 0.5, "weight_scale": 1.5}
                if self.exact
                else {"x_scale": 0.03, "weight_scale": 0.7}
            )
        if kind.scaling is None:
            return {}

        def in_blocks(axes):
            return *axes[:-1], *(math.ceil(size / BLOCK) for size in axes[-1:]), blocks

        of_x, of_weight = {
            "tensor": (rows[:-1], (*outputs[:-1], 1, 1)),
            "row": ((*rows, 1), outputs),
            "1x128": ((*rows, blocks), in_blocks(outputs)),
            "128x128": (in_blocks(rows), in_blocks(outputs)),
        }[kind.scaling]
        return {"x_scale": self.scales(of_x), "weight_scale": self.scales(of_weight)}

    def scales(self, shape, dtype="float32"):
        if self.exact:
            return np.asarray(self._rng.integers(1, 5, shape) / 2).astype(STORED[dtype])
        typical = 1 / 64 if self.kind.weight == "int8" else 1 / 2
        return np.asarray(typical * 2 ** self._rng.uniform(-2, 2, shape)).astype(STORED[dtype])

    def __repr__(self):
        shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in self.arrays.items())
        return f"{self.kind} to {self.out_dtype}, {'exact' if self.exact else 'random'}, {shapes}"

    @property
    def out_shape(self):
        return *self.arrays["x"].shape[:-1], self.arrays["weight"].shape[-2]

    def part(self, rows, matrix=None):
        """The plain `linear` of a slice of the rows of a 2-D x, with one matrix if there are several."""
        part, arrays = copy.copy(self), {}
        part.__dict__.pop("_expected", None)
        part.__dict__.pop("_magnitudes", None)
        for name, array in self.arrays.items():
            if name == "x_scale" and self.kind.scaling == "128x128":
                array = array.repeat(BLOCK, axis=0)
            if np.ndim(array) == 0:
                arrays[name] = array
            elif name in ("x", "x_scale"):
                arrays[name] = array[: len(self.arrays["x"])][rows]
            elif name not in ("indptr", "weight_indices"):
                arrays[name] = array if matrix is None else array[matrix]
        part.arrays = arrays
        return part

    def inputs(self, backend, layout=DENSE):
        """The arrays on a backend, each in as much of the layout as the op takes."""
        inputs = {}
        for name, array in self.arrays.items():
            own = layout
            if name in ("x", "weight"):
                own = own._replace(
                    transposed=own.transposed and name == "weight" and not self.kind.is_quantised
                )
                if self.kind.is_quantised and backend.on_gpu:
                    own = own._replace(shift=0, skew=0)
                array = pack_int4(array) if array.dtype == np.uint8 else array
            inputs[name] = Held(backend, array, own).view if isinstance(array, np.ndarray) else array
        return inputs

    def call(self, inputs, **options):
        rest = dict(inputs)
        op = kernrt.grouped_linear if "indptr" in rest else kernrt.linear
        return op(rest.pop("x"), rest.pop("weight"), **rest, block=self.kind.block, **options)

    def run(self, backend, layout=PADDED, batch_invariant=False, **overrides):
        """The result, in NumPy. `overrides` are members of `gemm::Overrides`."""
        inputs, out = self.inputs(backend, layout), blank(backend, self.out_shape, self.out_dtype, layout)
        with overridden(**overrides):
            result = self.call(inputs, batch_invariant=batch_invariant, out=out.view)
        return out.read() if backend.updates_in_place else backend.numpy(result)

    def check(self, backend, result, subject=""):
        assert result.dtype == STORED[self.out_dtype]
        depth = self.arrays["x"].shape[-1]
        is_exact = self.exact or self.out_dtype == "int32"
        error = None if is_exact else sum_error(self.kind.x, depth, backend.on_gpu) * self._magnitudes
        assert_stored(result, self._expected, error, f"{self} {subject}")

    def verify(self, backend, layout=PADDED, **options):
        self.check(backend, self.run(backend, layout, **options), f"{layout} {options}")

    @cached_property
    def _expected(self):
        return self._reference(np.positive)

    @cached_property
    def _magnitudes(self):
        return self._reference(np.abs)

    def _reference(self, of_terms):
        arrays = dict(self.arrays)
        groups = {name: arrays.pop(name) for name in ("indptr", "weight_indices") if name in arrays}
        bias = of_terms(arrays.pop("bias").astype(np.float64)) if "bias" in arrays else None
        with np.errstate(invalid="ignore"):
            x, weight = map(of_terms, reference.dequantized(**arrays, block=self.kind.block))
            return (reference.grouped_linear if groups else reference.linear)(x, weight, **groups, bias=bias)


class Kernels(NamedTuple):
    """A backend, and on a GPU the choice between its own kernels and the portable ones."""

    backend: object
    portable: int = 0

    @property
    def name(self):
        return self.backend.name + "-portable" * self.portable

    def chosen(self):
        return overridden(portable=self.portable)

    def run(self, problem, layout=PADDED, **options):
        return problem.run(self.backend, layout, portable=self.portable, **options)

    def verify(self, problem, layout=PADDED, **options):
        problem.verify(self.backend, layout, portable=self.portable, **options)


def on_kernels(*backend_names):
    """Give a test the `kernels` of those of these backends that the machine has."""
    chosen = [
        Kernels(backend, portable)
        for backend in BACKENDS
        for portable in range(1 + backend.on_gpu)
        if backend.name in backend_names
    ]
    return pytest.mark.parametrize("kernels", chosen, ids=lambda kernels: getattr(kernels, "name", "absent"))


# The framework makes no difference to the kernels.
_GPU = [backend.name for backend in BACKENDS if backend.on_gpu and backend.has_views][:1]
each_kernel = on_kernels("numpy-cpu", *_GPU)
each_gpu_kernel = on_kernels(*_GPU)
with_negative_strides = on_kernels("numpy-cpu", "cupy-gpu")


def broadcast(backend, values, shape):
    """A view with strides of 0, in NumPy or PyTorch."""
    array = backend.array(values)
    return array.expand(shape) if backend.framework == "torch" else np.broadcast_to(array, shape)
