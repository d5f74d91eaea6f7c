"""LeRobot's policies at a tiny size, and its commands with a plugin of a simulator and a robot."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from commands import ROBOWB, ROOT, call
from robots import saved_vlm

import robowb

TOOLS = Path(ROBOWB).parent
NO_DOWNLOAD = {"pretrained_backbone_weights": None}
ACT = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1}
ACT |= {"n_vae_encoder_layers": 1, "chunk_size": 4, "n_action_steps": 3, **NO_DOWNLOAD}
DIFFUSION = {"down_dims": [8, 16], "horizon": 8, "n_action_steps": 3, "drop_n_last_frames": 2}
DIFFUSION |= {"num_inference_steps": 2, "scheduler_warmup_steps": 1, **NO_DOWNLOAD}
VQBET = {"gpt_n_layer": 1, "gpt_n_head": 2, "gpt_input_dim": 16, "gpt_output_dim": 16}
VQBET |= {"gpt_hidden_dim": 16, "vqvae_embedding_dim": 8, "n_vqvae_training_steps": 2}
VQBET |= {"crop_shape": [24, 48], "n_obs_steps": 2, "scheduler_warmup_steps": 1, **NO_DOWNLOAD}


def smolvla(folder):
    """SmolVLA's options, around a random SmolVLM with a real processor."""
    import transformers as hf

    saved_vlm(folder := Path(folder).absolute())
    marks = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    words = hf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks, pad_token="<unk>")
    hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(), words, hf.SmolVLMVideoProcessor()
    ).save_pretrained(folder)
    sizes = {"chunk_size": 4, "n_action_steps": 3, "num_vlm_layers": 2, "num_steps": 2}
    return sizes | {"vlm_model_name": str(folder), "resize_imgs_with_padding": [16, 16]}


def options_of(policy):
    return {"act": ACT, "diffusion": DIFFUSION, "vqbet": VQBET}.get(policy) or smolvla("vlm")


def in_its_own_loop(folder, observations):
    """The actions of a folder's policy, loaded and called as LeRobot's manual does it."""
    from lerobot.configs.policies import PreTrainedConfig
    from lerobot.policies import get_policy_class, make_pre_post_processors
    from lerobot.policies.utils import prepare_observation_for_inference

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    before, after = make_pre_post_processors(config, folder)
    torch.manual_seed(0)
    actions = []
    for seen in observations:
        flat = seen["images"] | {"observation.state": np.float32(seen["state"])}
        batch = prepare_observation_for_inference(flat, torch.device("cpu"), seen["task"])
        actions.append(after(policy.select_action(before(batch)))[0].numpy())
    return np.array(actions)


def in_our_loop(policy, observations):
    policy.reset()
    torch.manual_seed(0)
    return np.array([policy.select_action(seen) for seen in observations])


def with_room(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/plugins"), prepend=os.pathsep)


def sent(seed):
    """The actions that the plugin's simulator or robot got in the episode with this seed."""
    rows = map(json.loads, Path("sent.jsonl").read_text().splitlines())
    return np.float32([action for own, action in rows if own == seed])


def played_by_us(policy, seed, steps):
    room = robowb.make_env("two_room", size=64)
    observation, _ = room.reset(seed=seed)
    policy.reset()
    actions = []
    for _ in range(steps):
        actions.append(policy.select_action(observation))
        observation, *_ = room.step(actions[-1])
    return np.array(actions)


def on_the_robot(*words):
    words += ("--robot.type=room", "--fps=10", "--duration=0.8", "--play_sounds=false")
    call(TOOLS / "lerobot-rollout", *words, "--return_to_initial_position=false")
    return sent(7)


def trained_by_lerobot(data, policies, steps):
    """Run `lerobot-train` into a folder of each policy's name, noting each step in NAME.pt."""
    call(sys.executable, __file__, data, json.dumps(policies), steps)


def _train(data, name, options, steps):
    from lerobot.scripts import lerobot_train

    noted = {"batches": [], "losses": []}
    update = lerobot_train.update_policy

    def noting(metrics, policy, batch, *more, **named):
        if not noted["batches"]:
            noted["start"] = {k: v.clone() for k, v in policy.state_dict().items()}
        noted["batches"].append(dict(batch))
        torch.manual_seed(len(noted["losses"]))
        found = update(metrics, policy, batch, *more, **named)
        noted["losses"].append(found[0].loss.val)
        return found

    flags = {f"policy.{key}": json.dumps(value).strip('"') for key, value in options.items()}
    flags |= {"policy.type": name, "policy.device": "cpu", "policy.push_to_hub": "false"}
    flags |= {"dataset.repo_id": "lab/room", "dataset.root": data, "trackio.enable": "false"}
    flags |= {"output_dir": name, "steps": steps, "batch_size": 4, "num_workers": 0}
    sys.argv[1:] = [f"--{flag}={value}" for flag, value in flags.items()]
    lerobot_train.update_policy = noting
    lerobot_train.main()
    lerobot_train.update_policy = update
    torch.save(noted, f"{name}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    data, policies, steps = sys.argv[1:]
    for name, options in json.loads(policies).items():
        _train(data, name, options, steps)
