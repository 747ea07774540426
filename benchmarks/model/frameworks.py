"""How each framework takes PyTorch's tensors, and turns a step into one launch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.harness import Tensor
from benchmarks.model.inputs import Array, Batch, Cache, Weights
from benchmarks.model.step import Outputs, Step

# Runs the step so many times, and waits for the last.
Repeat: TypeAlias = Callable[[int], Outputs]

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NARROW_DTYPES = {torch.bfloat16: ml_dtypes.bfloat16, torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn}


class Framework(ABC):
    @abstractmethod
    def array(self, tensor: Tensor) -> Array: ...

    @abstractmethod
    def float32(self, array: Array) -> NDArray[np.float32]:
        """On the host."""

    @abstractmethod
    def compile(self, step: Step, weights: Weights, caches: list[Cache], batch: Batch) -> Repeat: ...


class PyTorch(Framework):
    def array(self, tensor: Tensor) -> Array:
        return tensor

    def float32(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array.float().cpu())

    def compile(self, step: Step, weights: Weights, caches: list[Cache], batch: Batch) -> Repeat:
        # Peers set themselves up in their first call, in ways that a capture refuses.
        step(weights, caches, batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = step(weights, caches, batch)
        return _replaying(graph.replay, outputs, step, weights, caches, batch)


class CuPy(Framework):
    def array(self, tensor: Tensor) -> Array:
        import cupy

        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.device.index)
        return cupy.ndarray(tuple(tensor.shape), _numpy_dtype(tensor), cupy.cuda.MemoryPointer(memory, 0))

    def float32(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array.view(np.uint16).get().view(array.dtype), np.float32)

    def compile(self, step: Step, weights: Weights, caches: list[Cache], batch: Batch) -> Repeat:
        import cupy

        # CuPy compiles its gather on first use.
        step(weights, caches, batch)
        torch.cuda.synchronize()
        # What a capture allocates must stay the graph's own.
        memory = cupy.cuda.MemoryPool()
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(memory.malloc):
            stream.begin_capture()
            outputs = step(weights, caches, batch)
            graph = stream.end_capture()
        return _replaying(graph.launch, outputs, memory, weights, caches, batch)


class Jax(Framework):
    chains = True

    def array(self, tensor: Tensor) -> Array:
        import jax

        if tensor.is_cuda:
            torch.cuda.synchronize()
        bits = jax.dlpack.from_dlpack(tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize]))
        # A copy, since JAX can donate only its own memory.
        return jax.lax.bitcast_convert_type(bits, _numpy_dtype(tensor)).block_until_ready()

    def float32(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array).astype(np.float32)

    def compile(self, step: Step, weights: Weights, caches: list[Cache], batch: Batch) -> Repeat:
        import jax

        from kernrt.jax import chain

        jitted = jax.jit(
            chain(step) if self.chains else step,
            donate_argnames="caches",
            compiler_options={"xla_gpu_graph_min_graph_size": 1},  # or a chain is too few calls for a graph
        )

        def advance() -> Outputs:
            outputs: Outputs = jitted(weights, caches, batch)
            caches[:] = outputs.caches
            return outputs

        def repeat(count: int) -> Outputs:
            # Results are dropped at once, so that the next get their addresses and no graph is updated.
            for _ in range(count - 1):
                advance()
            outputs = advance()
            outputs.tokens.block_until_ready()
            return outputs

        return repeat


class JaxWithoutChain(Jax):
    """XLA makes each call a graph within its own, and kernels of different graphs cannot overlap."""

    chains = False


def _numpy_dtype(tensor: Tensor) -> Any:
    return np.dtype(_NARROW_DTYPES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch."))


def _replaying(replay: Callable[[], None], outputs: Outputs, *owners: Any) -> Repeat:
    """`owners` hold the memory that the graph uses."""

    def repeat(count: int, _kept: Any = owners) -> Outputs:
        for _ in range(count):
            replay()
        torch.cuda.synchronize()
        return outputs

    return repeat
