"""Mixture of experts: the whole layer, and the parts to build another from."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernrt._gemm import _scaling
from kernrt._op import OPS, Array, Fresh, call, host_integer, like, shape_of

_MOE = OPS["moe"]
_MOE_SORT = OPS["moe_sort"]
_MOE_PERMUTE = OPS["moe_permute"]
_MOE_COMBINE = OPS["moe_combine"]

_MAX_EXPERTS = 512
_MAX_SORTED_ROWS = 2**30

_overrides = ""


def moe(
    x: Array,
    expert_ids: Array,
    expert_weights: Array,
    gate_up: Array,
    down: Array,
    *,
    gate_up_scale: Array | None = None,
    down_scale: Array | None = None,
    block: tuple[int, int] | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    interleave: bool = False,
    expert_map: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Run each token through the experts that it has chosen, and sum their results by weight.

    An expert is `linear` with `gate_up`, a gated activation, and `linear` with `down`. Each step rounds to
    the dtype of `x`, and the sum is in fp32. With FP8 weights, the input of each product is quantised in
    groups of 128, as by `quantize` and `gate_and_quantize`. The ids are read on the device, so a captured
    call serves any later ones.

    Args:
        x: `[tokens, H]`, float16, bfloat16 or float32.
        expert_ids: `[tokens, top_k]`, int32 or int64. A choice of -1 adds nothing, whatever its weight.
        expert_weights: `[tokens, top_k]`, float16, bfloat16 or float32.
        gate_up: `[E, 2 * I, H]` for up to 512 experts: the gates' rows and then the ups'. It has the dtype of
            `x` and may be a transposed view. Or it is float8_e4m3fn, and on a GPU its rows start on 16 bytes.
        down: `[E, H, I]`, likewise and of the same dtype.
        gate_up_scale, down_scale: For FP8 weights: float32, `[E, blocks of rows, blocks of columns]`.
        block: For FP8 weights: `(128, 128)`. The last blocks may be partial.
        gate_up_bias, down_bias: `[E, 2 * I]` and `[E, H]`, float16, bfloat16 or float32.
        activation, alpha, limit: Those of `gate_and_quantize`.
        interleave: Whether gates and ups take turns in the rows of `gate_up`.
        expert_map: For expert parallelism: `[all experts]`, int32 or int64. Each id's place among the `E`
            local experts, or -1 if it is on another shard. The shards' results sum to the whole.
        batch_invariant: Make each token's bits independent of the other tokens and of their number.
        out: Where to write the result. It may be `x`.

    Returns:
        `[tokens, H]`.
    """
    arrays = x, expert_ids, expert_weights, gate_up, down, like(x) if out is None else out
    scaling = gate_up_scale, down_scale, *_scaling("moe", None, None, None, block)[-2:]
    gating = activation, alpha, limit, interleave
    return call(
        _MOE, *arrays, *scaling, gate_up_bias, down_bias, *gating, expert_map, batch_invariant, _overrides
    )[0]


def moe_sort(
    expert_ids: Array, num_experts: int, *, block: int = 1, expert_map: Array | None = None
) -> tuple[Array, Array, Array, Array]:
    """Give each choice of each token a row, so that an expert's rows are together and in the choices' order.

    The outputs have room for any ids: with `n = tokens * top_k`, there are
    `blocks = (n + min(n, num_experts) * (block - 1)) // block`.

    Args:
        expert_ids: `[tokens, top_k]`, int32 or int64. A choice of -1 is skipped.
        num_experts: 1 to 512. With `expert_map`, the local ones.
        block: Each expert's rows are padded to a multiple of this.
        expert_map: `[all experts]`, int32 or int64: the local expert for each id, or -1 to skip its choices.

    Returns:
        `(indptr, order, positions, block_experts)`, all int32.

        `indptr`, `[num_experts + 1]`: where each expert's rows begin, as `grouped_linear` takes it.
        `order`, `[blocks * block]`: each row's `token * top_k + choice`, or -1 for padding.
        `positions`, `[tokens, top_k]`: each choice's row, or -1 if it is skipped. On a GPU, -2 for a bad id.
        `block_experts`, `[blocks]`: each block's expert, or -1.
    """
    num_experts = host_integer("moe_sort", "num_experts", num_experts)
    block = host_integer("moe_sort", "block", block)
    shape = shape_of(expert_ids)
    # Any sizes will do for arguments that the call refuses.
    experts = blocks = 0
    if len(shape) == 2 and 1 <= num_experts <= _MAX_EXPERTS and block >= 1:
        experts, choices = num_experts, shape[0] * shape[1]
        blocks = (choices + min(choices, experts) * (block - 1)) // block
        if blocks * block > _MAX_SORTED_ROWS:
            blocks = 0
    outputs = [Fresh(sizes, "int32") for sizes in [(experts + 1,), (blocks * block,), shape, (blocks,)]]
    indptr, order, positions, block_experts = call(
        _MOE_SORT, expert_ids, num_experts, *outputs, block, expert_map
    )
    return indptr, order, positions, block_experts


def moe_permute(x: Array, order: Array, top_k: int, *, out: Array | None = None) -> Array:
    """Copy each token to the rows of its choices: `x[order // top_k]`, with zeros where `order` is -1.

    Args:
        x: `[tokens, width]`, of any dtype and with any strides, so that it serves FP8 rows and their scales.
        order: `[rows]`, int32 or int64, from `moe_sort`.
        top_k: The choices of each token.
        out: Where to write the result.

    Returns:
        `[rows, width]`.
    """
    if out is None:
        out = Fresh(shape_of(order)[:1] + shape_of(x)[-1:], getattr(x, "dtype", None))
    return call(_MOE_PERMUTE, x, order, host_integer("moe_permute", "top_k", top_k), out)[0]


def moe_combine(
    rows: Array, positions: Array, weights: Array | None = None, *, out: Array | None = None
) -> Array:
    """Sum `weight * rows[position]` over each token's choices, in fp32 and in their order.

    Args:
        rows: `[rows, width]`, float16, bfloat16 or float32.
        positions: `[tokens, top_k]`, int32 or int64, from `moe_sort`. -1 adds nothing, whatever its weight.
        weights: `[tokens, top_k]`, float16, bfloat16 or float32. By default all are 1.
        out: Where to write the result.

    Returns:
        `[tokens, width]`.
    """
    if out is None:
        out = Fresh(shape_of(positions)[:1] + shape_of(rows)[-1:], getattr(rows, "dtype", None))
    return call(_MOE_COMBINE, rows, positions, weights, out)[0]


@contextmanager
def overridden(**choices: int) -> Iterator[None]:
    """Force the layer's own choices in every thread, for tests and sweeps.

    `few_tokens`, `fuses_gate` and `fuses_sort` are 1 for yes and -1 for no. `portable`, `tile`, `width`,
    `sharing` and `ctas` are those of `gemm::Overrides`, after `gate_up_` or `down_`. `portable` alone
    serves both products.
    """
    global _overrides
    outer, _overrides = _overrides, ",".join(f"{name}={int(value)}" for name, value in choices.items())
    try:
        yield
    finally:
        _overrides = outer
