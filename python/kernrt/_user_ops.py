"""Ops of the user's own. The machinery is imported at first use, so that importing kernrt stays fast."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kernrt._declarations import Declaration


def jit(
    source: str | os.PathLike[str],
    outputs: Callable[..., Any] | None,
    *,
    name: str | None = None,
    flags: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
) -> Callable[..., Any]:
    """Compile an op, or find it in the cache, and return it as a function of any framework's arrays.

    The function takes the declared arguments by position or name, and the outputs as optional keywords. It
    returns the array that the op writes, or a tuple of them in the order of their declaration.

    Args:
        source: A `Path`, or the text itself: CUDA or C++ that includes `<kernrt/op.h>`. It is compiled as
            plain C++ if there is no GPU, or if the file's name ends in `.cc`, `.cpp` or `.cxx`.
        outputs: Called with those of the op's arguments that it names. It returns an array for the output to
            be like, or `(shape, dtype)`; for several outputs, a dict of those by name. None for no output.
        name: Which op, if the source exports several.
        flags: For the compiler. Those that start with `--` or `-X` go to nvcc alone.
        include_dirs: Where to find headers, besides the source's own folder, kernrt and CUTLASS.

    Raises:
        CompileError: If the source does not compile, or is not cached and there is no compiler.
    """
    from kernrt._jit.build import build_ops
    from kernrt._jit.function import function_for
    from kernrt._jit.source import recipe_for

    ops = build_ops(recipe_for(source, flags, include_dirs))
    if not ops:
        raise ValueError("jit: the source exports no op, expected KERNRT_EXPORT_OP(name, Struct);")
    return function_for(_choose("jit", ops.values(), name), outputs)


def load_op(
    library: str | os.PathLike[str], outputs: Callable[..., Any] | None, *, name: str | None = None
) -> Callable[..., Any]:
    """Return an op of a library that CMake's `kernrt_add_op` built, as `jit` would. It needs no compiler.

    Args:
        library: The path of the shared library.
        outputs: As for `jit`.
        name: Which op, if the library exports several.
    """
    from kernrt._jit.function import function_for
    from kernrt._jit.loading import declarations_of

    return function_for(_choose("load_op", declarations_of(Path(library)), name), outputs)


def _choose(caller: str, ops: Iterable[Declaration], name: str | None) -> Declaration:
    by_name = {op.name: op for op in ops}
    if name is None and len(by_name) == 1:
        return by_name.popitem()[1]
    if name is None or name not in by_name:
        raise ValueError(f"{caller}: name is {name!r}, expected one of {', '.join(by_name)}")
    return by_name[name]
