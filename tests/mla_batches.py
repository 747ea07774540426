"""Attention's seeded batches, for MLA: one KV head, whose values are the first channels of its keys."""

import numpy as np

import kernrt
from attention_batches import STORAGE, Batch
from attention_bounds import Arithmetic, assert_within, error_bounds
from reference.mla import mla

LATENT, ROTARY = 512, 64
SM_SCALE = 192**-0.5


def parts(array):
    return array[..., :LATENT], array[..., LATENT:]


def moved(backend, arguments):
    def move(each):
        if isinstance(each, tuple):
            return tuple(map(move, each))
        return backend.array(each) if isinstance(each, np.ndarray) else each

    return {name: move(each) for name, each in arguments.items()}


class LatentBatch(Batch):
    """`q` and the `keys` have all 576 channels. A test may change them until the batch is first checked.

    `paired` gives the cache in its two parts. `kv_scale` is a number or an array.
    """

    def __init__(
        self, kv_lens, qo_lens=None, *, heads=16, sm_scale=SM_SCALE, page_size=64, paired=False,
        kv_scale=None, **options,
    ):  # fmt: skip
        sizes = {"heads": (heads, 1), "head_dim": LATENT + ROTARY, "head_dim_v": LATENT}
        super().__init__(kv_lens, qo_lens, sm_scale=sm_scale, page_size=page_size, **sizes, **options)
        self.paired, self.kv_scale = paired, kv_scale
        self._expected = {}

    def _values_for(self, keys, draw):
        return parts(keys)[0]

    def __repr__(self):
        return f"{super().__repr__()}, paired={self.paired}, kv_scale={self.kv_scale!r}"

    def attention(self, **tuning):
        dtypes = {"dtype": self.dtype, "kv_dtype": self.kv_dtype}
        return kernrt.MLA(num_heads=self.heads[0], **dtypes, **self.options, _tuning=tuple(tuning.items()))

    def inputs(self, *, unused=np.nan, pages=None, width=None):
        table, leading_axes, slots = self.placement(pages, width)
        cache = np.full((*leading_axes, self.head_dim), unused, STORAGE[self.kv_dtype])
        if self.keys:
            cache.reshape(-1, 1, self.head_dim)[slots] = np.concatenate(self.keys)
        q_nope, q_pe = map(np.copy, parts(self.q))
        arrays = {"q_nope": q_nope, "q_pe": q_pe, "cache": parts(cache) if self.paired else cache} | table
        return arrays if self.kv_scale is None else arrays | {"kv_scale": self.kv_scale}

    def run(self, backend, plan=None, **replaced):
        plan = plan or self.plan(backend)
        results = plan.run(**moved(backend, self.inputs() | self.outputs() | replaced))
        return tuple(map(backend.float64, results))

    def expected(self, request, on_gpu):
        """The reference's two results, and their bounds."""
        if (request, on_gpu) not in self._expected:
            q, keys = self.q[self.rows_of(request)], self.keys[request].astype(np.float64)
            scale = 1.0 if self.kv_scale is None else np.float32(self.kv_scale).item()
            options = {name: self.options[name] for name in ("sm_scale", "causal")}
            # A GPU rounds the pieces of a cut request before it merges them.
            rounds_pieces = on_gpu and not self.options.get("batch_invariant")
            arithmetic = Arithmetic(self.dtype, on_gpu, merges_levels=rounds_pieces)
            self._expected[request, on_gpu] = (
                mla(*parts(q), *parts(keys[:, 0]), kv_scale=scale, **options),
                error_bounds(q, keys, parts(keys)[0], arithmetic, k_scale=scale, v_scale=scale, **options),
            )
        return self._expected[request, on_gpu]

    def check(self, backend, out, lse=None, requests=None, portable=False):
        assert out.shape == self.out_shape
        for request in range(len(self.kv_lens)) if requests is None else requests:
            rows, (expected, bounds) = self.rows_of(request), self.expected(request, backend.on_gpu)
            where = (
                f"request {request} ({self.qo_lens[request]} queries, {self.kv_lens[request]} keys) of {self}"
            )
            if lse is not None:
                assert_within(f"lse of {where}", lse[rows], expected[1], bounds[1])
            assert_within(f"out of {where}", out[rows], expected[0], bounds[0])
        if requests is None:
            assert (out[self.qo_indptr[-1] :] == 0).all(), f"padding of {self}"
            assert lse is None or (lse[self.qo_indptr[-1] :] == -np.inf).all(), f"padding of {self}"
