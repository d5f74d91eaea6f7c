"""Small HDF5 datasets, in the flat layout and in robomimic's."""

import h5py
import numpy as np

import robowb


def wandering(rows, width, seed=0):
    """Smooth motion, as a robot's joints have."""
    rng = np.random.default_rng(seed)
    times = np.arange(rows)[:, None] * rng.uniform(0.1, 0.3, width)
    return np.sin(times + rng.uniform(0, 6, width))


def flat(path, lengths, **arrays):
    """Open a new flat file. By default it has a healthy state and action."""
    rows = sum(lengths)
    usual = {"task": "go", "proprio": wandering(rows, 3), "action": wandering(rows, 3, seed=1)}
    with h5py.File(path, "w") as file:
        file.attrs["fps"], file["ep_len"] = 10, lengths
        for name, values in (usual | arrays).items():
            file[name] = values
    return robowb.open_dataset(path)


def demos(path, each, attributes=(), failed=(), **masks):
    """Write robomimic's layout. `each` has every demo's datasets, by their paths."""
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(dict(attributes))
        for number, datasets in enumerate(each):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["success"] = number not in failed
            for name, values in datasets.items():
                demo[name] = values
        for name, numbers in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return path


def isaac_demo(seed, length=8):
    actions = wandering(length, 3, seed).astype(np.float32)
    after = actions.cumsum(0)
    return {
        "actions": actions,
        "obs/actions": np.vstack([0 * actions[:1], actions[:-1]]),
        "obs/joint_pos": after - actions,
        "states/articulation/robot/joint_position": after,
        "initial_state/articulation/robot/joint_position": 0 * after[:1],
    }


def everything(samples):
    return samples.take(range(len(samples)))
