"""Recognises the mask functions of Transformers that kernrt serves with no mask of queries by keys."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from kernrt._op import Array


class Pattern(NamedTuple):
    causal: bool
    window_left: int = -1
    sequence_ids: Array | None = None


def recognise(function: Any) -> Pattern | None:
    """None is always safe: the function is then evaluated."""
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern(causal=False)
    if torch.compiler.is_compiling():  # Dynamo does not show what a closure holds.
        return None

    causal, windows, sequence_ids, by_position = False, [], [], False
    terms = [function]
    while terms:
        term = terms.pop()
        if term is masking_utils.causal_mask_function:
            causal = True
        elif (inner := _captured(term, "and_masks", "mask_functions")) is not None:
            terms += inner
        elif (inner := _captured(term, "remap_positions_for_packed_sequence", "mask_function")) is not None:
            terms.append(inner)
            by_position = True
        elif (window := _captured(term, "sliding_window_overlay", "sliding_window")) is not None:
            windows.append(window)
        elif (ids := _captured(term, "packed_sequence_mask_function", "packed_sequence_mask")) is not None:
            sequence_ids.append(ids)
        elif term is not masking_utils.bidirectional_mask_function:
            return None
    # Positions differ as indices do only within a packed sequence.
    if len(sequence_ids) > 1 or (by_position and not sequence_ids):
        return None
    if windows and (not causal or min(windows) < 1):
        return None
    return Pattern(causal, min(windows, default=0) - 1, *sequence_ids)


def _captured(function: Any, factory: str, variable: str) -> Any:
    """What `function` holds as `variable`, if that factory of masking_utils made it."""
    if (
        inspect.isfunction(function)
        and function.__module__ == masking_utils.__name__
        and function.__qualname__.startswith(f"{factory}.<locals>.")
        and variable in (names := function.__code__.co_freevars)
        and function.__closure__
    ):
        return function.__closure__[names.index(variable)].cell_contents
    return None
