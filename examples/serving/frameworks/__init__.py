"""What differs between frameworks: moving arrays, compiling a step, and reaching other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import numpy as np

import kernrt
from serving.frameworks.base import Array, Framework

__all__ = ["FRAMEWORK_NAMES", "SHARDED_FRAMEWORK_NAMES", "Array", "Framework", "open_framework", "open_ranks"]

_CLASS_NAMES = {"numpy": "NumPy", "torch": "PyTorch", "jax": "Jax", "cupy": "CuPy"}
FRAMEWORK_NAMES = tuple(_CLASS_NAMES)
SHARDED_FRAMEWORK_NAMES = ("torch", "jax")


def open_framework(name: str, device: str | None = None, dtype: str | None = None) -> Framework:
    _require_installed(name)
    kind: type[Framework] = getattr(import_module(f"{__name__}.{name}"), _CLASS_NAMES[name])
    if device != "cpu":
        obstacle = _obstacle_to_gpu(kind)
        if obstacle and (device == "cuda" or not kind.has_cpu):
            raise ValueError(f"cannot run {name} on a GPU: {obstacle}")
        device = "cpu" if obstacle else "cuda"
    if device == "cpu" and not kind.has_cpu:
        raise ValueError(f"{name} has no arrays on the CPU")
    if device == "cuda" and dtype == "float32":
        raise ValueError("attention on a GPU takes bfloat16 or float16; float32 needs --device cpu")
    return kind(device, dtype or ("bfloat16" if device == "cuda" else "float32"))


@contextmanager
def open_ranks(
    name: str,
    device: str | None = None,
    dtype: str | None = None,
    ways: int | None = None,
    all_reduce: str | None = None,
) -> Iterator[Framework]:
    """JAX over several devices, or PyTorch as one of torchrun's ranks, with an `all_reduce` if it sums."""
    _require_installed(name)
    if name == "jax":
        from serving.frameworks.jax_mesh import JaxMesh

        if all_reduce is not None:
            raise ValueError("--all-reduce is for torch; jax sums with lax.psum")
        single = open_framework(name, device, dtype)
        yield JaxMesh(single.device, single.dtype, ways)
    else:
        from serving.frameworks.torch_rank import TorchRank, process_group

        with process_group(device, ways):
            single = open_framework(name, device, dtype)
            rank = TorchRank(single.device, single.dtype, all_reduce)
            yield rank
            rank.close()


def _require_installed(name: str) -> None:
    if find_spec(name) is None:
        raise ValueError(f"{name} is not installed")


def _obstacle_to_gpu(kind: type[Framework]) -> str | None:
    if not kind.finds_gpu():
        return "it finds none"
    try:
        # kernrt may be built without kernels for this GPU, and its error then says how to rebuild it.
        kernrt.silu_and_mul(kind("cuda", "float32").array(np.zeros((1, 2), np.float32))).tolist()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return None
