"""Traces a function, and runs it again with each unbroken series of kernrt's calls as one custom call."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import jax

from kernrt.adapters._xla_call import Call, Step, run_steps, varying_axes, varying_over

# Gives the function that makes a call by itself.
LoneForm: TypeAlias = Callable[[Call], Callable[..., Any]]


class _Recording(NamedTuple):
    trace: Any
    calls: list[Call]
    arrays: list[tuple[Sequence[Any], Sequence[Any]]]  # each call's operands and results


_RECORDING: ContextVar[_Recording | None] = ContextVar("recording", default=None)


class _Node(NamedTuple):
    """A call of kernrt's, or an equation of JAX's, on a jaxpr's variables and literals."""

    work: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def _current_recording() -> _Recording | None:
    """An inner jit, scan or vmap has a trace of its own, whose arrays must not leave it."""
    recording = _RECORDING.get()
    return recording if recording and recording.trace == jax.extend.core.get_opaque_trace_state() else None


def record(call: Call, operands: Sequence[Any], results: Sequence[Any]) -> None:
    if recording := _current_recording():
        recording.calls.append(call)
        recording.arrays.append((operands, results))


def trace_and_replay(function: Callable[[], Any], lone_form: LoneForm) -> Any:
    import jax.extend  # here, since it would add 30 ms to every JAX program's first op

    if _current_recording():
        return function()
    calls: list[Call] = []

    # Returning the calls' arrays tells which variables they are, whatever equations JAX makes of a call.
    def recorded() -> Any:
        recording = _Recording(jax.extend.core.get_opaque_trace_state(), calls, [])
        token = _RECORDING.set(recording)
        try:
            return function(), recording.arrays
        finally:
            _RECORDING.reset(token)

    traced, shapes = jax.make_jaxpr(recorded, return_shape=True)()
    own_shapes, call_shapes = shapes
    structure, jaxpr = jax.tree.structure(own_shapes), traced.jaxpr
    outputs = jaxpr.outvars[: structure.num_leaves]
    call_variables = jax.tree.structure(call_shapes).unflatten(jaxpr.outvars[structure.num_leaves :])
    own_nodes = [_Node(call, *variables) for call, variables in zip(calls, call_variables, strict=True)]
    nodes = _needed(_in_order(jaxpr.eqns, own_nodes), outputs)
    replay = _Replay(dict(zip(jaxpr.constvars, traced.consts, strict=True)), lone_form)
    return structure.unflatten(replay.run(nodes, outputs))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, jax.extend.core.Var)]


def _in_order(equations: Sequence[Any], own_nodes: Sequence[_Node]) -> list[_Node]:
    makers = {variable: node for node in own_nodes for variable in node.outputs}
    nodes = []
    for equation in equations:
        maker = next((makers[variable] for variable in equation.outvars if variable in makers), None)
        if maker is None:
            nodes.append(_Node(equation, equation.invars, equation.outvars))
        elif maker.outputs[0] in equation.outvars:
            nodes.append(maker)
    return nodes


def _needed(nodes: Sequence[_Node], outputs: Sequence[Any]) -> list[_Node]:
    """XLA cannot drop an unused call from within a chain."""
    live, kept = set(_variables(outputs)), []
    for node in reversed(nodes):
        if live.intersection(node.outputs) or getattr(node.work, "effects", None):
            live.update(_variables(node.inputs))
            kept.append(node)
    return kept[::-1]


def _only_reshapes(equation: Any) -> bool:
    if equation.primitive not in (jax.lax.reshape_p, jax.lax.squeeze_p, jax.lax.broadcast_in_dim_p):
        return False
    source, result = equation.invars[0], equation.outvars[0].aval
    transposes = equation.primitive is jax.lax.reshape_p and equation.params["dimensions"] is not None
    is_variable = isinstance(source, jax.extend.core.Var)
    return (
        is_variable and source.aval.size == result.size and not transposes and not any(result.sharding.spec)
    )


def _merged(
    steps: Sequence[Step],
    given: Sequence[int],
    wanted: Sequence[tuple[int, Any]],
    lone_form: LoneForm,
) -> Any:
    """A function from the `given` values to the `wanted` ones, each of its type."""

    def run(*operands: Any) -> list[Any]:
        results = run_steps(steps, dict(zip(given, operands, strict=True)), {number for number, _ in wanted})
        return [
            varying_over(varying_axes(kind), results[number].reshape(kind.shape)) for number, kind in wanted
        ]

    # Only the ops themselves know how to batch.
    def run_apart(size: int, batched: Sequence[bool], *operands: Any) -> tuple[list[Any], list[bool]]:
        arrays, is_batched = dict(zip(given, operands, strict=True)), dict(zip(given, batched, strict=True))

        def shaped(number: int, shape: tuple[int, ...]) -> Any:
            return arrays[number].reshape((size, *shape) if is_batched[number] else shape)

        for step in steps:
            axes = [0 if is_batched[number] else None for number in step.operands]
            alone = lone_form(step.call)
            function = jax.vmap(alone, tuple(axes)) if 0 in axes else alone
            inputs = (shaped(number, step.call.signature[at].shape) for at, number in step.reads().items())
            arrays.update(zip(step.results, function(*inputs), strict=True))
            is_batched.update(dict.fromkeys(step.results, 0 in axes))
        results = [shaped(number, kind.shape) for number, kind in wanted]
        return results, [is_batched[number] for number, _ in wanted]

    merged = jax.custom_batching.custom_vmap(run)
    merged.def_vmap(run_apart)
    return merged


class _Replay:
    """Holds kernrt's calls back until something else needs one of their results."""

    def __init__(self, arrays: dict[Any, Any], lone_form: LoneForm) -> None:
        self._arrays, self._lone_form = arrays, lone_form
        # What each reshaped variable came from. XLA would copy an updated operand that is also another.
        self._origins: dict[Any, Any] = {}
        self._fresh_numbers = count()
        self._steps: list[Step] = []
        self._given: dict[int, Any] = {}
        # The numbers of the variables that those steps take, and of those that they make.
        self._taken: dict[Any, int] = {}
        self._pending: dict[Any, int] = {}

    def run(self, nodes: Sequence[_Node], outputs: Sequence[Any]) -> list[Any]:
        readers = [*(node.inputs for node in nodes), outputs]
        last_reads = {variable: at for at, atoms in enumerate(readers) for variable in _variables(atoms)}
        for at, node in enumerate(nodes):
            if isinstance(node.work, Call):
                self._hold_back(node)
            elif _only_reshapes(node.work):
                self._reshape(node.work)
            else:
                if any(variable in self._pending for variable in _variables(node.inputs)):
                    self._make_call(last_reads, at)
                self._bind(node.work)
        self._make_call(last_reads, len(nodes))
        return [jax.numpy.asarray(self._read(atom)) for atom in outputs]

    def _read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, jax.extend.core.Literal) else self._arrays[atom]

    def _number_of(self, atom: Any) -> int:
        if isinstance(atom, jax.extend.core.Literal):
            number = next(self._fresh_numbers)
        elif atom in self._pending:
            return self._pending[atom]
        else:
            atom = self._origins.get(atom, atom)
            number = self._taken.setdefault(atom, next(self._fresh_numbers))
        self._given[number] = self._read(atom)
        return number

    def _hold_back(self, node: _Node) -> None:
        operands = [self._number_of(atom) for atom in node.inputs]
        results = [next(self._fresh_numbers) for _ in node.outputs]
        self._pending.update(zip(node.outputs, results, strict=True))
        self._steps.append(Step(node.work, operands, results))

    def _reshape(self, equation: Any) -> None:
        source, result = equation.invars[0], equation.outvars[0]
        if source in self._pending:
            self._pending[result] = self._pending[source]
        else:
            self._origins[result] = self._origins.get(source, source)
            self._bind(equation)

    def _make_call(self, last_reads: dict[Any, int], now: int) -> None:
        if not self._steps:
            return
        wanted = {name: number for name, number in self._pending.items() if last_reads.get(name, -1) >= now}
        types = [(number, variable.aval) for variable, number in wanted.items()]
        merged = _merged(self._steps, list(self._given), types, self._lone_form)
        self._arrays.update(zip(wanted, merged(*self._given.values()), strict=True))
        origins = {number: variable for variable, number in wanted.items()}
        self._origins.update({variable: origins[number] for variable, number in wanted.items()})
        self._steps, self._given, self._taken, self._pending = [], {}, {}, {}

    def _bind(self, equation: Any) -> None:
        sources, primitive = jax.extend.source_info_util, equation.primitive
        names = sources.current_name_stack() + equation.source_info.name_stack
        with sources.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
            made = primitive.bind(
                *map(self._read, equation.invars), **primitive.get_bind_params(equation.params)
            )
        self._arrays.update(
            zip(equation.outvars, made if primitive.multiple_results else [made], strict=True)
        )
