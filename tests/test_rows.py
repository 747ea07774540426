"""What all the row ops have in common: how arrays become rows, and how threads cover them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kernrt
import native_programs
from backends import DTYPES, normal, on
from row_checks import assert_same_bits, huge_zeros


@pytest.mark.parametrize("program", ["row_launches", "quantize_launches"])
def test_launch_shapes(tmp_path, program):
    native_programs.run(native_programs.build(program, tmp_path))


def test_bfloat16_and_not_its_bits(backend):
    ones = np.ones((2, 128), DTYPES["bfloat16"])
    assert (backend.float64(kernrt.rmsnorm(backend.array(ones), backend.array(ones[0]))) == 1).all()
    with pytest.raises(TypeError, match="x has dtype int16, expected float16, bfloat16 or float32"):
        kernrt.rmsnorm(backend.array(ones.view(np.int16)), backend.array(ones[0]))


def test_read_only():
    frozen = np.broadcast_to(np.float32([2] * 8), (3, 8))
    assert (kernrt.rmsnorm(frozen, frozen[0], 0.0) == 2).all()
    with pytest.raises(ValueError, match="out is read-only"):
        kernrt.rmsnorm(np.ones((3, 8), np.float32), frozen[0], out=frozen)
    with pytest.raises(ValueError, match="q is read-only"):
        kernrt.rope(frozen, None, np.array(0))


@pytest.mark.parametrize("stride", [0, 1, 1024, 2**31])
def test_any_stride_on_an_axis_of_size_one(rng, stride):
    x, weight = normal(rng, (1, 8, 128), "bfloat16"), normal(rng, 128, "bfloat16")
    view, out = (as_strided(array, strides=(2 * stride, 256, 2)) for array in (x, np.empty_like(x)))
    assert_same_bits(kernrt.rmsnorm(view, weight, out=out), kernrt.rmsnorm(x, weight))


def test_permuted_and_reversed_axes(rng):
    x = normal(rng, (2, 3, 1, 4, 2, 3, 16), "float32").transpose(4, 0, 1, 2, 5, 3, 6)[:, ::-1, ::-1]
    assert_same_bits(kernrt.silu_and_mul(x), kernrt.silu_and_mul(x.copy()))


def test_layouts_that_are_refused():
    with pytest.raises(ValueError, match="x has stride 2 on its last axis, expected 1"):
        kernrt.silu_and_mul(np.ones((2, 8), np.float32)[:, ::2])
    with pytest.raises(ValueError, match="too many separate leading axes, expected at most 8"):
        kernrt.silu_and_mul(np.ones((2,) * 10, np.float32).transpose(*range(8, -1, -1), 9))
    with pytest.raises(ValueError, match=r"expected fewer than 2\^31 rows"):
        kernrt.silu_and_mul(np.ones((2**16, 2**15, 0), np.float32))


@on(views=True)
def test_rows_beyond_32_bits(backend, rng):
    x, weight = normal(rng, (3, 4, 128), "float16"), backend.array(normal(rng, 128, "float16"))
    spread = huge_zeros(backend, (2**23 + 1, 4, 128))[:: 2**22]  # tokens 2^31 elements apart
    spread[...] = dense = backend.array(x)
    positions, lse = backend.array(np.int32([1, 2, 3])), backend.array(np.zeros((3, 4), np.float32))
    results = []
    for rows in (dense, spread):
        kernrt.rmsnorm(rows, weight, out=rows)
        kernrt.rope(rows, None, positions)
        kernrt.merge_states(rows, lse, backend.array(x), lse, out=rows)
        kernrt.silu_and_mul(rows, out=rows[..., :64])
        kernrt.layernorm(rows, weight, out=rows)
        quantised = *kernrt.quantize(rows, "int8"), *kernrt.quantize(rows, "int8", per_tensor=True)
        results.append([backend.numpy(array) for array in (rows, kernrt.sample(rows, seed=0), *quantised)])
    for expected, actual in zip(*results, strict=True):
        assert_same_bits(actual, expected)


@on(framework="torch", gpu=True)
def test_more_than_2_to_the_31_elements(backend):
    x = huge_zeros(backend, (2**19 + 3, 4096)).fill_(3)
    kernrt.rmsnorm(x, backend.array(np.full(4096, 32, np.float16)), out=x)
    assert x.min() == x.max() == 32
    kernrt.silu_and_mul(x, out=x[:, :2048])
    assert (x[:, :2048] == 1024).all()


@on(views=True)
def test_an_output_may_share_its_start_only_with_the_same_view(backend):
    ids = backend.array(np.zeros(4, np.int32))
    logits = backend.array(np.zeros((4, 10), np.float32))
    with pytest.raises(ValueError, match="out is written, and overlaps offset"):
        kernrt.sample(logits, seed=1, offset=ids[:1], out=ids)
    assert kernrt.sample(logits, seed=1, offset=ids, out=ids) is ids
