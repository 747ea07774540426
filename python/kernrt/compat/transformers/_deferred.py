"""A tensor whose values are computed only if something reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernrt._op import Array

# What reads no values. Dynamo asks most of these about a compiled function's arguments.
_PROPERTIES = (
    "shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "_base",
    "is_cuda", "is_leaf", "is_mkldnn", "is_nested", "is_quantized", "is_sparse",
)  # fmt: skip
_METHODS = ("size", "dim", "stride", "storage_offset", "untyped_storage", "is_conj", "is_neg", "_is_view")
_DESCRIBING = (
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
)


class Deferred(torch.Tensor):  # type: ignore[misc]
    """Any operation on it gets the computed tensor in its place."""

    _compute: Callable[[], Array]
    _computed: Array | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is torch.Tensor.contiguous:  # as the computed tensor is
            return args[0]
        if func is torch.Tensor.to and _would_stay(*args, **(kwargs or {})):
            return args[0]
        args, kwargs = tree_map_only(Deferred, values_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def defer(compute: Callable[[], Array], shape: tuple[int, ...], dtype: Any, device: Any) -> Deferred:
    deferred: Deferred = (
        torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(Deferred)
    )
    deferred._compute, deferred._computed = compute, None
    return deferred


def values_of(deferred: Deferred) -> Array:
    if deferred._computed is None:
        deferred._computed = deferred._compute()
    return deferred._computed


def _would_stay(tensor: Array, *args: Any, **kwargs: Any) -> bool:
    if any(isinstance(each, Deferred) for each in (*args, *kwargs.values())):
        return False
    probe = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return probe.to(*args, **kwargs) is probe
