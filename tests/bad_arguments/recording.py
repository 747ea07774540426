"""Turns calls of the Python functions into native calls, without making them."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

from bad_arguments.arrays import Array, junk
from bad_arguments.native_calls import Call
from kernrt._declarations import Fresh
from kernrt.adapters._dtypes import known_dtype


@dataclass
class Recorded:
    call: Call
    # A plan is opaque, so a run needs the call that makes it, and only a run tells whether it is right.
    planned_by: Call | None = None
    run_by: Call | None = None


class _Recorder:
    def __init__(self):
        self.recorded = []

    def call(self, op, args):
        passed = {
            argument.name: junk(value.shape, known_dtype(value.dtype)) if isinstance(value, Fresh) else value
            for argument, value in zip(op.passed, args, strict=True)
        }
        values = {each.name: passed.get(each.name) for each in op.arguments}
        call = Call(op, {name: Array(x) if isinstance(x, np.ndarray) else x for name, x in values.items()})
        self.recorded.append(Recorded(call))
        if "plan" in call.names("input"):
            planning = next(each for each in self.recorded if _plan_of(each.call) is passed["plan"])
            self.recorded[-1].planned_by, planning.run_by = planning.call, call
        return [passed[each.name] for each in op.passed if each.is_written]


def _plan_of(call):
    return call.arrays["plan"].values if "plan" in call.arrays else None


def record(function, *arguments):
    recorder = _Recorder()
    with mock.patch("kernrt._op.adapter_for", lambda *_: recorder):
        function(*arguments)
    return recorder.recorded
