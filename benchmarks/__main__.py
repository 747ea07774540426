"""`python -m benchmarks`: check and time the suites, print their tables, and write JSON."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.harness import KERNRT, Case, Result
from benchmarks.suites import SUITES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time kernrt on a GPU, beside the peers that are installed."
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the cases whose name matches")
    parser.add_argument("--no-peers", action="store_true", help="time kernrt alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    try:
        pattern = re.compile(options.filter)
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")
    options.cases = {
        name: cases
        for name in options.suites or SUITES
        if (cases := [case for case in SUITES[name].cases if pattern.search(case.name)])
    }
    if not options.cases:
        parser.error(f"no case matches {options.filter!r}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    return options


def measure(options: argparse.Namespace) -> Iterator[tuple[str, Case, dict[str, Result]]]:
    for suite, cases in options.cases.items():
        peers = () if options.no_peers else SUITES[suite].peers
        print(f"\n## {suite}, in microseconds\n\n{report.table_header(peers)}", flush=True)
        for case in cases:
            results = case.measure(peers)
            print(report.table_row(case, results, peers), flush=True)
            yield suite, case, results
            torch.cuda.empty_cache()


def main() -> int:
    options = parse_options()
    rows: list[dict[str, Any]] = []
    faults = []
    for suite, case, results in measure(options):
        rows.append(report.record(suite, case.name, case.floor_us, results))
        if options.json:
            # After every row, so that a run which is cut short keeps what it measured.
            report.write_json(options.json, rows)
        own = results.get(KERNRT)
        if own is not None and not own.is_right:
            faults.append(f"{case.name}: {own.traceback or own.failure or f'wrong by {own.error}'}")
    print("\n" + ", ".join(f"{name} {version}" for name, version in report.describe_machine().items()))
    for fault in faults:
        print(f"kernrt failed {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
