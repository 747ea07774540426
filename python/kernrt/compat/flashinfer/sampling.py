"""Drawing tokens, and the filters that go with it.

A threshold is a number or a tensor. With `indices`, draw `n` comes from row `indices[n]`. Among equal values
at a cutoff, the filters keep the lower ids.
"""

from typing import Any

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import expect_indices, expect_one_of, expect_tensor

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    return _draw("sampling_from_logits", logits, indices, generator, check_nan)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    return _draw("sampling_from_probs", probs, indices, generator, check_nan)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    """A tensor `top_p` has an element for each row."""
    op = "top_p_sampling_from_probs"
    return _draw(op, probs, indices, generator, check_nan, **_by_draw(op, probs, indices, top_p=top_p))


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    """A tensor `top_k` has an element for each draw."""
    return _draw("top_k_sampling_from_probs", probs, indices, generator, check_nan, top_k=top_k)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    """A tensor `min_p` has an element for each draw."""
    return _draw("min_p_sampling_from_probs", probs, indices, generator, check_nan, min_p=min_p)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    """`top_p` is a share of what `top_k` leaves, or for "joint" of the whole row. Tensors go by row."""
    op = "top_k_top_p_sampling_from_logits"
    filters = _both_filters(op, logits, indices, top_k, top_p, filter_apply_order)
    return _draw(op, logits, indices, generator, check_nan, **filters)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
) -> Tensor:
    """The same, from probabilities."""
    op = "top_k_top_p_sampling_from_probs"
    filters = _both_filters(op, probs, indices, top_k, top_p, filter_apply_order)
    return _draw(op, probs, indices, generator, check_nan, **filters)


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float) -> Tensor:
    return kernrt.renormalize(probs, top_p=top_p, out=probs.new_empty(probs.shape, dtype=torch.float32))


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int) -> Tensor:
    return kernrt.renormalize(probs, top_k=top_k, out=probs.new_empty(probs.shape, dtype=torch.float32))


top_p_renorm_prob = top_p_renorm_probs
top_k_renorm_prob = top_k_renorm_probs


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    return kernrt.filter_logits(logits.float(), top_k=top_k)


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens, the count of drafts that pass a test, and the count of those that are emitted.

    The counts are added into the two buffers, where those are given.
    """
    op = "chain_speculative_sampling"
    passed_total, emitted_total = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    expect_tensor(op, "target_probs", target_probs, 3)
    for name, total in (("accepted_token_num", passed_total), ("emitted_draft_token_num", emitted_total)):
        if total is not None:
            expect_indices(op, f"maybe_output_{name}", total, len(target_probs))
    if draft_probs.dtype != target_probs.dtype:
        draft_probs, target_probs = draft_probs.float(), target_probs.float()
    tokens, emitted, passed = kernrt.verify_chain(
        draft_probs, draft_token_ids, target_probs, seed=_seed(target_probs, generator), return_passed=True
    )
    return (
        tokens,
        passed if passed_total is None else passed_total.add_(passed),
        emitted if emitted_total is None else emitted_total.add_(emitted),
    )


def _seed(beside: Tensor, generator: torch.Generator | None) -> Tensor:
    """Drawn on the device, so the generator advances in each replay of a graph, as for PyTorch's own ops."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=beside.device, generator=generator)


def _draw(
    op: str,
    rows: Tensor,
    indices: Tensor | None,
    generator: torch.Generator | None,
    check_nan: bool,
    **filters: Any,
) -> Tensor:
    name = op.rpartition("_")[2]
    expect_tensor(op, name, rows, 2)
    if check_nan and rows.isnan().any():
        raise ValueError(f"{op}: {name} contains NaN")
    return kernrt.sample(
        rows, seed=_seed(rows, generator), from_probs=name == "probs", indices=indices, **filters
    )


def _both_filters(
    op: str, rows: Tensor, indices: Tensor | None, top_k: Any, top_p: Any, order: str
) -> dict[str, Any]:
    expect_one_of(op, "filter_apply_order", order, "top_k_first", "joint")
    return _by_draw(op, rows, indices, top_k=top_k, top_p=top_p) | {"joint": order == "joint"}


def _by_draw(op: str, rows: Tensor, indices: Tensor | None, **thresholds: Any) -> dict[str, Any]:
    """kernrt's thresholds go by draw, and these by row."""
    for name, value in thresholds.items():
        if indices is None or not isinstance(value, Tensor) or value.numel() == 1:
            continue
        if value.shape != rows.shape[:1]:
            raise ValueError(
                f"{op}: {name} has shape {list(value.shape)}, expected one for each of {len(rows)} rows"
            )
        # A bad index is left for `sample` to report, since PyTorch's assertion would end the CUDA context.
        thresholds[name] = value[indices.clamp(0, len(rows) - 1)]
    return thresholds
