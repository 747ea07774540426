"""Rewrite the generated part of kernrt.h from the declarations in the installed library."""

import re
from pathlib import Path

from kernrt._c_header import section
from kernrt._declarations import DECLARATIONS

HEADER = Path(__file__).parent / "include" / "kernrt" / "kernrt.h"
GENERATED = re.compile(r"(?<=declarations\. \*/\n).*(?=/\* END GENERATED)", re.DOTALL)


def updated_header() -> str:
    sections = "".join(section(declared) for declared in DECLARATIONS.values())
    return GENERATED.sub(lambda _: sections + "\n", HEADER.read_text())


if __name__ == "__main__":
    HEADER.write_text(updated_header())
