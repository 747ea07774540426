"""The part of a configuration that a variant is compiled for."""

from typing import NamedTuple


class CompiledShape(NamedTuple):
    """What the kernels are compiled for. Head counts, masks, layouts and scales stay run-time values."""

    head_dim: int
    head_dim_v: int
    q_dtype: str
    kv_dtype: str
    out_dtype: str
    rotates: bool
    bends_scores: bool  # by a soft cap or ALiBi
    invariant: bool
    portable: bool  # keeps Hopper on the kernel that other GPUs run
