"""What the notebooks' examples share with each other, with the tests and with the benchmarks."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np


@contextlib.contextmanager
def example(lengths: Sequence[int], fps: float = 10, width: int = 2) -> Iterator[Path]:
    """A temporary flat HDF5 file, with a cache of its own.

    At step `t` of episode `e`, the state is `(e, t)`, the action is `(100 e + t, 0.3, ...)`, and
    the picture has the colour `(e, t, 0)`.
    """
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    colours = np.stack([episode, step, 0 * step], 1).astype(np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "example.h5"), "w") as file:
            file.attrs["fps"] = fps
            file["ep_len"] = lengths
            file["pixels"] = np.broadcast_to(colours[:, None, None], (len(step), 8, 12, 3))
            file["proprio"] = np.stack([episode, step], 1).astype(np.float32)
            file["action"] = np.c_[
                100 * episode + step, np.full((len(step), width - 1), 0.3)
            ].astype(np.float32)
        with mock.patch.dict(
            "os.environ", ROBOWB_CACHE_DIR=f"{folder}/cache", ROBOWB_DISK_FLOOR_GB="0"
        ):
            yield path


def scrambled(module: Any) -> Any:
    """A torch module in eval mode, with noise in its weights and BatchNorm statistics."""
    import torch

    with torch.no_grad():
        for weight in module.parameters():
            scale = 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2
            weight.add_(torch.randn_like(weight), alpha=scale)
    for name, buffer in module.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_(0, 0.2)
        elif name.endswith("running_var"):
            buffer.uniform_(0.5, 2)
    return module.eval()


def small_act() -> tuple[Any, Any, Any]:
    """LeRobot's ACT with random weights, from PushT's states, and its two processors."""
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors

    inputs = {"observation.state": PolicyFeature(FeatureType.STATE, (2,))}
    inputs["observation.environment_state"] = PolicyFeature(FeatureType.ENV, (3,))
    sizes = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1}
    sizes |= {"n_vae_encoder_layers": 1, "chunk_size": 4, "n_action_steps": 4}
    config = make_policy_config(
        "act",
        input_features=inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        device="cpu",
        **sizes,
    )
    values = {"mean": 256.0, "std": 100.0, "min": 16.0, "max": 496.0}
    positions = {name: np.full(2, value) for name, value in values.items()}
    statistics = {"observation.state": positions, "action": positions}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    return get_policy_class("act")(config).eval(), before, after
