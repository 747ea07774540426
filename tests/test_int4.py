import ml_dtypes
import numpy as np
import pytest

import fresh_process
import kernrt
from backends import BACKENDS, DTYPES, normal, on
from reference import int4 as reference
from row_checks import Padded, assert_same_bits

both_dtypes = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
# Experts, K, N and groups.
LAYERS = [
    ((), 256, 2104, 2),
    ((), 32, 8, 1),
    ((2, 3), 192, 24, 2),
    ((0,), 64, 8, 2),
    ((), 0, 8, 0),
    ((), 64, 0, 1),
]


def random_layer(rng, experts, depth, columns, groups, dtype="float16"):
    return (
        rng.integers(0, 16, (*experts, depth, columns), np.uint8),
        normal(rng, (*experts, groups, columns), dtype),
        rng.integers(0, 16, (*experts, groups, columns), np.uint8),
    )


def assert_repacked(backend, results, layer):
    for result, expected in zip(results, reference.repacked(*layer), strict=True):
        assert_same_bits(backend.numpy(result), expected)


def rounded_weights(layer):
    dtype = layer[1].dtype
    largest = float(ml_dtypes.finfo(dtype).max)
    return reference.dequantized(*layer).clip(-largest, largest).astype(np.float32).astype(dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(5, 8224), (2, 3, 96), (32,), (0, 64), (3, 0)], ids=str)
def test_pack_int4(backend, rng, shape):
    values = rng.integers(0, 16, shape, np.uint8)
    assert_same_bits(backend.numpy(kernrt.pack_int4(backend.array(values))), reference.pack_int4(values))


def test_the_packed_layout_is_the_documented_one(backend):
    """Users store it."""
    packed = backend.numpy(kernrt.pack_int4(backend.array(15 * np.eye(64, dtype=np.uint8)))).view(np.uint32)
    for k in range(64):
        expected = np.zeros(8, np.uint32)
        expected[4 * (k // 32) + k % 8 // 2] = 15 << (4 * (k % 32 // 8) + 16 * (k % 2))
        np.testing.assert_array_equal(packed[k], expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("sizes", LAYERS, ids=str)
def test_repack_awq(backend, rng, sizes):
    layer = random_layer(rng, *sizes)
    assert_repacked(backend, kernrt.repack_awq(*map(backend.array, reference.awq_checkpoint(*layer))), layer)


@pytest.mark.sanitizer
@pytest.mark.parametrize("zero_offset", [0, 1])
@pytest.mark.parametrize("sizes", LAYERS, ids=str)
def test_repack_gptq(backend, rng, sizes, zero_offset):
    layer = random_layer(rng, *sizes, "bfloat16")
    checkpoint = map(backend.array, reference.gptq_checkpoint(*layer, zero_offset))
    assert_repacked(backend, kernrt.repack_gptq(*checkpoint, zero_offset=zero_offset), layer)


def test_the_nibbles_of_checkpoints(backend):
    scales, counting = backend.array(np.ones((1, 8), np.float16)), backend.array(np.int32([[0x7654321F]]))
    awq = kernrt.repack_awq(backend.array(np.zeros((32, 1), np.int32)), scales, counting)
    assert backend.numpy(awq[2]).ravel().tolist() == [15, 4, 1, 5, 2, 6, 3, 7]
    gptq = kernrt.repack_gptq(backend.array(np.zeros((4, 8), np.int32)), scales, counting)
    assert backend.numpy(gptq[2]).ravel().tolist() == [0, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_act_order(backend, rng, index_dtype):
    values, scales, zeros = random_layer(rng, (), 192, 16, 3)
    g_idx = rng.permutation(192) // 64
    order = np.argsort(g_idx, kind="stable").astype(index_dtype)
    checkpoint = map(backend.array, reference.gptq_checkpoint(values, scales, zeros))
    results = kernrt.repack_gptq(*checkpoint, order=backend.array(order))
    assert_repacked(backend, results, (values[order], scales, zeros))


@pytest.mark.sanitizer
@both_dtypes
@pytest.mark.parametrize("sizes", [*LAYERS, ((3,), 15, 16, 5)], ids=str)
def test_dequantize_awq(backend, rng, sizes, dtype):
    layer = random_layer(rng, *sizes, dtype)
    out = kernrt.dequantize_awq(*map(backend.array, reference.awq_checkpoint(*layer)))
    assert_same_bits(backend.numpy(out), rounded_weights(layer))


def test_dequantized_weights_saturate_and_may_be_denormal(backend, rng):
    values, _, zeros = random_layer(rng, (), 16, 8, 1)
    layer = values, np.float16([[6e4, -6e4, 2.0**-24, -(2.0**-20)] * 2]), zeros
    out = kernrt.dequantize_awq(*map(backend.array, reference.awq_checkpoint(*layer)))
    assert_same_bits(backend.numpy(out), rounded_weights(layer))


@on(views=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("shift", [0, 1])
def test_views(backend, rng, shift):
    def views(arrays):
        return [Padded(backend, array, shift).view for array in arrays]

    layer = random_layer(rng, (2,), 64, 24, 2)
    awq = views(reference.awq_checkpoint(*layer))
    assert_repacked(backend, kernrt.repack_awq(*awq), layer)
    assert_repacked(backend, kernrt.repack_gptq(*views(reference.gptq_checkpoint(*layer))), layer)

    out = Padded(backend, np.zeros((2, 64, 24), np.float16), shift)
    assert kernrt.dequantize_awq(*awq, out=out.view) is out.view
    assert_same_bits(out.read(), rounded_weights(layer))

    packed = Padded(backend, np.zeros((2, 24, 8), np.int32), shift)
    assert kernrt.pack_int4(*views([layer[0].swapaxes(1, 2)]), out=packed.view) is packed.view
    assert_same_bits(packed.read(), reference.repacked(*layer)[0])


@on(views=True)
def test_transposed_checkpoints(backend, rng):
    layer = random_layer(rng, (), 64, 24, 2)
    awq = [backend.array(array.T.copy()).T for array in reference.awq_checkpoint(*layer)]
    gptq = [backend.array(array.T.copy()).T for array in reference.gptq_checkpoint(*layer)]
    assert_repacked(backend, kernrt.repack_awq(*awq), layer)
    assert_repacked(backend, kernrt.repack_gptq(*gptq), layer)
    assert_same_bits(backend.numpy(kernrt.dequantize_awq(*awq)), rounded_weights(layer))


def all_four(values, awq, gptq):
    return (
        kernrt.pack_int4(values),
        kernrt.dequantize_awq(*awq),
        *kernrt.repack_awq(*awq),
        *kernrt.repack_gptq(*gptq),
    )


def assert_equals_eager(backend, rng, compiled):
    layer = random_layer(rng, (), 64, 32, 2)
    checkpoints = reference.awq_checkpoint(*layer), reference.gptq_checkpoint(*layer)
    inputs = backend.array(layer[0]), *(list(map(backend.array, each)) for each in checkpoints)
    for result, expected in zip(compiled(*inputs), all_four(*inputs), strict=True):
        assert_same_bits(backend.numpy(result), backend.numpy(expected))


@on(framework="torch")
def test_torch_compile(backend, rng):
    import torch

    assert_equals_eager(backend, rng, torch.compile(all_four, fullgraph=True, backend="aot_eager"))


@on(framework="jax")
def test_jit(backend, rng):
    import jax

    assert_equals_eager(backend, rng, jax.jit(all_four))


def ones(*shape, dtype="int32"):
    return np.ones(shape, DTYPES.get(dtype, dtype))


SCALES = ones(2, 8, dtype="float16")
AWQ = {"qweight": ones(64, 1), "scales": SCALES, "qzeros": ones(2, 1)}
SOUND = {
    "pack_int4": {"values": ones(2, 32, dtype="uint8")},
    "repack_awq": AWQ,
    "dequantize_awq": AWQ,
    "repack_gptq": AWQ | {"qweight": ones(8, 8)},
}


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        ("pack_int4", {"values": ones(2, 32)}, TypeError, "values has dtype int32, expected uint8"),
        ("pack_int4", {"values": ones(2, 40, dtype="uint8")}, ValueError, "multiple of 32"),
        ("pack_int4", {"values": ones(32, 32, dtype="uint8").T}, ValueError, "values has"),
        ("pack_int4", {"out": ones(2, 5)}, ValueError, "last axis of 4 words"),
        ("pack_int4", {"out": ones(3, 4)}, ValueError, "leading axes of values"),
        ("repack_awq", {"qweight": ones(64)}, ValueError, "qweight has shape"),
        ("repack_awq", {"qweight": ones(48, 1)}, ValueError, "K a multiple of 32"),
        ("repack_awq", {"qweight": ones(96, 1)}, ValueError, "equal groups of a multiple of 32"),
        ("repack_awq", {"scales": ones(2, 8, dtype="float32")}, TypeError, "float16 or bfloat16"),
        ("repack_awq", {"scales": SCALES[:, :4]}, ValueError, "scales has shape"),
        ("repack_awq", {"scales": SCALES[:0]}, ValueError, "equal groups"),
        ("repack_awq", {"scales": SCALES[None]}, ValueError, "leading axes of qweight"),
        ("repack_awq", {"qzeros": ones(1, 1)}, ValueError, "qzeros has shape"),
        ("repack_gptq", {"qweight": ones(8, 12)}, ValueError, "N of 8"),
        ("repack_gptq", {"order": ones(63)}, ValueError, "order has shape"),
        ("repack_gptq", {"zero_offset": 2}, ValueError, "zero_offset is 2"),
        ("dequantize_awq", {"qweight": ones(63, 1)}, ValueError, "equal groups"),
        ("dequantize_awq", {"out": ones(64, 8, dtype="bfloat16")}, TypeError, "out has dtype"),
        ("dequantize_awq", {"out": ones(8, 64, dtype="float16")}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments(op, changes, error, message):
    with pytest.raises(error, match=f"{op}: .*{message}"):
        getattr(kernrt, op)(**SOUND[op] | changes)


def repacked_with_entry(backend, entry):
    order = np.arange(64, dtype=np.int32)
    order[40] = entry
    checkpoint = map(backend.array, SOUND["repack_gptq"].values())
    return list(map(backend.numpy, kernrt.repack_gptq(*checkpoint, order=backend.array(order))))


def assert_bad_values_raise(backend):
    values = np.zeros((3, 64), np.uint8)
    values[2, 63] = 16
    with backend.raises_for_bad_values("values holds 16 in row 2"):
        backend.numpy(kernrt.pack_int4(backend.array(values)))
    for entry in (-1, 64, 7):
        with backend.raises_for_bad_values(f"order holds {entry} at 40"):
            repacked_with_entry(backend, entry)


@on(gpu=False)
def test_the_cpu_refuses_bad_values(backend):
    assert_bad_values_raise(backend)


def assert_gpus_raise():
    for backend in BACKENDS:
        if backend.on_gpu:
            assert_bad_values_raise(backend)


@pytest.mark.skipif(not any(backend.on_gpu for backend in BACKENDS), reason="needs a GPU")
def test_a_gpu_raises_when_asked_to_check():
    # Nothing is checked during a capture, so XLA must make no graphs.
    fresh_process.call(assert_gpus_raise, KERNRT_CHECK="1", XLA_FLAGS="--xla_gpu_enable_command_buffer=")


@on(gpu=True)
@pytest.mark.sanitizer
def test_bad_values_on_a_gpu(backend, rng):
    values = rng.integers(0, 256, (3, 64), np.uint8)
    assert_same_bits(backend.numpy(kernrt.pack_int4(backend.array(values))), reference.pack_int4(values & 15))
    for entry in (-1, 64, 2**31 - 1):
        np.testing.assert_array_equal(repacked_with_entry(backend, entry)[1], [[1, np.nan]] * 8)
