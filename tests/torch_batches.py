"""Batches too large for NumPy: PyTorch makes the data, the reference and its bounds on the device."""

import numpy as np
import torch

from attention_batches import FP32_STEP, UNDERFLOW, Batch, assert_within
from backends import ROUNDING

# The reference takes about this many of a request's scores.
MOST_SCORES = 2**22


def reference(q, k, v, visible, dtype, rounds_probabilities, sm_scale):
    """The output, the log-sum-exp and their `error_bounds`. Each token sees its first `visible` keys."""
    (tokens, qo_heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    group, scale = qo_heads // kv_heads, sm_scale or dim**-0.5
    # Rows are [kv_heads, group * tokens].
    q = q.double().transpose(0, 1).reshape(kv_heads, group * tokens, dim)
    k, v = k.double().permute(1, 2, 0), v.double().transpose(0, 1)
    hidden = torch.arange(keys, device=q.device) >= visible.repeat(group)[:, None]
    scores = (q @ k * scale).masked_fill_(hidden, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    finite_lse = lse.nan_to_num(neginf=0)
    p = (scores - finite_lse).exp()
    out, magnitude = p @ v, p @ v.abs()

    score_error = (dim**0.5 + 8) * FP32_STEP * scale * (q.abs() @ k.abs()).amax(-1, keepdim=True)
    error = score_error + (keys**0.5 + 8) * FP32_STEP
    out_bound = 2 * error * magnitude
    if rounds_probabilities:
        out_bound += ROUNDING[dtype] * torch.minimum(magnitude, 6 * ((p * p) @ (v * v)).sqrt())
        out_bound += UNDERFLOW[dtype] * p.amax(-1, keepdim=True) * v.abs().sum(1, keepdim=True)
    out_bound += ROUNDING[dtype] * (out.abs() + out_bound) + UNDERFLOW[dtype] * magnitude.sign()
    lse_bound = error + 2 * FP32_STEP * finite_lse.abs()
    out, lse, out_bound, lse_bound = (
        each.reshape(qo_heads, tokens, -1).transpose(0, 1) for each in (out, lse, out_bound, lse_bound)
    )
    return (out, lse[..., 0]), (out_bound, lse_bound[..., 0])


class TorchBatch(Batch):
    """Waits for the device only a few times, since each wait is slow where processes share a GPU."""

    def __init__(self, backend, *lengths, **options):
        self.device = "cuda" if backend.on_gpu else "cpu"
        super().__init__(*lengths, **options)

    def _normals(self):
        generator, dtype = torch.Generator(self.device).manual_seed(self.seed), getattr(torch, self.dtype)
        return lambda shape: torch.randn(shape, generator=generator, dtype=dtype, device=self.device)

    def _moved(self, values):
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def inputs(self):
        table, leading_axes, slots = self.placement()
        arrays, slots = {"q": self.q}, self._moved(slots)
        for name, rows in (("k", torch.cat(self.keys)), ("v", torch.cat(self.values))):
            cache = rows.new_full((*leading_axes, *rows.shape[1:]), torch.nan)
            cache.flatten(0, -3)[slots] = rows
            arrays[name] = cache.transpose(-2, -3).contiguous() if self.layout == "HND" else cache
        return arrays | {name: self._moved(values) for name, values in table.items()}

    def visible_keys(self):
        """For each row of q."""
        keys = np.repeat(self.kv_lens, self.qo_lens)
        if self.options["causal"]:
            keys = keys - np.repeat(self.qo_indptr[1:] - 1, self.qo_lens) + np.arange(len(keys))
        return np.pad(keys.clip(0), (0, self.padding))

    def expected(self, request, rows):
        """The `reference` for some rows of q, all of one request that has keys."""
        rows, visible = self._moved(np.stack([rows, self.visible_keys()[rows]]))
        arrays = self.q[rows], self.keys[request], self.values[request]
        return reference(*arrays, visible, self.dtype, self.device == "cuda", self.options["sm_scale"])

    def _sampled_rows(self, request, rng):
        rows = np.arange(*self.qo_indptr[request : request + 2])
        count = max(4, MOST_SCORES // (self.heads[0] * int(self.kv_lens[request])))
        return rows if len(rows) <= count else np.unique([rows[0], rows[-1], *rng.choice(rows, count)])

    def check_sample(self, out, lse):
        """Every row is finite or, if it sees no key, zeros and -inf. A sample matches the reference."""
        assert out.shape == self.out_shape
        blind = self._moved(self.visible_keys() == 0)[:, None]
        sane = torch.where(
            blind, (out == 0).all(-1) & lse.isneginf(), out.isfinite().all(-1) & lse.isfinite()
        )
        passed, comparisons, rng = sane.all(), [], np.random.default_rng(self.seed)
        for request in np.flatnonzero((self.qo_lens > 0) & (self.kv_lens > 0)):
            rows = self._sampled_rows(request, rng)
            index = self._moved(rows)
            results = ("out", "lse"), (out[index].double(), lse[index].double())
            for name, got, expected, bound in zip(*results, *self.expected(request, rows), strict=True):
                passed &= ((got == expected) | ((got - expected).abs() <= bound)).all()
                comparisons.append((name, request, rows, (got, expected, bound)))
        if passed:
            return
        assert sane.all(), f"(token, head) {(~sane).nonzero()[:20].tolist()} of {self}"
        for name, request, rows, arrays in comparisons:
            where = f"{name} of request {request}, sampled at rows {rows[:20].tolist()}, of {self}"
            assert_within(where, *(array.cpu().numpy() for array in arrays))
        raise AssertionError(f"the device and NumPy disagree about {self}")
