"""Attention variants beside their definitions in NumPy, and batches that check one against the other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

import kernrt
import variants
from attention_batches import Batch, moved
from attention_bounds import FP32_STEP, UNDERFLOW, Arithmetic, assert_within, error_bounds
from backends import DTYPES, ROUNDING
from reference.attention import attention


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def at(tensor, *indices):
    clamped = (np.clip(index, 0, size - 1) for index, size in zip(indices, tensor.shape, strict=True))
    return tensor[tuple(clamped)].astype(np.float64)


@dataclass(frozen=True)
class Twin:
    """The functions take the variant's variables and extras as attributes. `error` bounds that of a score."""

    variant: kernrt.AttentionVariant
    draw_extras: Callable
    score: Callable = lambda v: v.score
    sees: Callable = lambda v: True
    gain_and_shift: Callable = lambda v: (1.0, 0.0)
    error: float = 0.0


def _for_each_token(batch, of_request):
    """Padding gets the first token's."""
    rows = [
        of_request(kv_len)[np.arange(kv_len - qo_len, kv_len).clip(0)]
        if kv_len
        else of_request(1)[[0] * qo_len]
        for qo_len, kv_len in zip(batch.qo_lens, batch.kv_lens, strict=True)
    ]
    return np.concatenate([*rows, of_request(1)[[0] * batch.padding]]).astype(np.int32)


def _documents(rng, length):
    """For each position, the bounds of its document. Some documents span several blocks of keys."""
    ends = np.cumsum(rng.choice([1, 7, 30, 100, 450], length))
    document = np.searchsorted(ends, np.arange(length), "right")
    return np.stack([np.append(0, ends)[document], ends[document]], 1)


def _draw_documents(batch, rng):
    return {"bounds": _for_each_token(batch, lambda length: _documents(rng, length))}


def _draw_items(batch, rng):
    starts = _for_each_token(batch, lambda length: _documents(rng, length)[:, 0])
    return {"prompt_lens": batch.kv_lens // 5, "item_starts": starts}


EXAMPLES = {
    "sigmoid": Twin(
        variants.SIGMOID, lambda *_: {"bias": -3.5}, lambda v: sigmoid(v.score + v.bias), error=32 * FP32_STEP
    ),
    "relative bias": Twin(
        variants.RELATIVE_BIAS,
        lambda batch, rng: {"bias": rng.standard_normal((batch.heads[0], 2 * 150 + 1), np.float32)},
        lambda v: v.score + at(v.bias, v.head, v.key - v.query + 150),
        error=16 * FP32_STEP,
    ),
    "document mask": Twin(
        variants.DOCUMENT_MASK,
        _draw_documents,
        sees=lambda v: (v.key >= at(v.bounds, v.token, 0)) & (v.key < at(v.bounds, v.token, 1)),
    ),
    "multi-item": Twin(
        variants.MULTI_ITEM,
        _draw_items,
        sees=lambda v: (v.key < at(v.prompt_lens, v.request)) | (v.key >= at(v.item_starts, v.token)),
    ),
    "soft cap": Twin(
        variants.SOFT_CAP,
        lambda *_: {"cap": 1.5},
        lambda v: v.cap * np.tanh(v.score / v.cap),
        error=16 * FP32_STEP,
    ),
}


def _draw_everything(batch, rng):
    def normal(dtype, *shape):
        return rng.standard_normal(shape).astype(DTYPES[dtype])

    return {
        "temperature": np.array(0.75, np.float32),
        "table": normal("bfloat16", len(batch.kv_lens), batch.heads[1], 5),
        "gates": normal("float16", len(batch.q), batch.heads[0], batch.head_dim_v),
        "offsets": rng.integers(-100, 100, batch.heads[0]).astype(np.int8),
        "keeps": rng.random((batch.heads[0], 13)) < 0.7,
        "reaches": rng.choice([0, 3, 90, 400, 2**30], len(batch.q)).astype(np.int32),
        "lookahead": 20,
        "shift": 0.25,
        "shifts": True,
    }


_EVERYTHING = {
    "mask": "keeps(head, (key + 2 * token) % 13)",
    "first_key": "int64_t{query} - 8 * int64_t{reaches(token)} / 8 - request",
    "end_key": "min(query + lookahead, kv_len - request % 2);",
    "output": "value * gates(token, head, channel) + (shifts ? shift * kv_head : 0.f)",
    "tensors": {
        "temperature": ("float32", 0),
        "table": ("bfloat16", 3),
        "gates": (np.float16, 3),
        "offsets": ("int8", 1),
        "keeps": (bool, 2),
        "reaches": ("int32", 1),
    },
    "scalars": {"lookahead": int, "shift": float, "shifts": bool},
}
_SCORE = """
    // The index runs off both ends.
    const float learnt = table(request, kv_head, (key + kv_len) % 7 - 1);
    const float sum = score * temperature() + learnt + offsets(head) / 64.f;
"""


def _sum(v):
    learnt = at(v.table, v.request, v.kv_head, (v.key + v.kv_len) % 7 - 1)
    return v.score * v.temperature + learnt + at(v.offsets, v.head) / 64


def _sees(v):
    is_within = (v.key >= v.query - at(v.reaches, v.token) - v.request) & (
        v.key < np.minimum(v.query + v.lookahead, v.kv_len - v.request % 2)
    )
    return is_within & (at(v.keeps, v.head, (v.key + 2 * v.token) % 13) != 0)


def _gain_and_shift(v):
    return at(v.gates, v.token, v.head, v.channel), v.shift * v.kv_head


# Every piece, with every variable that it knows.
EVERYTHING = Twin(
    kernrt.AttentionVariant("everything", score=_SCORE + "return sum;", **_EVERYTHING),
    _draw_everything, _sum, _sees, _gain_and_shift, 32 * FP32_STEP,
)  # fmt: skip
WITHOUT_SOFTMAX = Twin(
    replace(EVERYTHING.variant, name="unnormalised", score=_SCORE + "return sigmoid(sum);", softmax=False),
    _draw_everything, lambda v: sigmoid(_sum(v)), _sees, _gain_and_shift, 48 * FP32_STEP,
)  # fmt: skip
# Every operation whose scalars are folded together.
FORMULA = Twin(
    kernrt.AttentionVariant(
        "formula",
        score="1 - 3 * sigmoid(.5 + -(gain * tanh((score - 0.25f) / count + 1e-1f) - count) * 2)",
        scalars={"gain": float, "count": int},
    ),
    lambda *_: {"gain": 2.5, "count": 2},
    lambda v: 1 - 3 * sigmoid(0.5 - (v.gain * np.tanh((v.score - 0.25) / v.count + 0.1) - v.count) * 2),
    error=64 * FP32_STEP,
)


class VariantBatch(Batch):
    def __init__(self, twin, *lengths, **options):
        super().__init__(*lengths, variant=twin.variant, **options)
        self.twin, self.extras = twin, twin.draw_extras(self, self._rng)

    def arguments(self, backend, **replaced):
        return moved(backend, self.inputs()) | {"extras": moved(backend, self.extras | replaced)}

    def run(self, backend, plan=None):
        outputs = self.outputs() if self.twin.variant.softmax else {"out": self.outputs()["out"]}
        results = (plan or self.plan(backend)).run(**self.arguments(backend), **moved(backend, outputs))
        return tuple(map(backend.float64, results if self.twin.variant.softmax else [results]))

    def verify(self, backend, promises=False, **tuning):
        self.check(backend, *self.run(backend, self.plan(backend, promises, **tuning)))

    def _variables(self, request):
        kv_len, qo_len = int(self.kv_lens[request]), int(self.qo_lens[request])
        index, head = np.arange(qo_len)[:, None, None], np.arange(self.heads[0])[:, None]
        return SimpleNamespace(
            request=request, token=self.qo_indptr[request] + index, query=kv_len - qo_len + index,
            key=np.arange(kv_len), kv_len=kv_len, head=head, kv_head=head // (self.heads[0] // self.heads[1]),
            channel=np.arange(self.head_dim_v), **self.extras,
        )  # fmt: skip

    def check(self, backend, out, lse=None):
        assert out.shape == self.out_shape
        for request in range(len(self.kv_lens)):
            self._check_request(backend, request, out, lse)
        assert (out[self.qo_indptr[-1] :] == 0).all(), f"padding of {self}"

    def _check_request(self, backend, request, out, lse):
        twin, rows, variables = self.twin, self.rows_of(request), self._variables(request)

        def vary(scores):
            variables.score = scores
            return np.where(twin.sees(variables), twin.score(variables), -np.inf)

        arrays = self.q[rows], self.keys[request], self.values[request]
        options = self.options_of(request) | {"vary": vary, "softmax": twin.variant.softmax}
        expected, expected_lse = attention(*arrays, **options)
        arithmetic = Arithmetic(self.out_dtype, backend.on_gpu)
        bound, lse_bound = error_bounds(*arrays, arithmetic, variant_error=twin.error, **options)
        if twin.variant.output:
            gain, shift = twin.gain_and_shift(variables)
            expected = expected * gain + shift
            # The bound on the product has its rounding already.
            bound = (
                bound * np.abs(gain) + ROUNDING[self.out_dtype] * np.abs(shift) + UNDERFLOW[self.out_dtype]
            )
        where = f"request {request} of {self}"
        if lse is not None:
            assert_within(f"lse of {where}", lse[rows], expected_lse, lse_bound)
        assert_within(f"out of {where}", out[rows], expected, bound)
