"""An exported policy in LeRobot's own tools."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROBOWB, call
from recordings import TOP, WRIST
from robots import fit, observation, saved_vlm, two_robots

import robowb

PLUGIN = "--discover_packages_path=robowb.methods.vla.lerobot"


def loaded(folder):
    """The policy and its processors, as LeRobot's tools load them."""
    from lerobot.configs.policies import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    return policy, *make_pre_post_processors(config, folder)


def test_an_export_stands_alone_and_gives_our_actions_for_the_same_noise(tmp_path):
    from lerobot.envs.utils import preprocess_observation

    config = {"lm_model_name": saved_vlm(tmp_path / "vlm"), "backbone": "lora", "head": "flow"}
    config |= {"vlm_native": True, "n_action_steps": 2}
    model = fit({"lr": 0.1}, datasets=two_robots(tmp_path)[::-1], **config).load()
    folder = model.save_pretrained("out/arm", "arm", cameras={WRIST: "hand"})
    with pytest.raises(robowb.BadInput, match="would both be"):
        model.save_pretrained("out/other", "arm", cameras={WRIST: TOP})
    with pytest.raises(robowb.BadInput, match="replaces nothing"):
        model.save_pretrained("out/arm", "crane")
    assert [path.name for path in folder.parent.iterdir()] == ["arm"] and len(
        model.embodiments
    ) == 2
    for name in ("vlm", "arm", "papermill_runs"):
        shutil.rmtree(name)

    (policy, before, after), ours = loaded(folder), model.actor("arm")
    policy.reset()
    for step in range(5):
        seen, noise = observation(step), torch.randn(1, 4, 2)
        pixels = {"top": seen["images"][TOP][None], "hand": seen["images"][WRIST][None]}
        theirs = preprocess_observation({"pixels": pixels, "agent_pos": np.array([seen["state"]])})
        batch = before(theirs | {"task": [seen["task"]]})
        with torch.inference_mode():
            action = after(policy.select_action(batch, noise=noise))
        np.testing.assert_array_equal(action[0], ours.select_action(seen, noise))
    chunk = policy.predict_action_chunk(batch, noise=noise)
    np.testing.assert_array_equal(chunk[0], ours.predict_chunk(seen, noise))
    assert not torch.equal(chunk, policy.predict_action_chunk(batch, noise=-noise))

    loss, _ = policy(batch | {"action": chunk, "action_is_pad": torch.zeros(1, 4, dtype=bool)})
    assert loss.requires_grad and loss > 0


@pytest.mark.exhaustive
def test_lerobot_eval_plays_pusht_and_lerobot_train_goes_on_from_an_export():
    env = robowb.make_env("pusht", size=32)
    data = robowb.collect(env, 2, "pusht", to="lerobot", policy="explore").path
    model = fit(data=str(data), head="flow", eval_episodes=0).load()
    tools, folder = Path(ROBOWB).parent, model.save_pretrained("policy")
    words = ["--env.type=pusht", "--env.episode_length=8", "--eval.n_episodes=2"]
    words += ["--eval.batch_size=2", "--output_dir=played", "--policy.background=true"]
    call(tools / "lerobot-eval", f"--policy.path={folder}", *words)
    assert json.loads(Path("played/eval_info.json").read_text())["overall"]["n_episodes"] == 2

    camera = robowb.open_dataset(data).cameras[0]
    folder = model.save_pretrained("start", cameras={camera: camera})
    words = ["--dataset.repo_id=lab/pusht", f"--dataset.root={data}", "--output_dir=tuned"]
    words += ["--steps=2", "--batch_size=2", "--num_workers=0", "--trackio.enable=false"]
    call(tools / "lerobot-train", PLUGIN, f"--policy.path={folder}", *words)
    tuned = loaded("tuned/checkpoints/last/pretrained_model")[0].model
    assert 0 < (tuned.head.out.bias - model.head.out.bias).abs().max() < 1e-3
