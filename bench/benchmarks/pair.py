"""A piece of work, and what is asked of it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Reading:
    """One turn's figure, and what else its load generator could tell."""

    value: float
    p99_ms: float | None = None
    cpu_us: float | None = None
    """The proxy's user and system time for each request."""


@dataclass
class Target:
    text: str
    is_met: Callable[[float, float, float], bool]
    """Takes our figure, the peer's, and their ratio."""


@dataclass
class Pair:
    work: str
    peer: str
    unit: str
    ours: Callable[[], float | Reading]
    theirs: Callable[[], float | Reading] | None
    target: Target
    samples_per_round: float = 1
    plotted: bool = False


NO_TARGET = Target("", lambda _ours, _theirs, _ratio: True)


def at_least(times: float) -> Target:
    return Target(f">= {times:g}x", lambda _ours, _theirs, ratio: ratio >= times)


def at_most(times: float) -> Target:
    return Target(f"<= {times:g}x", lambda _ours, _theirs, ratio: ratio <= times)


def under(most: float, unit: str) -> Target:
    return Target(f"<= {most:g} {unit}", lambda ours, _theirs, _ratio: ours <= most)


def adding(most: float, unit: str) -> Target:
    return Target(f"<= +{most:g} {unit}", lambda ours, theirs, _ratio: ours - theirs <= most)
