"""Rewrite the generated part of kernrt.h from the declarations in the installed library."""

import json
import re
import textwrap
from pathlib import Path

from kernrt._declarations import DECLARATIONS, Argument, Declaration

HEADER = Path(__file__).parent / "include" / "kernrt" / "kernrt.h"
GENERATED = re.compile(r"(?<=declarations\. \*/\n).*(?=/\* END GENERATED)", re.DOTALL)
C_TYPES = {"int": "int64_t", "float": "double", "bool": "int64_t", "text": "const char*"}


def comment(text: str, indent: str = "") -> str:
    return textwrap.fill(
        f"{text}\N{NO-BREAK SPACE}*/", 110, initial_indent=f"{indent}/* ", subsequent_indent=f"{indent} * "
    ).replace("\N{NO-BREAK SPACE}", " ")


def field(argument: Argument) -> str:
    notes = [argument.doc]
    if argument.is_written:
        notes.append("written" if argument.kind == "output" else "updated")
    if argument.optional:
        notes.append("may be NULL")
    if not argument.is_array:
        notes.append(f"default {json.dumps(argument.default)}")
    c_type = C_TYPES.get(argument.kind, "const DLTensor*")
    return f"{comment('; '.join(filter(None, notes)), '  ')}\n  {c_type} {argument.name};"


def section(declared: Declaration) -> str:
    struct = f"{declared.name}_args" if declared.form != "record" else declared.name
    type_name = "Kernrt" + struct.title().replace("_", "")
    lines = [
        comment(declared.doc),
        "typedef struct {",
        "  size_t struct_size;",
        *(field(argument) for argument in declared.arguments if argument.in_c_struct),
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


def updated_header() -> str:
    sections = "".join(section(declared) for declared in DECLARATIONS.values())
    return GENERATED.sub(lambda _: sections + "\n", HEADER.read_text())


if __name__ == "__main__":
    HEADER.write_text(updated_header())
