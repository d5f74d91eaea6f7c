"""Tiny mixtures and tiny pretrained models, for the vision-language-action policy."""

import functools

import numpy as np
import torch
from recordings import TOP, WRIST, record

import robowb
from robowb.methods.vla import VLA

QUICK = {"device": "cpu", "eval_every": 0, "steps": 2, "log_every": 1}
TINY = {"preset": "smoke", "image_size": 16, "latent_width": 8, "n_support": 2}
WORDS = ["task", "0", "1", "an", "arm", "a", "crane"]
MARKS = ["<fake_token_around_image>", "<global-img>", "<|vision_start|>", "<|vision_end|>"]


def fit(options=(), cls=VLA, **config):
    return robowb.fit(cls(**TINY | config), **QUICK | dict(options))


def prepared(cls=VLA, **config):
    method = cls(**TINY | config)
    method.facts = method.prepare()
    return method


def two_robots(folder):
    """An arm with two cameras at 10 Hz, and a crane with one camera and a wider action at 5."""
    record(folder / "arm", {0: 9, 1: 12, 2: 7, 3: 8, 4: 6}, cameras=(TOP, WRIST), codec="png")
    record(folder / "crane", {0: 6, 1: 5, 2: 8, 3: 7}, codec="png", fps=5, width=3)
    return [{"root": str(folder / "arm"), "weight": 3}, {"root": str(folder / "crane")}]


def observation(seed=0, task="task 0"):
    pictures = np.random.default_rng(seed).integers(256, size=(2, 32, 64, 3), dtype=np.uint8)
    return {"images": {TOP: pictures[0], WRIST: pictures[1]}, "state": [1.0, 2.0], "task": task}


def _config(family):
    import transformers as hf

    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
    towered = vision | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    if family == "smolvlm":
        text |= {"model_type": "llama"}
        make = functools.partial(hf.SmolVLMConfig, scale_factor=2, pad_token_id=0)
        return make(text_config=text, vision_config=towered, image_token_id=1)
    if family == "llava":
        return hf.LlavaConfig(text_config=text, vision_config=towered, image_token_id=1)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text |= {"rope_parameters": rope, "head_dim": 8}
    vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 16}
    if family == "qwen2.5":
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
        return hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=1)
    vision |= {"num_position_embeddings": 16}
    if family == "qwen3.5":
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "partial_rotary_factor": 1}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "initializer_range": 0.3}
        return hf.Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=1)
    vision |= {"deepstack_visual_indexes": [0]}
    return hf.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=1)


def saved_vlm(folder, family="smolvlm"):
    """A random model of a real family, saved as its makers save theirs."""
    import tokenizers
    import transformers as hf

    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(_config(family)).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<image>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens({"smolvlm": MARKS[:2], "llava": []}.get(family, MARKS[2:]))
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}'
    )
    return str(folder)


def saved_teacher(folder):
    import transformers as hf

    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.Dinov2Model(hf.Dinov2Config(**sizes, patch_size=4, image_size=8)).save_pretrained(folder)
    return str(folder)
