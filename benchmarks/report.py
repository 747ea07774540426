"""Results as a Markdown table, and the machine that they came from."""

import platform
import sys
from collections.abc import Mapping, Sequence

import torch

import kernrt
from benchmarks.harness import KERNRT, Case, Result

FAILURE_WIDTH = 48


def describe_machine() -> dict[str, str]:
    versions = {
        "gpu": torch.cuda.get_device_name(),
        "kernrt": kernrt.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "cudnn": str(torch.backends.cudnn.version()),
    }
    used = [name for name in ("flashinfer", "cupy") if name in sys.modules]
    return versions | {name: sys.modules[name].__version__ for name in used}


def table_header(peers: Sequence[str]) -> str:
    titles = ["Floor", KERNRT, *peers, *["kernrt / best peer"] * bool(peers)]
    return _line(["Case", *titles]) + "\n" + _line(["---", *["---:"] * len(titles)])


def table_row(case: Case, results: Mapping[str, Result], peers: Sequence[str]) -> str:
    cells = [f"`{case.name}`", _time(case.floor_us), *(_cell(results.get(name)) for name in (KERNRT, *peers))]
    if peers:
        times = {name: result.us for name, result in results.items() if result.us and result.is_right}
        own = times.pop(KERNRT, None)
        cells.append(f"{own / min(times.values()):.2f}" if own and times else "-")
    return _line(cells)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _time(us: float | None) -> str:
    if us is None:
        return "-"
    return f"{us:.{2 if us < 10 else 1 if us < 1000 else 0}f}"


def _cell(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.failure is not None:
        return " ".join(result.failure.replace("|", " ").split())[:FAILURE_WIDTH]
    return _time(result.us) + ("" if result.is_right else f" (wrong by {result.error:.2g})")
