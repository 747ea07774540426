"""One `kernrt.Attention` for each configuration, to be had within compiled code too."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

import kernrt

_FIELDS = (
    "num_qo_heads", "num_kv_heads", "head_dim", "head_dim_v", "sm_scale", "soft_cap", "causal", "window_left"
)  # fmt: skip


class _Made:
    """Has an attribute for each. Dynamo would not see what a dictionary gains while it traces."""


_MADE = _Made()


def configuration_name(dtype: Any, *values: float) -> str:
    """Make the `Attention` with these values of `_FIELDS` unless there is one, and return its name."""
    if torch.compiler.is_compiling():
        values = tuple([guard_scalar(value) for value in values])
    return _make(dtype, *values)


def configuration(name: str) -> kernrt.Attention:
    attention: kernrt.Attention = getattr(_MADE, name)
    return attention


def _make(dtype: Any, *values: Any) -> str:
    name = "_".join(map(str, (dtype, *values))).translate(_TO_IDENTIFIER)
    if not hasattr(_MADE, name):
        options = dict(zip(_FIELDS, values, strict=True))
        setattr(_MADE, name, kernrt.Attention(dtype=dtype, layout="HND", **options))
    return name


_TO_IDENTIFIER = str.maketrans(".-+", "dmp")
# Dynamo then runs it for real, as it cannot trace the constructor's call into the library.
torch.compiler.assume_constant_result(_make)
