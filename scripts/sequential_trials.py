"""Simulate studies of `robowb trials`, which look after every start, beside a fixed test.

The fixed test is McNemar's exact one, with the fewest pairs that give it the same power.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import stats

from robowb.runs.sequential import winner

STUDIES = 2000


def simulate(rates: Sequence[float], starts: int, studies: int = STUDIES) -> list[tuple[str, int]]:
    """Each study's winner, or "", and the starts that it has played."""
    rng = np.random.default_rng(0)
    found = []
    for _ in range(studies):
        successes = (rng.random((len(rates), starts)) < np.array(rates)[:, None]).tolist()
        # A start at which all policies did the same changes no evidence.
        looks = [n + 1 for n, own in enumerate(zip(*successes, strict=True)) if len({*own}) > 1]
        names = ((winner({str(k): own[:n] for k, own in enumerate(successes)}), n) for n in looks)
        found.append(next(((name, n) for name, n in names if name), ("", starts)))
    return found


def fixed_power(first: float, second: float, pairs: int) -> float:
    """The chance that McNemar's exact test names the first policy."""
    win = first * (1 - second)
    differ = win + second * (1 - first)
    counts = np.arange(pairs + 1)
    most_losses = stats.binom.ppf(0.025, counts, 0.5) - 1
    named = stats.binom.cdf(most_losses, counts, 1 - win / differ)
    return float(stats.binom.pmf(counts, pairs, differ) @ named)


def main() -> None:
    print(f"Equal policies: the share of {STUDIES:,} studies that name a winner")
    for rates, starts in [([0.5] * 2, 50), ([0.9] * 2, 50), ([0.5] * 2, 300), ([0.5] * 3, 50)]:
        share = np.mean([bool(name) for name, _ in simulate(rates, starts)])
        print(f"  {len(rates)} at {rates[0]:.0%}, at most {starts} starts: {share:.2%}")
    print("Unequal policies, at most 50 starts")
    for first, second in [(0.9, 0.5), (0.9, 0.2), (0.7, 0.5)]:
        names, played = zip(*simulate([first, second], 50), strict=True)
        power = names.count("0") / STUDIES
        fixed = next(
            n for n in itertools.count(1) if fixed_power(first, second, n) >= min(power, 0.999)
        )
        print(
            f"  {first:.0%} against {second:.0%}: right in {power:.1%}, after "
            f"{np.mean(played):.1f} pairs on average. The fixed test needs {fixed}."
        )


if __name__ == "__main__":
    main()
