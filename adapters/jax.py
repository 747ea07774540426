"""JAX arrays, through one XLA custom call. An array that an op updates is an operand aliased to a result."""

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernrt._declarations import Declaration, Fresh, Handle
from kernrt._library import LIBRARY, native
from kernrt.adapters._dtypes import dlpack_dtype
from kernrt.adapters._versions import require

require("JAX", jax.__version__, oldest=(0, 10))

jax.ffi.register_ffi_target("kernrt", jax.ffi.pycapsule(LIBRARY.kernrt_xla_cpu), platform="cpu")
jax.ffi.register_ffi_target("kernrt", jax.ffi.pycapsule(LIBRARY.kernrt_xla_cuda), platform="CUDA")

for _handle_type in Handle.__subclasses__():
    jax.tree_util.register_pytree_node(
        _handle_type,
        lambda handle: ((handle._workspace,), handle._identity),
        lambda identity, leaves, make=_handle_type: make(leaves[0], identity),
    )


class _Source(IntEnum):
    """Where the handler finds an argument. As in ffi/xla_handler.cc."""

    ABSENT = 0
    OPERAND = 1
    RESULT = 2
    INTEGER = 3
    REAL = 4
    TEXT = 5
    UPDATED = 6


class _Spec(NamedTuple):
    """An array argument without its values. One that is not `given` is only a result."""

    shape: tuple[int, ...]
    dtype: Any
    given: bool


def _checker(gpu: int) -> native.Framework:
    return native.Framework(
        array_name="a JAX array",
        array_type=_Spec,
        fresh_type=Fresh,
        describe=lambda spec: (0, spec.shape, None, dlpack_dtype(spec.dtype), gpu, True),
        allocate=lambda *_: None,
        current_stream=None,
    )


_CHECKERS = {"cpu": _checker(-1), "gpu": _checker(0)}


def call(op: Declaration, args: tuple[Any, ...]) -> list[Any]:
    signature = tuple(_without_values(op, position, arg) for position, arg in enumerate(args))
    _refuse_repeated_outputs(op, args)
    operands = [arg for arg, spec in zip(args, signature, strict=True) if _is_operand(spec)]
    scratch_bytes = _check(op, signature, operands)
    results = iter(_jitted(op, _with_plain_options(op, signature), scratch_bytes)(*operands))
    return [None if args[position] is None else next(results) for position in op.written_positions]


def _is_operand(spec: Any) -> bool:
    return isinstance(spec, _Spec) and spec.given


def _without_values(op: Declaration, position: int, arg: Any) -> Any:
    if isinstance(arg, Fresh):
        return _Spec(arg.shape, np.dtype(arg.dtype), given=False)
    if not isinstance(arg, (jax.Array, np.ndarray)):
        return arg
    argument = op.passed[position]
    if not argument.is_array:
        raise TypeError(f"{op.name}: {argument.name} is an array, expected a Python scalar")
    # JAX takes a NumPy array as a constant. It cannot update one, and a handle's memory suits one device.
    if isinstance(arg, np.ndarray) and (argument.is_written or not argument.in_c_struct):
        raise TypeError(
            f"{op.name}: {argument.name} has type ndarray, expected a JAX array like {op.passed[0].name}"
        )
    return _Spec(arg.shape, jax.dtypes.canonicalize_dtype(arg.dtype, allow_extended_dtype=True), given=True)


def _refuse_repeated_outputs(op: Declaration, args: tuple[Any, ...]) -> None:
    names: dict[int, str] = {}
    for position in op.written_positions:
        name = op.passed[position].name
        if args[position] is not None and not isinstance(args[position], Fresh):
            earlier = names.setdefault(id(args[position]), name)
            if earlier != name:
                raise ValueError(
                    f"{op.name}: {earlier} and {name} are both written, and share memory; "
                    "expected separate arrays"
                )


def _check(op: Declaration, signature: tuple[Any, ...], operands: Sequence[Any]) -> int:
    """Refuse bad arguments now, since the handler runs later. Returns the bytes of scratch."""
    if any(isinstance(operand, jax.core.Tracer) for operand in operands):
        # The device is chosen after tracing. What only that device refuses, the handler reports.
        platforms = list(dict.fromkeys([jax.default_backend(), "cpu"]))
    else:
        placed = [operand for operand in operands if getattr(operand, "committed", False)]
        platforms = [next(iter((placed or operands)[0].devices())).platform]
    sizes, errors = [], []
    for platform in platforms:
        if platform not in _CHECKERS:
            errors.append(
                ValueError(f"{op.name}: the arrays are on a {platform}, expected a CPU or a CUDA GPU")
            )
            continue
        try:
            sizes.append(_CHECKERS[platform].dry_run(op.function, signature))
        except (TypeError, ValueError) as error:
            errors.append(error)  # type: ignore[arg-type]
    if not sizes:
        raise errors[0]
    return max(sizes)


def _with_plain_options(op: Declaration, signature: tuple[Any, ...]) -> tuple[Any, ...]:
    convert: dict[str, Callable[[Any], Any]] = {"int": int, "bool": int, "float": float, "text": str}
    return tuple(
        value if argument.is_array else convert[argument.kind](value)
        for argument, value in zip(op.passed, signature, strict=True)
    )


def _custom_call(op: Declaration, signature: tuple[Any, ...], scratch_bytes: int) -> Callable[..., Any]:
    slots: list[tuple[int, int]] = []
    results: list[Any] = []
    aliases: dict[int, int] = {}
    texts = ""
    operand_count = 0
    values = iter(signature)
    written_count = sum(signature[position] is not None for position in op.written_positions)
    for argument in op.arguments:
        value = None if argument.kind == "scratch" else next(values)
        if argument.kind == "scratch" and scratch_bytes:
            slots.append((_Source.RESULT, written_count))
        elif value is None:
            slots.append((_Source.ABSENT, 0))
        elif argument.is_written:
            if value.given:
                aliases[operand_count] = len(results)
                slots.append((_Source.UPDATED, operand_count << 32 | len(results)))
            else:
                slots.append((_Source.RESULT, len(results)))
            results.append(jax.ShapeDtypeStruct(value.shape, value.dtype))
        elif argument.is_array:
            slots.append((_Source.OPERAND, operand_count))
        elif argument.kind == "text":
            if "\n" in value:
                raise ValueError(f"{op.name}: {argument.name} is {value!r}, expected one line in JAX")
            slots.append((_Source.TEXT, len(texts.encode())))
            texts += value + "\n"
        elif argument.kind == "float":
            slots.append((_Source.REAL, struct.unpack("q", struct.pack("d", value))[0]))
        else:
            slots.append((_Source.INTEGER, value))
        operand_count += _is_operand(value)
    if scratch_bytes:
        results.append(jax.ShapeDtypeStruct((scratch_bytes,), np.uint8))
    target = jax.ffi.ffi_call("kernrt", results, input_output_aliases=aliases, vmap_method="sequential")
    attributes = {"function": f"kernrt.{op.key}", "slots": np.array(slots, np.int64).ravel(), "texts": texts}
    return lambda *operands: _varying_with(operands, target(*operands, **attributes)[:written_count])


def _varying_with(operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Under shard_map, ffi_call types its results as equal on all shards, whatever its operands are."""

    def axes_of(array: Any) -> set[Any]:
        return set(jax.typeof(array).manual_axis_type.varying)

    axes = set().union(*map(axes_of, operands))
    return [
        jax.lax.pcast(result, tuple(missing), to="varying") if (missing := axes - axes_of(result)) else result
        for result in results
    ]


@lru_cache(maxsize=4096)
def _jitted(op: Declaration, signature: tuple[Any, ...], scratch_bytes: int) -> Any:
    run = _custom_call(op, signature, scratch_bytes)
    positions = [position for position, spec in enumerate(signature) if _is_operand(spec)]

    def run_batched(size: int, batched: Sequence[bool], *operands: Any) -> tuple[list[Any], list[bool]]:
        mapped = [position for position, is_batched in zip(positions, batched, strict=True) if is_batched]
        if not all(op.passed[position].rowwise for position in (*mapped, *op.written_positions)):
            results = jax.vmap(run, in_axes=tuple(0 if flag else None for flag in batched))(*operands)
            return results, [True] * len(results)
        args = [
            Fresh((size, *spec.shape), spec.dtype) if isinstance(spec, _Spec) else spec for spec in signature
        ]
        for position, operand in zip(positions, operands, strict=True):
            repeat = op.passed[position].rowwise and position not in mapped
            args[position] = jnp.broadcast_to(operand, (size, *operand.shape)) if repeat else operand
        results = [result for result in call(op, tuple(args)) if result is not None]
        return results, [True] * len(results)

    vmappable = jax.custom_batching.custom_vmap(run)
    vmappable.def_vmap(run_batched)
    return jax.jit(vmappable, inline=True)
