"""Speculative decoding: building a tree of drafts, and verifying a chain or a tree."""

from typing import Any

from kernrt._op import OPS, Array, Fresh, call, dtype_name, host_integer, shape_of
from kernrt._seeds import seed_arguments

_VERIFY_CHAIN = OPS["verify_chain"]
_BUILD_TREE = OPS["build_tree"]
_VERIFY_TREE = OPS["verify_tree"]
_MAX_NODES = 1024


def verify_chain(
    draft_probs: Array | None,
    draft_ids: Array,
    target_probs: Array,
    *,
    seed: int | Array,
    offset: int | Array = 0,
    return_passed: bool = False,
    out: tuple[Array, ...] | None = None,
) -> tuple[Array, ...]:
    """Accept a prefix of each request's drafts and draw one more token. All follow the target's distribution.

    A draft is accepted with probability `min(1, target / draft)`. At the first rejection the token comes from
    `max(target - draft, 0)`, and with none from the target's next row.

    Args:
        draft_probs: `[batch, drafts, vocabulary]`, which the drafts were drawn from. None stands for
            deterministic drafts, such as n-gram or greedy ones.
        draft_ids: `[batch, drafts]`, int32 or int64. -1 ends a request's chain.
        target_probs: `[batch, drafts + 1, vocabulary]`. Both are float16, bfloat16 or float32, with rows that
            sum to 1. NaN and negative values count as 0.
        seed: As in `sample`: an integer, or an array of one element or of one a request.
        offset: Likewise. Advance it for each call with the same seed.
        return_passed: Also return `passed`, `[batch]`, a statistic of the drafts' quality: `accepted`, plus
            the other drafts that pass a fresh test.
        out: An int32 or int64 array for each result. Without it they are int32.

    Returns:
        `(tokens, accepted)`. `tokens`, `[batch, drafts + 1]`, holds the accepted drafts, one more token, then
        -1. `accepted`, `[batch]`, counts those drafts.
    """
    if out is None:
        batch, drafts = _rows_and_columns(draft_ids)
        counts = Fresh((batch,), "int32")
        out = Fresh((batch, drafts + 1), "int32"), counts, counts if return_passed else None
    elif return_passed:
        _check_out("verify_chain", out, "tokens", "accepted", "passed")
    else:
        _check_out("verify_chain", out, "tokens", "accepted")
        out = (*out, None)
    results = call(_VERIFY_CHAIN, target_probs, draft_probs, draft_ids, *out, *seed_arguments(seed, offset))
    return tuple(results[: 3 if return_passed else 2])


def build_tree(
    parents: Array,
    prefix_lens: Array,
    *,
    selected: Array | None = None,
    top_k: int | None = None,
    packed: bool = False,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return `(parents, positions, mask)` of each request's tree, for `verify_tree`, `rope` and `plan.run`.

    Node 0, the root, is the last verified token. A node that does not descend from it is padding: its parent
    and position are -1, and its row of the mask is empty.

    Args:
        parents: `[batch, nodes]`: an earlier node, or -1 for the root and for padding. With `selected`, it is
            EAGLE's `parent_list` instead. Like every input here, int32 or int64.
        prefix_lens: `[batch]`, the tokens before the root, and so the root's position.
        selected: `[batch, nodes - 1]`, EAGLE's `selected_index`, with parents before their children.
        top_k: With `selected`, the candidates that EAGLE draws under each parent.
        packed: Make the mask uint8, with eight nodes to a byte from the lowest bit. Then pass
            `mask_width=nodes` to `plan.run`.
        out: Three arrays to write. Without it the first two results are int32.

    Returns:
        `parents`, `[batch, nodes]`; `positions`, `[batch * nodes]`; and `mask`, `[batch * nodes, nodes]`,
        which is true for each node and its ancestors.
    """
    if (selected is None) != (top_k is None):
        given, missing = ("top_k", "selected") if selected is None else ("selected", "top_k")
        raise ValueError(f"build_tree: {given} is given without {missing}")
    mask_dtype = "uint8" if packed else "bool"
    if out is None:
        batch, columns = _rows_and_columns(parents if selected is None else selected)
        # The call refuses more, and their mask might not fit in memory.
        nodes = min(columns if selected is None else columns + 1, _MAX_NODES)
        mask = Fresh((batch * nodes, (nodes + 7) // 8 if packed else nodes), mask_dtype)
        out = Fresh((batch, nodes), "int32"), Fresh((batch * nodes,), "int32"), mask
    else:
        _check_out("build_tree", out, "parents", "positions", "mask")
        if (got := dtype_name("build_tree", "mask", getattr(out[2], "dtype", mask_dtype))) != mask_dtype:
            raise TypeError(f"build_tree: mask has dtype {got}, expected {mask_dtype} with packed={packed}")
    parents, positions, mask = call(
        _BUILD_TREE, parents, prefix_lens, selected, *out, 0 if top_k is None else top_k
    )
    return parents, positions, mask


def verify_tree(
    parents: Array,
    draft_ids: Array,
    target: Array,
    *,
    seed: int | Array | None = None,
    offset: int | Array = 0,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    max_depth: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Accept a path down each request's tree of drafts, and add one more token.

    Against ids, a node's first child with its id is accepted, and the last node adds its own. Against
    probabilities, each child is accepted with its probability, and the last token is drawn without the
    rejected children. With the default thresholds, all tokens then follow the target's distribution.

    Args:
        parents: `[batch, nodes]`: an earlier node, or -1 for the root and for padding. int32 or int64.
        draft_ids: `[batch, nodes]`, int32 or int64. The root's is unused, and -1 is never accepted.
        target: What follows each node: ids, `[batch, nodes]`, or probabilities, `[batch, nodes, vocabulary]`,
            as in `verify_chain`.
        seed: Needed with probabilities. As in `sample`: an integer, or an array of one element or of one a
            request.
        offset: Likewise. Advance it for each call with the same seed.
        threshold_single: A child at least this probable always passes.
        threshold_acc: A child passes if its parent's uniform is below the running sum of the children's
            probabilities, divided by this.
        max_depth: The most drafts to accept, `nodes - 1` by default.
        out: Three int32 or int64 arrays to write. Without it the results are int32.

    Returns:
        `(tokens, accepted, path)`. `tokens`, `[batch, max_depth + 1]`, holds the accepted drafts, one more
        token, then -1. `accepted`, `[batch]`, counts those drafts. `path` holds the node that each token
        follows, the root first.
    """
    axes = len(shape_of(target))
    if seed is None and axes == 3:
        raise TypeError("verify_tree: seed is missing, expected one since target holds probabilities")
    if seed is not None and axes == 2:
        raise ValueError(
            "verify_tree: seed is given and target holds ids, expected it only with probabilities"
        )
    if max_depth is not None:
        max_depth = host_integer("verify_tree", "max_depth", max_depth)
        if not 0 <= max_depth < _MAX_NODES:
            raise ValueError(f"verify_tree: max_depth is {max_depth}, expected 0 to {_MAX_NODES - 1}")
    if out is None:
        batch, nodes = _rows_and_columns(parents)
        steps = Fresh((batch, nodes if max_depth is None else max_depth + 1), "int32")
        out = steps, Fresh((batch,), "int32"), steps
    else:
        _check_out("verify_tree", out, "tokens", "accepted", "path")
        if max_depth is not None and shape_of(out[0])[1:] != (max_depth + 1,):
            raise ValueError(
                f"verify_tree: tokens has shape {list(shape_of(out[0]))}, "
                f"expected max_depth + 1 = {max_depth + 1} columns"
            )
    random = seed_arguments(0 if seed is None else seed, offset)
    tokens, accepted, path = call(
        _VERIFY_TREE, target, parents, draft_ids, *out, *random, threshold_single, threshold_acc
    )
    return tokens, accepted, path


def _rows_and_columns(array: Array) -> tuple[int, ...]:
    """Zeros for what is no matrix: the call then refuses it by name."""
    shape = shape_of(array)
    return shape if len(shape) == 2 else (0, 0)


def _check_out(op: str, out: Any, *names: str) -> None:
    if not isinstance(out, (tuple, list)) or len(out) != len(names):
        got = f"{len(out)} items" if isinstance(out, (tuple, list)) else f"type {type(out).__name__}"
        raise TypeError(f"{op}: out has {got}, expected a tuple ({', '.join(names)})")
    for name, array in zip(names, out, strict=True):
        if array is None:
            raise TypeError(f"{op}: {name} is missing from out, expected an array")
