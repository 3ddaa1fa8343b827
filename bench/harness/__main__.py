"""Measures each pair, and prints the ratios as a table and as JSON."""

import argparse
import json
import math
import platform
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from harness.decisions import decide
from harness.inside import execd, idle
from harness.kubernetes import kubernetes
from harness.lanes import checked, dns, ingress, inspected, kernel
from harness.pair import Pair
from harness.revocation import revocation
from harness.rig import THREADS, Rig
from harness.starts import create

ALL = {
    work.__name__: work
    for work in [
        ingress,
        kernel,
        checked,
        inspected,
        dns,
        revocation,
        create,
        execd,
        idle,
        decide,
        kubernetes,
    ]
}


@dataclass
class Result:
    work: str
    peer: str
    unit: str
    ours: float
    theirs: float
    ratio: float
    """The median over turns of our figure divided by the peer's in the same turn."""
    ratio_quartiles: tuple[float, float]
    target: str
    met: bool
    turns: list[tuple[float, float]]


def measure(pair: Pair, rounds: int) -> Result:
    """Work with no samples in a round is measured once, and cold."""
    peer = pair.theirs or (lambda: 1.0)
    count = math.ceil(rounds * pair.samples_per_round)
    # Unrecorded unless it is the only one, to fill caches and pools.
    first = (pair.ours(), peer())
    # Neither side always goes first.
    turns = [
        (pair.ours(), peer()) if turn % 2 else (peer(), pair.ours())[::-1] for turn in range(count)
    ]
    turns = turns or [first]
    ours, theirs = (median(side) for side in zip(*turns, strict=True))
    ratios = [a / b for a, b in turns]
    low, ratio, high = quantiles(ratios, method="inclusive") if len(turns) > 1 else ratios * 3
    target, met = pair.target.text, pair.target.is_met(ours, theirs, ratio)
    return Result(
        pair.work, pair.peer, pair.unit, ours, theirs, ratio, (low, high), target, met, turns
    )


def table(results: list[Result]) -> str:
    def figure(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"

    rows = [["Work", "Peer", "Sandgate", "Peer's", "Ratio (quartiles)", "Target"]]
    rows += [
        [
            result.work,
            result.peer,
            f"{figure(result.ours)} {result.unit}",
            figure(result.theirs) if result.peer else "",
            "{:.2f}x ({:.2f}-{:.2f})".format(result.ratio, *result.ratio_quartiles)
            if result.peer
            else "",
            f"{result.target}: {'met' if result.met else 'MISSED'}",
        ]
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ALL, default=list(ALL))
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=7, metavar="2..99")
    parser.add_argument("--seconds", type=int, choices=range(1, 61), default=3, metavar="1..60")
    parser.add_argument("--json", type=Path, help="also write the JSON to this file")
    options = parser.parse_args()

    results = []
    with TemporaryDirectory() as directory, Rig(Path(directory)) as rig:
        for name in options.only:
            for pair in ALL[name](rig, options.seconds):
                print(f"{pair.work}...", file=sys.stderr)
                results.append(measure(pair, options.rounds))

    machine = {"threads": THREADS, "kernel": platform.release(), "arch": platform.machine()}
    document = json.dumps({"machine": machine, "results": [asdict(result) for result in results]})
    print(f"{document}\n\n{table(results)}")
    if options.json:
        options.json.write_text(document + "\n")


main()
