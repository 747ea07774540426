"""Batches too large for NumPy: PyTorch makes the data, the reference and its bounds on the device."""

import numpy as np
import torch

from attention_batches import Batch
from attention_bounds import FP8_SUM_KEYS, FP8_SUM_STEP, FP32_STEP, UNDERFLOW, assert_within
from backends import FP8_DTYPES, ROUNDING

# The reference takes about this many of a request's scores.
MOST_SCORES = 2**22


def reference(q, k, v, first, end, arithmetic, sm_scale):
    """The output, the log-sum-exp and their `error_bounds`. A token sees the keys from `first` to `end`."""
    (tokens, qo_heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    group, scale, dtype = qo_heads // kv_heads, sm_scale or dim**-0.5, arithmetic.dtype
    # Rows are [kv_heads, group * tokens].
    q = q.double().transpose(0, 1).reshape(kv_heads, group * tokens, dim)
    k, v = k.double().permute(1, 2, 0), v.double().transpose(0, 1)
    j = torch.arange(keys, device=q.device)
    hidden = (j < first.repeat(group)[:, None]) | (j >= end.repeat(group)[:, None])
    scores = (q @ k * scale).masked_fill_(hidden, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    finite_lse = lse.nan_to_num(neginf=0)
    p = (scores - finite_lse).exp()
    out, magnitude, terms = p @ v, p @ v.abs(), q.abs() @ k.abs()

    error = ((dim**0.5 + 8) * scale * terms.amax(-1, keepdim=True) + keys**0.5 + 8) * FP32_STEP
    out_bound, lse_bound = 2 * error * magnitude, error + 2 * FP32_STEP * finite_lse.abs()
    rounding, underflow = arithmetic.weight_errors
    if arithmetic.fp8_products:
        steps = (q.sign() @ k.sign()).abs() / 2 + 3 * dim**0.5 + dim / 32
        moved = p * (scale * FP8_SUM_STEP * (terms + (q @ k).abs()) / 2 * steps).expm1()
        growth = moved.sum(-1, keepdim=True)
        out_bound += (moved @ v.abs() + growth * out.abs()) * growth.exp()
        lost = rounding * (6 * (p * p).sum(-1, keepdim=True).sqrt()).clamp(max=1)
        lost += underflow * p.amax(-1, keepdim=True) * keys
        out_bound += lost * out.abs() + FP8_SUM_KEYS * FP8_SUM_STEP * magnitude
        lse_bound += growth

    out_bound += rounding * torch.minimum(magnitude, 6 * ((p * p) @ (v * v)).sqrt())
    out_bound += underflow * p.amax(-1, keepdim=True) * v.abs().sum(1, keepdim=True)
    for rounded in [magnitude] * arithmetic.merges_levels + [out.abs()]:
        out_bound += ROUNDING[dtype] * (rounded + out_bound) + UNDERFLOW[dtype] * magnitude.sign()
    out, lse, out_bound, lse_bound = (
        each.reshape(qo_heads, tokens, -1).transpose(0, 1) for each in (out, lse, out_bound, lse_bound)
    )
    return (out, lse[..., 0]), (out_bound, lse_bound[..., 0])


class TorchBatch(Batch):
    """Waits for the device only a few times, since each wait is slow where processes share a GPU.

    Of the options, it knows the window, FP8, scales and prefixes.
    """

    def __init__(self, backend, *lengths, **options):
        self.backend, self.device = backend, "cuda" if backend.on_gpu else "cpu"
        super().__init__(*lengths, **options)

    def _normals(self):
        generator = torch.Generator(self.device).manual_seed(self.seed)

        def draw(shape, dtype):
            # PyTorch has few ops for FP8, so its values are held in bfloat16.
            held = torch.bfloat16 if dtype in FP8_DTYPES else getattr(torch, dtype)
            values = torch.randn(shape, generator=generator, dtype=held, device=self.device)
            return values.to(getattr(torch, dtype)).to(held)

        return draw

    def _moved(self, values):
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def inputs(self):
        table, leading_axes, slots = self.placement()
        arrays = {"q": self.q.to(getattr(torch, self.dtype))}
        slots, unread = self._moved(slots), self._moved(self.unread_keys())
        for name, rows in (("k", torch.cat(self.keys)), ("v", torch.cat(self.values))):
            cache = rows.new_full((*leading_axes, *rows.shape[1:]), torch.nan)
            cache.flatten(0, -3)[slots] = rows.masked_fill_(unread[:, None, None], torch.nan)
            cache = cache.transpose(-2, -3).contiguous() if self.layout == "HND" else cache
            arrays[name] = cache.to(getattr(torch, self.kv_dtype))
        return arrays | {name: self._moved(values) for name, values in (table | self.head_values).items()}

    def visible_keys(self):
        """For each row of q, the first and the end."""
        end = np.repeat(self.kv_lens, self.qo_lens)
        positions = end - np.repeat(self.qo_indptr[1:], self.qo_lens) + np.arange(len(end))
        window = self.options.get("window_left", -1)
        first = positions - window if window >= 0 else np.zeros_like(positions)
        end = positions + 1 if self.options["causal"] else end
        return np.pad(np.stack([first, end]).clip(0), [(0, 0), (0, self.padding)])

    def expected(self, request, rows, arithmetic=None):
        """The `reference` for some rows of q, all of one request that has keys."""
        rows, *visible = self._moved(np.stack([rows, *self.visible_keys()[:, rows]]))
        arrays = {"q_scale": self.q[rows], "k_scale": self.keys[request], "v_scale": self.values[request]}
        for name, scales in self.head_values.items():
            arrays[name] = arrays[name].double() * self._moved(scales)[:, None]
        arithmetic = arithmetic or self.arithmetic(self.backend, request)
        return reference(*arrays.values(), *visible, arithmetic, self.options["sm_scale"])

    def _sampled_rows(self, request, rng):
        rows = np.arange(*self.qo_indptr[request : request + 2])
        count = max(4, MOST_SCORES // (self.heads[0] * int(self.kv_lens[request])))
        return rows if len(rows) <= count else np.unique([rows[0], rows[-1], *rng.choice(rows, count)])

    def check_sample(self, out, lse, portable=False):
        """Every row is finite or, if it sees no key, zeros and -inf. A sample matches the reference."""
        assert out.shape == self.out_shape
        blind = self._moved(self.visible_keys()[1] == 0)[:, None]
        sane = torch.where(
            blind, (out == 0).all(-1) & lse.isneginf(), out.isfinite().all(-1) & lse.isfinite()
        )
        passed, comparisons, rng = sane.all(), [], np.random.default_rng(self.seed)
        for request in np.flatnonzero((self.qo_lens > 0) & (self.kv_lens > 0)):
            rows = self._sampled_rows(request, rng)
            index = self._moved(rows)
            results = ("out", "lse"), (out[index].double(), lse[index].double())
            wanted = self.expected(request, rows, self.arithmetic(self.backend, request, portable))
            for name, got, expected, bound in zip(*results, *wanted, strict=True):
                passed &= ((got == expected) | ((got - expected).abs() <= bound)).all()
                comparisons.append((name, request, rows, (got, expected, bound)))
        if passed:
            return
        assert sane.all(), f"(token, head) {(~sane).nonzero()[:20].tolist()} of {self}"
        for name, request, rows, arrays in comparisons:
            where = f"{name} of request {request}, sampled at rows {rows[:20].tolist()}, of {self}"
            assert_within(where, *(array.cpu().numpy() for array in arrays))
        raise AssertionError(f"the device and NumPy disagree about {self}")
