"""Five changes to attention, each compiled into kernrt's own kernels. Needs the jit extra."""

import numpy as np

import kernrt

# Each key weighs on its own, with no softmax. A bias of -log(keys) keeps the sum's scale.
SIGMOID = kernrt.AttentionVariant(
    "sigmoid", score="sigmoid(score + bias)", softmax=False, scalars={"bias": float}
)

# `bias` is [heads, 2 * reach + 1]. An index is clamped, so farther keys share the outermost entries.
RELATIVE_BIAS = kernrt.AttentionVariant(
    "relative_bias",
    score="score + bias(head, key - query + bias.size(1) / 2)",
    tensors={"bias": ("float32", 2)},
)

# Documents packed into one request. For each row of q, `bounds` has where its document begins and ends.
DOCUMENT_MASK = kernrt.AttentionVariant(
    "document_mask",
    first_key="bounds(token, 0)",
    end_key="bounds(token, 1)",
    tensors={"bounds": ("int32", 2)},
)

# Candidates after a common prompt, scored in one causal pass. Each sees the prompt and itself.
MULTI_ITEM = kernrt.AttentionVariant(
    "multi_item",
    mask="""
        const int prompt_len = prompt_lens(request), item_start = item_starts(token);
        return key < prompt_len || key >= item_start;
    """,
    tensors={"prompt_lens": ("int32", 1), "item_starts": ("int32", 1)},
)

# What `Attention(soft_cap=...)` has built in.
SOFT_CAP = kernrt.AttentionVariant("soft_cap", score="cap * tanh(score / cap)", scalars={"cap": float})


def main() -> None:
    """With q = 0 and the value j for key j, each token gets the mean of the keys that it sees."""
    attention = kernrt.Attention(
        num_qo_heads=1, num_kv_heads=1, head_dim=8, dtype="float32", causal=True, variant=MULTI_ITEM
    )
    # A prompt of three tokens, and two items of two.
    extras = {
        "prompt_lens": np.array([3], np.int32),
        "item_starts": np.array([0, 0, 0, 3, 3, 5, 5], np.int32),
    }
    q = k = np.zeros((7, 1, 8), np.float32)
    v = q + np.arange(7, dtype=np.float32)[:, None, None]
    plan = attention.plan(np.array([7]), qo_indptr=np.array([0, 7]), max_tokens=7)
    print(plan.run(q, k, v, extras=extras)[:, 0, 0])


if __name__ == "__main__":
    main()
