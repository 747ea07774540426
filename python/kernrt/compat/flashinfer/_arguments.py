"""Reading FlashInfer's arguments, and refusing those that have no counterpart."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def refuse(op: str, what: str, hint: str = "") -> NoReturn:
    raise NotImplementedError(f"{op}: {what} is not supported" + (f". {hint}" if hint else ""))


def refuse_given(op: str, hint: str = "", /, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            refuse(op, name, hint)


def refuse_variant(op: str, jit_args: Any = None, args: tuple[Any, ...] = ()) -> None:
    refuse_given(op, "Use kernrt.AttentionVariant", jit_args=jit_args, args=args or None)


def unsupported(name: str, hint: str) -> Callable[..., NoReturn]:
    """A name that refuses when it is called, so that code which only imports it still loads."""

    def refusal(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not supported. {hint}")

    refusal.__name__ = refusal.__qualname__ = name
    return refusal


def expect_one_of(op: str, name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def expect_tensor(op: str, name: str, value: Any, ndim: int | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} has type {type(value).__name__}, expected a PyTorch tensor")
    if ndim is not None and value.ndim != ndim:
        raise ValueError(f"{op}: {name} has shape {list(value.shape)}, expected it to be {ndim}-D")


def expect_indices(op: str, name: str, value: Any, length: int | None = None) -> None:
    expect_tensor(op, name, value, 1)
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: {name} has dtype {value.dtype}, expected int32 or int64")
    if length is not None and len(value) != length:
        raise ValueError(f"{op}: {name} has {len(value)} elements, expected {length}")


def dtype_of(op: str, name: str, value: Any) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: {name} is {value!r}, expected a torch.dtype or its name")
    return dtype


def split_cache(op: str, cache: Any, kv_layout: str) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values, with an axis for the page's tokens even where the cache has none."""
    if isinstance(cache, Tensor) and cache.ndim in (4, 5) and cache.shape[1] == 2:
        k, v = cache.unbind(1)
    elif (
        isinstance(cache, (tuple, list))
        and len(cache) == 2
        and all(isinstance(part, Tensor) and part.ndim in (3, 4) for part in cache)
    ):
        k, v = cache
    else:
        got = f"shape {list(cache.shape)}" if isinstance(cache, Tensor) else f"type {type(cache).__name__}"
        raise ValueError(
            f"{op}: paged_kv_cache has {got}, expected a 4-D or 5-D tensor [pages, 2, ...], "
            "or a pair of 3-D or 4-D tensors"
        )
    if k.ndim == 3:
        return k.unsqueeze(page_axis(kv_layout)), v.unsqueeze(page_axis(kv_layout))
    return k, v


def page_axis(kv_layout: str) -> int:
    """The axis of a page's tokens, in the keys or values of a cache."""
    return 1 if kv_layout == "NHD" else 2
