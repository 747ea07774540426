"""What the op families call: `call(op, ...)`, and ways to describe outputs."""

import operator
from typing import Any, TypeAlias

from kernrt._declarations import OPS, Declaration, Fresh, Handle
from kernrt.adapters import adapter_for

__all__ = [
    "OPS",
    "Array",
    "Fresh",
    "Handle",
    "call",
    "dtype_name",
    "host_bound",
    "host_integer",
    "is_array",
    "like",
    "scale_arguments",
    "shape_of",
]

# A PyTorch tensor, or an array of JAX, CuPy or NumPy.
Array: TypeAlias = Any


def call(op: Declaration, *args: Any) -> list[Array]:
    """Run an op on the framework of its first argument, and return the arrays that it writes.

    `args` are all the declared arguments but the scratch, in order. None is an absent array, and a `Fresh` is
    an output to allocate.
    """
    return adapter_for(op, args[0]).call(op, args)


def shape_of(array: Array) -> tuple[int, ...]:
    """The shape, or () for what is no array: the call then refuses it by name."""
    return tuple(getattr(array, "shape", ()))


def like(array: Array) -> Fresh:
    return Fresh(shape_of(array), getattr(array, "dtype", None))


def is_array(value: Any) -> bool:
    """Tell an array from a scalar, for options that take either. NumPy's scalars have no length."""
    return not isinstance(value, (int, float)) and hasattr(value, "shape") and hasattr(type(value), "__len__")


def host_integer(op: str, argument: str, value: Any) -> Any:
    """An option that Python computes shapes from."""
    if isinstance(value, int):
        return value
    if is_array(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {argument} has type {type(value).__name__}, expected an integer on the host")
    # A tracer's symbolic integers have no dtype, and stay as they are.
    return operator.index(value) if hasattr(value, "dtype") else value


def host_bound(op: str, argument: str, value: Any) -> Any:
    """The same, for one that cannot be negative."""
    bound = value if isinstance(value, int) else host_integer(op, argument, value)
    if bound < 0:
        raise ValueError(f"{op}: {argument} is {bound}, expected 0 or more")
    return bound


def scale_arguments(scale: float | Array | None) -> tuple[Any, Array | None]:
    """The native calls take a scale as a number and an array, of which at most one is given."""
    if scale is None:
        return 1.0, None
    return (1.0, scale) if is_array(scale) else (scale, None)


def dtype_name(op: str, argument: str, dtype: Any) -> str:
    """The name of a dtype that is given by name or as any framework's own."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if not name.isidentifier():
        raise TypeError(f"{op}: {argument} is {dtype!r}, expected a dtype or its name")
    return name
