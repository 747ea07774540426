"""Imports the optional peers on first use, so that a missing one fails only its own cells."""

import os
from functools import cache
from typing import Any


@cache
def import_flashinfer() -> Any:
    # Read at import. Its other norms compile on first use, and only where the CuTe DSL is installed.
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")
    import flashinfer

    return flashinfer
