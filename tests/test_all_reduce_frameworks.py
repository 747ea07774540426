"""The all-reduce from each framework, with a process for each rank, eagerly and compiled."""

import numpy as np
import pytest

import native_programs
from backends import BACKENDS, normal
from ranks import in_processes
from reference.all_reduce import all_reduce
from reference.norm import add_rmsnorm
from row_checks import assert_same_bits
from test_c import build, on_each_device
from test_norm import assert_normalised


def own_device(backend):
    """As the framework names it."""
    array = backend.array(np.zeros(1, np.float32))
    return array.device


def compiled(backend, function):
    if backend.framework == "torch":
        import torch

        return torch.compile(function, fullgraph=True, backend="aot_eager")
    if backend.framework == "jax":
        import jax

        return jax.jit(function)
    return function


def run_layer(place, name):
    backend = next(each for each in BACKENDS if each.name == name)
    handle = place.join(own_device(backend))

    def layer(first, second, third, residual, weight):
        """No call's input depends on another call."""
        first = handle.sum(first)
        second = handle.sum(second, after=first)
        return first, second, *handle.sum_and_add_rmsnorm(third, residual, weight, after=second)

    rng = np.random.default_rng(0)
    for function in (layer, compiled(backend, layer)):
        for tokens in (4, 7, 4):
            inputs = normal(rng, (3, place.world_size, tokens, 256), "bfloat16")
            residual, weight = normal(rng, (tokens, 256), "bfloat16"), normal(rng, 256, "bfloat16")
            arrays = map(backend.array, (*inputs[:, place.rank], residual, weight))
            first, second, x, _ = map(backend.numpy, function(*arrays))
            assert_same_bits(first, all_reduce(inputs[0]))
            assert_same_bits(second, all_reduce(inputs[1]))
            assert_normalised(x, add_rmsnorm(all_reduce(inputs[2]), residual, weight)[0], "bfloat16")
    if backend.framework == "jax":
        import jax

        mapped = jax.vmap(handle.sum)(backend.array(inputs[0, place.rank]))
        assert_same_bits(backend.numpy(mapped), all_reduce(inputs[0]))
    handle.close()
    with pytest.raises(Exception, match="the handle has been closed"):
        backend.numpy(function(*map(backend.array, (*inputs[:, place.rank], residual, weight)))[0])


def test_a_layer(backend):
    in_processes(2, run_layer, backend.name)


@on_each_device
def test_in_plain_c(tmp_path, device):
    native_programs.run(build("tests/native/c_all_reduce.c", tmp_path, device))
