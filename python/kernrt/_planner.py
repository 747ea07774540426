"""What `Attention` and `MLA` share: checking their options, and planning a step."""

import operator
from numbers import Real
from typing import Any, TypeVar

from kernrt._library import native
from kernrt._op import OPS, Array, Fresh, Handle, call, host_bound, host_integer, is_array, shape_of
from kernrt._plan import NO_BOUND

_PLAN_UPDATE = OPS["plan_update"]

# The library checks these too, but only once the workspace has been allocated.
_MAX_ROWS = 1 << 30  # tokens times query heads
_MAX_PREFIX_LEVELS = 64
# The capacity for prefixes and blocks, of a plan that has neither.
_PLAIN = (0,) * 6

_Plan = TypeVar("_Plan", bound=Handle)


class Planner:
    """The base of a frozen dataclass of options."""

    _config: str
    _out_dtype: str | None
    _workspace_terms: tuple[int, ...]
    # The key of the op that runs its variant.
    _variant_op: str | None = None

    def _configure(self, kind: str, config: str, out_dtype: str | None = None) -> None:
        terms = native.call_for_text(f"kernrt.{kind}_workspace_terms", config)
        object.__setattr__(self, "_config", config)
        object.__setattr__(self, "_out_dtype", out_dtype)
        object.__setattr__(self, "_workspace_terms", tuple(map(int, terms.split())))

    def _plan(
        self,
        plan_type: type[_Plan],
        heads: int,
        kv_lens: Array,
        qo_indptr: Array | None,
        max_tokens: int | None,
        max_qo_len: int | None,
        max_kv_len: int | None,
        out: _Plan | None,
        prefix_indptr: Array | None = None,
        prefix_lens: Array | None = None,
        block: tuple[int, int] | None = None,
        block_indptr: Array | None = None,
        block_indices: Array | None = None,
    ) -> _Plan:
        if max_tokens is not None:
            max_tokens = host_bound("plan", "max_tokens", max_tokens)
        if max_qo_len is not None:
            max_qo_len = host_bound("plan", "max_qo_len", max_qo_len)
        if max_kv_len is not None:
            max_kv_len = host_bound("plan", "max_kv_len", max_kv_len)
        if out is None:
            capacity = _request_capacity(
                heads, kv_lens, qo_indptr is not None, max_tokens, max_qo_len, max_kv_len
            )
            fixed, per_request, per_token = self._workspace_terms
            size = fixed + per_request * capacity[0] + per_token * capacity[1]
            if prefix_lens is None and block is None and block_indptr is None and block_indices is None:
                capacity += _PLAIN
            else:
                levels, groups = _prefix_capacity(prefix_lens)
                queries, keys, block_rows, blocks = _block_capacity(block, block_indptr, block_indices)
                capacity += (levels, groups, queries, keys, block_rows, blocks)
                # As Layout::bytes has it, in arithmetic that a tracer can follow.
                size = (levels + 1) * (size + per_request * (groups + block_rows)) + 4 * blocks
            identity = self._config, self._out_dtype, capacity, self._variant_op
            workspace = Fresh((size,), "uint8")
        else:
            _check_reuse(self, plan_type, out, max_tokens, max_qo_len, max_kv_len, block)
            identity, workspace = out._identity, out._workspace
            capacity = identity[2]
        (planned,) = call(
            _PLAN_UPDATE, kv_lens, qo_indptr, workspace, self._config, *capacity,
            prefix_indptr, prefix_lens, block_indptr, block_indices,
        )  # fmt: skip
        return out if out is not None and planned is workspace else plan_type(planned, identity)


def _request_capacity(
    heads: int,
    kv_lens: Array,
    ragged: bool,
    max_tokens: int | None,
    max_qo_len: int | None,
    max_kv_len: int | None,
) -> tuple[int, ...]:
    shape = getattr(kv_lens, "shape", None)
    batch_size = shape[0] if shape else 0
    if max_tokens is None:
        if ragged:
            raise ValueError("plan: max_tokens is missing, expected the most rows of q with qo_indptr")
        max_tokens = batch_size
    elif max_tokens > (most := _MAX_ROWS // heads):
        raise ValueError(f"plan: max_tokens is {max_tokens}, expected 0 to {most}")
    if max_qo_len is None:
        max_qo_len = NO_BOUND if ragged else 1
    return batch_size, max_tokens, max_qo_len, NO_BOUND if max_kv_len is None else max_kv_len


def _check_reuse(
    planner: Planner,
    plan_type: type[Handle],
    out: Handle,
    max_tokens: int | None,
    max_qo_len: int | None,
    max_kv_len: int | None,
    block: Any,
) -> None:
    if not isinstance(out, plan_type):
        raise TypeError(f"plan: out has type {type(out).__name__}, expected a kernrt.{plan_type.__name__}")
    config, _, (_, tokens, qo_len, kv_len, _, _, block_queries, block_keys, _, _), variant_op = out._identity
    if variant_op != planner._variant_op:
        raise ValueError("plan: out was made for another variant or shape, expected a plan of this Attention")
    if config != planner._config:
        raise ValueError(f"plan: out was made for {config}, expected {planner._config}")
    for name, bound, held in (
        ("max_tokens", max_tokens, tokens),
        ("max_qo_len", max_qo_len, qo_len),
        ("max_kv_len", max_kv_len, kv_len),
    ):
        if bound is not None and held != NO_BOUND and bound > held:
            raise ValueError(f"plan: {name} is {bound}, expected at most the {held} that out was made for")
    if block is not None and _block_shape("plan", block) != (block_queries, block_keys):
        held = (block_queries, block_keys) if block_keys else None
        raise ValueError(f"plan: block is {block}, expected the {held} that out was made for")


def _prefix_capacity(prefix_lens: Array | None) -> tuple[int, int]:
    if prefix_lens is None:
        return 0, 0
    shape = shape_of(prefix_lens) or (0,)
    levels = shape[0] if len(shape) == 2 else 1
    if not 1 <= levels <= _MAX_PREFIX_LEVELS:
        raise ValueError(f"plan: prefix_lens has {levels} levels, expected 1 to {_MAX_PREFIX_LEVELS}")
    return levels, shape[-1]


def _block_capacity(block: Any, indptr: Array | None, indices: Array | None) -> tuple[int, int, int, int]:
    ends, blocks = (shape_of(indptr) or (0,))[0], (shape_of(indices) or (0,))[0]
    return (*pattern_block("plan", block, indptr, indices), ends - 1 if ends > 0 else 0, blocks)


def pattern_block(op: str, block: Any, indptr: Array | None, indices: Array | None) -> tuple[int, int]:
    """The native calls take (0, 0) for no pattern."""
    return (0, 0) if block is None and indptr is None and indices is None else _block_shape(op, block)


def _block_shape(op: str, block: Any) -> tuple[int, int]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(
            f"{op}: block is {block!r}, expected the queries and the keys in a block of the pattern"
        )
    queries, keys = host_integer(op, "block[0]", block[0]), host_integer(op, "block[1]", block[1])
    if queries < 1 or keys < 1:
        raise ValueError(f"{op}: block is {block!r}, expected two positive sizes")
    return queries, keys


def integer(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} is {value!r}, expected an integer") from None


def flag(op: str, name: str, value: Any) -> int:
    if is_array(value) or value not in (False, True):
        raise TypeError(f"{op}: {name} is {value!r}, expected a bool")
    return int(value)


def number(op: str, name: str, value: Any) -> float:
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{op}: {name} has type {type(value).__name__}, expected a number")
    return float(value)


def positive(op: str, name: str, value: float | None) -> float:
    """The native calls take 0 for None."""
    if value is None:
        return 0.0
    if number(op, name, value) == 0:
        raise ValueError(f"{op}: {name} is 0, expected a positive number")
    return float(value)
