"""A sum over the GPUs, or the processes, of one machine."""

import ctypes
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from kernrt._library import LIBRARY
from kernrt._op import OPS, Array, call, like
from kernrt._planner import integer, number

_SUM = OPS["all_reduce_sum"]
_SUM_AND_ADD_RMSNORM = OPS["all_reduce_sum_and_add_rmsnorm"]
_AllGather = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
_ERRORS = {1: ValueError, 2: TypeError, 3: RuntimeError}  # by KernrtStatus
_last_error = ctypes.CFUNCTYPE(ctypes.c_char_p)(("kernrt_last_error", LIBRARY))


class _Config(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        *((name, ctypes.c_int64) for name in ("rank", "world_size", "gpu")),
        ("timeout", ctypes.c_double),
    )


class AllReduce:
    """One rank's end of an all-reduce. Every rank makes one, and then the same calls in the same order.

    It holds memory until `close`, or the end of a `with` block, since graphs may still use it when Python no
    longer does.

    Args:
        rank: this one's number, from 0.
        world_size: the number of ranks, up to 8. They are processes or threads of one machine.
        all_gather: takes this rank's bytes, and returns every rank's in order. It serves only the set-up.
        device: "cpu", "cuda:N" or N, or a device of PyTorch, JAX or CuPy.
        timeout: the seconds that a call waits for another rank before it fails.

    Raises:
        RuntimeError: on every rank, if any cannot reach the memory of another.
    """

    def __init__(
        self,
        *,
        rank: int,
        world_size: int,
        all_gather: Callable[[bytes], Iterable[bytes]],
        device: Any,
        timeout: float = 120.0,
    ) -> None:
        if not callable(all_gather):
            raise TypeError(f"AllReduce: all_gather is {all_gather!r}, expected a function")
        self._rank, self._world_size = _small("rank", rank), _small("world_size", world_size)
        seconds = number("AllReduce", "timeout", timeout)
        config = _Config(ctypes.sizeof(_Config), self._rank, self._world_size, _gpu_of(device), seconds)
        self._handle = _create(config, all_gather)
        self._shots = 0  # 1 or 2 overrides the choice, for tests

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._world_size

    def sum(self, x: Array, *, out: Array | None = None, after: Array | None = None) -> Array:
        """Return the sum of all ranks' `x`, in fp32 and in the order of the ranks. All get the same bits.

        Args:
            x: `[..., width]`, float16, bfloat16 or float32, of one shape and dtype on all ranks.
            out: where to write the result. It may be `x`.
            after: under JAX, a result of the call before, if `x` does not depend on it. XLA could otherwise
                run the two at once.
        """
        out = like(x) if out is None else out
        return call(_SUM, x, out, _as_dependency(after), self._handle, self._shots)[0]

    def sum_and_add_rmsnorm(
        self,
        x: Array,
        residual: Array,
        weight: Array,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        after: Array | None = None,
    ) -> tuple[Array, Array]:
        """Do `add_rmsnorm` of the sum of all ranks' `x`, fused.

        `after` is as in `sum`, and the other arguments are those of `add_rmsnorm`.

        Returns:
            `(x, residual)`, updated in place. JAX gets new arrays.
        """
        x, residual = call(
            _SUM_AND_ADD_RMSNORM, x, residual, weight, eps, weight_offset,
            _as_dependency(after), self._handle, self._shots,
        )  # fmt: skip
        return x, residual

    def check(self) -> None:
        """Raise if a finished call found a rank absent or out of step. It does not wait for the GPU.

        On a GPU such a call gives NaN, and the next one raises. The replay of a graph cannot, so call this.
        """
        _raise_for(LIBRARY.kernrt_all_reduce_check(ctypes.c_void_p(self._handle)))

    def close(self) -> None:
        """Wait for the GPU, and free the memory. No graph that holds a call may be replayed afterwards."""
        LIBRARY.kernrt_all_reduce_destroy(ctypes.c_void_p(self._handle))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("AllReduce: it cannot be copied or pickled; each rank makes its own")


def _as_dependency(after: Array | None) -> Array | None:
    """Other frameworks keep a stream's order, and there it could be an array that the call also writes."""
    return after if hasattr(after, "aval") else None


def _small(name: str, value: Any) -> int:
    """ctypes would wrap a large one."""
    checked = integer("AllReduce", name, value)
    if abs(checked) >= 1 << 31:
        raise ValueError(f"AllReduce: {name} is {checked}, expected a small number")
    return checked


def _gpu_of(device: Any) -> int:
    """-1 for the CPU."""
    name = device
    if hasattr(device, "local_hardware_id"):  # JAX's own name counts the devices of all processes
        name = f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else device.platform
    elif isinstance(getattr(device, "id", device), int):  # CuPy's has an id
        name = f"cuda:{getattr(device, 'id', device)}"
    if found := re.fullmatch(r"cpu(?::0)?|cuda:([0-9]{1,9})", str(name)):
        return int(found[1] or -1)
    raise ValueError(
        f"AllReduce: device is {device!r}, expected 'cpu' or a GPU with its index, as in 'cuda:0'"
    )


def _create(config: _Config, all_gather: Callable[[bytes], Iterable[bytes]]) -> int:
    raised: list[BaseException] = []

    def gather(_: int, own: int, target: int, size: int) -> int:
        try:
            joined = _joined(all_gather(ctypes.string_at(own, size)), config.world_size, size)
        except BaseException as error:  # which ctypes would only print
            raised.append(error)
            return 1
        ctypes.memmove(target, joined, len(joined))
        return 0

    handle = ctypes.c_void_p()
    status = LIBRARY.kernrt_all_reduce_create(
        ctypes.byref(config), _AllGather(gather), None, ctypes.byref(handle)
    )
    if raised:
        raise raised[0]
    _raise_for(status)
    return handle.value or 0


def _joined(gathered: Any, count: int, size: int) -> bytes:
    try:
        parts = [memoryview(part).tobytes() for part in gathered]
    except TypeError:
        raise TypeError(
            f"AllReduce: all_gather returned a {type(gathered).__name__}, expected a list of bytes"
        ) from None
    if [len(part) for part in parts] != [size] * count:
        raise ValueError(
            f"AllReduce: all_gather returned parts of {[len(part) for part in parts]} bytes, "
            f"expected world_size = {count} of {size} each"
        )
    return b"".join(parts)


def _raise_for(status: int) -> None:
    if status:
        raise _ERRORS[status](_last_error().decode(errors="replace"))
