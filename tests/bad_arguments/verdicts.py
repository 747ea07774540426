"""Makes a changed call, and says what is wrong with its outcome."""

import numpy as np

from bad_arguments.arrays import Array
from bad_arguments.mutations import Must
from bad_arguments.native_calls import densely, make, with_scratch

# The layout chooses their kernels, which add or round in different places. Other ops keep their bits.
PRODUCTS = {"gemm", "linear", "gated_linear", "gated_linear_and_quantize", "grouped_linear", "moe"}
ATTENTIONS = {"attention", "plan_run", "mla_run"}


def _tolerance(call, device):
    """Of a difference, relative to the greatest result."""
    if device.gpu >= 0 and call.op.name in PRODUCTS | ATTENTIONS:
        # Two roundings of activations to FP8, or four to bfloat16.
        return 2 * 2.0**-4 if call.op.name == "moe" and call.arguments["block_rows"] else 4 * 2.0**-8
    if call.op.name in PRODUCTS and call.arguments["out"].values.dtype == np.float32:
        return 16 * 2.0**-24  # two orders of a sum of under 8 products
    return 0


def _agree(got, expected, tolerance):
    if got.dtype == expected.dtype and got.tobytes() == expected.tobytes():
        return True
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    greatest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(got, expected, rtol=0, atol=tolerance * greatest, equal_nan=True)


def _same_indices(call, outcome):
    return all(
        np.array_equal(values, call.arrays[name].values)
        for name, values in outcome.before.items()
        if values.dtype.kind == "i" and name in call.names("input")
    )


class Judge:
    """Of the changes to one valid call."""

    def __init__(self, recorded, device):
        self.device, self.run_by = device, recorded.run_by
        self.call = with_scratch(recorded.call, device.gpu)
        if recorded.planned_by:
            self.call = self.call.having(plan=Array(make(recorded.planned_by, device).results["plan"]))
        self.expected = self._outcome(self.call)
        if self.expected.error:
            raise self.expected.error

    def _outcome(self, call):
        """Planning is followed by a run, which gets the plan's capacity as it would from a handle."""
        outcome = make(call, self.device)
        if not self.run_by or outcome.error:
            return outcome
        shared = {name: call.arguments[name] for name in call.arguments.keys() & self.run_by.arguments.keys()}
        run = self.run_by.having(**shared | {"plan": Array(outcome.results["plan"])})
        ran = make(with_scratch(run, self.device.gpu), self.device)
        return outcome._replace(error=None, results=ran.results, damaged=outcome.damaged + ran.damaged)

    def _differences(self, outcome, expected, tolerance):
        if outcome.results.keys() != expected.results.keys():
            return [f"it writes {list(outcome.results)}, and not {list(expected.results)}"]
        return [
            f"{name} is wrong"
            for name, values in outcome.results.items()
            if not _agree(values, expected.results[name], tolerance)
        ]

    def faults_of_valid_call(self):
        outcome = self._outcome(self.call)
        if outcome.error or outcome.damaged:
            return [f"the valid call gives {outcome.error!r}, and changes {outcome.damaged}"]
        return self._differences(outcome, self.expected, 0)

    def faults(self, mutation):
        gpu, must = self.device.gpu, mutation.must
        call = mutation.call if mutation.keeps_scratch else with_scratch(mutation.call, gpu)
        outcome = self._outcome(call)
        if outcome.damaged:
            return [f"it changes bytes that it may not, in or around {outcome.damaged}"]
        if outcome.error and not str(outcome.error).startswith(f"{call.op.name}: "):
            return [f"its error does not name the op: {outcome.error}"]
        if outcome.error and must is not Must.WORK:
            return []
        if must is Must.BE_REFUSED:
            return ["it is accepted"]
        if must is Must.BE_SAFE and not mutation.like:
            return []

        like = mutation.like or densely(call, outcome)
        expected = self._outcome(with_scratch(like, gpu))
        if expected.error:
            return [] if outcome.error else [f"it is accepted, but its like gives: {expected.error}"]
        if outcome.error:
            return [f"it is refused: {outcome.error}"]
        # On a GPU a slot that is named twice, or a malformed indptr, has no one result.
        if must is Must.BE_SAFE or (gpu >= 0 and not _same_indices(call, outcome)):
            return []
        return self._differences(outcome, expected, _tolerance(call, self.device))
