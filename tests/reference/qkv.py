from reference import norm, rope


def rotated_heads(x, weight, positions, rotations, interleave=False, **norm_options):
    """The new q, or the k that is appended to the cache."""
    if weight is not None:
        x = norm.rmsnorm(x, weight, **norm_options)
    return rope.rope(x, positions, rotations, interleave)
