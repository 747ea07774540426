import ml_dtypes
import numpy as np

LARGEST = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 127}
LEAST_SCALE = 2.0**-126


def scales_of(x, dtype, group_size=None, per_tensor=False):
    magnitudes = np.abs(x.astype(np.float64))
    if per_tensor:
        greatest = magnitudes.max(initial=0)
    elif group_size is None:
        greatest = magnitudes.max(axis=-1, keepdims=True, initial=0)
    else:
        greatest = np.maximum.reduceat(magnitudes, np.arange(0, x.shape[-1], group_size), axis=-1)
    return np.where(np.isfinite(greatest), np.maximum(greatest / LARGEST[dtype], LEAST_SCALE), np.nan)


def spread(scales, width, group_size=None):
    """The scale of each element."""
    return scales if group_size is None else scales[..., np.arange(width) // group_size]


def spacing(values, dtype):
    """The distance between the stored values around each of `values`."""
    if dtype == "int8":
        return np.ones_like(values)
    limits = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(np.abs(values), float(limits.smallest_normal)))[1] - 1
    return np.ldexp(1.0, exponent - limits.nmant)


def stored(x, dtype, scales):
    """The scale, its reciprocal and the product are rounded to fp32."""
    inverse = 1 / np.clip(np.float32(scales), np.float32(LEAST_SCALE), np.float32(1 / LEAST_SCALE))
    with np.errstate(over="ignore"):
        values = (x.astype(np.float32) * inverse).astype(np.float64)
    values = np.clip(values, -128 if dtype == "int8" else -LARGEST[dtype], LARGEST[dtype])
    rounded = np.rint(values / spacing(values, dtype)) * spacing(values, dtype)
    return np.nan_to_num(rounded) if dtype == "int8" else rounded
