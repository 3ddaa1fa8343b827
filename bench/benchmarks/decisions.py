"""The decision function alone, timed by the example `decide` of the policies crate."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.pair import Pair, Target
from benchmarks.rig import Rig
from harness.lab.network import sh
from harness.lab.node import BINARY

TARGET = Target("<= 3x, < 1000 ns", lambda ours, _theirs, ratio: ratio <= 3 and ours < 1000)


def decide(rig: Rig, seconds: int) -> Iterator[Pair]:
    for field, flows in [("ns", "1,000"), ("scattered_ns", "100,000")]:
        work = f"A decision over 100,000 rules, {flows} distinct flows"
        many, few = (lambda at=at, field=field: _figures()[field][at] for at in (1, 0))
        yield Pair(work, "100 rules", "ns", many, few, TARGET, 0)


@cache
def _figures() -> dict[str, list[float]]:
    return dict(json.loads(sh(str(Path(BINARY).parent / "examples/decide"))))
