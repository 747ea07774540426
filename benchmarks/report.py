"""Results as a Markdown table or JSON, and the machine that they came from."""

import json
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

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


def record(suite: str, name: str, floor_us: float | None, results: Mapping[str, Result]) -> dict[str, Any]:
    by_contender = {contender: asdict(result) for contender, result in results.items()}
    return {"suite": suite, "case": name, "floor_us": floor_us, "results": by_contender}


def write_json(path: Path, records: Sequence[dict[str, Any]]) -> None:
    path.write_text(json.dumps({"machine": describe_machine(), "rows": records}, indent=1) + "\n")


def header(titles: Sequence[str]) -> str:
    return _line(["Case", *titles]) + "\n" + _line(["---", *["---:"] * len(titles)])


def row(name: str, floor_us: float | None, results: Iterable[Result | None], *ratios: float | None) -> str:
    shown = (f"{ratio:.2f}" if ratio else "-" for ratio in ratios)
    return _line([f"`{name}`", _time(floor_us), *map(_cell, results), *shown])


def table_header(peers: Sequence[str]) -> str:
    return header(["Floor", KERNRT, *peers, *["kernrt / best peer"] * bool(peers)])


def table_row(case: Case, results: Mapping[str, Result], peers: Sequence[str]) -> str:
    times = {name: result.us for name, result in results.items() if result.us and result.is_right}
    own = times.pop(KERNRT, None)
    ratios = [own / min(times.values()) if own and times else None] * bool(peers)
    return row(case.name, case.floor_us, map(results.get, (KERNRT, *peers)), *ratios)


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
