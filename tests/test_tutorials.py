"""The tutorials run as they are shipped, and show what they say."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import PAPERMILL, ROOT, call, cli, outputs
from lerobots import TOOLS, on_the_robot, played_by_us, sent, with_room

import robowb


@pytest.mark.exhaustive
def test_the_cloned_policy_learns_and_its_report_shows_the_rollouts():
    smaller = ["-p", "episodes", 300, "-p", "eval_episodes", 30, "-p", "steps", 400]
    cli("run", "tutorials/behaviour_cloning", "--out", "run", "-p", "threads", 1, *smaller)
    metrics = robowb.Run("run").result["metrics"]
    assert metrics["success_low"] > 0.5 > metrics["wrong_colour_success_high"]

    (shown,) = outputs("run/notebook.ipynb", "run.rollouts()")
    cli("report", "run", "--out", "report.html")
    for page in (shown["data"]["text/html"], Path("report.html").read_text()):
        assert all(part in page for part in ("<video", "do nothing", "random actions", "/30) ["))


def test_the_method_in_a_cell_beats_the_mean_action_and_loads_without_its_data(monkeypatch):
    cli("new", "mine", "--from", "tutorials/your_data")
    cli("run", "mine.ipynb", "--out", "run")
    metrics = robowb.Run("run").result["metrics"]
    assert metrics["validation_error"] < 0.7 * metrics["validation_mean_action_error"]

    unseen = robowb.collect(robowb.make_env("two_room", size=32), 210, "more", noise=0).path
    episode = robowb.open_dataset(unseen, state="sim_state")[-1]
    seen = {"images": {"pixels": episode.frames("pixels")[0]}, "state": episode.state[0]}
    monkeypatch.setenv("ROBOWB_CACHE_DIR", "empty")
    action = robowb.load_policy("run").select_action(seen)
    assert action @ episode.action[0] > 0 and not Path("empty").exists()
    assert outputs("run/notebook.ipynb", "plot_actions")[0].data["image/png"]


@pytest.mark.exhaustive
def test_the_sweep_finds_the_gap_exports_its_figure_and_repeats_its_run():
    call(PAPERMILL, ROOT / "nbs/tutorials/seeds_to_figure.ipynb", "out.ipynb")
    (gap,) = robowb.compare("papermill_runs/widths/sweep").improvement().to_dict("records")
    assert gap["difference_low"] > 0.5
    assert Path("papermill_runs/widths/paper/goals.pdf").read_bytes().startswith(b"%PDF")
    assert float(outputs("out.ipynb", "largest difference")[0].text.split()[-1]) < 1e-4


@pytest.mark.exhaustive
def test_the_visuomotor_policy_learns_and_acts_in_a_new_process_and_in_lerobot(monkeypatch):
    smaller = ["-p", "episodes", 100, "-p", "eval_episodes", 30, "-p", "steps", 300]
    cli("run", "tutorials/visuomotor_policy", "--out", "run", "-p", "threads", 1, *smaller)
    metrics = robowb.Run("run").result["metrics"]
    assert metrics["success_low"] > metrics["random_success_high"]

    printed = "".join(out.text for out in outputs("run/notebook.ipynb", "CONTROL_LOOP"))
    assert "plans 4 and executes 2" in printed and int(printed.split()[-4]) >= 10

    policy = robowb.load_policy("run")
    cli("export", "run", "--out", "folder")
    shutil.rmtree("run")
    with_room(monkeypatch)
    words = ["--env.type=room", "--eval.n_episodes=2", "--eval.batch_size=2", "--seed=40"]
    words += ["--eval.use_async_envs=false", "--output_dir=played"]
    call(TOOLS / "lerobot-eval", "--policy.path=folder", *words)
    renamed = '--rename_map={"observation.images.top": "observation.image"}'
    on_the_robot("--policy.path=folder", renamed)
    for seed in (40, 41, 7):
        actions = sent(seed)[:6]
        assert len(actions) >= 3
        np.testing.assert_array_equal(actions, played_by_us(policy, seed, len(actions)))


@pytest.mark.exhaustive
def test_dagger_is_held_against_cloning_with_at_least_as_many_labels():
    call(PAPERMILL, ROOT / "nbs/tutorials/dagger.ipynb", "out.ipynb", "-p", "seeds", 3)
    counts = outputs("out.ipynb", "as_many =")[-1]["data"]["text/plain"].splitlines()[-3:]
    for _, as_many, first, dagger in (map(int, line.split()) for line in counts):
        assert as_many >= dagger > 2 * first
    gain = robowb.compare(["papermill_runs/dagger/few", "papermill_runs/dagger/dagger"])
    assert gain.improvement()["difference_low"].item() > 0
    assert "nan" not in outputs("out.ipynb", "finding =")[0].text
