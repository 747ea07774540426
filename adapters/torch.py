"""PyTorch tensors: a direct call when eager, and a registered op when traced."""

from functools import partial
from typing import Any

import torch

from kernrt._declarations import Declaration, Fresh, watch_ops
from kernrt._library import native
from kernrt.adapters._versions import require

require("PyTorch", torch.__version__, oldest=(2, 11))

_SCHEMA_TYPES = {"int": "SymInt", "float": "float", "bool": "bool", "text": "str"}
# Other subclasses, such as fake tensors, may have no memory of their own.
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Bound once: finding them through their modules is a measurable part of a call.
_is_grad_enabled = torch.is_grad_enabled
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_increment_version = torch._C._increment_version
# Tracers such as make_fx see only what goes through the dispatcher.
_dispatch_modes = torch._C._len_torch_dispatch_stack


def _allocate(shape: tuple[int, ...], dtype: Any, beside: Any) -> Any:
    size = shape[0] if len(shape) == 1 else shape  # which PyTorch parses faster
    return beside.new_empty(size, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)


_FRAMEWORK = native.Framework(
    array_name="a PyTorch tensor",
    array_type=torch.Tensor,
    fresh_type=Fresh,
    describe=None,
    allocate=_allocate,
    current_stream=None,
)


def call(op: Declaration, args: tuple[Any, ...]) -> list[Any]:
    if _is_grad_enabled():
        for position in op.array_positions:
            if getattr(args[position], "requires_grad", False):
                raise ValueError(
                    f"{op.name}: {op.passed[position].name} requires a gradient, and kernrt computes none. "
                    "Call it under torch.no_grad() or torch.inference_mode()"
                )
    if _is_dynamo_compiling() or type(args[0]) not in _PLAIN_TYPES or _dispatch_modes():
        allocated = [
            _allocate(arg.shape, arg.dtype, args[0]) if isinstance(arg, Fresh) else arg for arg in args
        ]
        getattr(torch.ops.kernrt, op.key)(*allocated)
        return [allocated[position] for position in op.written_positions]
    return _run(op, args)


def _run(op: Declaration, args: tuple[Any, ...]) -> list[Any]:
    written = _FRAMEWORK.call(op.function, args)
    # Lets autograd notice that a tensor which it saved has changed.
    _increment_version([each for each in written if each is not None] if op.may_skip_outputs else written)
    return written


def _run_registered(op: Declaration, *args: Any) -> None:
    _run(op, args)


def _schema(op: Declaration) -> str:
    parameters = []
    for position, argument in enumerate(op.passed):
        tensor = "Tensor" + f"(a{position}!)" * argument.is_written + "?" * argument.optional
        parameters.append(f"{_SCHEMA_TYPES.get(argument.kind, tensor)} {argument.name}")
    return f"{op.key}({', '.join(parameters)}) -> ()"


def _register(op: Declaration) -> None:
    _LIBRARY.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(op.key, partial(_run_registered, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernrt::{op.key}", lambda *_: None, lib=_LIBRARY)


_LIBRARY = torch.library.Library("kernrt", "DEF")
watch_ops(_register)
