"""One XLA custom call that makes a series of kernrt's calls, in the form that ffi/xla_handler.cc reads."""

import math
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from kernrt._declarations import Declaration
from kernrt.adapters._dtypes import dlpack_dtype


class Spec(NamedTuple):
    """An array argument without its values. One that is not `given` is only a result."""

    shape: tuple[int, ...]
    dtype: Any
    given: bool


def is_operand(argument: Any) -> bool:
    return isinstance(argument, Spec) and argument.given


class Call(NamedTuple):
    op: Declaration
    signature: tuple[Any, ...]  # for each passed argument a Spec, an option's value or None
    scratch_bytes: int

    @property
    def operand_positions(self) -> list[int]:
        return [position for position, argument in enumerate(self.signature) if is_operand(argument)]

    @property
    def result_positions(self) -> list[int]:
        return [position for position in self.op.written_positions if self.signature[position] is not None]


class Step(NamedTuple):
    """A call, with a number for each value that it reads or makes. Reshaping a value keeps its number."""

    call: Call
    operands: Sequence[int]
    results: Sequence[int]

    def reads(self) -> dict[int, int]:
        return dict(zip(self.call.operand_positions, self.operands, strict=True))

    def writes(self) -> dict[int, int]:
        return dict(zip(self.call.result_positions, self.results, strict=True))


class _Kind(IntEnum):
    """As in the handler."""

    ABSENT = 0
    INTEGER = 1
    REAL = 2
    TEXT = 3
    ARRAY = 4
    UPDATED = 5


def run_steps(steps: Sequence[Step], given: dict[int, Any], wanted: Collection[int]) -> dict[int, Any]:
    """The `wanted` values. Each has the right elements, but may have the shape of one that it replaced."""
    buffers = _Buffers(steps, given, wanted)
    texts = _Texts()
    program = []
    for index, step in enumerate(steps):
        scratch = buffers.enter(step)
        program += _encode(step, buffers.of_value, scratch, texts)
        buffers.leave(index, step, scratch)
    target = jax.ffi.ffi_call(
        "kernrt", buffers.results, input_output_aliases=buffers.aliases, vmap_method="sequential"
    )
    results = target(*given.values(), program=np.array(program, np.int64), texts=texts.joined)
    return {value: results[buffers.of_value[value] - len(given)] for value in wanted}


def varying_axes(array_type: Any) -> set[Any]:
    return set(array_type.manual_axis_type.varying)


def varying_over(axes: set[Any], result: Any) -> Any:
    """Under shard_map, ffi_call types its results as equal on all shards, whatever its operands are."""
    missing = axes - varying_axes(jax.typeof(result))
    return jax.lax.pcast(result, tuple(missing), to="varying") if missing else result


class _Buffers:
    """Where each value lies. The custom call's operands and then its results are numbered together.

    XLA keeps all results apart until the call ends, so values that nobody wants take turns in a few.
    """

    def __init__(self, steps: Sequence[Step], given: dict[int, Any], wanted: Collection[int]) -> None:
        self.of_value = {value: buffer for buffer, value in enumerate(given)}
        self.results: list[Any] = []
        self.aliases: dict[int, int] = {}
        self._given, self._wanted = given, wanted
        self._last_use = {
            value: index for index, step in enumerate(steps) for value in (*step.operands, *step.results)
        }
        self._heirs = dict(self._updates_in_place(steps))
        # Buffers that take turns are alike in size, within a factor of two.
        self._size_classes: dict[int, int] = {}
        self._free: dict[int, list[int]] = defaultdict(list)

    def enter(self, step: Step) -> int | None:
        """Place a step's results. Returns the buffer of its scratch."""
        reads = step.reads()
        for position, value in step.writes().items():
            spec, source = step.call.signature[position], reads.get(position)
            if source is None or self._heirs.get(source) != value:
                is_wanted = self._last_heir(value) in self._wanted
                size = math.prod(spec.shape) * spec.dtype.itemsize
                self.of_value[value] = self._add(spec.shape, spec.dtype) if is_wanted else self._borrow(size)
            elif source in self._given:
                self.aliases[self.of_value[source]] = len(self.results)
                self.of_value[value] = self._add(np.shape(self._given[source]), spec.dtype)
            else:
                self.of_value[value] = self.of_value[source]
        return self._borrow(step.call.scratch_bytes) if step.call.scratch_bytes else None

    def leave(self, index: int, step: Step, scratch: int | None) -> None:
        used = dict.fromkeys((*step.operands, *step.results))
        ended = [value for value in used if self._last_use[value] == index and value not in self._heirs]
        for buffer in (*(self.of_value[value] for value in ended), scratch):
            if buffer in self._size_classes:
                self._free[self._size_classes[buffer]].append(buffer)

    def _updates_in_place(self, steps: Sequence[Step]) -> Iterator[tuple[int, int]]:
        """Elsewhere the old value is still needed, and the handler updates a copy."""
        for index, step in enumerate(steps):
            writes = step.writes()
            for position, value in step.reads().items():
                is_last = self._last_use[value] == index and step.operands.count(value) == 1
                if position in writes and is_last and value not in self._wanted:
                    yield value, writes[position]

    def _last_heir(self, value: int) -> int:
        while value in self._heirs:
            value = self._heirs[value]
        return value

    def _add(self, shape: tuple[int, ...], dtype: Any) -> int:
        self.results.append(jax.ShapeDtypeStruct(shape, dtype))
        return len(self._given) + len(self.results) - 1

    def _borrow(self, size: int) -> int:
        free = self._free[size.bit_length()]
        buffer = free.pop() if free else self._add((size,), np.uint8)
        self._size_classes[buffer] = size.bit_length()
        result = buffer - len(self._given)
        self.results[result] = jax.ShapeDtypeStruct((max(size, self.results[result].size),), np.uint8)
        return buffer


class _Texts:
    def __init__(self) -> None:
        self.joined = ""
        self._offsets: dict[str, int] = {}

    def offset_of(self, text: str) -> int:
        if text not in self._offsets:
            self._offsets[text] = len(self.joined.encode())
            self.joined += text + "\n"
        return self._offsets[text]


def _encode(step: Step, buffers: dict[int, int], scratch: int | None, texts: _Texts) -> list[int]:
    op, signature, scratch_bytes = step.call
    reads, writes, passed = step.reads(), step.writes(), enumerate(signature)
    words = [texts.offset_of(f"kernrt.{op.key}"), len(op.arguments)]
    for argument in op.arguments:
        if argument.kind == "scratch":
            layout = _layout(Spec((scratch_bytes,), np.dtype(np.uint8), given=False))
            words += [_Kind.ABSENT] if scratch is None else [_Kind.ARRAY, scratch, *layout]
            continue
        position, value = next(passed)
        if value is None:
            words += [_Kind.ABSENT]
        elif argument.is_array:
            places = [buffers[values[position]] for values in (reads, writes) if position in values]
            words += [_Kind.UPDATED if len(places) == 2 else _Kind.ARRAY, *places, *_layout(value)]
        elif argument.kind == "text":
            if "\n" in value:
                raise ValueError(f"{op.name}: {argument.name} is {value!r}, expected one line in JAX")
            words += [_Kind.TEXT, texts.offset_of(value)]
        elif argument.kind == "float":
            words += [_Kind.REAL, *struct.unpack("q", struct.pack("d", value))]
        else:
            words += [_Kind.INTEGER, value]
    return words


def _layout(spec: Spec) -> list[int]:
    return [dlpack_dtype(spec.dtype), len(spec.shape), *spec.shape]
