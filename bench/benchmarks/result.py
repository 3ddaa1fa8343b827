"""Runs a pair's turns, and sums them up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median, quantiles

from benchmarks.pair import Pair, Reading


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
    p99_ms: tuple[float | None, float | None]
    """Ours and the peer's, each the median over turns, as `cpu_us` is. Where a turn is one request,
    it is taken over the turns."""
    cpu_us: tuple[float | None, float | None]
    target: str
    met: bool
    turns: list[tuple[float, float]]


def measure(pair: Pair, rounds: int) -> Result:
    """Work with no samples in a round is measured once, and cold."""
    us, peer = _reader(pair.ours), _reader(pair.theirs or (lambda: 1.0))
    count = math.ceil(rounds * pair.samples_per_round)
    # Unrecorded unless it is the only one, to fill caches and pools.
    first = (us(), peer())
    # Neither side always goes first.
    readings = [(us(), peer()) if turn % 2 else (peer(), us())[::-1] for turn in range(count)]
    readings = readings or [first]

    def medians(field: Callable[[Reading], float | None]) -> tuple[float | None, float | None]:
        known = [[it for turn in readings if (it := field(turn[n])) is not None] for n in (0, 1)]
        return (median(known[0]) if known[0] else None, median(known[1]) if known[1] else None)

    turns = [(a.value, b.value) for a, b in readings]
    ours, theirs = (median(side) for side in zip(*turns, strict=True))
    ratios = [a / b for a, b in turns]
    low, ratio, high = quantiles(ratios, method="inclusive") if len(turns) > 1 else ratios * 3
    p99 = medians(lambda reading: reading.p99_ms)
    if pair.unit == "ms" and len(turns) >= 100:
        our_p99, their_p99 = (
            quantiles(side, n=100, method="inclusive")[-1] for side in zip(*turns, strict=True)
        )
        p99 = (our_p99, their_p99 if pair.theirs else None)
    return Result(
        pair.work,
        pair.peer,
        pair.unit,
        ours,
        theirs,
        ratio,
        (low, high),
        p99,
        medians(lambda reading: reading.cpu_us),
        pair.target.text,
        pair.target.is_met(ours, theirs, ratio),
        turns,
    )


def table(results: list[Result]) -> str:
    def both(figures: tuple[float | None, float | None]) -> str:
        return " / ".join(_figure(it) for it in figures if it is not None)

    rows = [
        ["Work", "Peer", "Sandgate", "Peer's", "Ratio (quartiles)", "p99, ms", "CPU, µs", "Target"]
    ]
    rows += [
        [
            result.work,
            result.peer,
            f"{_figure(result.ours)} {result.unit}",
            _figure(result.theirs) if result.peer else "",
            _ratio(result) if result.peer else "",
            both(result.p99_ms),
            both(result.cpu_us),
            result.target and f"{result.target}: {'met' if result.met else 'MISSED'}",
        ]
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _ratio(result: Result) -> str:
    spread = " ({:.2f}-{:.2f})".format(*result.ratio_quartiles) if len(result.turns) > 1 else ""
    return f"{result.ratio:.2f}x{spread}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _reader(turn: Callable[[], float | Reading]) -> Callable[[], Reading]:
    return lambda: it if isinstance(it := turn(), Reading) else Reading(it)
