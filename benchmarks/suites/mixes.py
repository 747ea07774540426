"""From all decodes to all prefill: a chunk of a prompt on 4,096 keys, beside decodes on 2,048."""

from benchmarks.attention import Shape
from benchmarks.attention_case import AttentionCase
from benchmarks.harness import Suite

CHUNKS_AND_DECODES = [
    (0, 256), (32, 254), (128, 248), (256, 240), (512, 224), (1024, 192), (1536, 160), (2048, 128),
    (2560, 96), (3072, 64), (3584, 32), (3840, 16), (4032, 4), (4080, 1), (4096, 0),
]  # fmt: skip


def _shape(chunk: int, decodes: int) -> Shape:
    prompts = int(chunk > 0)
    return Shape((chunk,) * prompts + (1,) * decodes, (4096,) * prompts + (2048,) * decodes)


SHAPES = {f"{chunk} + {decodes} decodes": _shape(chunk, decodes) for chunk, decodes in CHUNKS_AND_DECODES}

SUITE = Suite(
    [AttentionCase(name, shape) for name, shape in SHAPES.items()],
    peers=["kernrt, in turn", "FlashInfer BatchAttention"],
)
