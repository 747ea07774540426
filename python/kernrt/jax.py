"""What only JAX needs. Importing this imports JAX."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kernrt.adapters.jax import run_chained

__all__ = ["chain"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def chain(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return `function` with its consecutive kernrt ops as one XLA call, in which their kernels can overlap.

    The results have the same bits. Use it inside `jax.jit`, and inside any `scan` or `shard_map`:
    it does not look into those. A JAX operation on an op's result ends a chain, unless it only reshapes.

    Args:
        function: takes any arguments, returns a pytree of arrays, and is traced as by `jax.jit`.
    """
    if not callable(function):
        raise TypeError(f"chain: function has type {type(function).__name__}, expected a callable")

    @functools.wraps(function)
    def chained(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        result: _Result = run_chained(lambda: function(*args, **kwargs))
        return result

    return chained
