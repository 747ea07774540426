"""Multi-head latent attention, as in DeepSeek V2 and V3, and its cache."""

from dataclasses import dataclass, field
from typing import Any

from kernrt._op import OPS, Array, Fresh, Handle, call, dtype_name, like, scale_arguments, shape_of
from kernrt._planner import Planner, flag, integer, number

_MLA_RUN = OPS["mla_run"]
_APPEND_MLA = OPS["append_mla"]


class MLAPlan(Handle):
    """The schedule of one step, for every layer to run. `MLA.plan` makes it.

    It keeps nothing about the lengths on the host. In JAX it is a pytree with one leaf.
    """

    def run(
        self,
        q_nope: Array,
        q_pe: Array,
        cache: Array | tuple[Array, Array],
        page_table: Array,
        *,
        page_indptr: Array | None = None,
        kv_scale: float | Array | None = None,
        return_lse: bool = False,
        out: Array | None = None,
        lse: Array | None = None,
    ) -> Any:
        """Compute `softmax(sm_scale * (q_nope @ latent.T + q_pe @ k_pe.T)) @ latent` for each request.

        Args:
            q_nope: `[tokens, num_heads, 512]`, with the keys' up-projection absorbed. Rows beyond the last
                request are padding.
            q_pe: `[tokens, num_heads, 64]`, rotated.
            cache: `[pages, page_size, 576]`, each token's latent and then its `k_pe`; or those two parts as a
                pair `(cache, pe_cache)`, of 512 and 64 channels.
            page_table: `[batch, max_pages]`, or `[entries]` with `page_indptr`.
            page_indptr: `[batch + 1]`, where each request's entries begin.
            kv_scale: real = stored * scale, for both parts. A number, or an fp32 array with one element.
            return_lse: also return the natural log-sum-exp of the scores, fp32 `[tokens, num_heads]`.
            out, lse: arrays to write into; `out` may be `q_nope`. Passing `lse` implies `return_lse`.

        Returns:
            `out`, or `(out, lse)`. A row that sees no key, or is padding, gives zeros and -inf.
        """
        if lse is None and return_lse:
            lse = Fresh(shape_of(q_nope)[:-1], "float32")
        config, _, capacity, _ = self._identity
        out, lse = call(
            _MLA_RUN, q_nope, q_pe, *_parts("mla_run", cache), page_table, page_indptr,
            like(q_nope) if out is None else out, lse, self._workspace, config, *capacity,
            *scale_arguments(kv_scale),
        )  # fmt: skip
        return out if lse is None else (out, lse)


@dataclass(frozen=True, kw_only=True)
class MLA(Planner):
    """The static configuration of a layer of multi-head latent attention. Immutable and hashable.

    Each argument is also an attribute, with dtypes as names. `kv_dtype` is None where it equals `dtype`.

    Args:
        num_heads: on this shard, 1 to 128. They all read the same cache.
        dtype: of the queries and the output: float16 or bfloat16, and on the CPU float32. A name, or any
            framework's dtype.
        sm_scale: multiplies the scores. It belongs to the head size before absorption: DeepSeek's is
            `192 ** -0.5`, times its YaRN factor.
        kv_dtype: of the cache: float8_e4m3fn, float8_e5m2, or by default `dtype`.
        causal: a query sees the keys up to its own. The last query is aligned with the last key.
        batch_invariant: a token's bits do not depend on the batch, or on how its request was chunked.
    """

    num_heads: int
    dtype: Any
    sm_scale: float
    kv_dtype: Any = None
    causal: bool = True
    batch_invariant: bool = False
    # Overrides of the kernels' own choices, for tests and sweeps.
    _tuning: tuple[tuple[str, int], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        dtype = dtype_name("MLA", "dtype", self.dtype)
        kv_dtype = dtype if self.kv_dtype is None else dtype_name("MLA", "kv_dtype", self.kv_dtype)
        # Equal configurations get equal fields, so that they share plans and compiled code.
        fields = {
            "num_heads": integer("MLA", "num_heads", self.num_heads),
            "dtype": dtype,
            "sm_scale": number("MLA", "sm_scale", self.sm_scale),
            "kv_dtype": None if kv_dtype == dtype else kv_dtype,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        options = {
            **fields,
            **{name: flag("MLA", name, getattr(self, name)) for name in ("causal", "batch_invariant")},
            **{f"_{name}": value for name, value in self._tuning},
        }
        config = ",".join(f"{name}={value}" for name, value in options.items() if value is not None)
        self._configure("mla", f"mla:{config}")

    def plan(
        self,
        kv_lens: Array,
        *,
        qo_indptr: Array | None = None,
        max_tokens: int | None = None,
        max_qo_len: int | None = None,
        max_kv_len: int | None = None,
        out: MLAPlan | None = None,
    ) -> MLAPlan:
        """Schedule one step. This is a kernel: it reads the lengths where they lie, and can be captured.

        Args:
            kv_lens: `[batch]`, each request's number of keys, the new tokens included.
            qo_indptr: `[batch + 1]`, where each request's queries begin. Without it, each has one.
            max_tokens: the most rows that the queries will have. Needed with `qo_indptr`.
            max_qo_len, max_kv_len: optional promises about any one request. With few heads and a few queries
                a request, the first lets a GPU use smaller tiles.
            out: a plan of this configuration to overwrite, for its batch size or a smaller one. Its bounds
                stay in force.
        """
        return self._plan(
            MLAPlan, self.num_heads, kv_lens, qo_indptr, max_tokens, max_qo_len, max_kv_len, out
        )


def append_mla(
    latent: Array,
    k_pe: Array,
    cache: Array | tuple[Array, Array],
    slots: Array,
    *,
    kv_scale: float | Array | None = None,
) -> Any:
    """Store each token's latent and rotary key, divided by the scale, in its slot of MLA's cache.

    Quotients round to nearest even and saturate. With no scale, inputs of the cache's dtype are copied.

    Args:
        latent: `[..., 512]`, float16, bfloat16 or float32, or the FP8 dtype of the cache.
        k_pe: `[..., 64]`, rotated, of the same dtype.
        cache: `[pages, page_size, 576]`, or its two parts as a pair `(cache, pe_cache)`, of 512 and 64
            channels. Of the same dtype, float8_e4m3fn or float8_e5m2.
        slots: `[...]`, int32 or int64: `page * page_size + offset`, or -1 to skip the token. On the GPU, a
            slot that several tokens name gets a mix of them.
        kv_scale: real = stored * scale. A number, or a float32 array of one element. A scale of 0 stores 0.
            FP8 inputs take none.

    Returns:
        The cache or the pair, updated in place. JAX gets new arrays, with no copy if they are donated.
    """
    cache, pe_cache = call(
        _APPEND_MLA, latent, k_pe, *_parts("append_mla", cache), slots, *scale_arguments(kv_scale)
    )
    return cache if pe_cache is None else (cache, pe_cache)


def _parts(op: str, cache: Any) -> tuple[Array, Array | None]:
    if not isinstance(cache, (tuple, list)):
        return cache, None
    if len(cache) != 2 or cache[1] is None:
        kinds = ", ".join([type(part).__name__ for part in cache])
        raise TypeError(f"{op}: cache is ({kinds}), expected an array or a pair of arrays")
    return cache[0], cache[1]
