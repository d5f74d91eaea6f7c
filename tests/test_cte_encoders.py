"""The frozen frame encoders, and the published preset. Random weights stand in, unless marked."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from commands import ROOT

import robowb
from nbs.examples import example
from robowb.methods.cte import CTE
from robowb.methods.cte.networks import load_encoder

QUICK = {"device": "cpu", "eval_every": 0, "steps": 2, "log_every": 1, "threads": 1}
pytestmark = pytest.mark.xdist_group("pretrained classes")


def real(name):
    if not (path := ROOT.parent / "shared/data/lerobot" / name).exists():
        pytest.skip("needs the real recordings")
    return path


def pictures(count, size):
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(0, 256, (count, 3, size, size), generator=seeded, dtype=torch.uint8)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from diffusers import AutoencoderKLWan
    from transformers import Dinov2Config, Dinov2Model, ResNetConfig, ResNetModel

    top, _ = tmp_path_factory.mktemp("encoders"), torch.manual_seed(0)
    wan = {"base_dim": 8, "z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12}
    fixed = {"latents_mean": np.linspace(-1, 1, 48).tolist(), "latents_std": [0.5] * 48}
    AutoencoderKLWan(**wan, **fixed, patch_size=2).save_pretrained(top / "wan/vae")
    resnet = ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 6, 8], depths=[1] * 3, layer_type="basic"
    )
    ResNetModel(resnet).save_pretrained(top / "resnet")
    for name in ("dinov2", "other"):
        vit = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
        Dinov2Model(vit).save_pretrained(top / name)
    return top


@pytest.mark.parametrize(
    ("name", "size", "shape"),
    [("resnet", 32, (6, 4, 4)), ("dinov2", 42, (8, 3, 3)), ("wan", 32, (48, 2, 2))],
)
def test_a_frames_latent_is_the_same_alone_in_a_clip_and_on_any_thread(folders, name, size, shape):
    encoder, frames = load_encoder(name, str(folders / name)), pictures(6, size)
    together = encoder(frames)
    assert together.shape == (6, *shape) and not together.requires_grad
    assert together.std(0).mean() > 1e-3
    with ThreadPoolExecutor(3) as pool:
        alone = torch.cat(list(pool.map(encoder, frames.split(1))))
    torch.testing.assert_close(alone, together, rtol=2e-3, atol=1e-3)


def test_wans_latent_is_the_standardised_mean_of_the_posterior(folders):
    from diffusers import AutoencoderKLWan

    vae, frame = AutoencoderKLWan.from_pretrained(folders / "wan/vae"), pictures(1, 32)
    mean = vae.encode((frame / 127.5 - 1)[:, :, None]).latent_dist.mean[:, :, 0]
    expected = 2 * (mean - torch.linspace(-1, 1, 48)[:, None, None])
    torch.testing.assert_close(
        load_encoder("wan", str(folders / "wan/vae"))(frame), expected.half()
    )


def test_dinov2s_patches_lie_where_they_were_in_the_picture(folders):
    encoder, frames = (
        load_encoder("dinov2", str(folders / "dinov2")),
        pictures(1, 42).repeat(2, 1, 1, 1),
    )
    frames[1, :, :14, 28:] = 0
    assert encoder(frames).diff(dim=0).abs().sum(1).argmax() == 2


def test_weights_of_another_kind_or_with_holes_are_refused(folders, tmp_path):
    holed = shutil.copytree(folders / "dinov2", tmp_path / "holed")
    shutil.copy(folders / "resnet/model.safetensors", holed)
    for name, weights, advice in [
        ("dinov2", folders / "resnet", "it is a resnet"),
        ("dinov2", holed, r"lacks \d+ weights"),
        ("wan", folders / "resnet", "has 48 with a mean"),
        ("resnet", tmp_path, "such as microsoft/resnet-18"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            load_encoder(name, str(weights))


def test_cached_and_live_latents_train_alike_and_the_encoder_must_stay_the_same(
    folders, tmp_path, monkeypatch, capsys
):
    weights = shutil.copytree(folders / "dinov2", tmp_path / "weights")
    with example([21, 17, 30, 6]) as path:
        method = CTE(
            preset="smoke", data=path, encoder="dinov2", encoder_weights="weights", size=28
        )
        monkeypatch.setenv("ROBOWB_CACHE_BUDGET_GB", "0")
        live = robowb.fit(method, out="live", **QUICK)
        assert "made for each batch" in capsys.readouterr().err
        monkeypatch.delenv("ROBOWB_CACHE_BUDGET_GB")
        cached = robowb.fit(method, out="cached", **QUICK)
        assert "21 frames of" in capsys.readouterr().err
        assert live.manifest["contract"] == cached.manifest["contract"]
        assert live.metrics.loss.tolist() == pytest.approx(
            cached.metrics.loss.tolist(), 1e-3, nan_ok=True
        )

        episode = robowb.open_dataset(path)[0]
        codes = cached.load().encode(episode)
        weights.rename("moved")
        model = robowb.Run("cached").load()
        for place, advice in [
            (str(weights), "no such folder"),
            (str(folders / "other"), "other weights"),
        ]:
            model.encoder_weights = place
            with pytest.raises(robowb.BadInput, match=f"{advice}.*model.encoder_weights"):
                model.encode(episode)
        model.encoder_weights = "moved"
        assert torch.equal(model.encode(episode).task, codes.task)
        assert not [name for name in model.state_dict() if "vit" in name]

        with pytest.raises(robowb.BadInput, match="encoder_digest"):
            cached.resume(encoder_weights=str(folders / "other"), steps=3)
        assert cached.resume(encoder_weights="moved", steps=3).result["step"] == 3


@pytest.mark.parametrize(
    ("broken", "advice"),
    [(lambda x: x.mean((2, 3)), r"shape \[3\] for a frame"), (lambda x: x / 0, "not finite")],
)
def test_an_encoder_of_ones_own_must_give_finite_maps(broken, advice):
    class Broken(torch.nn.Module):
        def forward(self, frames):
            return broken(frames.float())

    class Mine(CTE):
        def frame_encoder(self, weights):
            return Broken()

    with example([20, 20]) as path, pytest.raises(robowb.BadInput, match=advice):
        Mine(preset="smoke", data=path).prepare()


def test_the_reference_has_the_published_size_and_takes_steps_on_wan_latents(folders):
    with example([17, 17], width=7) as path:
        method = CTE(preset="reference", data=path, encoder_weights=folders / "wan", validation=0)
        options = {"batch_size": 4, "shards": 1, "precision": "fp32", "save_every": 0, "steps": 1}
        run = robowb.fit(method, **QUICK | options)
    assert run.manifest["model"]["trained_parameters"] == 8_833_552
    assert run.manifest["model"]["parameters"] == 8_833_552 + 585_408
    assert run.manifest["facts"]["latent_shape"] == [48, 16, 16]
    start, end = run.load(step=0), run.load()
    for (name, before), after in zip(start.named_parameters(), end.parameters(), strict=True):
        # These episodes have no instruction.
        assert torch.equal(before, after) == name.startswith("network.task"), name


def test_the_real_bridge_episode_goes_through_the_bridge_presets_data_path(folders):
    path = real("bridge_widowx_v30")
    method = CTE(preset="reference", data=path, encoder_weights=folders / "wan", validation=0)
    method.facts = method.prepare()
    batch, raw = method.train_data().take([0]), robowb.open_dataset(path)[0].action
    assert batch["features"].shape == (1, 8, 48, 16, 16) and batch["action"].shape == (1, 7, 4, 7)

    model, (low, high) = method.build_model(), np.quantile(raw, [0.01, 0.99], axis=0)
    expected = np.c_[np.clip(2 * (raw - low) / (high - low) - 1, -1, 1)[:, :6], 2 * raw[:, 6] - 1]
    np.testing.assert_allclose(
        model.controls(batch["action"]).view(28, 7), expected[:28], atol=1e-5
    )
    assert model(batch).windows.tolist() == [[True]]


@pytest.mark.pretrained
def test_the_real_resnet_gives_its_second_stage(pretrained):
    latents = load_encoder("resnet", pretrained("microsoft/resnet-18"))(pictures(2, 96))
    assert latents.shape == (2, 128, 12, 12) and latents.isfinite().all()


@pytest.mark.pretrained
def test_it_trains_on_the_real_gr1_recording_with_dinov2(pretrained):
    path, weights = real("gr1_pick_place_v20"), pretrained("facebook/dinov2-small")
    method = CTE(data=path, encoder="dinov2", encoder_weights=weights)
    run = robowb.fit(method, **QUICK | {"steps": 40, "shards": 1, "warmup": 5})
    metrics = run.result["metrics"]
    assert run.manifest["facts"]["latent_shape"] == [384, 8, 8]
    assert metrics["action_error"] < metrics["mean_action_error"] / 2
    assert metrics["effect_windows"] == 29 and run.manifest["options"]["batch_size"] == 4
