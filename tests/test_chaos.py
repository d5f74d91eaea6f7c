"""Three of the kills of `make chaos`."""

import pytest
from chaos import MOMENTS, VICTIMS, Kill, chaos, plan


@pytest.mark.exhaustive
def test_a_run_that_is_killed_three_times_ends_on_the_unbroken_runs_bits(tmp_path):
    kills = [
        Kill("rank", "training", nproc=2, chance=0.3015),
        Kill("all", "saving", nproc=1, chance=0.0),
        Kill("torchrun", "evaluating", nproc=2, chance=0.0, command="resume"),
    ]
    chaos(kills, tmp_path, (lines := []).append)

    rank, named, everything, torchrun, _ = lines
    assert "exit 1, failed" in rank and "Rank 1 died" in named
    assert "exit -9, failed" in everything
    assert "exit 75, stopped" in torchrun


def test_the_plan_is_seeded_and_meets_every_victim_at_every_moment():
    assert plan(40, seed=0) == plan(40, seed=0) != plan(40, seed=1)
    assert len({(kill.victim, kill.moment) for kill in plan(40, 0)}) == len(VICTIMS) * len(MOMENTS)
