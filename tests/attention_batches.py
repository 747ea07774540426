"""Seeded ragged batches for attention, with poison wherever a kernel must not look, and their checks."""

import numpy as np

import kernrt
from backends import DTYPES, ROUNDING, normal
from reference.attention import attention, head_products, probabilities

# head_dim and head_dim_v
HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]
TABLE_GARBAGE = [-1, -(2**31), 2**31 - 1, 10**9]
# A whole unit in the last place of fp32, since tensor cores truncate their sums.
FP32_STEP = 2.0**-23
# Half of fp16's least number, the cost of rounding below its normal range.
UNDERFLOW = {"float32": 0.0, "float16": 2.0**-25, "bfloat16": 2.0**-126}


def indptr_of(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def error_bounds(q, k, v, dtype, rounds_probabilities, **options):
    """How far rounding alone can move one request's output and log-sum-exp."""
    p, lse = probabilities(q, k, **options)
    v = v.astype(np.float64).swapaxes(0, 1)
    out, magnitude = np.abs(head_products(p, v)), head_products(p, np.abs(v))
    dim = q.shape[-1]
    # The errors of an n-term sum add up like a random walk. The 8 is for scaling, exp, division and merging.
    terms = head_products(np.abs(q), np.abs(k).transpose(1, 2, 0)).max(-1, initial=0)
    score_error = (dim**0.5 + 8) * FP32_STEP * terms * (options["sm_scale"] or dim**-0.5)
    sum_error = (len(k) ** 0.5 + 8) * FP32_STEP
    out_bound = 2 * (score_error[..., None] + sum_error) * magnitude
    if rounds_probabilities:
        # By Hoeffding's inequality; for long contexts this is far tighter than the worst case.
        out_bound += ROUNDING[dtype] * np.minimum(magnitude, 6 * np.sqrt(head_products(p**2, v**2)))
        out_bound += UNDERFLOW[dtype] * head_products(
            p.max(-1, keepdims=True, initial=0), np.abs(v).sum(1)[:, None]
        )
    out_bound += ROUNDING[dtype] * (out + out_bound) + UNDERFLOW[dtype] * (magnitude > 0)
    return out_bound, score_error + sum_error + 2 * FP32_STEP * np.abs(np.where(np.isfinite(lse), lse, 0))


def assert_within(name, got, expected, bound):
    with np.errstate(invalid="ignore"):
        wrong = ~((got == expected) | (np.abs(got - expected) <= bound))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        tokens, heads = (np.unique(axis)[:20].tolist() for axis in np.nonzero(wrong)[:2])
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} are wrong ({np.isnan(got).sum()} NaN), "
            f"in tokens {tokens} and heads {heads}; "
            f"at {at} got {got[at]}, expected {expected[at]} within {bound[at]:.3g}"
        )


class Batch:
    """`q`, and a list each of the requests' `keys` and `values`, which a test may change before it runs.

    Without `qo_lens` it is a decode batch. `form` is "rows" or "csr" for a page table, or "packed".
    `padding` is the number of rows of q beyond the last request.
    """

    def __init__(
        self, kv_lens, qo_lens=None, *, heads=(8, 2), head_dim=128, head_dim_v=None, dtype="bfloat16",
        causal=True, sm_scale=None, form="rows", page_size=16, layout="NHD", padding=0, seed=0,
    ):  # fmt: skip
        self.kv_lens, self.ragged = np.array(kv_lens, np.int32), qo_lens is not None
        self.qo_lens = np.array(qo_lens if self.ragged else [1] * len(kv_lens), np.int32)
        self.qo_indptr = indptr_of(self.qo_lens)
        self.heads, self.dtype = heads, dtype
        self.head_dim, self.head_dim_v = head_dim, head_dim_v or head_dim
        self.options = {"causal": causal, "sm_scale": sm_scale}
        self.form, self.page_size, self.layout = form, page_size, layout
        self.padding, self.seed = padding, seed
        draw = self._normals()
        self.q = draw((self.qo_indptr[-1] + padding, heads[0], head_dim))
        self.q[self.qo_indptr[-1] :] = np.nan
        self.keys = [draw((length, heads[1], head_dim)) for length in kv_lens]
        self.values = [draw((length, heads[1], self.head_dim_v)) for length in kv_lens]

    def _normals(self):
        rng = np.random.default_rng(self.seed)
        return lambda shape: normal(rng, shape, self.dtype)

    def __repr__(self):
        names = ["heads", "head_dim", "head_dim_v", "dtype", "options"]
        names += ["form", "page_size", "layout", "padding", "seed"]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"Batch({self.kv_lens[:20].tolist()}, {self.qo_lens[:20].tolist()}, {settings})"

    @property
    def out_shape(self):
        return (len(self.q), self.heads[0], self.head_dim_v)

    def ramp(self):
        """With q = 0 and value j + 1 for key j, a row that sees n keys gives (n + 1) / 2 and ln n."""
        self.q[: self.qo_indptr[-1]] = 0
        for values in self.values:
            values[:] = np.arange(1, len(values) + 1)[:, None, None]
        return self

    def rows_of(self, request):
        return slice(*self.qo_indptr[request : request + 2])

    def attention(self, **tuning):
        return kernrt.Attention(
            num_qo_heads=self.heads[0],
            num_kv_heads=self.heads[1],
            head_dim=self.head_dim,
            head_dim_v=self.head_dim_v,
            dtype=self.dtype,
            layout=self.layout,
            **self.options,
            _tuning=tuple(tuning.items()),
        )

    def lengths(self):
        """The arrays that `plan` takes."""
        return {"kv_lens": self.kv_lens.copy()} | (
            {"qo_indptr": self.qo_indptr.copy()} if self.ragged else {}
        )

    def bounds(self, promises=False):
        bounds = {"max_tokens": len(self.q)} if self.ragged or self.padding else {}
        if promises:
            bounds["max_qo_len"] = int(self.qo_lens.max(initial=0))
            bounds["max_kv_len"] = int(self.kv_lens.max(initial=0))
        return bounds

    def inputs(self, *, unused=np.nan, pages=None, width=None):
        """The arrays that `run` reads. `pages` and `width` fix the sizes of the cache and of a 2-D table."""
        table, leading_axes, slots = self.placement(pages, width)
        arrays = {"q": self.q.copy()}
        for name, requests, dim in (("k", self.keys, self.head_dim), ("v", self.values, self.head_dim_v)):
            cache = np.full((*leading_axes, self.heads[1], dim), unused, DTYPES[self.dtype])
            if requests:
                cache.reshape(-1, self.heads[1], dim)[slots] = np.concatenate(requests)
            arrays[name] = np.ascontiguousarray(cache.swapaxes(-2, -3)) if self.layout == "HND" else cache
        return arrays | table

    def placement(self, pages=None, width=None):
        """The page table's arrays, the cache's axes before the heads, and each key's slot in those."""
        if self.form == "packed":
            return {}, (self.kv_lens.sum() + 3,), np.arange(self.kv_lens.sum())
        rng = np.random.default_rng(self.seed)
        counts = -(-self.kv_lens // self.page_size)
        pages = pages or counts.sum() + 2
        # Page 0 stays unused, since it is where a stray read most likely goes.
        order, starts = 1 + rng.permutation(pages - 1), indptr_of(counts)
        arrays, slots = {}, [np.empty(0, int)]
        if self.form == "csr":
            arrays["page_indptr"] = firsts = indptr_of(counts + rng.integers(0, 3, len(counts)))
            shape = (firsts[-1] + 1,)
        else:
            shape = (len(counts), width or counts.max(initial=0) + 1)
            firsts = np.arange(len(counts)) * shape[1]
        arrays["page_table"] = rng.choice(TABLE_GARBAGE, shape).astype(np.int32)
        for first, start, count, length in zip(firsts, starts, counts, self.kv_lens, strict=False):
            arrays["page_table"].flat[first : first + count] = ids = order[start : start + count]
            slots.append((ids[:, None] * self.page_size + np.arange(self.page_size)).ravel()[:length])
        return arrays, (pages, self.page_size), np.concatenate(slots)

    def outputs(self, fill=np.nan):
        return {
            "out": np.full(self.out_shape, fill, DTYPES[self.dtype]),
            "lse": np.full(self.out_shape[:2], fill, np.float32),
        }

    def plan(self, backend, promises=False, **tuning):
        return self.attention(**tuning).plan(**moved(backend, self.lengths()), **self.bounds(promises))

    def run(self, backend, plan=None, **replaced):
        """The output and the log-sum-exp, as float64. `replaced` are NumPy arrays to pass instead."""
        plan = plan or self.plan(backend)
        results = plan.run(**moved(backend, self.inputs() | self.outputs() | replaced))
        return tuple(map(backend.float64, results))

    def check(self, backend, out, lse=None, requests=None):
        """Compare float64 results with the reference: those of `requests`, or all rows."""
        assert out.shape == self.out_shape
        for request in range(len(self.kv_lens)) if requests is None else requests:
            rows = self.rows_of(request)
            arrays = self.q[rows], self.keys[request], self.values[request]
            expected = attention(*arrays, **self.options)
            bounds = error_bounds(*arrays, self.dtype, backend.on_gpu, **self.options)
            where = f"request {request} ({len(arrays[0])} queries, {len(arrays[1])} keys) of {self}"
            if lse is not None:
                assert_within(f"lse of {where}", lse[rows], expected[1], bounds[1])
            assert_within(f"out of {where}", out[rows], expected[0], bounds[0])
        if requests is None:
            assert (out[self.qo_indptr[-1] :] == 0).all(), f"padding of {self}"
            assert lse is None or (lse[self.qo_indptr[-1] :] == -np.inf).all(), f"padding of {self}"

    def verify(self, backend, promises=False, **tuning):
        self.check(backend, *self.run(backend, self.plan(backend, promises, **tuning)))


def moved(backend, arrays):
    return {name: backend.array(values) for name, values in arrays.items()}
