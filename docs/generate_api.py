"""Rewrite api.md from the signatures and docstrings of the installed package."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kernrt

REFERENCE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
<!-- Written by generate_api.py. Change the docstrings, and run that. -->

# Python API

This is all that `kernrt` exports, beside `__version__`. Each heading leads to the page that explains its
names, and `help` on a name describes the arguments. An array is [any framework's](ops.md#frameworks), and a
dtype is a name or any framework's own. [`kernrt.compat.flashinfer`](migration.md),
[`kernrt.compat.transformers`](transformers.md), [`kernrt.jax`](jax.md#chains) and [C](c.md) have pages
of their own.
"""
# Each heading, and the modules that define its names.
SECTIONS = {
    "[Attention](attention.md) and [its options](attention-options.md)": ["_attention", "_plan"],
    "[Attention variants](variants.md)": ["_variants.definition"],
    "[Latent attention](mla.md)": ["_mla"],
    "[The cache, and merging](ops.md)": ["_cache", "_pages", "_merge"],
    "[RoPE](rope.md)": ["_rope", "_qkv"],
    "[Norms, activations and quantisation](rows.md)": ["_norm", "_activation", "_quantize"],
    "[Matrix products](gemm.md)": ["_gemm"],
    "[4-bit weights](int4.md)": ["_int4"],
    "[Mixture of experts](moe.md)": ["_route", "_moe"],
    "[Sampling](sampling.md)": ["_sampling"],
    "[Speculative decoding](speculation.md)": ["_speculation"],
    "[Bit masks](bits.md)": ["_bits"],
    "[All-reduce](all-reduce.md)": ["_all_reduce"],
    "[Your own ops](jit.md)": ["_user_ops", "_jit.errors"],
}
# Users get these from kernrt, and never call them.
NOT_CALLED = (kernrt.Plan, kernrt.MLAPlan, kernrt.CompileError)


def public_members() -> Iterator[tuple[str, str, Any]]:
    """The module, name and object of all that is exported, and of its methods and properties."""
    exported = {name: getattr(kernrt, name) for name in kernrt.__all__}
    for name, value in sorted(exported.items(), key=lambda item: (not inspect.isclass(item[1]), item[0])):
        # CompileError gives the package as its module, for tracebacks.
        module = "_jit.errors" if value is kernrt.CompileError else value.__module__.removeprefix("kernrt.")
        yield module, name, value
        for member_name, member in vars(value).items():
            if not member_name.startswith("_") and (callable(member) or isinstance(member, property)):
                yield module, f"{name}.{member_name}", member


def parameters_of(value: Any) -> str:
    if value in NOT_CALLED or isinstance(value, property):
        return ""
    shown = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(shown)).replace("'", '"').replace("e-0", "e-")


def summary_of(value: Any) -> str:
    """The docstring's first paragraph, and the first sentence about what is returned."""
    docstring = inspect.cleandoc(value.__doc__)
    summary = docstring.partition("\n\n")[0]
    returned = re.search(r"^Returns:\s+(.)(.*?(?<!\.)\.)(\s|\Z)", docstring, re.DOTALL | re.MULTILINE)
    if returned and not summary.startswith("Return "):
        summary += f" Returns {returned[1].lower()}{returned[2]}"
    return " ".join(summary.split())


def updated_reference() -> str:
    entries: dict[str, list[str]] = {module: [] for modules in SECTIONS.values() for module in modules}
    for module, name, value in public_members():
        entries[module].append(f"- `{name}{parameters_of(value)}`\\\n  {summary_of(value)}\n")
    return INTRODUCTION + "".join(
        f"\n## {heading}\n\n" + "".join(entry for module in modules for entry in entries[module])
        for heading, modules in SECTIONS.items()
    )


if __name__ == "__main__":
    REFERENCE.write_text(updated_reference())
