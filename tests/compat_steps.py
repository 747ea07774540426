"""Seeded steps of attention in FlashInfer's terms, checked against the reference."""

from itertools import pairwise

import numpy as np
import torch

from attention_bounds import FP32_STEP, Arithmetic, assert_within, error_bounds
from backends import DTYPES, FP8_DTYPES
from reference.attention import attention

STORED = DTYPES | FP8_DTYPES
QO_HEADS, KV_HEADS, DIM, PAGE_SIZE, PAGES = 8, 2, 64, 16, 64
HEADS = QO_HEADS, KV_HEADS, DIM


def values(rng, shape, dtype="float16"):
    return rng.standard_normal(shape, dtype=np.float32).astype(STORED[dtype])


def indptr_of(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def indices(backend, numbers):
    return backend.array(np.array(numbers, np.int32))


def workspace(backend):
    return backend.array(np.zeros(16, np.uint8))


def packed(masks):
    return np.concatenate([np.packbits(mask.ravel(), bitorder="little") for mask in masks])


def assert_attended(backend, out, lse, q, k, v, *, merges=0, fp8_products=False, **options):
    """One request. `lse` is in base 2, or None. `merges` counts the roundings of partial results."""
    dtype = str(out.dtype).removeprefix("torch.")
    expected, expected_lse = attention(q, k, v, **options)
    assert out.shape == expected.shape
    plain = Arithmetic(dtype, backend.on_gpu, fp8_products)
    bound, lse_bound = error_bounds(q, k, v, plain, **options)
    if merges:
        bound += merges * (error_bounds(q, k, v, plain._replace(merges_levels=True), **options)[0] - bound)
    assert_within("out", backend.float64(out), expected, bound)
    if lse is not None:
        assert (lse.shape, lse.dtype) == (expected_lse.shape, torch.float32)
        change_of_base = FP32_STEP * np.abs(np.nan_to_num(expected_lse, neginf=0))
        assert_within("lse", backend.float64(lse) * np.log(2), expected_lse, lse_bound + change_of_base)


class Step:
    """Requests on shuffled pages. Slots that none of them owns hold NaN."""

    def __init__(
        self,
        backend,
        rng,
        kv_lens,
        qo_lens=None,
        *,
        dtype="float16",
        kv_dtype=None,
        page_size=PAGE_SIZE,
        heads=HEADS,
        dim_v=None,
        pages=None,
    ):
        self.backend, self.page_size = backend, page_size
        self.kv_lens, self.qo_lens = kv_lens, qo_lens or [1] * len(kv_lens)
        qo_heads, kv_heads, dim = heads
        self.q = values(rng, (sum(self.qo_lens), qo_heads, dim), dtype)
        self.k, self.v = (
            values(rng, (sum(kv_lens), kv_heads, width), kv_dtype or dtype) for width in (dim, dim_v or dim)
        )
        self.qo_indptr, self.kv_indptr = indptr_of(self.qo_lens), indptr_of(kv_lens)
        self.page_indptr = indptr_of([-(-length // page_size) for length in kv_lens])
        self.page_ids = rng.permutation(PAGES if pages is None else pages)[: self.page_indptr[-1]].astype(
            np.int32
        )
        self.last_page_len = np.array(
            [length and (length - 1) % page_size + 1 for length in kv_lens], np.int32
        )
        self.slots = np.concatenate(
            [
                self.page_ids[first + np.arange(length) // page_size] * page_size
                + np.arange(length) % page_size
                for first, length in zip(self.page_indptr, kv_lens, strict=False)
            ]
        )
        self.masks = [rng.random(shape) < 0.6 for shape in zip(self.qo_lens, kv_lens, strict=True)]

    def index_tensors(self, *names, on_host=False):
        return [(torch.tensor if on_host else self.backend.array)(getattr(self, name)) for name in names]

    def pages(self, on_host=False):
        return self.index_tensors("page_indptr", "page_ids", "last_page_len", on_host=on_host)

    def prefill(self, on_host=False):
        return self.index_tensors("qo_indptr", on_host=on_host) + self.pages(on_host)

    def ragged(self, on_host=False):
        return self.index_tensors("qo_indptr", "kv_indptr", on_host=on_host)

    def mask_options(self, form):
        flat = np.concatenate([mask.ravel() for mask in self.masks])
        if form == "packed":
            # It takes precedence.
            return {
                "packed_custom_mask": self.backend.array(packed(self.masks)),
                "custom_mask": self.backend.array(~flat),
            }
        return {"custom_mask": self.backend.array(flat)}

    def paged(self, rows):
        cache = np.full((PAGES * self.page_size, *rows.shape[1:]), np.nan, rows.dtype)
        cache[self.slots] = rows
        return cache.reshape(PAGES, self.page_size, *rows.shape[1:])

    def cache(self, layout="NHD", pair=False, page_axis=True):
        parts = [self.paged(self.k), self.paged(self.v)]
        if not page_axis:
            parts = [part[:, 0] for part in parts]
        elif layout == "HND":
            parts = [part.swapaxes(1, 2) for part in parts]
        return tuple(map(self.backend.array, parts)) if pair else self.backend.array(np.stack(parts, 1))

    def queries(self):
        return self.backend.array(self.q)

    def keys_and_values(self, layout="NHD"):
        return [
            self.backend.array(part.swapaxes(0, 1) if layout == "HND" else part) for part in (self.k, self.v)
        ]

    def requests(self):
        """Each one's rows of q, keys and values."""
        for rows, keys in zip(pairwise(self.qo_indptr), pairwise(self.kv_indptr), strict=True):
            yield slice(*rows), self.k[slice(*keys)], self.v[slice(*keys)]

    def check(self, result, masked=False, **options):
        out, lse = result if isinstance(result, tuple) else (result, None)
        assert self.backend.numpy(out).dtype == self.q.dtype
        for (rows, k, v), mask in zip(self.requests(), self.masks, strict=True):
            if rows.stop > rows.start:
                its_lse, mask = None if lse is None else lse[rows], mask if masked else None
                assert_attended(self.backend, out[rows], its_lse, self.q[rows], k, v, mask=mask, **options)


class LatentStep(Step):
    """MLA: one KV head of 576 channels, whose first 512 are also the values."""

    SM_SCALE = 192**-0.5

    def __init__(self, backend, rng, kv_lens, qo_lens=None):
        super().__init__(backend, rng, kv_lens, qo_lens, dtype="bfloat16", heads=(16, 1, 576))
        self.v, self.lengths = self.k[..., :512], np.array(kv_lens, np.int32)

    def plan(self, wrapper, causal=True, on_host=False):
        tensors = self.index_tensors("qo_indptr", "page_indptr", "page_ids", "lengths", on_host=on_host)
        wrapper.plan(*tensors, 16, 512, 64, PAGE_SIZE, causal, self.SM_SCALE, torch.bfloat16, torch.bfloat16)

    def cache(self):
        return self.backend.array(self.paged(self.k[:, 0]))

    def check(self, result, causal=True):
        # A GPU rounds the pieces of a request before it merges them.
        super().check(result, causal=causal, sm_scale=self.SM_SCALE, merges=int(self.backend.on_gpu))


def latent_arguments(q, cache):
    return q[..., :512], q[..., 512:], cache[..., :512], cache[..., 512:]


class CascadeStep:
    """Three requests share 40 keys, the first two 19 more, and each has its own."""

    def __init__(self, backend, rng, kv_lens, qo_lens):
        shapes = [([40], [sum(qo_lens)]), ([19, 0], [sum(qo_lens[:2]), qo_lens[2]]), (kv_lens, qo_lens)]
        self.backend = backend
        self.levels = [
            Step(backend, rng, *shape, pages=np.arange(level, PAGES, 3)) for level, shape in enumerate(shapes)
        ]

    def plan(self, wrapper, **options):
        wrapper.plan(
            *zip(*[level.prefill() for level in self.levels], strict=True), *HEADS, PAGE_SIZE, **options
        )

    def queries(self):
        return self.levels[-1].queries()

    def cache(self):
        first, second, third = (level.cache() for level in self.levels)
        return first.fmax(second).fmax(third)

    def check(self, out, **options):
        (everyone,), groups, own = (list(level.requests()) for level in self.levels)
        for request, group in zip(own, [groups[0], *groups], strict=True):
            k, v = (np.concatenate([each[part] for each in (everyone, group, request)]) for part in (1, 2))
            rows = request[0]
            assert_attended(self.backend, out[rows], None, self.levels[-1].q[rows], k, v, merges=2, **options)
