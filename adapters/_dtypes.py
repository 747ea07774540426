"""DLPack's codes for the NumPy dtypes that NumPy, CuPy and JAX share."""

from functools import cache
from typing import Any

_CODE_BY_NAME = {"bool": 6, "bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_CODE_BY_FAMILY = {"int": 0, "uint": 1, "float": 2, "complex": 5}


@cache
def dlpack_dtype(dtype: Any) -> int:
    """The four bytes of a DLDataType, as one integer."""
    bits = 8 * dtype.itemsize
    code = _CODE_BY_NAME.get(dtype.name, _CODE_BY_FAMILY.get(dtype.name.removesuffix(str(bits))))
    if code is None or bits > 128 or not dtype.isnative:
        raise TypeError(f"its dtype is {dtype}, expected a number type in this machine's byte order")
    return int(code | bits << 8 | 1 << 16)


def known_dtype(dtype: Any) -> Any:
    """A dtype or its name, in a form that NumPy takes even if nothing has imported ml_dtypes yet."""
    if isinstance(dtype, str) and dtype.startswith(("float8", "bfloat16")):
        import ml_dtypes

        return getattr(ml_dtypes, dtype)
    return dtype
