"""Makes a call of an op's native function, with each array in an allocation of its own."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bad_arguments.arrays import JUNK, Array, junk
from kernrt._declarations import Declaration, Fresh
from kernrt._library import native
from kernrt.adapters._dtypes import dlpack_dtype

# A call that asks for more gets none, and must refuse.
MOST_SCRATCH = 1 << 27
SEEN_SCRATCH = 1 << 16


@dataclass(frozen=True, eq=False)
class Call:
    op: Declaration
    arguments: dict  # all that are declared, the scratch too

    def having(self, **arguments):
        return Call(self.op, self.arguments | arguments)

    @cached_property
    def arrays(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, Array)}

    def names(self, *kinds):
        """Of the arrays that are present."""
        arrays = self.arrays
        return [each.name for each in self.op.arguments if each.kind in kinds and each.name in arrays]


class Outcome(NamedTuple):
    error: Exception | None
    before: dict  # each array's values as they lay in memory, where some may have replaced others
    results: dict
    damaged: list  # the arrays whose allocations changed where they may not


class _Description(NamedTuple):
    address: int
    shape: tuple
    byte_strides: tuple | None
    dtype: int
    gpu: int
    writable: bool


_FRAMEWORK = native.Framework(
    "an array", _Description, Fresh, lambda each: each, lambda *_: None, lambda _: 0
)


@cache
def _function(op):
    """With the scratch as an ordinary argument."""
    kinds = [(each.name, "output" if each.kind == "scratch" else each.kind) for each in op.arguments]
    return native.Function(op.name, op.key, kinds)


def _described(call, gpu, address_of):
    def describe(name, array):
        return _Description(
            # PyTorch gives an empty tensor no address, which a kernel could take for an absent argument.
            0 if array.no_memory or not array.values.size else address_of(array.inside or name) + array.first,
            array.told_shape or array.shape,
            None if array.no_strides else array.byte_strides,
            array.told_dtype or dlpack_dtype(array.values.dtype),
            gpu if array.told_gpu is None else array.told_gpu,
            not array.read_only,
        )

    return tuple(
        describe(name, value) if isinstance(value, Array) else value for name, value in call.arguments.items()
    )


def dry_run(call, gpu):
    """Return the bytes of scratch that the call needs, or raise. It needs no memory, and no GPU."""
    return _FRAMEWORK.dry_run(_function(call.op), _described(call, gpu, lambda _: 1 << 20))


def passes_dry_run(call, gpu):
    try:
        dry_run(call, gpu)
    except (ValueError, TypeError):
        return False
    return True


def with_scratch(call, gpu):
    """The call with just the scratch that it asks for."""
    if "scratch" not in call.arguments:
        return call
    call = call.having(scratch=None)
    size = dry_run(call, gpu) if passes_dry_run(call, gpu) else 0
    if not 0 < size <= MOST_SCRATCH:
        return call
    seen = min(size, SEEN_SCRATCH)
    return call.having(scratch=Array(junk((seen,), np.uint8), unseen=size - seen, told_shape=(size,)))


def _laid_out(arrays, margin):
    ends = {}
    for name, array in arrays.items():
        ends[array.inside or name] = max(array.end, ends.get(array.inside or name, 0))
    data = {name: np.full(end + 2 * margin, JUNK, np.uint8) for name, end in ends.items()}
    # An array that lies inside another takes the other's values.
    for name, array in sorted(arrays.items(), key=lambda item: item[1].inside is None):
        if array.values.size:
            array.view(data[array.inside or name], margin)[...] = array.values
    return data


class _Allocation:
    """Holds `data`, with some unseen bytes before the last margin."""

    def __init__(self, device, data, unseen):
        self.device, self.memory = device, device.allocate(data.size + unseen)
        cut = data.size - device.margin if unseen else data.size
        self.parts = [self.memory[:cut], self.memory[cut + unseen :]]
        for part, values in zip(self.parts, (data[:cut], data[cut:]), strict=True):
            if values.size:
                device.write(part, values)

    def read(self):
        head, tail = self.parts
        return np.concatenate([self.device.read(part) for part in ((head, tail) if len(tail) else (head,))])


def make(call, device):
    arrays, margin = call.arrays, device.margin
    before = _laid_out(arrays, margin)
    unseen = {array.inside or name: array.unseen for name, array in arrays.items() if array.unseen}
    memory = {name: _Allocation(device, data, unseen.get(name, 0)) for name, data in before.items()}
    described = _described(call, device.gpu, lambda name: device.address(memory[name].memory) + margin)
    error = None
    try:
        _FRAMEWORK.call(_function(call.op), described)
    except (ValueError, TypeError) as refusal:
        error = refusal
    after = {name: each.read() for name, each in memory.items()}

    def view(name, data):
        return arrays[name].view(data[arrays[name].inside or name], margin)

    values = {name: view(name, before).copy() for name in call.names("input", "output", "updated")}
    written = [] if error else call.names("output", "updated")
    for name in written + call.names("scratch"):
        if arrays[name].values.size:
            view(name, before)[...] = view(name, after)
    damaged = [name for name in before if not np.array_equal(before[name], after[name])]
    return Outcome(error, values, {name: view(name, after) for name in written}, damaged)


def densely(call, outcome):
    """The call on the same values, each in dense memory of its own."""
    return call.having(**{name: Array(values) for name, values in outcome.before.items()})
