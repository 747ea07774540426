from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# Address, shape, strides in bytes (None if dense), DLPack dtype, GPU index (-1 for the CPU), writable.
_Description: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int, bool]

def call_for_text(name: str, argument: str = "") -> str: ...
def register_function(name: str, address: int) -> None: ...
def address_of(array: Any) -> int: ...

class Function:
    def __init__(self, name: str, key: str, names_and_kinds: Sequence[tuple[str, str]], /) -> None: ...

class Framework:
    def __init__(
        self,
        array_name: str,
        array_type: type,
        fresh_type: type,
        # None if the array type has DLPack's C exchange API, which also gives the stream.
        describe: Callable[[Any], _Description] | None,
        # Takes a shape, a dtype or its name, and an array on the wanted device.
        allocate: Callable[[tuple[int, ...], Any, Any], Any],
        # Takes a GPU's index.
        current_stream: Callable[[int], int] | None,
    ) -> None: ...
    def call(self, function: Function, args: tuple[Any, ...], /) -> list[Any]: ...
    def dry_run(self, function: Function, args: tuple[Any, ...], /) -> int: ...
