"""What gemm, linear and grouped_linear refuse."""

import re

import numpy as np
import pytest

import kernrt
from backends import on
from gemm_problems import DENSE, E4M3, E5M2, STORED, Held, Layout, Problem
from kernrt._gemm import overridden


def of(dtype, *shape):
    return np.ones(shape, STORED.get(dtype, dtype))


PLAIN = {"x": of("float16", 4, 256), "weight": of("float16", 8, 256)}
FP8 = {"x": of(E4M3, 4, 256), "weight": of(E5M2, 8, 256)}
BLOCKED = FP8 | {"block": (128, 128), "weight_scale": of("float32", 1, 2)}
INT8 = {"x": of("int8", 4, 256), "weight": of("int8", 8, 256)}
INT4 = PLAIN | {"weight": of("int32", 8, 32), "weight_scale": of("float16", 8, 2), "block": (1, 128)}
BATCHED = {"x": of(E4M3, 3, 4, 256), "weight": of(E4M3, 3, 8, 256)}
GROUPED = {"x": of(E4M3, 4, 256), "weights": of(E4M3, 2, 8, 256), "indptr": np.int32([0, 1, 4])}
GEMM = {"a": of("float16", 2, 4, 6), "b": of("float16", 6, 8)}

# Sound arguments, a change to them, and the error.
LINEAR_REFUSALS = [
    (PLAIN, {"x": of("int32", 4, 256)}, TypeError, "x has dtype int32, expected float16"),
    (PLAIN, {"x": of("float16")}, ValueError, "x has shape [], expected at least one axis"),
    (PLAIN, {"x": [1.0]}, TypeError, "x has type list"),
    (PLAIN, {"weight": None}, TypeError, "weight is missing"),
    (PLAIN, {"weight": of("bfloat16", 8, 256)}, TypeError, "weight has dtype bfloat16, expected that of x"),
    (PLAIN, {"weight": of(E4M3, 8, 256)}, TypeError, "weight has dtype float8_e4m3fn, expected that of x"),
    (FP8, {"weight": of("int8", 8, 256)}, TypeError, "weight has dtype int8, expected that of x"),
    (INT4, {"x": of("float32", 4, 256)}, TypeError, "weight has dtype int32, expected that of x, float32"),
    (PLAIN, {"weight": of("float16", 256)}, ValueError, "weight has shape [256], expected [N, K] or"),
    (
        PLAIN,
        {"weight": of("float16", 256, 8)},
        ValueError,
        "weight has shape [256, 8], expected rows as long",
    ),
    (BATCHED, {"x": of(E4M3, 4, 256)}, ValueError, "x has shape [4, 256], expected [..., B, M, K]"),
    (BATCHED, {"x": of(E4M3, 2, 4, 256)}, ValueError, "x has shape [2, 4, 256], expected [..., B, M, K]"),
    (PLAIN, {"bias": of("float16", 7)}, ValueError, "bias has shape [7], expected [N] = [8]"),
    (PLAIN, {"bias": of("float16", 4, 8)}, ValueError, "bias has shape [4, 8], expected [N]"),
    (BATCHED, {"bias": of("float16", 4, 8)}, ValueError, "bias has shape [4, 8], expected [matrices, N]"),
    (INT8, {"bias": of("int32", 8)}, TypeError, "bias has dtype int32"),
    (PLAIN, {"x_scale": 2.0}, ValueError, "x_scale is given and weight has dtype float16"),
    (PLAIN, {"x_scale": of("float32", 4)}, ValueError, "x_scales is given and weight has dtype float16"),
    (PLAIN, {"weight_scale": 2.0}, ValueError, "weight_scale is given and weight has dtype float16"),
    (PLAIN, {"weight_scale": of("float32")}, ValueError, "weight_scales is given and weight has dtype"),
    (PLAIN, {"block": (128, 128)}, ValueError, "block is given and weight has dtype float16"),
    (INT8, {"weight_zero": of("int8", 8)}, ValueError, "weight_zero is given and weight has dtype int8"),
    (INT8, {"block": (128, 128)}, ValueError, "block is given and weight has dtype int8"),
    (FP8, {"x_scale": -1.0}, ValueError, "x_scale is -1, expected a finite number"),
    (FP8, {"weight_scale": np.nan}, ValueError, "weight_scale is nan, expected a finite number"),
    (FP8, {"x_scale": 1e30, "weight_scale": 1e30}, ValueError, "x_scale * weight_scale is 1e+60"),
    (FP8, {"x_scale": "one"}, TypeError, "x_scale has type str, expected a number"),
    (FP8, {"x_scale": of("float16", 4)}, TypeError, "x_scales has dtype float16, expected float32"),
    (FP8, {"x_scale": of("float32", 5)}, ValueError, "x_scales has shape [5], expected [4, 1] for x"),
    (FP8, {"x_scale": of("float32", 4, 2)}, ValueError, "x_scales has shape [4, 2], expected [4, 1]"),
    (FP8, {"x_scale": of("float32", 1, 4, 1)}, ValueError, "x_scales has shape [1, 4, 1], expected [4, 1]"),
    (
        FP8,
        {"weight_scale": of("float32", 1, 8)},
        ValueError,
        "weight_scales has shape [1, 8], expected [8, 1]",
    ),
    (BATCHED, {"x_scale": of("float32", 4, 1)}, ValueError, "x_scales has shape [4, 1], expected [3, 4, 1]"),
    (
        BATCHED,
        {"weight_scale": of("float32", 8)},
        ValueError,
        "weight_scales has shape [8], expected [3, 8, 1]",
    ),
    (BLOCKED, {"block": 128}, TypeError, "block is 128, expected a pair"),
    (BLOCKED, {"block": (128.0, 128)}, TypeError, "block has type float"),
    (BLOCKED, {"block": (0, 0)}, ValueError, "block is (0, 0), expected sizes of 1 or more"),
    (BLOCKED, {"block": (1, 128)}, ValueError, "block is (1, 128), expected (128, 128)"),
    (BLOCKED, {"weight_scale": 2.0}, ValueError, "block is given, and weight_scale is no array"),
    (
        BLOCKED,
        {"weight_scale": of("float32", 8, 2)},
        ValueError,
        "weight_scales has shape [8, 2], expected [1, 2]",
    ),
    (
        BLOCKED,
        {"x_scale": of("float32", 2, 4)},
        ValueError,
        "x_scales has shape [2, 4], expected [4, 2] or [1, 2]",
    ),
    (INT4, {"x": of("float16", 4, 48)}, ValueError, "x has shape [4, 48], expected rows of a multiple of 32"),
    (
        INT4,
        {"weight": of("int32", 8, 256)},
        ValueError,
        "weight has shape [8, 256], expected rows of K / 8 = 32",
    ),
    (INT4, {"x_scale": 2.0}, ValueError, "x_scale is given and weight has dtype int32"),
    (INT4, {"weight_scale": None}, ValueError, "weight_scale is missing or a number"),
    (INT4, {"weight_scale": 0.5}, ValueError, "weight_scale is missing or a number"),
    (
        INT4,
        {"weight_scale": of("float32", 8, 2)},
        TypeError,
        "weight_scales has dtype float32, expected that of x",
    ),
    (INT4, {"block": None}, ValueError, "weight_scales has shape [8, 2], expected [8, 1]"),
    (INT4, {"block": (1, 64)}, ValueError, "weight_scales has shape [8, 2], expected [8, 4]"),
    (INT4, {"block": (1, 16)}, ValueError, "block is (1, 16), expected (1, a multiple of 32)"),
    (INT4, {"block": (128, 128)}, ValueError, "block is (128, 128), expected (1, a multiple of 32)"),
    (INT4, {"weight_zero": of("uint8", 8, 2)}, TypeError, "weight_zero has dtype uint8, expected int8"),
    (INT4, {"weight_zero": of("int8", 2, 8)}, ValueError, "weight_zero has shape [2, 8], expected [8, 2]"),
    (
        INT8,
        dict.fromkeys(INT8, of("int8", 1, 2**17)),
        ValueError,
        "x has shape [1, 131072], expected int8 rows",
    ),
    (FP8, {"out_dtype": E4M3}, TypeError, "out_dtype is float8_e4m3fn, expected float16"),
    (FP8, {"out": of(E4M3, 4, 8)}, TypeError, "out has dtype float8_e4m3fn, expected float16"),
    (FP8, {"out_dtype": "int32"}, TypeError, "out has dtype int32, expected float16"),
    (INT8, {"out_dtype": "int32", "x_scale": 2.0}, TypeError, "out has dtype int32"),
    (INT8, {"out_dtype": "int32", "weight_scale": of("float32")}, TypeError, "out has dtype int32"),
    (INT8, {"out_dtype": "int32", "bias": of("float32", 8)}, TypeError, "out has dtype int32"),
    (
        FP8,
        {"out_dtype": "float32", "out": of("float16", 4, 8)},
        TypeError,
        "out has dtype float16, expected out_",
    ),
    (PLAIN, {"out": of("float16", 4, 9)}, ValueError, "out has shape [4, 9], expected the leading axes of x"),
    (PLAIN, {"out": of("float16", 1, 4, 8)}, ValueError, "out has shape [1, 4, 8]"),
    (PLAIN, {"batch_invariant": "yes"}, TypeError, "batch_invariant has type str"),
]
GROUPED_REFUSALS = [
    (GROUPED, {"x": of(E4M3, 1, 4, 256)}, ValueError, "x has shape [1, 4, 256], expected [T, K]"),
    (GROUPED, {"weights": of(E4M3, 8, 256)}, ValueError, "weights has shape [8, 256], expected [W, N, K]"),
    (GROUPED, {"weights": of("float16", 2, 8, 256)}, TypeError, "weights has dtype float16"),
    (GROUPED, {"indptr": None}, TypeError, "indptr is missing"),
    (GROUPED, {"indptr": of("float32", 3)}, TypeError, "indptr has dtype float32, expected int32 or int64"),
    (
        GROUPED,
        {"indptr": of("int32", 4)},
        ValueError,
        "indptr has shape [4], expected without weight_indices",
    ),
    (
        GROUPED,
        {"weight_indices": of("int32", 3)},
        ValueError,
        "weight_indices has shape [3], expected [groups]",
    ),
    (GROUPED, {"weight_indices": of("int8", 2)}, TypeError, "weight_indices has dtype int8"),
    (
        GROUPED,
        dict.fromkeys(["indptr", "weight_indices"], of("int32", 0)),
        ValueError,
        "indptr has shape [0]",
    ),
    (GROUPED, {"bias": of("float32", 3, 8)}, ValueError, "bias has shape [3, 8], expected [matrices, N]"),
    (GROUPED, {"x_scale": of("float32", 2)}, ValueError, "x_scales has shape [2], expected [4, 1]"),
    (
        GROUPED,
        {"weight_scale": of("float32", 8)},
        ValueError,
        "weight_scales has shape [8], expected [2, 8, 1]",
    ),
]
GEMM_REFUSALS = [
    (GEMM, {"a": of("int8", 4, 6)}, TypeError, "a has dtype int8, expected float16"),
    (GEMM, {"b": of("float32", 6, 8)}, TypeError, "b has dtype float32, expected that of a"),
    (GEMM, {"a": of("float16", 6)}, ValueError, "a has shape [6], expected [..., M, K]"),
    (GEMM, {"b": of("float16", 6)}, ValueError, "b has shape [6], expected [..., K, N]"),
    (GEMM, {"transpose_a": True}, ValueError, "b has shape [6, 8], expected [..., K, N] with K = 4"),
    (GEMM, {"transpose_b": True}, ValueError, "b has shape [6, 8], expected [..., N, K] with K = 6"),
    (GEMM, {"b": of("float16", 3, 6, 8)}, ValueError, "b has shape [3, 6, 8], expected leading axes that"),
    (GEMM, {"beta": 1.0}, ValueError, "beta is 1 and c is missing"),
    (GEMM, {"alpha": 1e39}, ValueError, "alpha is 1e+39, expected a number that is finite"),
    (GEMM, {"c": of("float16", 8), "beta": np.nan}, ValueError, "beta is nan"),
    (GEMM, {"c": of("float16", 4)}, ValueError, "c has shape [4], expected one that broadcasts to [2, 4, 8]"),
    (GEMM, {"c": of("float16", 1, 2, 4, 8)}, ValueError, "c has shape [1, 2, 4, 8]"),
    (GEMM, {"c": of("int32", 8)}, TypeError, "c has dtype int32"),
    (GEMM, {"out": of("float16", 4, 8)}, ValueError, "out has shape [4, 8], expected the broadcast leading"),
    (GEMM, {"out": of("float16", 1, 4, 8)}, ValueError, "out has shape [1, 4, 8]"),
    (GEMM, {"out_dtype": "int32"}, TypeError, "out has dtype int32, expected float16"),
    (GEMM, {"out_dtype": 32}, TypeError, "out_dtype is 32, expected a dtype or its name"),
]
REFUSALS = {"linear": LINEAR_REFUSALS, "grouped_linear": GROUPED_REFUSALS, "gemm": GEMM_REFUSALS}


def call(backend, op, arguments):
    moved = {
        name: backend.array(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }
    return backend.numpy(getattr(kernrt, op)(**moved))


@pytest.mark.parametrize("op", REFUSALS)
def test_bad_arguments_are_named(backend, op):
    for sound, changes, error, message in REFUSALS[op]:
        with pytest.raises(error, match=re.escape(f"{op}: {message}")):
            call(backend, op, sound | changes)
    for sound in {id(sound): sound for sound, *_ in REFUSALS[op]}.values():
        assert np.isfinite(call(backend, op, sound).astype(np.float64)).all()


@on(views=True)
def test_strides_that_no_kernel_takes(backend):
    wide, bytes_ = backend.array(of("float16", 32, 32)), backend.array(of("int8", 32, 32))
    out = backend.array(of("float16", 32, 64))[:, ::2]
    for function, arguments, options, message in [
        (kernrt.linear, (wide.T, wide), {}, "x has stride 32 on its last axis"),
        (kernrt.linear, (wide[:, :16], wide[:, ::2]), {}, "weight has strides 32 and 2 on its last two axes"),
        (kernrt.linear, (bytes_, bytes_.T), {}, "weight has stride 32 on its last axis"),
        (kernrt.linear, (wide, wide), {"out": out}, "out has stride 2 on its last axis"),
        (kernrt.gemm, (wide[:, ::2], wide[:16]), {}, "a has strides 32 and 2"),
        (kernrt.gemm, (wide, wide[:, ::2]), {}, "b has strides 32 and 2"),
        (kernrt.gemm, (wide, wide), {"out": out}, "out has stride 2 on its last axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments, **options)


@on(views=True)
def test_out_may_overlap_no_input_but_c(backend):
    out, other = (backend.array(of("float32", 16, 16)) for _ in range(2))
    bytes_, indices = backend.array(of("int8", 16, 16)), backend.array(np.zeros((1, 2), np.int32))
    for name, refused in {
        "x": lambda: kernrt.linear(out, other, out=out),
        "weight": lambda: kernrt.linear(other, out, out=out),
        "bias": lambda: kernrt.linear(other[0], other, bias=out[0], out=out[0]),
        "x_scales": lambda: kernrt.linear(bytes_, bytes_[:1], x_scale=out[:, :1], out=out[:, :1]),
        "weight_scales": lambda: kernrt.linear(bytes_[0], bytes_, weight_scale=out[0], out=out[0]),
        "indptr": lambda: kernrt.grouped_linear(bytes_[:1], bytes_[None, :2], indices[0], out=indices),
        "a": lambda: kernrt.gemm(out, other, out=out),
        "b": lambda: kernrt.gemm(other, out, out=out),
        "c": lambda: kernrt.gemm(other, other, out.T, beta=1.0, out=out),
    }.items():
        with pytest.raises(ValueError, match=f"out is written, and overlaps {name};"):
            refused()


@on(framework="numpy")
def test_sizes_that_kernels_cannot_count(backend):
    def repeated(*shape):
        return np.lib.stride_tricks.as_strided(of("float16", 1), shape, (0, 2))

    limit, out = 2**31 - 2**10, of("float16", 1, 1)
    for x, weight, message in [
        (repeated(limit, 1), repeated(1, 1), r"x has shape .* fewer than 2\^31 - 2\^10 rows"),
        (repeated(1, 1), repeated(limit, 1), r"weight has shape .* fewer than 2\^31 - 2\^10 rows"),
        (repeated(0, limit), repeated(0, limit), r"x has shape .* fewer than 2\^31 - 2\^10 elements a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernrt.linear(x, weight, out=out)
    with pytest.raises(ValueError, match=r"a has shape .* fewer than 2\^31 - 2\^10 terms"):
        kernrt.gemm(repeated(0, limit), repeated(0, limit), transpose_b=True)


@on(gpu=True, views=True)
@pytest.mark.parametrize("kind", ["e4m3-e4m3-row", "int8-row", "bfloat16-int4-32"])
def test_a_gpu_refuses_misaligned_quantised_rows(backend, kind):
    problem = Problem(kind, 3, 8, 64)
    inputs = problem.inputs(backend, DENSE)
    for name in ("x", "weight"):
        for layout in (Layout(shift=2), Layout(shift=-2, skew=2)):
            misaligned = Held(backend, backend.numpy(inputs[name]), layout).view
            with pytest.raises(ValueError, match=f"linear: {name} has shape .* a multiple of 16 bytes"):
                problem.call(inputs | {name: misaligned})


@on(framework="numpy")
def test_overrides_are_checked_and_then_forgotten(backend):
    for choices, message in [
        ({"tiles": 1}, "names 'tiles'"),
        ({"split": -1}, "expected values of 0 or more"),
    ]:
        with overridden(**choices), pytest.raises(ValueError, match=message):
            call(backend, "linear", PLAIN)
    assert (call(backend, "linear", PLAIN) == 256).all()
