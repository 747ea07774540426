"""JAX arrays, through one XLA custom call. An array that an op updates is an operand aliased to a result."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernrt._declarations import Declaration, Fresh, Handle
from kernrt._library import LIBRARY, native
from kernrt.adapters._dtypes import dlpack_dtype
from kernrt.adapters._jax_chain import record, trace_and_replay
from kernrt.adapters._versions import require
from kernrt.adapters._xla_call import Call, Spec, Step, is_operand, run_steps, varying_axes, varying_over

require("JAX", jax.__version__, oldest=(0, 10))

jax.ffi.register_ffi_target("kernrt", jax.ffi.pycapsule(LIBRARY.kernrt_xla_cpu), platform="cpu")
jax.ffi.register_ffi_target("kernrt", jax.ffi.pycapsule(LIBRARY.kernrt_xla_cuda), platform="CUDA")

for _handle_type in Handle.__subclasses__():
    jax.tree_util.register_pytree_node(
        _handle_type,
        lambda handle: ((handle._workspace,), handle._identity),
        lambda identity, leaves, make=_handle_type: make(leaves[0], identity),
    )


def _checker(gpu: int) -> native.Framework:
    return native.Framework(
        array_name="a JAX array",
        array_type=Spec,
        fresh_type=Fresh,
        describe=lambda spec: (0, spec.shape, None, dlpack_dtype(spec.dtype), gpu, True),
        allocate=lambda *_: None,
        current_stream=None,
    )


_CHECKERS = {"cpu": _checker(-1), "gpu": _checker(0)}


def call(op: Declaration, args: tuple[Any, ...]) -> list[Any]:
    signature = tuple(_without_values(op, position, arg) for position, arg in enumerate(args))
    _refuse_repeated_outputs(op, args)
    operands = [arg for arg, spec in zip(args, signature, strict=True) if is_operand(spec)]
    scratch_bytes = _check(op, signature, operands)
    checked = Call(op, _with_plain_options(op, signature), scratch_bytes)
    results = _jitted(checked)(*operands)
    record(checked, operands, results)
    written = dict(zip(checked.result_positions, results, strict=True))
    return [written.get(position) for position in op.written_positions]


def run_chained(function: Callable[[], Any]) -> Any:
    return trace_and_replay(function, _jitted)


def _without_values(op: Declaration, position: int, arg: Any) -> Any:
    if isinstance(arg, Fresh):
        return Spec(arg.shape, np.dtype(arg.dtype), given=False)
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
    return Spec(arg.shape, jax.dtypes.canonicalize_dtype(arg.dtype, allow_extended_dtype=True), given=True)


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


def _run_alone(checked: Call, *operands: Any) -> list[Any]:
    numbers = range(len(operands) + len(checked.result_positions))
    step = Step(checked, numbers[: len(operands)], numbers[len(operands) :])
    results = run_steps([step], dict(enumerate(operands)), step.results)
    axes = set().union(*(varying_axes(jax.typeof(operand)) for operand in operands))
    return [varying_over(axes, result) for result in results.values()]


@lru_cache(maxsize=4096)
def _jitted(checked: Call) -> Any:
    op, signature, positions = checked.op, checked.signature, checked.operand_positions

    def run(*operands: Any) -> list[Any]:
        return _run_alone(checked, *operands)

    def run_batched(size: int, batched: Sequence[bool], *operands: Any) -> tuple[list[Any], list[bool]]:
        mapped = [position for position, is_batched in zip(positions, batched, strict=True) if is_batched]
        if not all(op.passed[position].rowwise for position in (*mapped, *op.written_positions)):
            results = jax.vmap(run, in_axes=tuple(0 if flag else None for flag in batched))(*operands)
            return results, [True] * len(results)
        args = [
            Fresh((size, *spec.shape), spec.dtype) if isinstance(spec, Spec) else spec for spec in signature
        ]
        for position, operand in zip(positions, operands, strict=True):
            repeat = op.passed[position].rowwise and position not in mapped
            args[position] = jnp.broadcast_to(operand, (size, *operand.shape)) if repeat else operand
        results = [result for result in call(op, tuple(args)) if result is not None]
        return results, [True] * len(results)

    vmappable = jax.custom_batching.custom_vmap(run)
    vmappable.def_vmap(run_batched)
    return jax.jit(vmappable, inline=True)
