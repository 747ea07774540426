"""NumPy arrays, on the CPU kernels."""

from typing import Any

import numpy as np

from kernrt._declarations import Declaration, Fresh
from kernrt._library import native
from kernrt.adapters._dtypes import dlpack_dtype, known_dtype

_FRAMEWORK = native.Framework(
    array_name="a NumPy array",
    array_type=np.ndarray,
    fresh_type=Fresh,
    describe=lambda a: (
        native.address_of(a),
        a.shape,
        a.strides,
        dlpack_dtype(a.dtype),
        -1,
        a.flags.writeable,
    ),
    allocate=lambda shape, dtype, _: np.empty(shape, known_dtype(dtype)),
    current_stream=None,
)


def call(op: Declaration, args: tuple[Any, ...]) -> list[Any]:
    return _FRAMEWORK.call(op.function, args)
