"""A pytest plugin that lists the built-in ops which no test has called with NumPy arrays."""

from kernrt._declarations import OPS
from kernrt.adapters import numpy as adapter

_uncalled = set(OPS)
_call = adapter.call


def _recorded_call(op, args):
    results = _call(op, args)
    _uncalled.discard(op.name)
    return results


adapter.call = _recorded_call


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"ops never called: {sorted(_uncalled)}")
