"""`python -m benchmarks.model`: time a whole step from each framework, beside FlashInfer and cuBLAS."""

import argparse
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.harness import Result, relative_error
from benchmarks.model.cases import CASES, Case
from benchmarks.model.contender import FRAMEWORKS, OWN, PEER, Measured, measure

# Between the logits of two implementations, whose roundings part over 32 layers. Unrelated ones give 1.4.
BF16_TOLERANCE, FP8_TOLERANCE = 0.05, 0.3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the cases whose name matches")
    parser.add_argument("--contenders", default="", metavar="REGEX", help=f"of {'; '.join(FRAMEWORKS)}")
    parser.add_argument("--profile", action="store_true", help="also print the time of each kernel")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    try:
        options.cases = [case for case in CASES if re.search(options.filter, case.name)]
        options.contenders = [name for name in FRAMEWORKS if re.search(options.contenders, name)]
    except re.error as error:
        parser.error(f"{error.pattern!r} is not a regular expression: {error}")
    if not options.cases or not options.contenders:
        parser.error(f"no {'contender' if options.cases else 'case'} matches")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    return options


def measure_apart(contender: str, options: argparse.Namespace) -> dict[str, Measured] | Result:
    """A contender's failure is its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(measure, contender, options.cases, options.profile).result()
        except Exception as exception:
            return Result.failed(exception)


def compare(case: Case, runs: dict[str, dict[str, Measured] | Result]) -> dict[str, Result]:
    """Each against the first that ran. kernrt must give the same bits in every framework."""
    results, expected = {}, None
    for contender, run in runs.items():
        if isinstance(run, Result):
            results[contender] = run
            continue
        us, logits, _ = run[case.name]
        expected = torch.from_numpy(logits) if expected is None else expected
        tolerance = 0 if contender != PEER else FP8_TOLERANCE if case.is_fp8 else BF16_TOLERANCE
        results[contender] = Result(
            us, relative_error(torch.from_numpy(logits), expected), tolerance=tolerance
        )
    return results


def print_profiles(contender: str, run: dict[str, Measured]) -> None:
    for case, measured in run.items():
        print(f"\n{contender}, {case}: launches, microseconds each, kernel")
        for name, (count, us) in measured.kernels.items():
            print(f"{count:4} {us:9.1f}  {name}")


def main() -> int:
    options = parse_options()
    runs = {contender: measure_apart(contender, options) for contender in options.contenders}
    rows = [(case, compare(case, runs)) for case in options.cases]
    for contender, run in runs.items():
        if isinstance(run, Result):
            print(f"{contender} failed: {run.traceback or run.failure}", file=sys.stderr)
        elif options.profile:
            print_profiles(contender, run)
    print(f"\n## model, in microseconds\n\n{report.header(['Floor', *runs, 'Speed-up'])}")
    for case, results in rows:
        own, peer = (results.get(name, Result()).us for name in (OWN, PEER))
        print(report.row(case.name, case.floor_us, results.values(), peer / own if own and peer else None))
    if options.json:
        records = [report.record("model", case.name, case.floor_us, results) for case, results in rows]
        report.write_json(options.json, records)
    # A missing framework or peer is no fault, and has no traceback.
    return any(
        result.traceback or (result.us and not result.is_right)
        for _, results in rows
        for result in results.values()
    )


if __name__ == "__main__":
    sys.exit(main())
