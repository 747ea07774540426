"""One attention layer with each request's keys divided among ranks: prompts in chunks, and then decodes.

torchrun --standalone --nproc-per-node 3 examples/context_parallel.py
JAX_NUM_CPU_DEVICES=3 python examples/context_parallel.py --framework jax --device cpu
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401, which teaches NumPy the name bfloat16
import numpy as np
from numpy.typing import NDArray

import kernrt
from generate import positive
from serving.cache import Cache, empty_cache
from serving.context_attention import ContextParallelAttention, NewTokens
from serving.frameworks import SHARDED_FRAMEWORK_NAMES, Array, Framework, open_ranks
from serving.scheduler import PAGE_SIZE

QO_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64
DEFAULT_PROMPT_LENS = [2000, 300, 5]

Step: TypeAlias = Callable[[Cache, NewTokens], tuple[Array, Cache]]


class Text(NamedTuple):
    """All of one request's tokens, each [tokens, heads, head_dim]."""

    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]


def under_torchrun(attention: ContextParallelAttention, framework: Framework) -> Step:
    import torch
    import torch.distributed as dist

    def all_gather(own: Array) -> Array:
        # Gloo works in host memory. With a GPU for each rank, gather in an NCCL group instead.
        gathered = torch.empty(framework.ways, *own.shape, dtype=own.dtype)
        dist.all_gather(list(gathered), own.cpu())
        return gathered.to(own.device)

    return partial(attention.step, framework.rank, all_gather)


def under_shard_map(attention: ContextParallelAttention, framework: Framework) -> Step:
    import jax

    from serving.frameworks.jax_mesh import RANKS, JaxMesh, split_along

    def step(cache: Cache, new: NewTokens) -> tuple[Array, Cache]:
        all_gather = partial(jax.lax.all_gather, axis_name=RANKS)
        return attention.step(jax.lax.axis_index(RANKS), all_gather, cache, new)

    assert isinstance(framework, JaxMesh)
    whole, by_page = jax.sharding.PartitionSpec(), split_along(1)
    # JAX does not infer that what is gathered is equal on all ranks.
    mapped = jax.shard_map(
        step, mesh=framework.mesh, in_specs=(by_page, whole), out_specs=(whole, by_page), check_vma=False
    )
    jitted: Step = jax.jit(mapped, donate_argnums=0)
    return jitted


RUNNERS = {"torch": under_torchrun, "jax": under_shard_map}


def random_texts(lengths: Sequence[int], dtype: str) -> list[Text]:
    """The same on every rank."""
    normal = np.random.default_rng(0).standard_normal
    return [
        Text(*(normal((length, heads, HEAD_DIM)).astype(dtype) for heads in (QO_HEADS, KV_HEADS, KV_HEADS)))
        for length in lengths
    ]


def attend(
    name: str, framework: Framework, texts: Sequence[Text], chunk: int, decodes: int
) -> list[NDArray[Any]]:
    """Each text's output. Its last `decodes` tokens come one at a time, and the others `chunk` at a time."""
    attention = ContextParallelAttention(framework.ways, QO_HEADS, KV_HEADS, HEAD_DIM, framework.dtype)
    step = RUNNERS[name](attention, framework)
    stripes = [math.ceil(len(text.q) / attention.stripe_size) for text in texts]
    page_table = np.add.outer(np.cumsum([0, *stripes[:-1]]), np.arange(max(stripes))).astype(np.int32)
    cache = empty_cache(framework, (sum(stripes), PAGE_SIZE, KV_HEADS, HEAD_DIM), axis=1)

    outputs = [np.zeros(text.q.shape) for text in texts]
    for spans in _schedule([len(text.q) - decodes for text in texts], chunk, decodes):
        new = _new_tokens(texts, spans, page_table, chunk)
        out, cache = step(
            cache, NewTokens(*(None if part is None else framework.array(part) for part in new))
        )
        rows = np.split(_on_host(out), np.cumsum([len(span) for span in spans]))
        for output, span, own_rows in zip(outputs, spans, rows, strict=False):
            output[span] = own_rows
    return outputs


def _schedule(prompt_lens: Sequence[int], chunk: int, decodes: int) -> Iterator[list[range]]:
    """For each step, the positions that each request computes."""
    for start in range(0, max(prompt_lens), chunk):
        yield [range(min(start, length), min(start + chunk, length)) for length in prompt_lens]
    for index in range(decodes):
        yield [range(length + index, length + index + 1) for length in prompt_lens]


def _new_tokens(texts: Sequence[Text], spans: Sequence[range], page_table: Array, chunk: int) -> NewTokens:
    """Steps of chunks are padded to one shape, so that JAX compiles only that and the decode."""
    qo_indptr = np.cumsum([0, *map(len, spans)], dtype=np.int32)
    is_decode = all(len(span) == 1 for span in spans)
    padding = [(0, 0 if is_decode else len(texts) * chunk - qo_indptr[-1]), (0, 0), (0, 0)]
    q, k, v = (
        np.pad(np.concatenate([part[span] for part, span in zip(parts, spans, strict=True)]), padding)
        for parts in zip(*texts, strict=True)
    )
    kv_lens = np.array([span.stop for span in spans], np.int32)
    return NewTokens(q, k, v, kv_lens, page_table, None if is_decode else qo_indptr)


def _on_host(array: Array) -> NDArray[np.float32]:
    # NumPy takes neither a GPU's tensors nor PyTorch's bfloat16.
    return np.asarray(array.float().cpu() if hasattr(array, "cpu") else array, np.float32)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Context-parallel attention, beside the same on one CPU.")
    add = parser.add_argument
    add("--framework", choices=SHARDED_FRAMEWORK_NAMES, default="torch", help="(default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], help="(default: cuda where the framework and kernrt have it)")
    add("--ways", type=positive, help="the number of ranks (default: torchrun's, or all of JAX's devices)")
    add("--prompt-len", type=positive, action="append", help=f"repeatable (default: {DEFAULT_PROMPT_LENS})")
    add("--chunk", type=positive, default=256, help="a prompt's tokens in a step (default: %(default)s)")
    add("--decodes", type=positive, default=8, help="steps after the prompts (default: %(default)s)")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    lengths = [length + options.decodes for length in options.prompt_len or DEFAULT_PROMPT_LENS]
    try:
        with open_ranks(options.framework, options.device, ways=options.ways) as framework:
            texts = random_texts(lengths, framework.dtype)
            outputs = attend(options.framework, framework, texts, options.chunk, options.decodes)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")
    if framework.rank != 0:
        return
    for text, output in zip(texts, outputs, strict=True):
        difference = np.abs(output - _on_host(kernrt.attention(*text, causal=True))).max()
        print(
            f"{len(text.q)} keys, {framework.ways} ways: within {difference:.1e} of unsharded attention "
            f"({options.framework}, {framework.device}, {framework.dtype})"
        )


if __name__ == "__main__":
    main()
