"""The adapter on real families of vision-language models, frozen, whole and with LoRA."""

import pickle

import numpy as np
import pytest
import torch
from robots import fit, prepared, saved_vlm, two_robots

import robowb
from robowb.methods.vla.backbone import SMOLVLM, Backbone
from robowb.methods.vla.config import PolicyConfig

pytestmark = pytest.mark.xdist_group("vla_backbones")


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return two_robots(tmp_path_factory.mktemp("robots"))


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return saved_vlm(tmp_path_factory.mktemp("smolvlm"))


def pictures(*shape, size=16):
    return torch.randint(256, (*shape, 3, size, size), dtype=torch.uint8)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5", "qwen3", "llava"])
def test_a_family_reads_each_sample_as_if_alone_and_takes_examples(family, tmp_path):
    design = PolicyConfig(image_size=16, lm_model_name=saved_vlm(tmp_path, family), lm_layers=1)
    backbone, seen = Backbone(design), pictures(2, 3)
    assert len(backbone.vlm.get_decoder().layers) == 1
    present, texts = torch.tensor([[True] * 3, [True, True, False]]), [[2, 3], [2, 4, 5, 6]]
    examples = torch.randn(2, 1, backbone.width, requires_grad=True)
    together = backbone(seen, present, texts, examples)
    (alone,) = backbone(seen[1:, :2], present[1:, :2], texts[1:], examples[1:])
    torch.testing.assert_close(together[1, : len(alone)], alone, atol=1e-4, rtol=0)
    assert len(alone) == 2 * len(backbone.picture_ids) + 1 + 4

    alone[-1, 0].backward()
    assert examples.grad[1].any() and not examples.grad[0].any()
    assert not torch.allclose(backbone(pictures(2, 3), present, texts, examples), together)
    assert backbone.describe("an arm", seen.device).shape == (16,)
    assert backbone.ids("task <image> 1") == backbone.ids("task 1")


def test_qwen_gets_the_patches_of_its_own_image_processor(tmp_path):
    from transformers import Qwen2VLImageProcessor

    backbone = Backbone(PolicyConfig(image_size=16, lm_model_name=saved_vlm(tmp_path, "qwen2.5")))
    (mean, std), seen = backbone.scaling, pictures(2)
    theirs = Qwen2VLImageProcessor(patch_size=4, image_mean=mean, image_std=std, do_resize=False)
    torch.testing.assert_close(backbone._pixels(seen), dict(theirs(seen, return_tensors="pt")))


def test_what_a_backbone_cannot_do_is_refused(smolvlm, tmp_path):
    for design, advice in [({"image_size": 20}, "multiple of 8"), ({"lm_layers": 3}, "has 2")]:
        with pytest.raises(robowb.BadInput, match=advice):
            Backbone(PolicyConfig(lm_model_name=smolvlm, **design))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(robowb.BadInput, match="it is a gpt2, which does not read pictures"):
        Backbone(PolicyConfig(lm_model_name=str(tmp_path)))


def changed_in_the_backbone(run):
    before, after = (run.load(step=step).slow.backbone.state_dict() for step in (0, 2))
    return [name for name in before if not torch.equal(before[name], after[name])]


def losses(run):
    return [row["loss"] for row in run.rows() if "loss" in row]


def test_a_backbone_trains_whole_or_by_lora_and_checkpointing_changes_nothing(datasets, smolvlm):
    for how in ("whole", "lora"):
        config = {"datasets": datasets, "lm_model_name": smolvlm, "backbone": how}
        plain = fit({"out": how}, **config)
        again = fit({"out": f"{how}-again"}, **config, activation_checkpointing=True)
        assert again.load().slow.backbone.vlm.is_gradient_checkpointing
        assert losses(again) == pytest.approx(losses(plain), rel=1e-5)
        changed = changed_in_the_backbone(again)
        assert {"lora" in name for name in changed} == {how == "lora"}
        assert {"vision_model", "text_model"} <= {name.split(".")[1] for name in changed}


def test_cached_states_give_the_live_loss_unless_the_weights_are_others(datasets, smolvlm, capsys):
    config = {"datasets": datasets, "lm_model_name": smolvlm, "staleness_start_step": 1}
    method = prepared(**config)
    assert "hidden" in method.train_data()[0]["stale"] and len(pickle.dumps(method)) < 10_000
    cached = fit({"out": "cached"}, **config)
    live = fit({"out": "live"}, **config, cache_features=False)
    assert losses(cached) == pytest.approx(losses(live), rel=1e-4)
    assert cached.result["metrics"] == pytest.approx(live.result["metrics"], rel=1e-4)
    assert not changed_in_the_backbone(cached) and "Warning" not in str(capsys.readouterr())

    fit({"out": "tuned", "lr": 0.1}, **config, backbone="whole", backbone_lr_mult=1)
    cached = fit({"out": "then cached", "init_from": "tuned"}, **config)
    assert str(capsys.readouterr()).count("other weights than lm_model_name") == 1
    live = fit({"out": "then live", "init_from": "tuned"}, **config, cache_features=False)
    assert losses(cached) == losses(live)


@pytest.mark.pretrained
def test_real_smolvlm_gives_what_its_own_pipeline_gives(pretrained):
    import transformers as hf

    folder, seen = pretrained(SMOLVLM), pictures(1, 1, size=512)
    backbone = Backbone(PolicyConfig(image_size=512, lm_model_name=folder, backbone="frozen"))
    ours = backbone(seen, torch.tensor([[True]]), [backbone.ids("pick up the pear")])

    around = "<fake_token_around_image>"
    text = f"{around}<global-img>{'<image>' * 64}{around}pick up the pear"
    inputs = dict(hf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt"))
    how = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
    inputs |= hf.AutoImageProcessor.from_pretrained(folder)([[seen[0, 0]]], **how)
    with torch.no_grad():
        theirs = hf.AutoModelForImageTextToText.from_pretrained(folder).model(**inputs)
    np.testing.assert_allclose(ours, theirs.last_hidden_state, atol=2e-2, rtol=2e-3)
