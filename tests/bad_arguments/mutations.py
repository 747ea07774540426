"""The ways in which a call is changed, each with what must come of it."""

import math
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import ml_dtypes
import numpy as np

from bad_arguments.arrays import JUNK, Array, dense_strides, junk
from bad_arguments.native_calls import Call
from kernrt.adapters._dtypes import dlpack_dtype

INT_MAX, INT_MIN, LONG_MAX, LONG_MIN = 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)
# What is added to a number to see whether it is cut to 32 bits.
WRAP = 2**32
DTYPES = [
    np.dtype(each)
    for each in ("?", "i1", "u1", "i2", "i4", "u4", "i8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16,
                 ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
]  # fmt: skip

# The inputs that an output may replace. Any other must be refused, since a race can give a right result.
REPLACEABLE = {
    **dict.fromkeys(("silu_and_mul", "gelu_and_mul", "clamped_swiglu", "moe", "all_reduce_sum"), ("x",)),
    **dict.fromkeys(("softmax", "filter_logits", "renormalize"), ("logits", "probs")),
    # A weight or a bias has the shape of an output only if that is a single row, its one reader.
    **dict.fromkeys(("rmsnorm", "layernorm"), ("x", "weight", "bias")),
    **dict.fromkeys(("add_rmsnorm", "add_rmsnorm_and_quantize"), ("x", "weight")),
    "all_reduce_sum_and_add_rmsnorm": ("weight",),
    "moe_route": ("logits", "bias"),
    **dict.fromkeys(("attention", "plan_run", "mla_run"), ("q", "q_nope")),
    "merge_states": ("out_a", "out_b", "lse_a", "lse_b"),
    "kv_lens_from_pages": ("last_page_len",),
    "gemm": ("c",),
    "sample": ("indices", "seeds", "offsets", "temperatures", "top_ks", "top_ps", "min_ps"),
}


class Must(Enum):
    BE_SAFE = "be refused, or run within its arrays"
    BE_REFUSED = "be refused"
    BE_RIGHT = "be refused, or give what dense arrays give"
    WORK = "give what dense arrays give"


class Mutation(NamedTuple):
    text: str
    call: Call
    must: Must = Must.BE_SAFE
    # The call to compare with. If that is refused, this must be.
    like: Call | None = None
    # Otherwise it gets as much as it asks for.
    keeps_scratch: bool = False


def _is_index(values):
    return values.dtype in (np.int32, np.int64)


def _with(items, axis, item):
    return (*items[:axis], item, *items[axis + 1 :])


def _cast(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(np.float64).astype(dtype)


def _resized(values, axis, size):
    if not values.size:
        return junk(_with(values.shape, axis, size), values.dtype)
    return values.take(np.arange(size), axis, mode="wrap")


def _broadcast(array, axis, size):
    """An axis of any size needs no more memory if its stride is 0."""
    values = _resized(array.values, axis, 1)
    strides = _with(array.strides or dense_strides(values.shape), axis, 0)
    return Array(values, strides, told_shape=_with(array.told_shape or array.shape, axis, size))


def descriptions(argument, array, device):
    """Yields what `Mutation` begins with, but an argument's value in place of the call, as do the next."""
    yield "missing", None, Must.BE_SAFE if argument.optional else Must.BE_REFUSED
    yield "a number", 1, Must.BE_REFUSED
    yield "on another device", replace(array, told_gpu=-1 - device.gpu), Must.BE_REFUSED
    yield "on another GPU", replace(array, told_gpu=1), Must.BE_REFUSED
    is_input = argument.kind == "input"
    yield "read-only", replace(array, read_only=True), Must.WORK if is_input else Must.BE_REFUSED
    yield "with 17 axes", Array(array.values[(None,) * (17 - array.values.ndim)]), Must.BE_REFUSED
    two_lanes = dlpack_dtype(array.values.dtype) + (1 << 16)
    yield "of two lanes", replace(array, told_dtype=two_lanes), Must.BE_REFUSED
    if array.values.size:
        yield "at NULL", replace(array, no_memory=True), Must.BE_REFUSED
    if array.shape:
        yield "of a negative size", replace(array, told_shape=(-1, *array.shape[1:])), Must.BE_REFUSED


def shapes(array):
    values = array.values
    ranks = [values[None], values[..., None], values.reshape(-1), np.resize(values, ())]
    ranks += [values[0, ...], values[..., 0]] if values.ndim and values.size else []
    for changed in ranks:
        yield f"of shape {changed.shape}", Array(changed)
    for axis, size in enumerate(array.shape):
        for other in {0, 1, max(size - 1, 0), size + 1} - {size}:
            yield f"of {other} on axis {axis}", Array(_resized(values, axis, other))
        yield f"broadcast to 2^32 + {size} on axis {axis}", _broadcast(array, axis, WRAP + size)


def layouts(argument, array, rng):
    shape, size = array.shape, array.values.itemsize
    dense, pack = dense_strides(shape), 16 // size
    yield "with no strides", replace(array, no_strides=True), Must.WORK
    yield "16 bytes on", replace(array, offset=16), Must.WORK
    for offset in {size, 8}:
        yield f"{offset} bytes on", replace(array, offset=offset), Must.BE_RIGHT
    if size > 1 and array.values.size:
        yield "1 byte on", replace(array, offset=1), Must.BE_REFUSED

    def strided(text, strides, must):
        return f"with {text}, strides {strides}", replace(array, strides=tuple(strides)), must

    for axis, length in enumerate(shape):
        leads, stride = axis < len(shape) - 1, dense[axis]
        if length == 1:
            yield strided("a stride that means nothing", _with(dense, axis, 2**40 + 1), Must.WORK)
        if length <= 1:
            continue
        must = Must.WORK if leads else Must.BE_RIGHT
        yield strided("a reversed axis", _with(dense, axis, -stride), must)
        for gap in (pack, 1):
            wider = [(stride + gap) * math.prod(shape[outer + 1 : axis + 1]) for outer in range(axis + 1)]
            yield strided("gaps", (*wider, *dense[axis + 1 :]), must if gap == pack else Must.BE_RIGHT)
        if array.values.size:
            must = must if argument.kind == "input" else Must.BE_REFUSED
            yield strided("one element for all", _with(dense, axis, 0), must)
            if stride > 1:
                closer = stride - pack if stride > pack else stride - 1
                must = Must.BE_RIGHT if argument.kind == "input" else Must.BE_REFUSED
                yield strided("rows that overlap", _with(dense, axis, closer), must)
    for order in ([*range(len(shape))][::-1], [*rng.permutation(max(len(shape) - 1, 0)), len(shape) - 1]):
        if len(shape) > 1:
            permuted = dense_strides([shape[axis] for axis in order])
            yield strided("axes in another order", [permuted[at] for at in np.argsort(order)], Must.BE_RIGHT)


def dtypes(array):
    for dtype in DTYPES:
        if dtype != array.values.dtype:
            yield f"as {dtype}", Array(_cast(array.values, dtype))


def scratches(array):
    (size,) = array.told_shape
    yield "absent", None, Must.BE_REFUSED
    yield "a byte short", replace(array, told_shape=(size - 1,)), Must.BE_REFUSED
    yield "8 bytes on", replace(array, offset=8), Must.BE_REFUSED
    yield "as int8", replace(array, values=array.values.view(np.int8)), Must.BE_REFUSED
    yield "16 bytes on", replace(array, offset=16), Must.WORK
    for byte in (0, 0xFF):
        yield f"full of bytes of {byte}", replace(array, values=np.full_like(array.values, byte)), Must.WORK


def _set(values, at, value, dtype=None):
    changed = values.astype(dtype or values.dtype)
    changed.reshape(-1)[at] = value
    return Array(changed)


def indices(values, sizes, rng):
    """`sizes` are those in the call, among which is the first value that is out of range."""
    last, nearby = values.size - 1, sorted(sizes | {int(values.max()) + 1})
    for value in (-1, -2, 0, INT_MAX, INT_MIN, LONG_MAX, LONG_MIN, 2**30, 2**31, *nearby):
        dtype = values.dtype if INT_MIN <= value <= INT_MAX else np.int64
        for at in {int(rng.integers(values.size)), last}:
            yield f"with {value} at {at}", _set(values, at, value, dtype)
        if value not in nearby:
            yield f"full of {value}", _set(values, slice(None), value, dtype)
    yield "reversed", Array(np.flip(values))
    yield "shuffled", Array(rng.permutation(values.reshape(-1)).reshape(values.shape))
    for attempt in range(3):
        yield f"random ({attempt})", Array(rng.integers(-2, 2 * abs(int(values.max())) + 3, values.shape))


def contents(argument, array, sizes, rng):
    values = array.values
    if argument.kind not in ("input", "updated") or not values.size:
        return
    if _is_index(values):
        yield from indices(values, sizes, rng)
    elif values.dtype.kind in "biu":
        # A plan is trusted once it is recognised, so it is replaced whole.
        for byte in (0, JUNK, 0xFF):
            yield f"full of bytes of {byte}", Array(np.full(values.shape, byte, np.uint8).view(values.dtype))
    else:
        for value in (np.nan, np.inf, -np.inf, -1, 0, float(ml_dtypes.finfo(values.dtype).max)):
            at = int(rng.integers(values.size)) if rng.random() < 0.5 else slice(None)
            yield f"with {value} at {at}", _set(values, at, value)


def _index_widths(call, argument, values, rng):
    name = argument.name
    other = Array(values.astype(np.int64 if values.dtype == np.int32 else np.int32))
    must = Must.WORK if "int32 or int64" in argument.doc else Must.BE_RIGHT
    yield Mutation(f"{name} as {other.values.dtype}", call.having(**{name: other}), must, like=call)
    if argument.kind == "input" and values.size:
        at = int(rng.integers(values.size))
        wrapped = call.having(**{name: _set(values, at, WRAP + int(values.flat[at]), np.int64)})
        large = call.having(**{name: _set(values, at, INT_MAX, np.int64)})
        yield Mutation(f"{name} with 2^32 more at {at}", wrapped, like=large)


def of_one_array(call, device, rng):
    pairs = [x.shape[at : at + count] for x in call.arrays.values() for at in (0, 1, 2) for count in (1, 2)]
    sizes = {math.prod(pair) for pair in pairs if math.prod(pair) <= 256}
    for argument in call.op.arguments:
        name, array = argument.name, call.arguments[argument.name]
        if not argument.is_array:
            continue
        if array is None:
            for other in (np.ones(1, np.float32), np.zeros(1, np.int32), np.zeros((0, 0), np.int32)):
                text = f"{name} given as {other.dtype}{list(other.shape)}"
                yield Mutation(text, call.having(**{name: Array(other)}), keeps_scratch=name == "scratch")
            continue
        changes = [*descriptions(argument, array, device)]
        if argument.kind == "scratch":
            changes += scratches(array)
        else:
            changes += [*layouts(argument, array, rng), *shapes(array), *dtypes(array)]
            changes += contents(argument, array, sizes, rng)
        for text, value, *must in changes:
            yield Mutation(
                f"{name} {text}", call.having(**{name: value}), *must, keeps_scratch=name == "scratch"
            )
        if _is_index(array.values):
            yield from _index_widths(call, argument, array.values, rng)


def _numbers(value):
    if isinstance(value, float):
        return [math.inf, -math.inf, -1.0, 0.0, 5e-324, 1e-38, 1e30, 3e38, 1e300]
    large = [2**30, INT_MAX, 2**31, WRAP + value, LONG_MAX]
    return sorted({LONG_MIN, INT_MIN, -2, -1, 0, 1, 2, value - 1, value + 1, 2 * value, *large} - {value})


def _configurations(text):
    """Of "name=value,name=value"."""
    entries = text.split(",")
    for at, entry in enumerate(entries):
        name, _, value = entry.partition("=")
        if name.startswith("_") or not value:
            continue
        for other in _numbers(int(value)) if value.isdigit() else ("", "nan", "-1", "float32"):
            yield ",".join(_with(entries, at, f"{name}={other}"))
        yield ",".join(entries[:at] + entries[at + 1 :])


def of_options(call):
    for argument in call.op.arguments:
        name, value = argument.name, call.arguments[argument.name]
        if argument.is_array:
            continue
        if argument.kind == "text":
            allowed = ["", value[:-1], *(_configurations(value) if name == "config" else ())]
            refused = ["nonsense", "é" * 300, value + "\0", 1]
        elif argument.kind == "float":
            allowed, refused = _numbers(float(value)), [math.nan, "1"]
        else:
            allowed, refused = [not value] if argument.kind == "bool" else _numbers(value), [2**64, 0.5, "1"]
        if name == "handle":  # a small number may be another test's
            allowed, refused = [], [*refused, LONG_MIN, -1, 0, WRAP + value]
        if name.startswith("_"):  # private to tests
            allowed = []
        for others, must in ((allowed, Must.BE_SAFE), ([*refused, None], Must.BE_REFUSED)):
            for other in others:
                yield Mutation(f"{name} = {other!r:.150}", call.having(**{name: other}), must)


def _everywhere(call, size, change):
    """Change each axis of that size. An axis of indices that is one longer may be its indptr."""
    arrays = {name: array for name, array in call.arrays.items() if name != "scratch"}
    for name, array in arrays.items():
        for axis, length in enumerate(array.told_shape or array.shape):
            if length == size or (length == size + 1 and "indptr" in name):
                arrays[name] = change(arrays[name], axis, length - size)
    return call.having(**arrays)


def _resizing(call, size, other):
    return _everywhere(
        call, size, lambda array, axis, more: Array(_resized(array.values, axis, other + more))
    )


def _sizes_in(call):
    names = call.arrays.keys() - {"plan", "scratch"}
    return sorted({size for name in names for size in call.arrays[name].shape})


def of_sizes(call):
    for size in _sizes_in(call):
        for other in {0, 1, max(size - 1, 0), size + 1, size + 8, size // 2, 2 * size} - {size}:
            yield Mutation(f"each size of {size} as {other}", _resizing(call, size, other))


def of_huge_sizes(call):
    """Empty arrays can have them, and outputs too."""
    for empty in _sizes_in(call):
        emptied = _resizing(call, empty, 0)
        for size in set(_sizes_in(emptied)) - {0}:
            for huge in (WRAP + size, 2**62):
                changed = _everywhere(
                    emptied, size, lambda x, axis, more, n=huge: _broadcast(x, axis, n + more)
                )
                yield Mutation(f"each size of {empty} as 0, and of {size} as {huge}", changed)


def of_dtypes(call):
    for dtype in sorted({array.values.dtype for array in call.arrays.values()}, key=str):
        names = [
            name for name, array in call.arrays.items() if array.values.dtype == dtype and name != "scratch"
        ]
        for other in DTYPES if len(names) > 1 else ():
            changed = {name: Array(_cast(call.arrays[name].values, other)) for name in names}
            yield Mutation(f"each {dtype} as {other}", call.having(**changed))


def of_aliases(call):
    arrays = {name: array for name, array in call.arrays.items() if array.values.size}
    for name in set(call.names("output", "updated", "scratch")) & arrays.keys():
        for host in arrays.keys() - {name}:
            array, other = replace(arrays[name], inside=host), arrays[host]
            last = (other.end - 1) // array.values.itemsize * array.values.itemsize
            may_replace = host in REPLACEABLE.get(call.op.name, ()) and name != "scratch"
            must = Must.BE_RIGHT if may_replace else Must.BE_REFUSED
            places = {"at the start of": (array, must)}
            if last:
                places["at the end of"] = replace(array, offset=last), Must.BE_REFUSED
            if name != "scratch" and array.shape[:1] > (1,):
                backwards = _with(dense_strides(array.shape), 0, -dense_strides(array.shape)[0])
                places["reversed, over"] = replace(array, strides=backwards), Must.BE_REFUSED
            if array.values.ndim > 1 and array.shape[:-1] == other.shape[:-1] and array.shape < other.shape:
                places["in the rows of"] = replace(array, strides=dense_strides(other.shape)), must
            for text, (placed, outcome) in places.items():
                yield Mutation(
                    f"{name} {text} {host}", call.having(**{name: placed}), outcome, keeps_scratch=True
                )


def mutations(call, device, rng):
    """In an order that depends on nothing but the arguments."""
    single = [*of_one_array(call, device, rng), *of_options(call), *of_sizes(call), *of_huge_sizes(call)]
    return sorted([*single, *of_dtypes(call), *of_aliases(call)], key=lambda mutation: mutation.text)
