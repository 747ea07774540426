"""The sources of a variant's library, for one shape."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kernrt._jit.build import Recipe
from kernrt._variants.definition import SNIPPETS, TENSOR_TYPES, AttentionVariant
from kernrt._variants.shape import CompiledShape

_TEMPLATES = Path(__file__).parent / "templates"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(r"[\d.]+(?:[eE][+-]?\d+)?\w*|\w+|\+\+|--|\S")
_HOPPER = 90


class _Snippet(NamedTuple):
    """It has a file of its own, so that a compiler's messages give its name and its lines."""

    file: str
    text: str
    is_expression: bool
    reads_key: bool


def recipe_for(variant: AttentionVariant, shape: CompiledShape, archs: tuple[int, ...]) -> Recipe:
    if shape.out_dtype == "float32":  # which only the CPU takes
        archs = ()
    gpu_units = ("long_sm90.cu", "long.cu", "run.cu") if archs else ()
    # This file too, since the templates are only rendered if the cache has no entry.
    generator = (path.read_text() for path in (Path(__file__), *sorted(_TEMPLATES.glob("*.jinja"))))
    return Recipe(
        name=variant.name,
        identity=(repr(variant), repr(shape), *generator),
        files=partial(_render, variant, shape, archs),
        units=(*(unit for unit in gpu_units if _needs(unit, shape, archs)), "cpu.cc", "op.cc"),
        archs=archs,
        flags=("-DKERNRT_VARIANT",),
        # An exact division is a call, which would stall the tensor cores.
        cuda_flags=("--use_fast_math",),
    )


def _needs(unit: str, shape: CompiledShape, archs: tuple[int, ...]) -> bool:
    if unit == "long_sm90.cu":
        return _HOPPER in archs and not shape.portable
    return unit != "long.cu" or shape.portable or archs != (_HOPPER,)


def _snippet(variant: AttentionVariant, piece: str) -> _Snippet:
    text = getattr(variant, piece)
    words = re.findall(r"\w+", _COMMENT.sub(" ", text))
    is_expression = "return" not in words
    text = text.rstrip().removesuffix(";") if is_expression else text
    return _Snippet(f"{variant.name}.{piece}", text + "\n", is_expression, "key" in words)


def _folds_score(variant: AttentionVariant) -> bool:
    """Whether it is a formula in one `score` and scalars, to which an `Affine` is as good as a float."""
    tokens = _TOKEN.findall(_COMMENT.sub(" ", variant.score or ""))
    plain = {"score", "tanh", "sigmoid", "return", *"+-*/();", *(name for name, _ in variant.scalars)}
    return tokens.count("score") == 1 and all(token in plain or token[0] in "0123456789." for token in tokens)


def _render(variant: AttentionVariant, shape: CompiledShape, archs: tuple[int, ...]) -> dict[str, str]:
    try:
        import jinja2
    except ImportError:
        raise RuntimeError(
            f"{variant.name}: the cache does not hold this variant, and compiling it needs Jinja. "
            "Install kernrt with its jit extra"
        ) from None
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    snippets = {piece: _snippet(variant, piece) for piece in SNIPPETS if getattr(variant, piece)}
    values = {
        "variant": variant,
        "shape": shape,
        "snippets": snippets,
        "folds_score": _folds_score(variant),
        "tensor_types": TENSOR_TYPES,
        "has_hopper_kernel": _needs("long_sm90.cu", shape, archs),
        "has_portable_kernel": _needs("long.cu", shape, archs),
    }
    files = {
        name.removesuffix(".jinja"): templates.get_template(name).render(values)
        for name in templates.list_templates(["jinja"])
    }
    return files | {snippet.file: snippet.text for snippet in snippets.values()}
