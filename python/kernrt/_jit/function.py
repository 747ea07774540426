"""The Python function of a user's op. Dynamo traces all that a call runs here."""

import inspect
from collections.abc import Callable
from typing import Any

from kernrt._declarations import Argument, Declaration, Fresh
from kernrt._op import call

_FORMS = "an array to be like, or (shape, dtype)"


def function_for(op: Declaration, outputs: Callable[..., Any] | None) -> Callable[..., Any]:
    """Made from source, so that Python binds the arguments, and Dynamo counts each op's compiles apart."""
    signature = _signature(op)
    parameters = [each.replace(default=each.empty) for each in signature.parameters.values()]
    source = (
        "def _bind(_run):\n"
        f"    def {op.name}{inspect.Signature(parameters)}:\n"
        f"        return _run([{', '.join(argument.name for argument in op.passed)}])\n"
        f"    return {op.name}\n"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, f"<kernrt op {op.name}>", "exec"), globals(), scope)
    function: Callable[..., Any] = scope["_bind"](_runner(op, outputs))
    defaults = [each for each in signature.parameters.values() if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in defaults if each.kind != each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in defaults if each.kind == each.KEYWORD_ONLY}
    function.__qualname__ = op.name
    function.__doc__ = _docstring(op)
    return function


def _signature(op: Declaration) -> inspect.Signature:
    parameters: list[inspect.Parameter] = []
    by_keyword = after_default = False
    for argument in sorted(op.passed, key=lambda argument: argument.kind == "output"):
        default = _default_of(argument)
        is_required = default is inspect.Parameter.empty
        by_keyword |= argument.kind == "output" or (is_required and after_default)
        after_default |= not is_required
        kind = inspect.Parameter.KEYWORD_ONLY if by_keyword else inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(argument.name, kind, default=default))
    return inspect.Signature(parameters)


def _default_of(argument: Argument) -> Any:
    if not argument.is_array:
        return float(argument.default) if argument.kind == "float" else argument.default
    return None if argument.optional or argument.kind == "output" else inspect.Parameter.empty


def _docstring(op: Declaration) -> str:
    arguments = "".join(f"    {argument.name}: {argument.doc}\n" for argument in op.passed)
    written = ", ".join(op.passed[position].name for position in op.written_positions)
    return f"{op.doc}\n\nArgs:\n{arguments}\nReturns:\n    {written}\n".lstrip()


def _runner(op: Declaration, outputs: Any) -> Callable[[list[Any]], Any]:
    output_positions = tuple(at for at, argument in enumerate(op.passed) if argument.kind == "output")
    named_positions = _positions_named_by(outputs, op, has_outputs=bool(output_positions))

    def run(args: list[Any]) -> Any:
        missing = [position for position in output_positions if args[position] is None]
        if missing:
            for position in named_positions:
                _check_has_shape(op, op.passed[position], args[position])
            described = outputs(**{op.passed[position].name: args[position] for position in named_positions})
            by_name = _by_name(op, output_positions, described)
            for position in missing:
                args[position] = _fresh(op, op.passed[position], by_name.get(op.passed[position].name))
        written = call(op, *args)
        return written[0] if len(written) == 1 else tuple(written)

    return run


def _positions_named_by(outputs: Any, op: Declaration, has_outputs: bool) -> tuple[int, ...]:
    if outputs is None and not has_outputs:
        return ()
    if not has_outputs:
        raise TypeError(f"{op.name}: it declares no output, so outputs must be None")
    if not callable(outputs):
        raise TypeError(f"{op.name}: outputs is {outputs!r}, expected a function that gives {_FORMS}")
    known = {argument.name: at for at, argument in enumerate(op.passed) if argument.kind != "output"}
    positions = []
    for parameter in inspect.signature(outputs).parameters.values():
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if by_name and parameter.name in known:
            positions.append(known[parameter.name])
        elif parameter.default is parameter.empty:
            raise TypeError(
                f"{op.name}: outputs takes {parameter}, expected names from among {', '.join(known)}"
            )
    return tuple(positions)


def _check_has_shape(op: Declaration, argument: Argument, value: Any) -> None:
    """Or the user's function would fail first, and name no argument."""
    if argument.is_array and not hasattr(value, "shape") and not (value is None and argument.optional):
        raise TypeError(f"{op.name}: {argument.name} has type {type(value).__name__}, expected an array")


def _by_name(op: Declaration, output_positions: tuple[int, ...], described: Any) -> dict[str, Any]:
    names = [op.passed[position].name for position in output_positions]
    if not isinstance(described, dict):
        if len(names) > 1:
            raise TypeError(f"{op.name}: outputs must return a dict with the keys {', '.join(names)}")
        return {names[0]: described}
    for name in described:
        if name not in names:
            raise ValueError(f"{op.name}: outputs describes {name!r}, expected only {', '.join(names)}")
    return described


def _fresh(op: Declaration, argument: Argument, described: Any) -> Fresh | None:
    if described is None and argument.optional:
        return None
    if isinstance(described, tuple) and len(described) == 2 and isinstance(described[0], (tuple, list)):
        for size in described[0]:
            if size < 0:
                raise ValueError(
                    f"{op.name}: outputs gives {argument.name} the size {size}, expected 0 or more"
                )
        return Fresh(tuple(described[0]), described[1])
    if hasattr(described, "shape") and hasattr(described, "dtype"):
        return Fresh(tuple(described.shape), described.dtype)
    raise TypeError(f"{op.name}: outputs gives {described!r} for {argument.name}, expected {_FORMS}")
