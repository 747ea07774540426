"""Every framework and device on this machine, behind one way to move NumPy arrays there and back."""

import contextlib
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

from kernrt._library import native

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
FP8_DTYPES = {"float8_e4m3fn": ml_dtypes.float8_e4m3fn, "float8_e5m2": ml_dtypes.float8_e5m2}
# Those that PyTorch does not exchange with NumPy.
_NARROW_DTYPES = {"bfloat16": ml_dtypes.bfloat16, **FP8_DTYPES}
# Half a unit in the last place, relative: what storing an exact result costs.
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


class Backend:
    framework = "numpy"
    # JAX has neither: it returns new arrays, and copies slices.
    updates_in_place = True
    has_views = True

    def __init__(self, on_gpu=False):
        self.on_gpu = on_gpu

    @property
    def name(self):
        return f"{self.framework}-{'gpu' if self.on_gpu else 'cpu'}"

    def array(self, values):
        """A copy of a NumPy array, with its dtype."""
        return np.array(values)

    def numpy(self, array):
        return np.array(array)

    def float64(self, array):
        return self.numpy(array).astype(np.float64)

    @contextlib.contextmanager
    def raises_for_bad_values(self, match):
        """The CPU refuses bad values in arrays. Read the result inside: JAX raises when it is awaited."""
        with pytest.raises(ValueError, match=match):
            yield


class Torch(Backend):
    framework = "torch"

    def array(self, values):
        import torch

        values = np.array(values, order="C")
        if values.dtype.name in _NARROW_DTYPES:
            tensor = torch.from_numpy(values.view(f"i{values.itemsize}"))
            tensor = tensor.view(getattr(torch, values.dtype.name))
        else:
            tensor = torch.from_numpy(values)
        return tensor.cuda() if self.on_gpu else tensor

    def numpy(self, array):
        import torch

        array = array.detach().cpu().clone()
        if dtype := _NARROW_DTYPES.get(str(array.dtype).removeprefix("torch.")):
            return array.view(torch.int16 if array.itemsize == 2 else torch.int8).numpy().view(dtype)
        return array.numpy()


class Jax(Backend):
    framework = "jax"
    updates_in_place = False
    has_views = False

    def array(self, values):
        import jax

        return jax.device_put(np.array(values), jax.devices("gpu" if self.on_gpu else "cpu")[0])

    @contextlib.contextmanager
    def raises_for_bad_values(self, match):
        import jax

        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=match):
            yield


class CuPy(Backend):
    framework = "cupy"

    def array(self, values):
        import cupy

        values = np.array(values, order="C")
        # As bytes, since cupy.asarray refuses some of ml_dtypes' types.
        data = cupy.asarray(values.reshape(-1).view(np.uint8)).data
        return cupy.ndarray(values.shape, values.dtype, data)

    def numpy(self, array):
        return array.view(f"u{array.itemsize}").get().view(array.dtype)


def _present():
    has_gpu = bool(native.call_for_text("kernrt.gpus"))
    backends = [Backend()]
    if find_spec("torch"):
        import torch

        backends += [Torch(), *[Torch(on_gpu=True)] * (has_gpu and torch.cuda.is_available())]
    if find_spec("jax"):
        backends.append(Jax())
        if has_gpu and any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            backends.append(Jax(on_gpu=True))
    if has_gpu and find_spec("cupy"):
        backends.append(CuPy(on_gpu=True))
    return backends


BACKENDS = _present()
HAS_HOPPER = "sm_90" in native.call_for_text("kernrt.gpus").partition("\n")[0]


def on(*, framework=None, gpu=None, views=None):
    """Narrow a test's `backend` fixture. It is skipped only if this machine has no such backend."""
    chosen = [
        backend
        for backend in BACKENDS
        if framework in (None, backend.framework) and gpu in (None, backend.on_gpu)
        if views in (None, backend.has_views)
    ]
    return pytest.mark.parametrize("backend", chosen, ids=lambda backend: getattr(backend, "name", "absent"))


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, dtype=np.float32).astype(DTYPES[dtype])
