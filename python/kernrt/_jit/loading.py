"""Loads a user's library, and registers its ops under keys of their own."""

import ctypes
import json
import keyword
import os
import struct
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from kernrt._declarations import Declaration, add_user_op
from kernrt._jit.digests import digest_of_bytes
from kernrt._library import LIBRARY, native

_LOCK = threading.Lock()
_LOADED: dict[str, dict[str, Declaration]] = {}
_TIMES_OPENED: Counter[Path] = Counter()


def load_library(path: Path, digest: str) -> dict[str, Declaration]:
    """Return the ops by their plain names. `digest` stands for the library, in every process alike."""
    with _LOCK:
        if digest not in _LOADED:
            library = _open(path)
            ops = [_register(library, fields, digest) for fields in _declared_in(library, digest)]
            for op in ops:
                add_user_op(op)
            _LOADED[digest] = {op.name: op for op in ops}
        return _LOADED[digest]


def declarations_of(path: Path) -> list[Declaration]:
    """The ops of a library that was built ahead of time."""
    content = path.read_bytes()
    _check_whole(path, content)
    ops = list(load_library(path.absolute(), digest_of_bytes(content)).values())
    if not ops:
        raise ValueError(f"{path} exports no op, expected a library that kernrt_add_op built")
    return ops


def _check_whole(path: Path, content: bytes) -> None:
    """Loading a truncated library would crash the process."""
    if len(content) < 64 or not content.startswith(b"\x7fELF"):
        raise ValueError(f"{path} is no shared library")
    sections_at, section_bytes, sections = struct.unpack_from("<Q10xHH", content, 40)
    if len(content) < sections_at + sections * section_bytes:
        raise ValueError(f"{path} is truncated")


def _open(path: Path) -> ctypes.CDLL:
    if "$" in str(path):
        # dlopen would expand $LIB. The descriptor stays open, so that no other library gets this name.
        return ctypes.CDLL(f"/proc/self/fd/{os.open(path, os.O_RDONLY)}")
    # dlopen answers a name that it has seen with the old library, even if the file has been built again.
    spelling = f"{path.parent}/{'./' * _TIMES_OPENED[path]}{path.name}"
    _TIMES_OPENED[path] += 1
    return ctypes.CDLL(spelling)


def _address_of(library: ctypes.CDLL, function: str) -> int:
    symbol = getattr(library, f"__tvm_ffi_{function}", None)
    return (symbol and ctypes.cast(symbol, ctypes.c_void_p).value) or 0


def _declared_in(library: ctypes.CDLL, digest: str) -> list[dict[str, Any]]:
    address = _address_of(library, "declarations")
    # A library with none of its own lends that of libkernrt.so, which it links.
    if address in (0, _address_of(LIBRARY, "declarations")):
        return []
    native.register_function(f"kernrt.declarations_{digest}", address)
    # Not strict, since a doc may hold newlines.
    declared = json.loads(native.call_for_text(f"kernrt.declarations_{digest}"), strict=False)
    return [fields for fields in declared if fields["form"] != "record"]


def _register(library: ctypes.CDLL, fields: dict[str, Any], digest: str) -> Declaration:
    name = fields["name"]
    _check_declaration(name, fields["arguments"])
    key = f"{name}_{digest[:16]}"
    for suffix in ("", "_scratch_size"):
        native.register_function(f"kernrt.{key}{suffix}", _address_of(library, name + suffix))
    return Declaration(**fields, key=key)


def _check_declaration(op: str, arguments: list[dict[str, Any]]) -> None:
    """The names go into Python's source and PyTorch's schemas."""
    names = [argument["name"] for argument in arguments]
    for name in (op, *names):
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name.startswith("_"):
            raise ValueError(
                f"{op}: {name!r} cannot be a name, expected a letter and then letters, digits and "
                "underscores, and no keyword of Python"
            )
        if names.count(name) > 1:
            raise ValueError(f"{op}: {name} is declared twice")
    if not arguments or arguments[0]["kind"] not in ("input", "updated") or arguments[0]["optional"]:
        raise ValueError(
            f"{op}: the first argument chooses the framework, so it must be an input or an updated array, "
            "and not optional"
        )
    if not any(argument["kind"] in ("output", "updated") for argument in arguments):
        raise ValueError(f"{op}: it writes nothing, expected an output or an updated array")
