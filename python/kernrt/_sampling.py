"""Drawing tokens from logits, and the filters that go with it."""

from typing import Any

from kernrt._op import OPS, Array, Fresh, call, host_bound, is_array, like, shape_of
from kernrt._seeds import seed_arguments

_SAMPLE = OPS["sample"]
_SOFTMAX = OPS["softmax"]
_RENORMALIZE = OPS["renormalize"]
_FILTER_LOGITS = OPS["filter_logits"]
_TOP_K = OPS["top_k"]


def sample(
    logits: Array,
    *,
    seed: int | Array,
    offset: int | Array = 0,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    from_probs: bool = False,
    indices: Array | None = None,
    return_logprobs: bool = False,
    out: Array | None = None,
    logprobs: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Draw a token for each row: by the temperature, then top-k, then top-p on what is left, then min-p.

    A token depends on its row's logits and options alone. A seed that the rows share is also mixed with the
    row's number, so that equal rows differ. Among equal logits, the filters prefer the lower id.

    Each of the first six options is a scalar, an array of one element, or an array of one a draw. Pass what
    changes between steps as an array: a scalar freezes in a CUDA graph, and each new one makes JAX compile
    again.

    Args:
        logits: `[..., vocabulary]`, float16, bfloat16 or float32. NaN counts as -inf.
        seed: Any 64-bit integer, signed or not. An array is int32, int64, uint32 or uint64.
        offset: Likewise. Advance it for each draw with the same seed.
        temperature: 0 takes the greatest logit, and the lowest id among equals.
        top_k: Exactly this many tokens stay. 0 or less keeps all.
        top_p: A token stays if those ahead of it have less than this share. The first always stays.
        min_p: A token stays if it has at least this share of the greatest probability.
        joint: Take `top_p` as a share of the whole row, and not of what `top_k` leaves.
        from_probs: The rows hold probabilities, which need not sum to 1.
        indices: For each draw the number of its row, in any shape. -1 is padding.
        return_logprobs: Also return each token's log-probability, at the temperature and before the filters.
            Temperature 0 gives that at 1.
        out: Where to write the ids.
        logprobs: Where to write the log-probabilities. It implies `return_logprobs`.

    Returns:
        int32 ids, `[...]` or in the shape of `indices`; or those and float32 log-probabilities. A row with no
        candidate gives -1 and NaN.
    """
    shape = shape_of(logits)[:-1] if indices is None else shape_of(indices)
    if logprobs is None and return_logprobs:
        logprobs = Fresh(shape, "float32")
    results = call(
        _SAMPLE,
        logits,
        Fresh(shape, "int32") if out is None else out,
        *seed_arguments(seed, offset),
        *_option(temperature, 1.0),
        *_filters(top_k, top_p, min_p, joint),
        from_probs,
        indices,
        logprobs,
    )
    return results[0] if logprobs is None else (results[0], results[1])


def softmax(
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> Array:
    """Return the probabilities that `sample` draws with under the same options.

    The result is float32, or else `out`, which has any float dtype and may be `logits`. A row with no
    candidate gives zeros.
    """
    if out is None:
        out = Fresh(shape_of(logits), "float32")
    return call(_SOFTMAX, logits, out, *_option(temperature, 1.0), *_filters(top_k, top_p, min_p, joint))[0]


def renormalize(
    probs: Array,
    *,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> Array:
    """Scale the probabilities that `sample`'s filters keep to a sum of 1, and zero the others.

    The result is like `probs`, or else `out`, which has any float dtype and may be `probs`.
    """
    return call(
        _RENORMALIZE, probs, like(probs) if out is None else out, *_filters(top_k, top_p, min_p, joint)
    )[0]


def filter_logits(
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    joint: bool = False,
    out: Array | None = None,
) -> Array:
    """Return the logits that `sample`'s filters keep, unchanged, and -inf for the others.

    The temperature only decides which those are. `out` may be `logits`.
    """
    if out is None:
        out = like(logits)
    return call(
        _FILTER_LOGITS, logits, out, *_option(temperature, 1.0), *_filters(top_k, top_p, min_p, joint)
    )[0]


def top_k(x: Array, k: int, *, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
    """Return `(values, ids)` of the `k` greatest of each row, falling, and the lower id first among equals.

    Args:
        x: `[..., width]`, float16, bfloat16 or float32.
        k: At most the width. Once only NaN and -inf remain, the results are -inf and -1.
        out: Where to write both: `[..., k]`, of the dtype of `x` and int32.
    """
    shape = (*shape_of(x)[:-1], host_bound("top_k", "k", k))
    if out is None:
        out = Fresh(shape, getattr(x, "dtype", None)), Fresh(shape, "int32")
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"top_k: out has type {type(out).__name__}, expected a pair of arrays")
    elif shape_of(out[0])[-1:] != shape[-1:]:
        raise ValueError(f"top_k: out has shape {list(shape_of(out[0]))}, expected {list(shape)}")
    values, ids = call(_TOP_K, x, *out)
    return values, ids


def _option(value: Any, unset: float) -> tuple[Any, Array | None]:
    """The native calls take an option as a number and an array, of which at most one is given."""
    return (unset, value) if is_array(value) else (value, None)


def _filters(top_k: Any, top_p: Any, min_p: Any, joint: bool) -> tuple[Any, ...]:
    return (*_option(top_k, 0), *_option(top_p, 1.0), *_option(min_p, 0.0), joint)
