from functools import reduce

import numpy as np


def all_reduce(arrays):
    """The bits are defined: fp32 sums in the order of the ranks, and one rounding."""
    return reduce(np.add, (array.astype(np.float32) for array in arrays)).astype(arrays[0].dtype)
