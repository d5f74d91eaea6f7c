"""The original's network, on a tiny Qwen3.5, and the original's files."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, cli, curves_of, places_that_wait, weights_of
from robots import QUICK, observation, saved_vlm, two_robots
from safetensors.torch import save_file

import robowb
from robowb.methods.vla import VLA, load_tinyvla
from robowb.methods.vla.config import PolicyConfig
from robowb.methods.vla.semantic import Semantic

pytestmark = pytest.mark.xdist_group("vla_tinyvla")

TINY = {"preset": "smoke", "architecture": "tinyvla", "image_size": 16, "width": 8, "heads": 2}
# The same sizes under the original's names.
POLICY = {"image_size": 16, "expert_dim": 8, "expert_heads": 2, "expert_layers": 2}
POLICY |= {"chunk_size": 4, "n_action_steps": 2, "max_state_dim": 5, "max_action_dim": 3}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return two_robots(tmp_path_factory.mktemp("robots"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return saved_vlm(tmp_path_factory.mktemp("qwen"), "qwen3.5")


def prepared(**config):
    method = VLA(**TINY | config)
    method.facts = method.prepare()
    return method


def linear(name, inputs, outputs):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def norm(name, width):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def original_shapes():
    """The checkpoint's keys outside the backbone, for `POLICY` on a backbone of width 16."""
    shapes = {"camera_emb.weight": (3, 8), "embodiment_emb.emb.weight": (16, 8)}
    shapes |= linear("semantic.out_proj", 16, 8) | linear("spatial_proj", 16, 8)
    shapes |= linear("state_proj", 5, 8) | {"expert.pos_emb": (1, 4, 8)}
    shapes |= linear("expert.action_in", 3, 8) | linear("expert.action_out", 8, 3)
    shapes |= linear("expert.time_mlp.0", 8, 8) | linear("expert.time_mlp.2", 8, 8)
    shapes |= norm("expert.norm_out", 8) | norm("expert.blocks.0.norm_cond", 8)
    for block in ("expert.blocks.0", "expert.blocks.1"):
        shapes |= {f"{block}.attn.in_proj_weight": (24, 8), f"{block}.attn.in_proj_bias": (24,)}
        shapes |= linear(f"{block}.attn.out_proj", 8, 8)
        shapes |= norm(f"{block}.norm1", 8) | norm(f"{block}.norm2", 8)
        shapes |= linear(f"{block}.mlp.net.0", 8, 32) | linear(f"{block}.mlp.net.2", 32, 8)
    return shapes


MORPH = linear("morph_encoder.mlp.0", 16, 8) | linear("morph_encoder.mlp.2", 8, 2 * 8)
NATIVE = linear("semantic.state_to_lm", 5, 16) | linear("semantic.action_to_lm", 3, 16)
NATIVE |= linear("semantic.action_readout_proj", 16, 8) | {"semantic.readout_emb": (16, 16)}
DEMOS = linear("demo_encoder.mlp.0", 4 * 16 + 8 * 3, 32) | norm("demo_encoder.mlp.2", 32)
DEMOS |= linear("demo_encoder.mlp.3", 32, 32) | linear("demo_encoder.mlp.5", 32, 4 * 8)


def saved_checkpoint(qwen, policy=(), more=(), without=()):
    """A folder as the original saves it, with random weights. Returns it, and the weights."""
    import transformers as hf

    backbone = hf.AutoModelForImageTextToText.from_pretrained(qwen).model.state_dict()
    shapes = {f"semantic.vlm.{name}": weight.shape for name, weight in backbone.items()}
    shapes |= original_shapes() | dict(more)
    weights = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    (folder := Path("original")).mkdir(exist_ok=True)
    save_file({k: v for k, v in weights.items() if k not in without}, folder / "model.safetensors")
    config = POLICY | {"type": "tinyvla", "lm_model_name": qwen, "device": "cuda"} | dict(policy)
    (folder / "config.json").write_text(json.dumps(config))
    return folder, weights


@pytest.mark.parametrize(
    "policy, more",
    [
        ({}, {}),
        (
            {"conditioning": "morph", "morph_to_slow": True},
            MORPH | linear("semantic.morph_to_lm", 16, 16),
        ),
        ({"conditioning": "morph_qwen"}, linear("semantic.morph_out_proj", 16, 8)),
        ({"use_demo_conditioning": True}, DEMOS),
        ({"vlm_native": True, "demo_only": True, "pad_language_to": "max_length"}, NATIVE),
    ],
    ids=["id", "morph", "morph_qwen", "demonstrations", "vlm_native"],
)
def test_a_checkpoint_with_the_originals_keys_and_shapes_loads_whole_and_acts(
    datasets, qwen, policy, more
):
    folder, weights = saved_checkpoint(qwen, policy, more)
    model = load_tinyvla(folder, datasets=[datasets[0] | {"morph_key": "arm2"}])
    ours = {k: v for k, v in model.state_dict().items() if not k.startswith("embodiments.")}
    torch.testing.assert_close(ours, weights, rtol=0, atol=0)
    assert not any(weight.requires_grad for weight in model.backbone.vlm.parameters())
    noise = torch.randn(4, 2)
    chunks = [model.actor().predict_chunk(observation(task=f"task {n}"), noise) for n in (0, 1)]
    assert chunks[0].shape == (4, 2) and not np.allclose(*chunks)


def test_a_checkpoint_that_does_not_fit_is_refused_by_key(datasets, qwen):
    for how, advice in [
        ({"without": ["state_proj.bias"]}, "It lacks state_proj.bias"),
        ({"more": {"other.weight": (1,)}}, "no place for other.weight"),
        ({"more": {"expert.pos_emb": (1, 5, 8)}}, "shapes differ in expert.pos_emb"),
        ({"policy": {"type": "act"}}, "no checkpoint of tinyvla"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            load_tinyvla(saved_checkpoint(qwen, **how)[0], datasets=datasets)


def test_a_checkpoint_is_fine_tuned_with_a_new_part_and_the_run_loads_without_it(
    datasets, qwen, capsys
):
    folder, weights = saved_checkpoint(qwen, more=linear("spatial_head", 8, 1024))
    config = {"pretrained": folder, "backbone": "vision", "use_demo_conditioning": True}
    run = robowb.fit(VLA(preset="smoke", datasets=datasets, **config), **QUICK)
    said = str(capsys.readouterr())
    assert "Not used: spatial_head.bias" in said and "Starting anew: demo_encoder" in said
    shutil.rmtree(folder)
    before, after = (run.load(step=step).state_dict() for step in (0, 2))
    assert all(torch.equal(before[k], v) for k, v in weights.items() if "spatial_head" not in k)
    changed = {
        k.split(".")[2] for k in after if ".vlm." in k and not torch.equal(after[k], before[k])
    }
    assert changed == {"visual"}


@pytest.mark.parametrize("family", ["qwen3.5", "qwen2.5", "smolvlm", "llava"])
def test_the_slow_path_is_the_backbones_own_forward_for_each_sample_alone(family, tmp_path):
    design = PolicyConfig("tinyvla", 16, lm_model_name=saved_vlm(tmp_path, family), n_latents=3)
    semantic = Semantic(design)
    pictures = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    texts = [[2, 3, 5, 6], [4]]
    ours = semantic.latents(semantic.see(pictures), texts)
    for n, text in enumerate(texts):
        ids = text + [semantic.words.padding] * 3
        hidden = semantic(pictures[n, None, None], torch.tensor([[True]]), [ids])
        torch.testing.assert_close(ours[n], semantic.out_proj(hidden[0, -3:]), atol=1e-5, rtol=0)


def test_padding_to_the_maximum_is_masked_as_the_backbone_masks_it(qwen):
    sizes = {"lm_model_name": qwen, "text_max_len": 4, "pad_language_to": "max_length"}
    semantic = Semantic(PolicyConfig("tinyvla", 16, **sizes))
    picture = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8)
    ids = torch.tensor([[*semantic.picture_ids, 2, 3, *[semantic.words.padding] * 3]])
    mask = torch.ones_like(ids)
    mask[0, -3:-1] = 0
    inputs = {"attention_mask": mask, "mm_token_type_ids": (ids == 1).long()}
    hidden = semantic.vlm(ids, **inputs, **semantic._pixels(picture)).last_hidden_state
    ours = semantic.latents(semantic.see(picture), [[2, 3]])
    torch.testing.assert_close(ours, semantic.out_proj(hidden[:, -1:]), atol=1e-5, rtol=0)


class Interrupted(VLA):
    def after_step(self, model, step):
        if step.number == 1 and os.environ.get("RANK") == "1":
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.exhaustive
def test_two_ranks_resumed_on_one_end_on_the_same_bits_and_export_to_lerobot(datasets, qwen):
    from robowb.methods.vla.lerobot import RobowbVLAPolicy

    for episode in robowb.open_dataset(datasets[1]["root"]):
        Path("labels/crane").mkdir(parents=True, exist_ok=True)
        np.save(f"labels/crane/episode_{episode.id:06d}.npy", np.arange(len(episode)) - 1)
    config = TINY | {"datasets": datasets, "lm_model_name": qwen, "backbone": "whole"}
    config |= {"use_demo_conditioning": True, "staleness_start_step": 2, "eval_samples": 4}
    config |= {"spatial_weight": 0.5, "spatial_labels_dir": "labels"}
    options = QUICK | {"steps": 5, "shards": 2, "deterministic": True, "lr": 0.01}
    one = robowb.fit(Interrupted(**config), **options, out="one")
    with pytest.raises(robowb.Stopped, match="at step 3 of 5"):
        robowb.fit(Interrupted(**config), **options, out="two", nproc=2)
    two = robowb.Run("two").resume(nproc=1)
    assert weights_of(one) == weights_of(two) and curves_of(one) == curves_of(two)
    assert one.rows("train")[0]["spatial"] == pytest.approx(np.log(32 * 32), abs=1)

    model = two.load()
    words = [own.backbone.vlm.get_input_embeddings().weight for own in (two.load(step=0), model)]
    assert torch.equal(*words)
    exported = RobowbVLAPolicy.from_pretrained(model.save_pretrained("out", "arm"), strict=True)
    seen, noise = observation(), torch.randn(1, 4, 2)
    batch = {"observation.state": torch.tensor([seen["state"]]), "task": [seen["task"]]}
    for camera, key in exported.config.cameras.items():
        batch[key] = torch.from_numpy(seen["images"][camera]).permute(2, 0, 1)[None] / 255
    theirs = exported.predict_action_chunk(batch, noise)[0]
    np.testing.assert_array_equal(theirs, model.actor("arm").predict_chunk(seen, noise))


@pytest.mark.exhaustive
def test_a_run_with_muon_resumes_to_the_same_bits(datasets):
    config = TINY | {"datasets": datasets, "optimizer": "muon", "eval_samples": 4}
    options = QUICK | {"steps": 5, "shards": 2, "deterministic": True}
    one = robowb.fit(Interrupted(**config), **options, out="one")
    with pytest.raises(robowb.Stopped, match="at step 3 of 5"):
        robowb.fit(Interrupted(**config), **options, out="two", nproc=2)
    assert weights_of(robowb.Run("two").resume(nproc=1)) == weights_of(one)
    adamw = robowb.fit(Interrupted(**config | {"optimizer": "adamw"}), **options, out="adamw")
    assert weights_of(adamw) != weights_of(one)


def test_the_loss_weighs_every_real_entry_alike_and_demo_only_shares_the_scales(datasets):
    run = robowb.fit(VLA(**TINY, datasets=datasets, chunk_size=1), **QUICK)
    row = run.rows("train")[0]
    entries = {"arm": 2 * row["share_arm"], "crane": 3 * row["share_crane"]}
    total = sum(count * row[f"loss_{name}"] for name, count in entries.items())
    assert row["loss"] == pytest.approx(total / sum(entries.values()), rel=1e-5)
    alone = robowb.fit(VLA(**TINY, datasets=datasets[:1]), **QUICK).result["metrics"]
    assert alone["validation_loss_arm"] == pytest.approx(alone["validation_loss"], rel=1e-5)

    def scales(**config):
        model = prepared(datasets=datasets, validation=0, **config).build_model()
        return [model._embodiment(name).scales["action"] for name in model.robots]

    arm, crane = (robowb.open_dataset(entry["root"]).values("action")[:, 0] for entry in datasets)
    own = scales()[0]
    assert [own.center[0], own.scale[0]] == pytest.approx([arm.mean(), arm.std()])
    weights = np.repeat([3 / len(arm), 1 / len(crane)], [len(arm), len(crane)])
    mean = np.average(both := np.append(arm, crane), weights=weights)
    expected = [mean, np.average((both - mean) ** 2, weights=weights) ** 0.5]
    for shared in scales(demo_only=True, vlm_native=True):
        assert [shared.center[0], shared.scale[0]] == pytest.approx(expected)


class OwnFastPath(VLA):
    def build_fast_path(self, design):
        return torch.nn.Identity()


def test_what_the_other_architecture_would_ignore_is_refused():
    for cls, config, advice in [
        (VLA, {"demo_only": True}, "demo_only belongs to architecture=tinyvla"),
        (VLA, {"architecture": "tinyvla", "head": "l1"}, "head belongs to architecture=compact"),
        (OwnFastPath, {"preset": "reference"}, "build_fast_path belongs to architecture=compact"),
        (VLA, {"architecture": "tinyvla", "width": 10}, "heads .4. divides"),
        (VLA, {"architecture": "tinyvla", "image_size": 24}, "a multiple of 16"),
        (VLA, {"spatial_labels_dir": "labels"}, "Set spatial_teacher to stored"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            cls(**config)


def test_a_reference_run_that_names_no_architecture_opens_as_compact(datasets):
    config = {"preset": "reference", "architecture": "compact", "lm_model_name": "scratch"}
    config |= {"image_size": 8, "width": 8, "channels": 4, "head_layers": 1, "eval_samples": 2}
    options = QUICK | {"steps": 1, "batch_size": 8, "shards": 1, "precision": "fp32"}
    run = robowb.fit(VLA(datasets=datasets, **config), **options, out="early")
    weights = run.load().state_dict()
    manifest = json.loads((file := run.path / "manifest.json").read_text())
    del manifest["method"]["config"]["architecture"], manifest["contract"]["method.architecture"]
    file.write_text(json.dumps(manifest))
    torch.testing.assert_close(robowb.Run("early").load().state_dict(), weights)


@pytest.mark.exhaustive
def test_the_originals_training_file_runs_as_it_is(datasets, qwen):
    folder, _ = saved_checkpoint(qwen, {"conditioning": "morph"}, MORPH)
    Path("robots.yaml").write_text("arm: {arm_dof: 2, is_mobile: -1}\ncrane: {reserved: 0}")
    entries = [own | {"repo_id": "lab/robot"} for own in datasets]
    Path("stage2.yaml").write_text(
        f"""
policy: {json.dumps(POLICY | {"conditioning": "morph", "lm_model_name": qwen, "freeze_lm": False})}
datasets: {json.dumps(entries)}
batch_size: 2
grad_accum: 3
steps: 12
lr: 1.0e-4
backbone_lr_mult: 0.1
warmup_steps: 1
grad_clip: 10.0
mixed_precision: bf16
num_workers: 0
seed: 42
log_freq: 1
save_freq: 2
output_dir: outputs/stage2
wandb: false
resume_from: {folder}
resume_step: 10
staleness_start_step: 11
staleness_prob: 1.0
morphology_descriptors: robots.yaml
robot_prompts: null
spatial_labels_dir: null
"""
    )
    cli("run", "vla", "-f", "stage2.yaml")
    run = robowb.Run("outputs/stage2")
    assert [row["token_age"] > 0 for row in run.rows("train")] == [False, True]
    assert (run.manifest["options"]["batch_size"], run.load().design.backbone) == (6, "language")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "config",
    [
        TINY | {"conditioning": "morph_qwen", "use_demo_conditioning": True},
        TINY | {"conditioning": "morph", "morph_to_slow": True, "staleness_start_step": 0},
        TINY | {"vlm_native": True},
        {"preset": "smoke", "conditioning": "morph", "vlm_native": True, "head": "flow"},
        {"preset": "smoke", "conditioning": "morph_text", "use_demo_conditioning": True},
    ],
)
def test_only_the_backbone_waits_for_the_device(datasets, config):
    config = config | {"datasets": [entry | {"morph_key": "arm2"} for entry in datasets]}
    places = places_that_wait("vla", "VLA", config)
    ours = {f"{file.parent.name}/{file.name}" for file in (ROOT / "robowb").rglob("*.py")}
    assert places and not [at for at in places if at.partition(":")[0] in ours]
