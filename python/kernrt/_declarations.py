"""The ops' arguments, as the library declares them."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernrt._library import native


@dataclass(frozen=True)
class Argument:
    name: str
    doc: str
    kind: str
    optional: bool
    rowwise: bool
    in_c_struct: bool
    default: Any

    @property
    def is_array(self) -> bool:
        return self.kind in ("input", "output", "updated", "scratch")

    @property
    def is_written(self) -> bool:
        return self.kind in ("output", "updated")


class Declaration:
    """An op, a handle's method, or a record of options."""

    def __init__(
        self, name: str, form: str, doc: str, arguments: list[dict[str, Any]], key: str | None = None
    ) -> None:
        self.name = name
        # Its name in TVM-FFI, XLA and torch.library. Users' ops may share a name, and never a key.
        self.key = key or name
        self.form = form
        self.doc = doc
        self.arguments = tuple(Argument(**argument) for argument in arguments)
        # What a Python caller passes: adapters supply the scratch.
        self.passed = tuple(argument for argument in self.arguments if argument.kind != "scratch")
        self.array_positions = tuple(at for at, argument in enumerate(self.passed) if argument.is_array)
        self.written_positions = tuple(at for at, argument in enumerate(self.passed) if argument.is_written)
        self.may_skip_outputs = any(argument.is_written and argument.optional for argument in self.passed)
        if form != "record":
            self.function = native.Function(
                name, self.key, [(each.name, each.kind) for each in self.arguments]
            )


class Fresh(NamedTuple):
    """Stands for an output that the adapter allocates."""

    shape: tuple[int, ...]
    dtype: Any


class Handle:
    """An opaque object: one array of device memory, and a hashable identity that says how to read it."""

    def __init__(self, workspace: Any, identity: Any) -> None:
        self._workspace = workspace
        self._identity = identity


DECLARATIONS = {
    fields["name"]: Declaration(**fields)
    for fields in json.loads(native.call_for_text("kernrt.declarations"))
}
OPS = {name: declared for name, declared in DECLARATIONS.items() if declared.form != "record"}

_USER_OPS: list[Declaration] = []
_WATCHERS: list[Callable[[Declaration], None]] = []
_LOCK = threading.Lock()


def add_user_op(op: Declaration) -> None:
    with _LOCK:
        for watcher in _WATCHERS:
            watcher(op)
        _USER_OPS.append(op)


def watch_ops(watcher: Callable[[Declaration], None]) -> None:
    """Call `watcher` once with each op, those that are loaded later too."""
    with _LOCK:
        for op in (*OPS.values(), *_USER_OPS):
            watcher(op)
        _WATCHERS.append(watcher)
