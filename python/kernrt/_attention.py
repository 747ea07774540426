"""Attention: decode, prefill and mixed batches over a paged or packed KV cache."""

import operator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from kernrt._library import native
from kernrt._op import OPS, Array, Fresh, Handle, call, dtype_name, is_array, shape_of

_PLAN_UPDATE = OPS["plan_update"]
_PLAN_RUN = OPS["plan_run"]
_ATTENTION = OPS["attention"]

_NO_PROMISE = -1
# Tokens times query heads. The library checks it too, but only once the workspace has been allocated.
_MAX_ROWS = 1 << 30


class _Identity(NamedTuple):
    """What makes a workspace a plan, in the order that the native calls take it."""

    config: str
    batch_size: int
    max_tokens: int
    max_qo_len: int
    max_kv_len: int


class Plan(Handle):
    """The schedule of one step, for every layer to run. `Attention.plan` makes it.

    It keeps nothing about the lengths on the host. In JAX it is a pytree with one leaf.
    """

    def run(
        self,
        q: Array,
        k: Array,
        v: Array,
        page_table: Array | None = None,
        *,
        page_indptr: Array | None = None,
        return_lse: bool = False,
        out: Array | None = None,
        lse: Array | None = None,
    ) -> Any:
        """Compute softmax(sm_scale * q @ k.T) @ v for each request.

        Args:
            q: `[tokens, num_qo_heads, head_dim]`. Rows beyond the last request are padding.
            k, v: `[pages, page_size, num_kv_heads, head_dim]`; without a page table,
                `[keys, num_kv_heads, head_dim]` in request order. The layout "HND" puts the head axis
                before the one of tokens. The last axis of `v`, and of the result, is `head_dim_v`.
            page_table: `[batch, max_pages]`, or `[entries]` with `page_indptr`.
            page_indptr: `[batch + 1]`, where each request's entries begin.
            return_lse: also return the natural log-sum-exp of the scores, fp32 `[tokens, num_qo_heads]`.
            out, lse: arrays to write into. Passing `lse` implies `return_lse`.

        Returns:
            `out`, or `(out, lse)`. A row that sees no key, or is padding, gives zeros and -inf.
        """
        if lse is None and return_lse:
            lse = Fresh(shape_of(q)[:-1], "float32")
        out, lse = call(
            _PLAN_RUN, q, k, v, page_table, page_indptr, _output_for(q, v) if out is None else out, lse,
            self._workspace, *self._identity,
        )  # fmt: skip
        return out if lse is None else (out, lse)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """The static configuration of an attention layer. Immutable and hashable.

    Args:
        num_qo_heads: query heads on this shard, a multiple of `num_kv_heads`.
        num_kv_heads: key and value heads on this shard.
        head_dim: of `q` and `k`: 64, 128 or 256, or 192 with a `head_dim_v` of 128.
        dtype: float16 or bfloat16, and on the CPU float32; a name, or any framework's dtype.
        head_dim_v: of `v` and the output; by default `head_dim`.
        causal: a query sees the keys up to its own. The last query is aligned with the last key.
        sm_scale: multiplies the scores; by default `head_dim ** -0.5`.
        layout: "NHD" or "HND", the order of the token and head axes of `k` and `v`.
    """

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: Any
    head_dim_v: int | None = None
    causal: bool = False
    sm_scale: float | None = None
    layout: str = "NHD"
    # Overrides of the kernels' own choices, for tests and sweeps.
    _tuning: tuple[tuple[str, int], ...] = field(default=(), repr=False)
    _config: str = field(init=False, repr=False, compare=False)
    _workspace_terms: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name("Attention", "dtype", self.dtype))
        if self.layout not in ("NHD", "HND"):
            raise ValueError(f"Attention: layout is {self.layout!r}, expected 'NHD' or 'HND'")
        if is_array(self.causal) or self.causal not in (False, True):
            raise TypeError(f"Attention: causal is {self.causal!r}, expected a bool")
        if self.head_dim_v is not None and self._integer("head_dim_v") == self._integer("head_dim"):
            object.__setattr__(self, "head_dim_v", None)  # so that equal configurations share plans
        names = ["num_qo_heads", "num_kv_heads", "head_dim"] + ["head_dim_v"] * (self.head_dim_v is not None)
        sizes = {name: self._integer(name) for name in names}
        if sizes.get("head_dim_v") == 0:  # the native default
            raise ValueError("Attention: head_dim_v is 0, expected a positive size or None")
        for name, size in sizes.items():
            object.__setattr__(self, name, size)
        options = {
            **sizes,
            "dtype": self.dtype,
            "causal": int(self.causal),
            "sm_scale": _scale("Attention", self.sm_scale),
            "layout": self.layout,
            **{f"_{name}": value for name, value in self._tuning},
        }
        config = ",".join(f"{name}={value}" for name, value in options.items())
        terms = native.call_for_text("kernrt.attention_workspace_terms", config)
        object.__setattr__(self, "_config", config)
        object.__setattr__(self, "_workspace_terms", tuple(map(int, terms.split())))

    def _integer(self, name: str) -> int:
        try:
            return operator.index(getattr(self, name))
        except TypeError:
            raise TypeError(f"Attention: {name} is {getattr(self, name)!r}, expected an integer") from None

    def plan(
        self,
        kv_lens: Array,
        *,
        qo_indptr: Array | None = None,
        max_tokens: int | None = None,
        max_qo_len: int | None = None,
        max_kv_len: int | None = None,
        out: Plan | None = None,
    ) -> Plan:
        """Schedule one step. This is a kernel: it reads the lengths where they lie, and can be captured.

        Args:
            kv_lens: `[batch]`, each request's number of keys, the new tokens included.
            qo_indptr: `[batch + 1]`, where each request's rows of `q` begin. Without it, each has one.
            max_tokens: the most rows that `q` will have. Needed with `qo_indptr`.
            max_qo_len, max_kv_len: optional promises about any one request, which can save launches.
            out: a plan of this configuration to overwrite, for its batch size or a smaller one. Its bounds
                stay in force.
        """
        max_tokens = _bound("max_tokens", max_tokens)
        max_qo_len = _bound("max_qo_len", max_qo_len)
        max_kv_len = _bound("max_kv_len", max_kv_len)
        if out is None:
            identity, workspace = self._new(
                kv_lens, qo_indptr is not None, max_tokens, max_qo_len, max_kv_len
            )
        else:
            self._check_reuse(out, max_tokens=max_tokens, max_qo_len=max_qo_len, max_kv_len=max_kv_len)
            identity, workspace = out._identity, out._workspace
        (planned,) = call(_PLAN_UPDATE, kv_lens, qo_indptr, workspace, *identity)
        return out if out is not None and planned is workspace else Plan(planned, identity)

    def _new(
        self,
        kv_lens: Array,
        ragged: bool,
        max_tokens: int | None,
        max_qo_len: int | None,
        max_kv_len: int | None,
    ) -> tuple[_Identity, Fresh]:
        shape = getattr(kv_lens, "shape", None)
        batch_size = shape[0] if shape else 0
        if max_tokens is None:
            if ragged:
                raise ValueError("plan: max_tokens is missing, expected the most rows of q with qo_indptr")
            max_tokens = batch_size
        elif max_tokens > (most := _MAX_ROWS // self.num_qo_heads):
            raise ValueError(f"plan: max_tokens is {max_tokens}, expected 0 to {most}")
        if max_qo_len is None:
            max_qo_len = _NO_PROMISE if ragged else 1
        max_kv_len = _NO_PROMISE if max_kv_len is None else max_kv_len
        fixed, per_request, per_token = self._workspace_terms
        size = fixed + per_request * batch_size + per_token * max_tokens
        return _Identity(self._config, batch_size, max_tokens, max_qo_len, max_kv_len), Fresh(
            (size,), "uint8"
        )

    def _check_reuse(self, out: Plan, **bounds: int | None) -> None:
        if not isinstance(out, Plan):
            raise TypeError(f"plan: out has type {type(out).__name__}, expected a Plan")
        if out._identity.config != self._config:
            raise ValueError(f"plan: out was made for {out._identity.config}, expected {self._config}")
        for name, bound in bounds.items():
            held = getattr(out._identity, name)
            if bound is not None and held != _NO_PROMISE and bound > held:
                raise ValueError(
                    f"plan: {name} is {bound}, expected at most the {held} that out was made for"
                )


def _bound(name: str, bound: Any) -> Any:
    if bound is None:
        return None
    if not isinstance(bound, int):
        if is_array(bound) or not hasattr(bound, "__index__"):
            raise TypeError(f"plan: {name} has type {type(bound).__name__}, expected an integer on the host")
        # NumPy's integers overflow. A tracer's symbolic ones have no dtype, and stay as they are.
        if hasattr(bound, "dtype"):
            bound = operator.index(bound)
    if bound < 0:
        raise ValueError(f"plan: {name} is {bound}, expected 0 or more")
    return bound


def _output_for(q: Array, v: Array) -> Fresh:
    return Fresh(shape_of(q)[:-1] + shape_of(v)[-1:], getattr(q, "dtype", None))


def _scale(op: str, sm_scale: float | None) -> float:
    """The native calls take 0 for the default."""
    if sm_scale is None:
        return 0.0
    if not isinstance(sm_scale, (float, Real)):
        raise TypeError(f"{op}: sm_scale has type {type(sm_scale).__name__}, expected a number")
    if sm_scale == 0:
        raise ValueError(f"{op}: sm_scale is 0, expected a positive number")
    return float(sm_scale)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    sm_scale: float | None = None,
    layout: str = "NHD",
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
) -> Any:
    """Attention for one request, with no plan to make.

    `q` is `[tokens, num_qo_heads, head_dim]`; `k` and `v` are `[keys, num_kv_heads, head_dim]`, or for "HND"
    `[num_kv_heads, keys, head_dim]`. The options and results are those of `Attention` and `Plan.run`.
    """
    if lse is None and return_lse:
        lse = Fresh(shape_of(q)[:-1], "float32")
    scale = _scale("attention", sm_scale)
    out, lse = call(
        _ATTENTION, q, k, v, _output_for(q, v) if out is None else out, lse, causal, scale, layout
    )
    return out if lse is None else (out, lse)
