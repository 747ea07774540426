"""Writes ops' declarations as C, for kernrt.h and for users' libraries."""

import json
import textwrap
from collections.abc import Sequence

from kernrt._declarations import DECLARATIONS, Argument, Declaration

_C_TYPES = {"int": "int64_t", "float": "double", "bool": "int64_t", "text": "const char*"}


def _comment(text: str, indent: str = "") -> str:
    text = text.replace("*/", "* /").replace("/*", "/ *")
    return textwrap.fill(
        f"{text}\N{NO-BREAK SPACE}*/", 110, initial_indent=f"{indent}/* ", subsequent_indent=f"{indent} * "
    ).replace("\N{NO-BREAK SPACE}", " ")


def _field(argument: Argument) -> str:
    notes = [argument.doc]
    if argument.is_written:
        notes.append("written" if argument.kind == "output" else "updated")
    if argument.optional:
        notes.append("may be NULL")
    if not argument.is_array:
        notes.append(f"default {json.dumps(argument.default)}")
    c_type = _C_TYPES.get(argument.kind, "const DLTensor*")
    return f"{_comment('; '.join(filter(None, notes)), '  ')}\n  {c_type} {argument.name};"


def section(declared: Declaration) -> str:
    struct = f"{declared.name}_args" if declared.form != "record" else declared.name
    type_name = "Kernrt" + struct.title().replace("_", "")
    lines = [
        _comment(declared.doc),
        "typedef struct {",
        "  size_t struct_size;",
        *(_field(argument) for argument in declared.arguments if argument.in_c_struct),
        f"}} {type_name};",
        f"void kernrt_{declared.name}_defaults(void* fields, size_t struct_size);",
        f"static inline void kernrt_{struct}_init({type_name}* fields) {{",
        f"  kernrt_{declared.name}_defaults(fields, sizeof *fields);",
        "}",
    ]
    if declared.form == "op":
        lines += [
            f"KernrtStatus kernrt_{declared.name}(const {type_name}* args, void* stream);",
            f"KernrtStatus kernrt_{declared.name}_scratch_size(const {type_name}* args, int64_t* bytes);",
        ]
    return "\n" + "\n".join(lines) + "\n"


def header_for(ops: Sequence[Declaration]) -> str:
    """The whole header of a user's library."""
    for op in ops:
        if op.name in DECLARATIONS:
            raise ValueError(f"{op.name} is also the name of a built-in op, and C could not tell them apart")
    guard = f"KERNRT_OP_{ops[0].name.upper()}_H_"
    return (
        "/* Written by `python -m kernrt --header`. kernrt.h says how to call an op. */\n"
        f"#ifndef {guard}\n#define {guard}\n\n#include <kernrt/kernrt.h>\n\n"
        '#ifdef __cplusplus\nextern "C" {\n#endif\n'
        f"{''.join(map(section, ops))}\n"
        "#ifdef __cplusplus\n}\n#endif\n\n"
        f"#endif /* {guard} */"
    )
