"""kernrt as an attention implementation of Hugging Face Transformers."""

__all__ = ["register"]


def register() -> None:
    """Make "kernrt" a value of `attn_implementation` and `set_attn_implementation`. It may be repeated."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from kernrt.compat.transformers._attention import attend
    from kernrt.compat.transformers._masks import make_mask

    AttentionInterface.register("kernrt", attend)
    AttentionMaskInterface.register("kernrt", make_mask)
