"""The seed and offset of the ops that draw."""

from numbers import Integral
from typing import Any

from kernrt._op import Array, is_array


def seed_arguments(seed: int | Array, offset: int | Array) -> tuple[Any, Array | None, Any, Array | None]:
    """The native calls take each as a number and an array, of which at most one is given."""
    return (*_number_or_array(seed), *_number_or_array(offset))


def _number_or_array(value: Any) -> tuple[Any, Array | None]:
    """A uint64 becomes the int64 with its bits. Any other scalar is left for the op to take or refuse."""
    if is_array(value):
        return 0, value
    if isinstance(value, (int, Integral)) and 2**63 <= int(value) < 2**64:
        return int(value) - 2**64, None
    return value, None
