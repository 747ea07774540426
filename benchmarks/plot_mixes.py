"""`python -m benchmarks.plot_mixes results.json picture.svg`: draw the suite "mixes". Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot_mixes", description=__doc__)
    parser.add_argument("results", type=Path, help="from python -m benchmarks mixes --json")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    rows = [row for row in document["rows"] if row["suite"] == "mixes"]
    if not rows:
        parser.error(f"{options.results} has no rows of the suite 'mixes'")

    lines: dict[str, dict[int, float]] = {}
    for row in rows:
        chunk = int(row["case"].split()[0])
        times = {name: result["us"] for name, result in row["results"].items() if result["us"]}
        for name, us in (times | {"floor": row["floor_us"]}).items():
            lines.setdefault(name, {})[chunk] = us

    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    for name, points in lines.items():
        axes.plot(list(points), list(points.values()), "k:" if name == "floor" else ".-", label=name)
    axes.set(
        title=document["machine"]["gpu"],
        xlabel="Tokens in the chunk. The decodes are (4,096 - tokens) / 16",
        ylabel="Microseconds",
        ylim=(0, None),
    )
    axes.legend()
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
