"""Attention: decode, prefill and mixed batches over a paged or packed KV cache."""

from dataclasses import dataclass, field
from typing import Any

from kernrt._declarations import DECLARATIONS
from kernrt._op import OPS, Array, Fresh, call, dtype_name, host_bound, is_array, shape_of
from kernrt._plan import NO_BOUND, Plan, all_scales, output_for
from kernrt._planner import Planner, flag, integer, number, pattern_block, positive
from kernrt._variants.definition import AttentionVariant
from kernrt._variants.ops import compile_variant, variant_traits
from kernrt._variants.shape import CompiledShape

_ATTENTION = OPS["attention"]
_DEFAULTS = {option.name: option.default for option in DECLARATIONS["attention_config"].arguments}


@dataclass(frozen=True, kw_only=True)
class Attention(Planner):
    """The static configuration of an attention layer. Immutable and hashable.

    Each argument is also an attribute, with dtypes as names. `head_dim_v`, `kv_dtype` and `out_dtype` are
    None where they equal their defaults.

    Args:
        num_qo_heads: query heads on this shard, a multiple of `num_kv_heads`.
        num_kv_heads: key and value heads on this shard.
        head_dim: of `q` and `k`: a multiple of 8 up to 256, or 512.
        dtype: of `q`: float16, bfloat16, float8_e4m3fn or float8_e5m2, and on the CPU float32. A name, or any
            framework's dtype.
        head_dim_v: of `v` and the output; by default `head_dim`.
        kv_dtype: of `k` and `v`: an FP8 type, or by default `dtype`.
        out_dtype: where `dtype` is FP8, float16 or by default bfloat16. Otherwise it is `dtype`.
        causal: a query sees the keys up to its own. The last query is aligned with the last key.
        window_left: a query sees at most this many keys before its own; -1 for all.
        soft_cap: a score x becomes `soft_cap * tanh(x / soft_cap)`; 0 for none.
        alibi: adds the head's slope times the key's position less the query's to each score.
        rope_theta: rotates `q` and `k` as they are read, as `rope` does by default.
        rope_scale: divides the positions for that rotation.
        sm_scale: multiplies the scores; by default `head_dim ** -0.5`.
        layout: "NHD" or "HND", the order of the token and head axes of `k` and `v`.
        batch_invariant: a token's bits do not depend on the batch, or on how its request was chunked.
        variant: C++ of your own for the scores, the mask or the output. It is compiled now, for this
            configuration, unless the cache holds it.
    """

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: Any
    head_dim_v: int | None = None
    kv_dtype: Any = None
    out_dtype: Any = None
    causal: bool = False
    window_left: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    rope_theta: float | None = None
    rope_scale: float = 1.0
    sm_scale: float | None = None
    layout: str = "NHD"
    batch_invariant: bool = False
    variant: AttentionVariant | None = None
    # Overrides of the kernels' own choices, for tests and sweeps.
    _tuning: tuple[tuple[str, int], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        # Equal configurations get equal fields, so that they share plans and compiled code.
        fields = self._sizes() | self._dtypes()
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if self.layout not in ("NHD", "HND"):
            raise ValueError(f"Attention: layout is {self.layout!r}, expected 'NHD' or 'HND'")
        options = {
            **fields,
            **{
                name: flag("Attention", name, getattr(self, name))
                for name in ("causal", "alibi", "batch_invariant")
            },
            **{name: number("Attention", name, getattr(self, name)) for name in ("soft_cap", "rope_scale")},
            **{name: positive("Attention", name, getattr(self, name)) for name in ("rope_theta", "sm_scale")},
            "layout": self.layout,
            "_variant": variant_traits(self.variant),
            **{f"_{name}": value for name, value in self._tuning},
        }
        # Every call parses this, so it leaves out what the library assumes.
        config = ",".join(
            f"{name}={value}" for name, value in options.items() if value not in (None, _DEFAULTS[name])
        )
        self._configure("attention", config or "dtype=bfloat16", self.out_dtype or _wide(self.dtype))
        if self.variant is not None:
            object.__setattr__(self, "_variant_op", compile_variant(self.variant, self._compiled_shape()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process has yet to load the variant."""
        self.__dict__.update(state)
        self.__post_init__()

    def _compiled_shape(self) -> CompiledShape:
        return CompiledShape(
            head_dim=self.head_dim,
            head_dim_v=self.head_dim_v or self.head_dim,
            q_dtype=self.dtype,
            kv_dtype=self.kv_dtype or self.dtype,
            out_dtype=self._out_dtype or self.dtype,
            rotates=self.rope_theta is not None,
            bends_scores=bool(self.soft_cap or self.alibi),
            invariant=bool(self.batch_invariant),
            portable=bool(dict(self._tuning).get("portable")),
        )

    def _sizes(self) -> dict[str, int | None]:
        names = ("num_qo_heads", "num_kv_heads", "head_dim", "window_left")
        sizes: dict[str, int | None] = {
            name: integer("Attention", name, getattr(self, name)) for name in names
        }
        width = None if self.head_dim_v is None else integer("Attention", "head_dim_v", self.head_dim_v)
        if width == 0 != sizes["head_dim"]:  # the native default
            raise ValueError("Attention: head_dim_v is 0, expected a positive size or None")
        return sizes | {"head_dim_v": None if width == sizes["head_dim"] else width}

    def _dtypes(self) -> dict[str, str | None]:
        dtype = dtype_name("Attention", "dtype", self.dtype)
        dtypes: dict[str, str | None] = {"dtype": dtype}
        for name, usual in (("kv_dtype", dtype), ("out_dtype", _wide(dtype) or dtype)):
            given = (
                usual if getattr(self, name) is None else dtype_name("Attention", name, getattr(self, name))
            )
            dtypes[name] = None if given == usual else given
        return dtypes

    def plan(
        self,
        kv_lens: Array,
        *,
        qo_indptr: Array | None = None,
        max_tokens: int | None = None,
        max_qo_len: int | None = None,
        max_kv_len: int | None = None,
        prefix_indptr: Array | None = None,
        prefix_lens: Array | None = None,
        block: tuple[int, int] | None = None,
        block_indptr: Array | None = None,
        block_indices: Array | None = None,
        out: Plan | None = None,
    ) -> Plan:
        """Schedule one step. This is a kernel: it reads the lengths where they lie, and can be captured.

        Args:
            kv_lens: `[batch]`, each request's number of keys, the new tokens included.
            qo_indptr: `[batch + 1]`, where each request's rows of `q` begin. Without it, each has one.
            max_tokens: the most rows that `q` will have. Needed with `qo_indptr`.
            max_qo_len, max_kv_len: optional promises about any one request, which can save launches.
            prefix_indptr: `[groups + 1]` or `[levels, groups + 1]`, where each group of requests begins.
            prefix_lens: `[groups]` or `[levels, groups]`, how many keys from the first are the same in all of
                a group. They are then read once for the group. `kv_lens` and the page table include them.
            block: the queries and keys in a block of a sparse pattern.
            block_indptr: `[rows + 1]`, where each row of blocks begins in `block_indices`. A request has
                `ceil(queries / block[0])` rows, after those of the request before.
            block_indices: the columns of blocks that each row sees, ascending.
            out: a plan of this configuration to overwrite, for its batch size or a smaller one. Its bounds
                stay in force.
        """
        return self._plan(
            Plan, self.num_qo_heads, kv_lens, qo_indptr, max_tokens, max_qo_len, max_kv_len, out,
            prefix_indptr, prefix_lens, block, block_indptr, block_indices,
        )  # fmt: skip


def _wide(dtype: str) -> str | None:
    """The output's dtype, where it cannot be that of q."""
    return "bfloat16" if "float8" in dtype else None


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window_left: int = -1,
    soft_cap: float = 0.0,
    alibi: bool = False,
    rope_theta: float | None = None,
    rope_scale: float = 1.0,
    sm_scale: float | None = None,
    layout: str = "NHD",
    batch_invariant: bool = False,
    block: tuple[int, int] | None = None,
    block_indptr: Array | None = None,
    block_indices: Array | None = None,
    mask: Array | None = None,
    mask_width: int | None = None,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
) -> Any:
    """Attention for one request, with no plan to make.

    `q` is `[tokens, num_qo_heads, head_dim]`; `k` and `v` are `[keys, num_kv_heads, head_dim]`, or for "HND"
    `[num_kv_heads, keys, head_dim]`. The options are those of `Attention`, its `plan`, and
    `Plan.run`.

    Returns:
        `out`, or `(out, lse)`.
    """
    if lse is None and return_lse:
        lse = Fresh(shape_of(q)[:-1], "float32")
    wanted = None if out_dtype is None else dtype_name("attention", "out_dtype", out_dtype)
    if wanted not in (None, "float16", "bfloat16", "float32"):
        raise TypeError(f"attention: out_dtype is {wanted!r}, expected float16, bfloat16 or float32")
    if out is None:
        out = output_for(q, v, wanted or _wide(str(getattr(q, "dtype", ""))))
    elif wanted and is_array(out) and dtype_name("attention", "out", out.dtype) != wanted:
        raise TypeError(f"attention: out has dtype {out.dtype}, expected out_dtype = {wanted}")
    out, lse = call(
        _ATTENTION, q, k, v, out, lse, mask,
        NO_BOUND if mask_width is None else host_bound("attention", "mask_width", mask_width),
        sinks, alibi_slopes, *all_scales(q_scale, k_scale, v_scale), causal, window_left, soft_cap, alibi,
        positive("attention", "rope_theta", rope_theta), rope_scale,
        positive("attention", "sm_scale", sm_scale), layout, batch_invariant,
        *pattern_block("attention", block, block_indptr, block_indices), block_indptr, block_indices,
    )  # fmt: skip
    return out if lse is None else (out, lse)
