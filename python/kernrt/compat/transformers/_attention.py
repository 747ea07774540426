"""The attention function, which Transformers calls once a layer."""

from functools import partial
from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

from kernrt._op import Array
from kernrt.compat.transformers._configurations import configuration_name
from kernrt.compat.transformers._deferred import Deferred, values_of
from kernrt.compat.transformers._forward_pass import FORWARD_PASS
from kernrt.compat.transformers._masks import carried_visibility
from kernrt.compat.transformers._visibility import (
    Visibility,
    causal_visibility,
    full_visibility,
    visibility_of_tensor,
)

# Arguments that change the result. A model also passes on many that are not meant for attention.
_UNSERVED = {
    "position_bias": "a bias on the scores",
    "head_mask": "a factor on the weights",
    "indices": "keys that an indexer selects",
    "block_indices": "keys that an indexer selects",
    "sinks": "sinks other than s_aux",
}
_ADVICE = 'Use attn_implementation="eager"'


def attend(
    module: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Array | None = None,
    **options: Any,
) -> tuple[Array, None]:
    """Takes `[batch, heads, tokens, dim]`, and returns `[batch, tokens, heads, dim]` and no weights."""
    query, key, value = _as_kernrt_reads(query), _as_kernrt_reads(key), _as_kernrt_reads(value)
    _refuse_unserved(module, query, key, value, dropout, options)
    batch, kv_heads, keys, dim_v = value.shape
    _, heads, queries, dim = query.shape
    if batch == 0 or queries == 0 or keys == 0:
        return query.new_zeros(batch, queries, heads, dim_v), None

    visibility = _visibility(module, attention_mask, query, batch, keys, options)
    bounds = options.get("cu_seq_lens_q")
    if bounds is not None and bounds.shape[0] > batch + 1 and not visibility.can_divide_rows:
        raise ValueError(
            "kernrt: cu_seq_lens_q marks packed sequences, and the model's mask does not. "
            "Pass position_ids that restart, use_cache=False, and no attention_mask"
        )
    name = configuration_name(
        query.dtype, heads, kv_heads, dim, dim_v, dim**-0.5 if scaling is None else scaling, softcap or 0.0,
        visibility.causal, visibility.window_left,
    )  # fmt: skip
    if visibility.page_table is None:
        # A copy only for several rows of packed sequences, which have no cache.
        key, value = key.transpose(0, 1).flatten(1, 2), value.transpose(0, 1).flatten(1, 2)
    rows = query.expand(batch, -1, -1, -1).transpose(1, 2).flatten(0, 1)
    plan = visibility.plan(name, batch, queries, keys)
    out = plan.run(rows, key, value, visibility.page_table, mask=visibility.mask, sinks=s_aux)
    return out.view(batch, queries, heads, dim_v), None


def _as_kernrt_reads(tensor: Array) -> Array:
    # Under autocast, rotation leaves queries and keys in float32.
    if torch.is_autocast_enabled(tensor.device.type):
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _refuse_unserved(
    module: Any, query: Array, key: Array, value: Array, dropout: float, options: dict[str, Any]
) -> None:
    if dropout:
        raise ValueError(f"kernrt: attention dropout is {dropout}, and kernrt has none. Call model.eval()")
    if options.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise ValueError(f"kernrt: output_attentions is set, and kernrt never stores the weights. {_ADVICE}")
    for name, meaning in _UNSERVED.items():
        if options.get(name) is not None:
            raise ValueError(
                f"kernrt: the model passes {name}, and kernrt does not take {meaning}. {_ADVICE}"
            )
    if type(options.get("cache")).__name__ == "PagedAttentionCache":
        raise ValueError("kernrt: the cache is that of continuous batching, which kernrt does not fill")
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        raise ValueError(
            "kernrt: attention's inputs require a gradient, and kernrt computes none. "
            "Call the model under torch.no_grad() or torch.inference_mode()"
        )
    if query.is_cuda and query.dtype == torch.float32:
        raise TypeError("kernrt: the model is float32, expected float16 or bfloat16 on a GPU, or autocast")
    if key.shape[0] != value.shape[0] or (query.shape[0] != 1 and query.shape[0] != key.shape[0]):
        raise ValueError(
            f"kernrt: query, key and value have batches of {query.shape[0]}, {key.shape[0]} and "
            f"{value.shape[0]}, expected the same"
        )


def _visibility(
    module: Any, mask: Array | None, query: Array, batch: int, keys: int, options: dict[str, Any]
) -> Visibility:
    """A mask says everything, as it does to eager attention. The layer's own options count without one."""
    queries = query.shape[2]
    causal: bool | None = None
    window: int | None = None
    if mask is None:
        causal, window = options.get("is_causal"), options.get("sliding_window")
        if causal is None:
            causal = getattr(module, "is_causal", False)
        if causal:
            make = partial(causal_visibility, batch, queries, keys, (window or 0) - 1, None, query.device)
        elif window is None:
            make = partial(full_visibility, batch, queries, keys, query.device)
        else:
            raise ValueError(
                f"kernrt: a layer that is not causal has a sliding_window and no mask. {_ADVICE}"
            )
    elif not isinstance(mask, torch.Tensor):
        raise TypeError(f"kernrt: attention_mask has type {type(mask).__name__}, expected a tensor")
    elif (carried := carried_visibility(mask, batch, queries, keys)) is not None:
        return carried
    else:
        mask = values_of(mask) if isinstance(mask, Deferred) else mask
        make = partial(visibility_of_tensor, mask, batch, queries, keys)
    # A graph must not hold what was made outside it.
    if is_tracing(query):
        return make()
    return FORWARD_PASS.share(module, mask, (batch, queries, keys, causal, window, query.device), make)
