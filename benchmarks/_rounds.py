"""What the benchmarks share: alternating rounds, their spread, and the last line."""

import json
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from robowb.base.processes import cores


def alternate[Figure](
    contenders: Mapping[str, Callable[[], Figure]], rounds: int
) -> dict[str, list[Figure]]:
    """Each contender's figure in each round. Who goes first rotates."""
    names = list(contenders)
    found = {name: list[Figure]() for name in contenders}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            found[name].append(contenders[name]())
    return found


def short(value: float) -> float:
    return float(f"{value:.4g}")


def middle(values: Sequence[float]) -> float:
    return short(statistics.median(values))


def spread(values: Sequence[float]) -> str:
    """The median, with the lowest and the highest."""
    return f"{middle(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, which cancels the machine's slow drift."""
    return [first / second for first, second in zip(above, below, strict=True)]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {cores()} cores"


def conclude(ours: float, peer: float, unit: str, ratio: float, **more: Any) -> None:
    """Print the last line. A ratio above 1 means that robowb is faster."""
    figures = {"ours": short(ours), "peer": short(peer), "unit": unit, "ratio": round(ratio, 3)}
    print(json.dumps(figures | more | {"machine": machine()}))
