"""Diffusion Policy's replay buffers: as they are published, and as they get damaged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from commands import ROOT, cli

import robowb

HUMAN = ROOT.parent / "shared/data/pusht_human/pusht_cchi_v7_replay.zarr"
IMAGES = np.random.default_rng(0).integers(256, size=(9, 16, 20, 3)).astype(np.float32)


def buffer(version=2, **changes):
    group = zarr.open_group("buffer.zarr", mode="w", zarr_format=version)
    arrays = {"img": IMAGES, "state": np.arange(1.0, 19).reshape(9, 2), "action": np.ones((9, 2))}
    for name, values in (arrays | changes).items():
        if name != "ends":
            group.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]))
    group.create_array("meta/episode_ends", data=np.array(changes.get("ends", [3, 9])))
    return Path("buffer.zarr")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packed", ["", "at the top", "in a folder"])
def test_a_folder_and_its_zip_files_give_the_stored_values(version, packed):
    path = buffer(version, **{"robot/force": np.full(9, 2.0)})
    if packed:
        path = shutil.make_archive("buffer", "zip", *([path] if "top" in packed else [".", path]))
    episodes = robowb.open_dataset(path)
    assert (episodes.format, episodes.lengths.tolist()) == ("zarr", [3, 6])
    assert episodes[1].state[0].tolist() == [7, 8] and episodes[1]["robot/force"][0] == 2
    batch = robowb.Windows(episodes).take(range(9))
    assert (batch["images"]["img"][:, 0].permute(0, 2, 3, 1).numpy() == IMAGES).all()


def test_an_edited_image_is_not_taken_from_the_cache():
    first = robowb.Windows(robowb.open_dataset(buffer()))
    zarr.open_array("buffer.zarr/data/img")[8] = 7
    second = robowb.Windows(robowb.open_dataset("buffer.zarr"))
    assert first.digest() != second.digest() and (second[8]["images"]["img"] == 7).all()


def test_images_from_0_to_1_are_no_camera_and_later_fractions_are_refused():
    assert robowb.open_dataset(buffer(img=IMAGES / 255)).cameras == []
    episodes = robowb.open_dataset(
        buffer(img=IMAGES + (np.arange(9) == 8)[:, None, None, None] / 2)
    )
    with pytest.raises(robowb.BadInput, match="not whole numbers from 0 to 255"):
        episodes[1].frames()


def edit(file, **changes):
    file = Path("buffer.zarr", file)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "damage, advice",
    [
        (lambda: Path("buffer.zarr/data/img/1.0.0.0").unlink(), "img lacks 4 of the 9 rows"),
        (lambda: Path("buffer.zarr/data/state/0.0").write_bytes(b"x" * 20), "data/state"),
        (lambda: Path("buffer.zarr/meta/episode_ends/0").unlink(), "lacks a chunk"),
        (lambda: Path("buffer.zarr/data/state/.zarray").write_text("{"), "cannot be"),
        (lambda: buffer(ends=[3, 12]), "lacks 3 of the 12 rows"),
        (lambda: buffer(ends=[5, 3]), "describes no episodes"),
        (lambda: buffer(ends=[10**15]), "would unpack to"),
        (lambda: edit("data/state/.zarray", chunks=[10**12, 2]), "would unpack to"),
        (lambda: edit("data/state/.zarray", filters=[{"id": "pickle"}]), "pickle"),
    ],
)
def test_damage_is_named(damage, advice):
    buffer()
    damage()
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.open_dataset("buffer.zarr")


def test_a_zip_file_that_is_cut_short_or_holds_something_else_is_named():
    whole = Path(shutil.make_archive("buffer", "zip", buffer())).read_bytes()
    Path("cut.zip").write_bytes(whole[:-100])
    with pytest.raises(robowb.BadInput, match="damaged or cut short"):
        robowb.open_dataset("cut.zip")
    with pytest.raises(robowb.BadInput, match="holds no zarr replay buffers"):
        robowb.open_dataset(shutil.make_archive("other", "zip", "buffer.zarr/data"))


@pytest.mark.skipif(not HUMAN.exists(), reason="needs the human demonstrations of PushT")
def test_the_human_demonstrations_of_pusht():
    episodes = robowb.open_dataset(HUMAN)
    assert (len(episodes), episodes.lengths.sum(), episodes.cameras) == (206, 25_650, ["img"])
    assert episodes[0].action[0].tolist() == [233, 71]
    assert episodes[0].frames(steps=[0]).mean((0, 1, 2)) == pytest.approx(
        [247.69, 250.22, 249.24], abs=0.01
    )
    windows = robowb.Windows(
        robowb.open_dataset(HUMAN, cameras=[]), relative=True, normalize="standard"
    )
    assert windows.normalizers["action"].scale.tolist() == pytest.approx([20.19, 20.02], abs=0.01)
    assert "206" in cli("data", "info", HUMAN).stdout
