"""The compiled variants of this process, and the arguments that they add to a run."""

from collections.abc import Mapping
from typing import Any

from kernrt._declarations import Declaration
from kernrt._variants.definition import AttentionVariant
from kernrt._variants.shape import CompiledShape

# By their keys, which a plan can hold where a compiler traces it: each op, and the names of its extras.
_COMPILED: dict[str, tuple[Declaration, tuple[str, ...]]] = {}


def variant_traits(variant: Any) -> int:
    """As VariantTraits in ffi/ops/attention_spec.h."""
    if variant is None:
        return 0
    if not isinstance(variant, AttentionVariant):
        raise TypeError(
            f"Attention: variant has type {type(variant).__name__}, expected a kernrt.AttentionVariant"
        )
    bends_scores, limits_keys = variant.score or not variant.softmax, variant.first_key or variant.end_key
    return 1 | 2 * bool(bends_scores) | 4 * bool(limits_keys)


def compile_variant(variant: AttentionVariant, shape: CompiledShape) -> str:
    """Returns the key of its op."""
    from kernrt._jit.build import build_ops, target_archs
    from kernrt._variants.sources import recipe_for

    op = build_ops(recipe_for(variant, shape, target_archs()))["plan_run"]
    _COMPILED.setdefault(op.key, (op, tuple(name for name, _ in variant.tensors + variant.scalars)))
    return op.key


def op_and_extras(key: str | None, extras: Mapping[str, Any] | None) -> tuple[Declaration, tuple[Any, ...]]:
    if key is None:
        raise ValueError("plan_run: extras is given, expected it only for an Attention with a variant")
    op, names = _COMPILED[key]
    given = {} if extras is None else extras
    if not isinstance(given, Mapping):
        raise TypeError(f"plan_run: extras has type {type(extras).__name__}, expected a dict by name")
    for name in given:
        if name not in names:
            declared = ", ".join(names) or "none"
            raise ValueError(f"plan_run: extras has {name!r}, expected those of the variant: {declared}")
    for name in names:
        if given.get(name) is None:
            raise ValueError(f"plan_run: extras lacks {name!r}, which the variant declares")
    return op, tuple(given[name] for name in names)
