"""The model's shape, the steps that are timed, and the least that each could take."""

from dataclasses import dataclass

from benchmarks.harness import BF16_BYTES
from benchmarks.timing import floor_us

PAGE_SIZE = 16
NORM_EPS = 1e-5
ROPE_THETA = 5e5


@dataclass(frozen=True)
class Model:
    """By default, Llama 3 8B."""

    layers: int = 32
    hidden: int = 4096
    mlp: int = 14336
    qo_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 128256

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        return {
            "qkv": ((self.qo_heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "attention_out": (self.hidden, self.qo_heads * self.head_dim),
            "gate_up": (2 * self.mlp, self.hidden),
            "down": (self.hidden, self.mlp),
        }


@dataclass(frozen=True)
class Case:
    """A decode of many requests, or the prefill of one. `kv_len` counts the new tokens."""

    requests: int
    kv_len: int
    is_decode: bool
    # The layers' weights and their inputs. The cache and the head stay in bfloat16.
    is_fp8: bool
    model: Model = Model()

    @property
    def name(self) -> str:
        step = f"decode b{self.requests} kv{self.kv_len}" if self.is_decode else f"prefill s{self.kv_len}"
        return f"{'fp8' if self.is_fp8 else 'bf16'} {step}"

    @property
    def qo_len(self) -> int:
        return 1 if self.is_decode else self.kv_len

    @property
    def tokens(self) -> int:
        return self.requests * self.qo_len

    @property
    def floor_us(self) -> float:
        model = self.model
        weights = sum(rows * columns for rows, columns in model.projections.values())
        width = 1 if self.is_fp8 else BF16_BYTES
        products = floor_us(weights * width, weights * self.tokens * width)
        keys_seen = self.kv_len if self.is_decode else (self.kv_len + 1) / 2
        attention = floor_us(
            2 * self.requests * self.kv_len * model.kv_heads * model.head_dim * BF16_BYTES,
            4 * self.tokens * keys_seen * model.qo_heads * model.head_dim,
        )
        head = model.vocabulary * model.hidden
        return model.layers * (products + attention) + floor_us(head * BF16_BYTES, 2 * head * self.requests)


CASES = [
    case
    for is_fp8 in (False, True)
    for case in (*(Case(batch, 2048, True, is_fp8) for batch in (1, 32, 128)), Case(1, 8192, False, is_fp8))
]
