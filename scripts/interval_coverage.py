"""How often the 95% intervals over seeds hold the truth, on simulated scores."""

import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from robowb.analysis.statistics import difference, estimate, improvement
from robowb.base.progress import print_columns

TRIALS = 2000
rng = np.random.default_rng(0)
type Scores = NDArray[np.float64]


def normal(seeds: int) -> Scores:
    return rng.normal(size=(1, seeds))


def five_tasks(seeds: int) -> Scores:
    spreads = np.array([[0.5], [1], [1], [1.5], [2]])
    return rng.normal(np.arange(5)[:, None], spreads, (5, seeds))


def rates(seeds: int) -> Scores:
    """Success on 100 episodes, where a seed's true rate is about 0.8."""
    return rng.binomial(100, rng.beta(16, 4, (1, seeds))) / 100


def collapsing(seeds: int) -> Scores:
    """One seed in five learns nothing."""
    return np.where(rng.random((1, seeds)) < 0.2, 0.1, 0.9) + 0.03 * normal(seeds)


def coverage(draw: Callable[[int], Scores], seeds: int) -> dict[str, float]:
    """The second group is the first's like, lower by the deviation of a task's scores."""
    many = draw(400_000)
    others = draw(400_000)
    shift = float(many.std(axis=1).mean())
    pooled = np.sort(many, axis=None)
    middle = pooled[len(pooled) // 4 : -len(pooled) // 4].mean()
    truths = [many.mean(), middle, shift, (many > others - shift).mean(), many.mean()]
    held = []
    for _ in range(TRIALS):
        first, second = draw(seeds).tolist(), (draw(seeds) - shift).tolist()
        means = np.mean([rng.choice(own, (1000, seeds)).mean(axis=1) for own in first], axis=0)
        bounds = [
            estimate(first)[1:],
            estimate(first, "iqm")[1:],
            difference(first, second)[0][1:],
            improvement(first, second)[1:],
            np.quantile(means, [0.025, 0.975]).tolist(),
        ]
        held.append([low <= one <= high for (low, high), one in zip(bounds, truths, strict=True)])
    names = ["mean", "iqm", "difference", "improvement", "mean by percentiles"]
    return dict(zip(names, np.mean(held, axis=0), strict=True))


def main() -> str | None:
    """Print the table. Returns what is wrong, if scores without a collapse are badly covered."""
    cases = [(draw, n) for draw in (normal, five_tasks, rates, collapsing) for n in (3, 5, 10)]
    found = {(draw.__name__, seeds): coverage(draw, seeds) for draw, seeds in cases}
    rows = [(*case, *(f"{share:.1%}" for share in own.values())) for case, own in found.items()]
    print_columns([("scores", "seeds", *found["normal", 3]), *rows])
    missed = [
        f"{name} on {scores} with {seeds} seeds"
        for (scores, seeds), own in found.items()
        for name, share in list(own.items())[:-1]
        if scores != "collapsing" and not 0.92 <= share <= 0.995
    ]
    return f"Far from 95%: {'; '.join(missed)}." if missed else None


if __name__ == "__main__":
    sys.exit(main())
