"""Tries a seeded choice of changes on each valid call of an op."""

import faulthandler
import sys
import types
import zlib
from itertools import islice

import numpy as np

from bad_arguments.mutations import Must, mutations, of_options, of_sizes
from bad_arguments.native_calls import passes_dry_run, with_scratch
from bad_arguments.verdicts import Judge

# A hang ends the process, since nothing else interrupts native code. Calls take milliseconds.
WATCHDOG_SECONDS = 900
MUTATIONS_BETWEEN_VALID_CALLS = 8


def _under_name(name, function, *arguments):
    """Call from a frame of that name. Tracebacks then hold it, even that of a process which is dying."""

    def frame(function, arguments):
        return function(*arguments)

    return types.FunctionType(frame.__code__.replace(co_name=name), {})(function, arguments)


def _some(items, count, rng):
    return [items[at] for at in rng.permutation(len(items))[:count]]


def _chosen(call, device, rng, count):
    """Most changes get no further than the checks of shapes, so those that do get the larger share."""
    shuffled = _some(mutations(call, device, rng), None, rng)
    if count is None:
        return shuffled
    shallow = count // 4
    deep = (
        x for x in shuffled[shallow:] if x.must is not Must.BE_REFUSED and passes_dry_run(x.call, device.gpu)
    )
    return [*shuffled[:shallow], *islice(deep, count)]


def _pairs(call, device, rng, count):
    """A change on top of other sizes or options."""
    firsts = [each for each in (*of_sizes(call), *of_options(call)) if passes_dry_run(each.call, device.gpu)]
    for first in _some(firsts, 1 if count else 4, rng):
        for second in _chosen(with_scratch(first.call, device.gpu), device, rng, (count or 160) // 4):
            yield second._replace(text=f"{first.text}, and {second.text}", must=Must.BE_SAFE, like=None)


def search(recorded_calls, device, seed, count=None):
    """Return the faults and the number of changes tried: about 1.5 * `count` for each call, or all."""
    faults, tried = [], 0

    def attempt(text, function, *arguments):
        name = f"{op} on {device.name}, seed {seed}, call {number}: {text}"
        try:
            return name, _under_name(name, function, *arguments)
        except Exception as error:  # such as CUDA's, after which nothing works
            raise AssertionError("\n".join([*faults, f"{name}: {error!r}"])) from error

    try:
        for number, recorded in enumerate(recorded_calls):
            op = recorded.call.op.name
            faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True, file=sys.__stderr__)
            rng = np.random.default_rng([seed, zlib.crc32(op.encode()), number])
            _, judge = attempt("unchanged", Judge, recorded, device)
            chosen = [*_chosen(judge.call, device, rng, count), *_pairs(judge.call, device, rng, count)]
            for left, mutation in zip(reversed(range(len(chosen))), chosen, strict=True):
                verdicts = [attempt(mutation.text, judge.faults, mutation)]
                if left % MUTATIONS_BETWEEN_VALID_CALLS == 0:
                    verdicts.append(attempt(f"unchanged, after {mutation.text}", judge.faults_of_valid_call))
                faults += [f"{name}: {fault}" for name, found in verdicts for fault in found]
            tried += len(chosen)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return faults, tried
