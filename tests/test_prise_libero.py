"""The published model with the real BERT, on episodes from the real LIBERO simulator."""

import numpy as np
import pytest
import test_libero
import torch
from demonstrations import CAMERAS, write_hdf5, z_when_acting
from test_libero import assets  # noqa: F401
from test_prise import stages

import robowb
from robowb.base.seeds import FINAL_SEEDS
from robowb.methods.prise.data import BERT
from robowb.methods.prise.evaluate import eval_env

pytestmark = [*test_libero.pytestmark, pytest.mark.pretrained]
STEPS, TARGET = 14, "libero/libero_10/2"


def record(suite_name, number):
    """Two episodes from LIBERO's own environment, started as the benchmark starts them."""
    robowb.make_env(f"libero/{suite_name}/{number}").build()
    from libero.libero import benchmark
    from libero.libero.envs import OffScreenRenderEnv

    suite, demos = benchmark.get_benchmark_dict()[suite_name](), []
    env = OffScreenRenderEnv(bddl_file_name=suite.get_task_bddl_file_path(number))
    for demo in range(2):
        env.seed(FINAL_SEEDS[demo])
        env.reset()
        env.set_init_state(suite.get_task_init_states(number)[demo])
        for _ in range(10):
            seen, *_ = env.step([0, 0, 0, 0, 0, 0, -1])
        moves = np.random.default_rng([number, demo]).uniform(-0.7, 0.7, (2, 7))
        rows = []
        for action in moves.astype(np.float32).repeat(STEPS // 2, 0):
            state = np.r_[seen["robot0_gripper_qpos"], seen["robot0_joint_pos"]]
            rows.append((seen["agentview_image"], seen["robot0_eye_in_hand_image"], state, action))
            seen, *_ = env.step(action)
        columns = map(np.stack, zip(*rows, strict=True))
        demos.append(dict(zip([*CAMERAS, "state", "action"], columns, strict=True)))
    env.close()
    write_hdf5(suite_name, suite.get_task(number).name, demos)


def test_the_reference_model_goes_through_all_stages_and_acts_on_what_it_was_shown(pretrained):
    for task in [("libero_90", 18), ("libero_90", 20), ("libero_10", 2)]:
        record(*task)
    bert = pretrained(BERT)
    first, third = stages(
        preset="reference",
        data="libero_90",
        language=bert,
        target_data="libero_10",
        target_tasks=[TARGET],
        pretrain_steps=3,
        pretrain_batch_size=2,
        steps=3,
        batch_size=2,
        shards=2,
        demos=2,
        min_frequency=2,
        eval_episodes=1,
        max_steps=12,
        videos=0,
        clips=1,
    )
    shapes = first.manifest["facts"]["shapes"]
    assert shapes["language"] == 768 and shapes["cameras"] == [[name, 128, 128] for name in CAMERAS]
    rows = third.rollouts().rows
    assert rows.env[0] == robowb.make_env(TARGET).name and rows.outcome[0] == "failure"
    assert (rows.policy[0], rows.steps[0]) == ("prise", 12)

    # A rollout that repeats a demonstration's actions shows the policy its training sample.
    method = robowb.methods.prise.Adapt(**third.manifest["method"]["config"])
    method.prepare()
    steps, (task,), model = method.train_data(), method._targets.tasks, third.load()
    trained_on, episode, shown = steps.take(np.arange(STEPS)), steps.parts[0][0], []

    def repeat(batch):
        shown.append(batch)
        return episode.action[None, int(batch["step"])]

    env, _ = eval_env(task, steps.shapes, None, {}, lambda name: STEPS)
    robowb.roll_out(env, repeat, episodes=1, controls=False, videos=0, workers=0)
    for name in CAMERAS:
        pictures = torch.cat([batch["images"][name][:, -1] for batch in shown])
        assert pictures.equal(trained_on["images"][name][:, 9]) and not pictures[0].equal(
            pictures[-1]
        )
    assert torch.cat([batch["state"][:, -1] for batch in shown]).equal(trained_on["state"][:, 9])
    with torch.no_grad():
        z = model.skills.observer(trained_on, 1)[:, 0]
    torch.testing.assert_close(z_when_acting(model, task.name, episode), z, atol=1e-3, rtol=0)
