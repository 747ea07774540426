"""`python -m benchmarks.model.plot results.json picture.svg`: draw each step beside the peer's."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.model.contender import OWN, PEER

BAR_HEIGHT = 0.38


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model.plot", description=__doc__)
    parser.add_argument("results", type=Path, help="from python -m benchmarks.model --json")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    rows = [
        row for row in document["rows"] if all(row["results"].get(name, {}).get("us") for name in (OWN, PEER))
    ]
    if not rows:
        parser.error(f"{options.results} has no case with times of both {OWN!r} and {PEER!r}")

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, shift, colour in ((OWN, -BAR_HEIGHT / 2, "#1f6feb"), (PEER, BAR_HEIGHT / 2, "#afb8c1")):
        times = [row["results"][name]["us"] for row in rows]
        shares = [us / row["results"][PEER]["us"] for us, row in zip(times, rows, strict=True)]
        places = [index + shift for index in range(len(rows))]
        bars = axes.barh(places, shares, BAR_HEIGHT, color=colour, label=name)
        axes.bar_label(bars, [f"{us / 1e3:.3g} ms" for us in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set(title=f"Llama 3 8B on an {document['machine']['gpu']}", xlabel="A step's time, over the peer's")
    axes.set_xmargin(0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.picture)


if __name__ == "__main__":
    main()
