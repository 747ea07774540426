"""How a compile speaks to the user."""

import sys


class CompileError(RuntimeError):
    """A source did not compile, or there is no compiler. The message holds the compiler's own."""

    __module__ = "kernrt"


def announce(message: str) -> None:
    sys.stderr.write(f"kernrt: {message}\n")
    sys.stderr.flush()
