"""Seeded ragged batches for attention, with poison wherever a kernel must not look, and their checks."""

from itertools import pairwise

import numpy as np

import kernrt
from attention_bounds import Arithmetic, assert_within, error_bounds
from backends import DTYPES, FP8_DTYPES, HAS_HOPPER
from reference.attention import attention

# head_dim and head_dim_v
HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]
TABLE_GARBAGE = [-1, -(2**31), 2**31 - 1, 10**9]
STORAGE = DTYPES | FP8_DTYPES
E4M3, E5M2 = FP8_DTYPES


def indptr_of(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


class Batch:
    """`q`, and a list each of the requests' `keys` and `values`, which a test may change before it runs.

    Without `qo_lens` it is a decode batch. `form` is "rows" or "csr" for a page table, or "packed".
    `padding` is the number of rows of q beyond the last request. Further options are those of `Attention`,
    and the `with_` methods add what `plan` and `run` take.
    """

    def __init__(
        self, kv_lens, qo_lens=None, *, heads=(8, 2), head_dim=128, head_dim_v=None, dtype="bfloat16",
        kv_dtype=None, out_dtype=None, causal=True, sm_scale=None, form="rows", page_size=16, layout="NHD",
        padding=0, seed=0, **options,
    ):  # fmt: skip
        self.kv_lens, self.ragged = np.array(kv_lens, np.int32), qo_lens is not None
        self.qo_lens = np.array(qo_lens if self.ragged else [1] * len(kv_lens), np.int32)
        self.qo_indptr = indptr_of(self.qo_lens)
        self.heads, self.dtype, self.kv_dtype = heads, dtype, kv_dtype or dtype
        self.out_dtype = out_dtype or ("bfloat16" if dtype in FP8_DTYPES else dtype)
        self.head_dim, self.head_dim_v = head_dim, head_dim_v or head_dim
        self.options = {"causal": causal, "sm_scale": sm_scale, **options}
        self.form, self.page_size, self.layout = form, page_size, layout
        self.padding, self.seed = padding, seed
        # Sinks, slopes and scales.
        self.head_values = {}
        self.mask, self.packs_mask, self.prefixes, self.block = None, False, {}, None
        self._rng = np.random.default_rng([seed, 1])
        draw = self._normals()
        self.q = draw((self.qo_indptr[-1] + padding, heads[0], head_dim), dtype)
        self.q[self.qo_indptr[-1] :] = np.nan
        self.keys = [draw((length, heads[1], head_dim), self.kv_dtype) for length in kv_lens]
        self.values = [self._values_for(keys, draw) for keys in self.keys]

    def _values_for(self, keys, draw):
        return draw((*keys.shape[:2], self.head_dim_v), self.kv_dtype)

    def _normals(self):
        rng = np.random.default_rng(self.seed)
        return lambda shape, dtype: rng.standard_normal(shape, dtype=np.float32).astype(STORAGE[dtype])

    def __repr__(self):
        names = ["heads", "head_dim", "head_dim_v", "dtype", "kv_dtype", "out_dtype", "options"]
        names += ["form", "page_size", "layout", "padding", "seed"]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        added = [*self.head_values, *(f"{name} {array.tolist()}" for name, array in self.prefixes.items())]
        if self.mask is not None:
            added.append(f"a {'packed' if self.packs_mask else 'bool'} mask of {self.mask.shape[1]}")
        if self.block:
            added.append(f"blocks of {self.block}")
        text = f"Batch({self.kv_lens[:20].tolist()}, {self.qo_lens[:20].tolist()}, {settings})"
        return f"{text} with {', '.join(added)}" if added else text

    @property
    def out_shape(self):
        return (len(self.q), self.heads[0], self.head_dim_v)

    def ramp(self):
        """With q = 0 and value j + 1 for key j, a row that sees n keys gives (n + 1) / 2 and ln n."""
        self.q[: self.qo_indptr[-1]] = 0
        for values in self.values:
            values[:] = np.arange(1, len(values) + 1)[:, None, None]
        return self

    def with_values(self, **head_values):
        self.head_values |= head_values
        return self

    def with_sinks(self, dtype="float32"):
        """From no weight to most of it, and one head without."""
        sinks = self._rng.uniform(-2, 9, self.heads[0])
        sinks[1:2] = -np.inf
        return self.with_values(sinks=sinks.astype(DTYPES[dtype]))

    def with_slopes(self):
        return self.with_values(alibi_slopes=self._rng.uniform(-0.02, 0.3, self.heads[0]).astype(np.float32))

    def with_scales(self, *kinds):
        """For q, k and v in turn: "heads", which is the default, "one", "number" or None."""
        counts = {"q_scale": self.heads[0], "k_scale": self.heads[1], "v_scale": self.heads[1]}
        for (name, count), kind in zip(counts.items(), kinds or ["heads"] * 3, strict=True):
            scales = self._rng.uniform(0.4, 1.8, count).astype(np.float32)
            if kind:
                self.head_values[name] = {"heads": scales, "one": scales[:1], "number": float(scales[0])}[
                    kind
                ]
        return self

    def with_mask(self, width, packed=False, density=0.6):
        self.mask, self.packs_mask = self._rng.random((len(self.q), width)) < density, packed
        return self

    def with_prefixes(self, indptr, lens):
        """Makes the promise true. Each request still has its own copy of the keys."""
        self.prefixes = {"prefix_indptr": np.array(indptr, np.int32), "prefix_lens": np.array(lens, np.int32)}
        # With the request before.
        common = np.zeros(len(self.kv_lens), int)
        for ends, lengths in zip(*map(np.atleast_2d, self.prefixes.values()), strict=True):
            for (first, end), length in zip(pairwise(ends), lengths, strict=True):
                common[first + 1 : end] = np.maximum(common[first + 1 : end], length)
        for request in np.flatnonzero(common):
            for arrays in (self.keys, self.values):
                arrays[request][: common[request]] = arrays[request - 1][: common[request]]
        return self

    def with_blocks(self, block, density=0.4, capacity=None):
        """`blocks` has a bool pattern for each request. `capacity` fixes the sizes of the two BSR arrays."""
        self.block, self._block_capacity = block, capacity
        self.blocks = [
            self._rng.random((-(-int(queries) // block[0]), -(-int(keys) // block[1]))) < density
            for queries, keys in zip(self.qo_lens, self.kv_lens, strict=True)
        ]
        return self

    def rows_of(self, request):
        return slice(*self.qo_indptr[request : request + 2])

    def options_of(self, request):
        """What the reference takes."""
        options = self.options | self.head_values
        if self.mask is not None:
            options["mask"] = self.mask[self.rows_of(request)]
        return options | ({"block": self.block, "blocks": self.blocks[request]} if self.block else {})

    def first_keys(self):
        """For each request, the first key in the window of its first query."""
        window = self.options.get("window_left", -1)
        before = (self.kv_lens - self.qo_lens).astype(np.int64)
        return (before - window).clip(0) if window >= 0 else np.zeros_like(before)

    def unread_keys(self):
        """Whether each key, of all the requests in order, is one that no kernel may read."""
        unread = [np.arange(n) < first for n, first in zip(self.kv_lens, self.first_keys(), strict=True)]
        for keys, blocks in zip(unread, self.blocks, strict=True) if self.block else ():
            keys |= ~blocks.any(0)[np.arange(len(keys)) // self.block[1]]
        return np.concatenate([np.empty(0, bool), *unread])

    def attention(self, **tuning):
        return kernrt.Attention(
            num_qo_heads=self.heads[0],
            num_kv_heads=self.heads[1],
            head_dim=self.head_dim,
            head_dim_v=self.head_dim_v,
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            out_dtype=self.out_dtype,
            layout=self.layout,
            **self.options,
            _tuning=tuple(tuning.items()),
        )

    def lengths(self):
        """The arrays that `plan` takes."""
        arrays = {"kv_lens": self.kv_lens} | ({"qo_indptr": self.qo_indptr} if self.ragged else {})
        return {name: array.copy() for name, array in (arrays | self.prefixes | self.pattern()).items()}

    def pattern(self):
        if not self.block:
            return {}
        rows = [np.flatnonzero(row) for blocks in self.blocks for row in blocks]
        indptr, indices = indptr_of(map(len, rows)), np.concatenate([[], *rows]).astype(np.int32)
        if self._block_capacity:
            indptr = np.pad(indptr, (0, self._block_capacity[0] - len(indptr)), "edge")
            indices = np.pad(indices, (0, self._block_capacity[1] - len(indices)), constant_values=-1)
        return {"block_indptr": indptr, "block_indices": indices}

    def bounds(self, promises=False):
        """What `plan` takes from the host."""
        bounds = {"max_tokens": len(self.q)} if self.ragged or self.padding else {}
        if self.block:
            bounds["block"] = self.block
        if promises:
            bounds["max_qo_len"] = int(self.qo_lens.max(initial=0))
            bounds["max_kv_len"] = int(self.kv_lens.max(initial=0))
        return bounds

    def inputs(self, *, unused=np.nan, pages=None, width=None):
        """The arrays that `run` reads. `pages` and `width` fix the sizes of the cache and of a 2-D table."""
        table, leading_axes, slots = self.placement(pages, width)
        arrays, unread = {"q": self.q.copy()}, slots[self.unread_keys()]
        for name, requests, dim in (("k", self.keys, self.head_dim), ("v", self.values, self.head_dim_v)):
            cache = np.full((*leading_axes, self.heads[1], dim), unused, STORAGE[self.kv_dtype])
            if requests:
                cache.reshape(-1, self.heads[1], dim)[slots] = np.concatenate(requests)
                cache.reshape(-1, self.heads[1], dim)[unread] = unused
            arrays[name] = np.ascontiguousarray(cache.swapaxes(-2, -3)) if self.layout == "HND" else cache
        return arrays | table | self.run_options()

    def run_options(self):
        if self.mask is None:
            return dict(self.head_values)
        if not self.packs_mask:
            return self.head_values | {"mask": self.mask.copy()}
        # The spare bits of a row are garbage.
        width = self.mask.shape[1]
        spare = np.random.default_rng(self.seed).random((len(self.mask), -width % 8)) < 0.5
        mask = np.packbits(np.hstack([self.mask, spare]), -1, bitorder="little")
        return self.head_values | {"mask": mask} | ({"mask_width": width} if width % 8 else {})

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
        requests = zip(
            firsts, starts, counts, self.kv_lens, self.first_keys() // self.page_size, strict=False
        )
        for first, start, count, length, before_window in requests:
            ids = order[start : start + count]
            arrays["page_table"].flat[first + before_window : first + count] = ids[before_window:]
            slots.append((ids[:, None] * self.page_size + np.arange(self.page_size)).ravel()[:length])
        return arrays, (pages, self.page_size), np.concatenate(slots)

    def outputs(self, fill=np.nan):
        return {
            "out": np.full(self.out_shape, fill, DTYPES[self.out_dtype]),
            "lse": np.full(self.out_shape[:2], fill, np.float32),
        }

    def plan(self, backend, promises=False, **tuning):
        return self.attention(**tuning).plan(**moved(backend, self.lengths()), **self.bounds(promises))

    def run(self, backend, plan=None, **replaced):
        """The output and the log-sum-exp, as float64. `replaced` are NumPy arrays to pass instead."""
        plan = plan or self.plan(backend)
        results = plan.run(**moved(backend, self.inputs() | self.outputs() | replaced))
        return tuple(map(backend.float64, results))

    def arithmetic(self, backend, request, portable=False):
        has_fp8_kernel = (
            backend.on_gpu and HAS_HOPPER and not portable and self.dtype == E4M3
            and self.head_dim <= 192 and self.head_dim_v <= 128
            and self.head_dim % 16 == self.head_dim_v % 16 == 0
            and not any(map(self.options.get, ["soft_cap", "alibi", "rope_theta", "batch_invariant"]))
            and self.mask is None and not self.block
        )  # fmt: skip
        # A group's queries count together on its prefix.
        may_be_long = self.qo_lens[request] * self.heads[0] > 16 * self.heads[1] or self.prefixes
        may_be_long = may_be_long or (self.ragged and len(self.kv_lens) == 1)
        fp8_products = bool(has_fp8_kernel and may_be_long)
        return Arithmetic(self.out_dtype, backend.on_gpu, fp8_products, merges_levels=bool(self.prefixes))

    def check(self, backend, out, lse=None, requests=None, portable=False):
        """Compare float64 results with the reference: those of `requests`, or all rows."""
        assert out.shape == self.out_shape
        for request in range(len(self.kv_lens)) if requests is None else requests:
            rows = self.rows_of(request)
            arrays = self.q[rows], self.keys[request], self.values[request]
            options = self.options_of(request)
            expected = attention(*arrays, **options)
            bounds = error_bounds(*arrays, self.arithmetic(backend, request, portable), **options)
            where = f"request {request} ({len(arrays[0])} queries, {len(arrays[1])} keys) of {self}"
            if lse is not None:
                assert_within(f"lse of {where}", lse[rows], expected[1], bounds[1])
            assert_within(f"out of {where}", out[rows], expected[0], bounds[0])
        if requests is None:
            assert (out[self.qo_indptr[-1] :] == 0).all(), f"padding of {self}"
            assert lse is None or (lse[self.qo_indptr[-1] :] == -np.inf).all(), f"padding of {self}"

    def verify(self, backend, promises=False, **tuning):
        plan = self.plan(backend, promises, **tuning)
        self.check(backend, *self.run(backend, plan), portable=tuning.get("portable"))
        if self.dtype == E4M3 and backend.on_gpu:  # which takes a shorter way if no log-sum-exp is wanted
            out = plan.run(**moved(backend, self.inputs() | {"out": self.outputs()["out"]}))
            self.check(backend, backend.float64(out), portable=tuning.get("portable"))

    def unplanned(self):
        """The arguments of `kernrt.attention`, for a batch of one packed request."""
        assert (self.form, len(self.kv_lens)) == ("packed", 1)
        arguments = self.inputs() | self.options | self.pattern() | {"layout": self.layout}
        for name in "kv":
            arguments[name] = arguments[name].take(range(self.kv_lens[0]), self.layout.index("N"))
        if self.dtype in FP8_DTYPES:
            arguments["out_dtype"] = self.out_dtype
        return arguments | ({"block": self.block} if self.block else {})

    def verify_unplanned(self, backend):
        results = kernrt.attention(**moved(backend, self.unplanned()), return_lse=True)
        self.check(backend, *map(backend.float64, results))


def moved(backend, arguments):
    return {
        name: backend.array(each) if isinstance(each, np.ndarray) else each
        for name, each in arguments.items()
    }
