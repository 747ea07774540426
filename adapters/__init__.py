"""One private module for each framework, imported on first sight of one of its arrays."""

import sys
from typing import Any, Protocol

from kernrt._declarations import Declaration


class Adapter(Protocol):
    def call(self, op: Declaration, args: tuple[Any, ...]) -> list[Any]: ...


_BY_ARRAY_TYPE: dict[type, Adapter] = {}


def adapter_for(op: Declaration, array: Any) -> Adapter:
    # Dynamo must see neither dictionary: it would compile again whenever the cache grows, and it fails if a
    # module is imported while it reads sys.modules.
    if hasattr(array, "__torch_function__"):
        import torch

        if torch.compiler.is_dynamo_compiling():
            return _load("torch")
    adapter = _BY_ARRAY_TYPE.get(type(array))
    if adapter is None:
        adapter = _BY_ARRAY_TYPE[type(array)] = _load(_framework_of(op, array))
    return adapter


def _framework_of(op: Declaration, array: Any) -> str:
    for name, array_type in (
        ("torch", "Tensor"),
        ("jax", "Array"),
        ("cupy", "ndarray"),
        ("numpy", "ndarray"),
    ):
        if isinstance(array, getattr(sys.modules.get(name), array_type, ())):
            return name
    raise TypeError(
        f"{op.name}: {op.passed[0].name} has type {type(array).__name__}, "
        "expected an array of PyTorch, JAX, CuPy or NumPy"
    )


def _load(framework: str) -> Adapter:
    # Import statements, since Dynamo cannot trace importlib.
    if framework == "torch":
        from kernrt.adapters import torch

        return torch
    if framework == "jax":
        from kernrt.adapters import jax

        return jax
    if framework == "cupy":
        from kernrt.adapters import cupy

        return cupy
    from kernrt.adapters import numpy

    return numpy
