"""Users' ops called eagerly, on every framework and device."""

import inspect
import os

import ml_dtypes
import numpy as np
import pytest

import fresh_process
import kernrt
import user_ops
from backends import BACKENDS, DTYPES, normal, on


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (3, 70001)])
def test_the_elementwise_example(backend, rng, dtype, shape):
    x = np.asarray(normal(rng, shape, dtype))
    user_ops.check_leaky_relu(backend, user_ops.leaky_relu()(backend.array(x)), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("sizes", [(1, 8, 8), (0, 8, 8), (37, 72, 40), (129, 264, 520)])
def test_the_cutlass_example(backend, rng, dtype, sizes):
    rows, columns, depth = sizes
    inputs = [normal(rng, shape, dtype) for shape in ((rows, depth), (columns, depth), (columns,))]
    out = user_ops.linear_gelu()(*map(backend.array, inputs))
    user_ops.check_linear_gelu(backend, out, *inputs)


def test_the_cutlass_example_refuses_what_its_kernel_cannot_take(backend):
    def call(*shapes, dtype=np.float16):
        user_ops.linear_gelu()(*(backend.array(np.ones(shape, dtype)) for shape in shapes))

    with pytest.raises(
        ValueError, match=r"^linear_gelu: weight has shape \[8, 12\], expected multiples of 8"
    ):
        call((4, 12), (8, 12), (8,))
    with pytest.raises(ValueError, match=r"bias has shape \[16\]"):
        call((4, 8), (8, 8), (16,))
    with pytest.raises(TypeError, match="x has dtype float32"):
        call((4, 8), (8, 8), (8,), dtype=np.float32)


@on(views=True)
def test_the_cutlass_example_refuses_unsuitable_memory(backend):
    x, weight, wide = (backend.array(np.ones(shape, np.float16)) for shape in ((8, 8), (8, 8), (8, 16)))
    bias = backend.array(np.ones(9, np.float16))
    with pytest.raises(ValueError, match=r"bias starts at .* expected a multiple of 16 bytes"):
        user_ops.linear_gelu()(x, weight, bias[1:])
    with pytest.raises(ValueError, match="x has stride 16 on axis 0, expected 8"):
        user_ops.linear_gelu()(wide[:, :8], weight, bias[:8])
    with pytest.raises(ValueError, match="out overlaps x"):
        user_ops.linear_gelu()(x, weight, bias[:8], out=x)


@on(gpu=any(backend.on_gpu for backend in BACKENDS))
def test_the_script_of_the_cutlass_example(backend):
    script = user_ops.EXAMPLES / "linear_gelu.py"
    assert "agrees with float64" in fresh_process.python(script, "--framework", backend.framework)


def test_the_signature_and_docs_are_the_declared_ones():
    function = user_ops.running_sum()
    assert function.__name__ == "running_sum"
    assert str(inspect.signature(function)) == (
        f"(x, carry, weight=None, power=1, scale={1 / 3}, limit=inf, negate=False, direction='forward', "
        "*, out=None, largest=None)"
    )
    assert function.__doc__.startswith('Cumulative sums of each row\'s "terms".\nThey start from carry.')
    assert "weight: [width]" in function.__doc__
    assert "Returns:\n    carry, out, largest" in function.__doc__


def test_scratch_optional_and_updated_arguments(backend, rng):
    x, start, weight = (normal(rng, shape, "float32") for shape in ((2, 3, 9), (2, 3), (9,)))
    carry = backend.array(start)
    results = user_ops.running_sum()(backend.array(x), carry)
    user_ops.check_running_sum(backend, results, x / 3, start)
    assert (results[0] is carry) == backend.updates_in_place

    results = user_ops.running_sum()(
        *map(backend.array, (x, start, weight)), 2, limit=0.5, scale=2, negate=True
    )
    user_ops.check_running_sum(backend, results, np.minimum(-2 * weight * x**2, 0.5), start)


def test_an_optional_output_may_be_left_out(backend):
    running_sum = user_ops.feature("running_sum", lambda x: {"out": x})
    x, carry = backend.array(np.float32([1, 2, 4])), backend.array(np.zeros((), np.float32))
    _, out, largest = running_sum(x, carry=carry, scale=1, direction="backward")
    assert backend.numpy(out).tolist() == [7, 6, 4]
    assert largest is None


def test_a_given_output_is_written_and_outputs_is_not_asked(backend, rng):
    x = normal(rng, (4, 5), "float32")
    leaky_relu = kernrt.jit(user_ops.EXAMPLES / "leaky_relu.cu", lambda: pytest.fail("outputs was called"))
    given = backend.array(np.zeros_like(x))
    out = leaky_relu(backend.array(x), 0.5, out=given)
    user_ops.check_leaky_relu(backend, out, x, 0.5)
    assert (out is given) == backend.updates_in_place


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversions_are_exact_round_to_even_and_saturate(backend, dtype):
    convert = user_ops.feature("convert", lambda x, dtype: (x.shape, dtype))
    every = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype])
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(backend.numpy(convert(backend.array(every))), wide)

    steps = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
    ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
    values = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    values = np.append(values, np.float32([1e38, 3.4e38]))
    largest = float(ml_dtypes.finfo(DTYPES[dtype]).max)
    with np.errstate(invalid="ignore"):
        expected = np.clip(values, -largest, largest).astype(DTYPES[dtype]).astype(np.float32)
    rounded = backend.numpy(convert(backend.array(values), dtype))
    np.testing.assert_array_equal(rounded.astype(np.float32), expected)


def test_an_op_may_have_the_name_of_a_built_in_one(backend):
    ones = np.ones(8, np.float32)
    assert backend.numpy(user_ops.feature("rmsnorm")(backend.array(ones))).tolist() == [7] * 8
    np.testing.assert_allclose(backend.numpy(kernrt.rmsnorm(*map(backend.array, (ones, ones)))), 1, rtol=1e-5)


def test_an_op_for_one_device_refuses_the_other(backend):
    own, other = ("gpu_only", "cpu_only") if backend.on_gpu else ("cpu_only", "gpu_only")
    ones = np.ones(3, np.float32)
    with pytest.raises(
        ValueError, match=f"^{other}: .* has no {'run_cuda' if backend.on_gpu else 'run_cpu'}"
    ):
        user_ops.feature(other)(backend.array(ones))
    expected = [0, 1, 2] if backend.on_gpu else [2, 2, 2]
    assert backend.numpy(user_ops.feature(own)(backend.array(ones))).tolist() == expected


@on(gpu=True)
def test_a_failed_launch_is_reported_and_the_next_call_works(backend):
    gpu_only = user_ops.feature("gpu_only")
    with pytest.raises(RuntimeError, match="gpu_only: CUDA failed while launching a kernel"):
        backend.numpy(gpu_only(backend.array(np.ones(2000, np.float32))))
    assert backend.numpy(gpu_only(backend.array(np.ones(2, np.float32)))).tolist() == [0, 1]


@on(gpu=False)
def test_an_error_within_parallel_for_reaches_the_caller(backend):
    x = np.ones(10000, np.float32)
    x[9000] = -2
    with backend.raises_for_bad_values("cpu_only: x holds -2 at 9000"):
        backend.numpy(user_ops.feature("cpu_only")(backend.array(x)))


def count_new_threads():
    x, leaky_relu = np.ones((64, 1 << 16), np.float32), user_ops.leaky_relu()
    for call in (lambda: leaky_relu(x), lambda: kernrt.rmsnorm(x, x[0])):
        before = set(os.listdir("/proc/self/task"))
        call()
        print(len(set(os.listdir("/proc/self/task")) - before))


def test_users_ops_and_built_in_ones_share_their_threads():
    assert fresh_process.call(count_new_threads, KERNRT_NUM_THREADS="4").split() == ["3", "0"]
