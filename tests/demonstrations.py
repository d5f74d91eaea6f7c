"""Small datasets in LIBERO's two forms, and a tiny BERT."""

import json
from pathlib import Path

import h5py
import numpy as np
import torch

CAMERAS = ("agentview_rgb", "eye_in_hand_rgb")
# Two scenes share an instruction, and are two tasks all the same.
TASKS = ["HALL_SCENE1_open_the_door", "HALL_SCENE2_open_the_door", "HALL_SCENE2_lift_the_cup"]
TINY = {"preset": "reference", "size": 16, "history": 2, "hidden_width": 16, "layers": 1}


def made_up(seed, length):
    rng = np.random.default_rng(seed)
    pictures = {name: rng.integers(0, 256, (length, 24, 24, 3), np.uint8) for name in CAMERAS}
    actions = rng.uniform(-1, 1, (length, 7)).repeat(3, 0)[:length]
    return pictures | {"state": rng.normal(size=(length, 9)), "action": actions}


def write_hdf5(folder, task, demos):
    Path(folder).mkdir(exist_ok=True)
    with h5py.File(Path(folder, f"{task}_demo.hdf5"), "w") as file:
        words = task.partition("_SCENE")[2].partition("_")[2].replace("_", " ")
        file.create_group("data").attrs["problem_info"] = json.dumps(
            {"language_instruction": words}
        )
        for number, demo in enumerate(demos):
            group = file.create_group(f"data/demo_{number}")
            group["actions"] = demo["action"]
            group["obs/gripper_states"], group["obs/joint_states"] = np.hsplit(demo["state"], [2])
            for name in CAMERAS:
                group[f"obs/{name}"] = demo[name]


def write_converted(folder, task, demos):
    (place := Path(folder, f"{task.lower()}_framestack1")).mkdir(parents=True)
    for number, demo in enumerate(demos):
        main, wrist = (demo[name].transpose(0, 3, 1, 2) for name in CAMERAS)
        np.savez_compressed(
            place / f"{task.replace('_', '')}_{number}_{len(main)}.npz",
            observation=main,
            observation_wrist=wrist,
            state=demo["state"],
            task_embedding=np.zeros(768),
            action=np.vstack([np.zeros(7), demo["action"][:-1]]),
        )


def three_tasks(folder, write=write_hdf5, demos=3):
    for number, task in enumerate(TASKS):
        write(folder, task, [made_up([number, demo], 7 + demo) for demo in range(demos)])
    return str(folder)


def saved_bert(folder, seed=0):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "open", "lift", "the", "door", "cup"]
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), intermediate_size=8, initializer_range=1.0, **sizes)
    BertModel(config).save_pretrained(folder)
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def z_when_acting(model, task, episode):
    """The z that the policy acts on, when a rollout shows it an episode's observations."""
    found, act, memory = [], model.actor(task), {}
    last, device = model.skills.observer.layers[-1], model.actions.scale.device
    each = len(model.skills.observer.hidden_from) // model.design.history
    hook = last.register_forward_hook(lambda _, given, output: found.append(output[0, -each]))
    cameras = [name for name, *_ in model.skills.observer.shapes.cameras]
    frames = {name: torch.from_numpy(episode.frames(name)).permute(0, 3, 1, 2) for name in cameras}
    for step, state in enumerate(torch.from_numpy(episode.state)):
        batch = {"memory": [memory], "task": ["not this"], "rng": [np.random.default_rng(0)]}
        images = {name: own[None, None, step].to(device) for name, own in frames.items()}
        act(batch | {"images": images, "state": state[None, None].to(device)})
    hook.remove()
    return torch.stack(found)
