"""An MLA case, as attention with one KV head whose values are its keys: inputs, check and kernrt's calls.

A sweep over handles needs only these pieces:

    inputs = make_inputs(shape)
    error_of = checker(inputs)
    for mla in handles:
        calls = kernrt_calls(mla, inputs)
        print(error_of(calls[0]()), gpu_time(calls))
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import kernrt
from benchmarks import attention, timing
from benchmarks.attention import Inputs, Layer, Shape, plan_options
from benchmarks.attention_reference import reference
from benchmarks.harness import BF16_BYTES, Tensor, relative_error
from benchmarks.timing import Call

LATENT, ROTARY = 512, 64
SM_SCALE = 192**-0.5
# Of an FP8 cache.
KV_SCALE = 0.75


@dataclass(frozen=True)
class LatentShape(Shape):
    num_kv_heads: int = 1
    head_dim: int = LATENT + ROTARY
    page_size: int = 64

    @property
    def input_bytes(self) -> int:
        key_bytes = self.head_dim * int(getattr(torch, self.cache_dtype).itemsize)
        return self.query_elements * BF16_BYTES + sum(self.kv_lens) * key_bytes

    @property
    def flops(self) -> float:
        # The rotary channels have no part in the second product.
        return super().flops * (self.head_dim + LATENT) / (2 * self.head_dim)

    @property
    def floor_us(self) -> float:
        out_bytes = sum(self.qo_lens) * self.num_qo_heads * LATENT * BF16_BYTES
        return timing.floor_us(self.input_bytes + out_bytes, self.flops)


def uniform(heads: int, batch: int, kv_len: int, qo_len: int = 1, **options: Any) -> LatentShape:
    return LatentShape((qo_len,) * batch, (kv_len,) * batch, num_qo_heads=heads, **options)


def make_inputs(shape: LatentShape, device: str = "cuda") -> Inputs:
    inputs = attention.make_inputs(shape, device)
    layers = [Layer(q, k, k) for q, k, _ in inputs.layers]
    return replace(inputs, layers=layers, run_options={"kv_scale": KV_SCALE} if shape.kv_dtype else {})


def parts(array: Tensor) -> tuple[Tensor, Tensor]:
    return array[..., :LATENT], array[..., LATENT:]


def new_out(inputs: Inputs) -> Tensor:
    return parts(inputs.new_out())[0].contiguous()


def checker(inputs: Inputs) -> Callable[[Tensor], float]:
    """A function that gives the error of an output for the first layer."""
    kv_scale = inputs.run_options.get("kv_scale", 1.0)
    # The reference divides scores by the root of the head size.
    scales = {"q_scale": SM_SCALE * inputs.shape.head_dim**0.5, "k_scale": kv_scale, "v_scale": kv_scale}
    rows, expected = reference(replace(inputs, run_options=scales))
    return lambda out: relative_error(out[rows], parts(expected)[0]) if out.isfinite().all() else math.inf


def make_mla(shape: LatentShape, **tuning: int) -> kernrt.MLA:
    return kernrt.MLA(
        num_heads=shape.num_qo_heads,
        dtype=shape.dtype,
        sm_scale=SM_SCALE,
        kv_dtype=shape.kv_dtype,
        causal=shape.causal,
        batch_invariant=shape.batch_invariant,
        _tuning=tuple(tuning.items()),
    )


def kernrt_calls(mla: kernrt.MLA, inputs: Inputs) -> list[Call]:
    """Plan once, and return each layer's `run`."""
    run = partial(mla.plan(inputs.kv_lens, **plan_options(inputs)).run, **inputs.run_options)
    return [
        partial(run, *parts(q), k[:, :, 0], inputs.page_table, out=new_out(inputs))
        for q, k, _ in inputs.layers
    ]
