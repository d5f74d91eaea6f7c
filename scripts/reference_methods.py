"""Each method at its `reference` size, with nothing from outside the repository.

The recordings are noise, and what would be pretrained has random weights. The VLA's backbone has
the shape of Qwen3.5-0.8B's first 12 layers. Frozen encoders whose output is cached are no part of a
step, so small ones with the right output stand in for them. No method evaluates.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor, nn

import robowb
from robowb.methods.babyai.method import BabyAI
from robowb.methods.cte.method import CTE
from robowb.methods.imitation.method import Imitation
from robowb.methods.lerobot.method import LeRobot
from robowb.methods.prise.pretraining import Pretrain
from robowb.methods.vla.method import VLA
from robowb.methods.world_model.method import WorldModel

TASKS = ("open the door", "lift the cup")


def recordings(folder: Path, episodes: int, length: int) -> str:
    """Two cameras, a state, and Bridge's seven actions."""
    rng = np.random.default_rng(0)
    rows = episodes * length
    with h5py.File(path := folder / "noise.h5", "w") as file:
        file.attrs["fps"] = 5
        file["ep_len"] = [length] * episodes
        file["task"] = [TASKS[number % 2] for number in range(episodes)]
        file["proprio"] = rng.normal(size=(rows, 9))
        file["action"] = rng.random((rows, 7))
        for camera in ("front", "wrist"):
            file[camera] = rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)
    return str(path)


def qwen(folder: Path) -> str:
    import tokenizers
    import transformers as hf

    text: dict[str, Any] = {"vocab_size": 248_320, "tie_word_embeddings": True}
    text |= {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 12}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    vision = {"hidden_size": 768, "intermediate_size": 3072, "depth": 12, "num_heads": 12}
    config = hf.Qwen3_5Config(
        text_config=text,
        vision_config=vision | {"out_hidden_size": 1024},
        image_token_id=1,
        tie_word_embeddings=True,
    )
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    known = ["<unk>", "<image>", *sorted(set(" ".join(TASKS).split()))]
    vocabulary = {word: number for number, word in enumerate(known)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<|vision_start|>", "<|vision_end|>"])
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return str(folder)


def bert(folder: Path) -> str:
    import transformers as hf

    known = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TASKS).split()))]
    hf.BertModel(hf.BertConfig(vocab_size=len(known), num_hidden_layers=1)).save_pretrained(folder)
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(known)}).save_pretrained(folder)
    return str(folder)


def resnet(folder: Path) -> str:
    import transformers as hf

    shape: dict[str, Any] = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    hf.ResNetModel(hf.ResNetConfig(layer_type="basic", **shape)).save_pretrained(folder)
    return str(folder)


class Unjudged:
    def evaluate(self, model: Any, evaluation: robowb.Evaluation) -> dict[str, float]:
        return {}

    def result_fields(self, model: Any, run: Any, result: Any) -> dict[str, Any]:
        return {}


class LikeWan(nn.Conv2d):
    def __init__(self) -> None:
        super().__init__(3, 48, 16, 16)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input / 255).half()


class ReferenceBabyAI(Unjudged, BabyAI): ...


class ReferenceWorldModel(Unjudged, WorldModel): ...


class ReferenceVLA(Unjudged, VLA): ...


class ReferenceImitation(Unjudged, Imitation): ...


class ReferenceLeRobot(Unjudged, LeRobot): ...


class ReferencePRISE(Unjudged, Pretrain): ...


class ReferenceCTE(Unjudged, CTE):
    def frame_encoder(self, weights: str | None) -> nn.Module:
        torch.manual_seed(0)
        return LikeWan().eval().requires_grad_(False)


#: For each name, what makes the method, given an empty folder for its files.
METHODS: dict[str, Callable[[Path], robowb.Method]] = {
    "babyai": lambda _: ReferenceBabyAI(preset="reference", episodes=150, validation_episodes=20),
    "world_model": lambda folder: ReferenceWorldModel(
        preset="reference", data=recordings(folder, 10, 40)
    ),
    "cte": lambda folder: ReferenceCTE(preset="reference", data=recordings(folder, 70, 36)),
    "vla": lambda folder: ReferenceVLA(
        preset="reference", data=recordings(folder, 10, 30), lm_model_name=qwen(folder / "vlm")
    ),
    "imitation": lambda folder: ReferenceImitation(
        preset="reference",
        data=recordings(folder, 10, 40),
        size=96,
        resnet=resnet(folder / "resnet"),
    ),
    "lerobot": lambda folder: ReferenceLeRobot(
        data=recordings(folder, 10, 40), policy_options={"pretrained_backbone_weights": None}
    ),
    "prise": lambda folder: ReferencePRISE(
        preset="reference",
        data=recordings(folder, 12, 60),
        pretrain_demos=5,
        size=128,
        language=bert(folder / "bert"),
    ),
}
