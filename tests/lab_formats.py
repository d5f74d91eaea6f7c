"""Small datasets as ALOHA, TensorFlow Datasets and Diffusion Policy write them.

Each image is `marked` with its episode and step, and each action is `(episode, step)`.
"""

import io
import json
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import zarr
from PIL import Image
from recordings import marked, write_video


def jpeg(picture):
    Image.fromarray(picture).save(content := io.BytesIO(), "JPEG", quality=95)
    return content.getvalue()


def actions(episode, length):
    return np.float32([[episode, step] for step in range(length)]).reshape(length, 2)


def aloha(root, lengths, encode=None):
    """With `encode`, images are stored as its bytes, padded with zeros."""
    (root := Path(root)).mkdir()
    for number, length in lengths.items():
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=bool(encode))
            file["action"] = actions(number, length)
            file["observations/qpos"] = file["observations/qvel"] = actions(number, length) - 1
            images = np.array([marked(number, step) for step in range(length)])
            if encode:
                files = [np.frombuffer(encode(image), np.uint8) for image in images]
                file["compress_len"] = [sizes := list(map(len, files))]
                images = [np.pad(own, (0, max(sizes) + 9 - len(own))) for own in files]
            file["observations/images/cam_high"] = images
    return root


def framed(content, claimed=None):
    from tfrecord import TFRecordWriter

    length = struct.pack("<Q", claimed or len(content))
    return length + TFRecordWriter.masked_crc(length) + content + TFRecordWriter.masked_crc(content)


def _tensor(dtype, shape=(), encoding="none"):
    sides = {"dimensions": list(map(str, shape))} if shape else {}
    return {"tensor": {"dtype": dtype, "shape": sides, "encoding": encoding}}


def _nested(leaves):
    tree = {}
    for path, leaf in leaves.items():
        *groups, name = path.split("/")
        place = tree
        for group in groups:
            place = place.setdefault(group, {"featuresDict": {"features": {}}})
            place = place["featuresDict"]["features"]
        place[name] = leaf
    tree["steps"] = {"sequence": {"feature": tree["steps"], "length": "-1"}}
    return {"featuresDict": {"features": tree}}


def rlds(root, splits, more=None):
    """`splits` has the lengths of each shard's episodes. `more` has encoded float64 features."""
    from tfrecord.example_pb2 import Example

    (root := Path(root)).mkdir(parents=True)
    leaves = {
        "steps/action": _tensor("float32", [2]),
        "steps/is_last": _tensor("bool"),
        "steps/observation/state": _tensor("float64", [2], "zlib"),
        "steps/observation/natural_language_instruction": _tensor("string"),
        "steps/observation/image": {"image": {"dtype": "uint8"}},
        "steps/observation/cloud": _tensor("float32", [-1, 3]),
        "episode_metadata/scene": _tensor("int32"),
    } | {name: _tensor("float64", *own[:2]) for name, own in (more or {}).items()}
    (root / "features.json").write_text(json.dumps(_nested(leaves)))
    number = 0
    for split, shards in splits.items():
        for place, lengths in enumerate(shards):
            records = []
            for length in lengths:
                feature = (example := Example()).features.feature
                rows = actions(number, length)
                feature["steps/action"].float_list.value.extend(rows.ravel())
                feature["steps/is_last"].int64_list.value.extend([0] * (length - 1) + [1])
                feature["episode_metadata/scene"].int64_list.value.append(-number)
                seen = {
                    "state": [zlib.compress((row / np.float64(3)).tobytes()) for row in rows],
                    "natural_language_instruction": [f"task {number}".encode()] * length,
                    "image": [jpeg(marked(number, step)) for step in range(length)],
                }
                seen = {f"steps/observation/{name}": own for name, own in seen.items()}
                for name, values in (seen | {k: v[2] for k, v in (more or {}).items()}).items():
                    feature[name].bytes_list.value.extend(values)
                records.append(framed(example.SerializeToString()))
                number += 1
            name = f"arm-{split}.tfrecord-{place:05d}-of-{len(shards):05d}"
            (root / name).write_bytes(b"".join(records))
    listed = [
        {"name": name, "shardLengths": [str(len(own)) for own in shards]}
        for name, shards in reversed(splits.items())
    ]
    (root / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": listed}))
    return root


def with_videos(root, lengths, frames=None, ends=None):
    """Rows at 10 Hz beside videos at 30 Hz, in which frame `3 * step` is marked `step`."""
    group = zarr.open_group(Path(root, "replay_buffer.zarr"), mode="w", zarr_format=2)
    rows = np.concatenate([actions(*own) for own in enumerate(lengths)])
    arrays = {"data/action": rows, "data/robot_eef_pose": rows - 1}
    arrays["data/timestamp"] = 1.7e9 + 100 * rows[:, 0].astype(float) + 0.1 * rows[:, 1].astype(int)
    for name, values in (arrays | {"meta/episode_ends": ends or np.cumsum(lengths)}).items():
        group.create_array(name, data=np.array(values), config={"write_empty_chunks": True})
    for number, count in enumerate(frames or [3 * length for length in lengths]):
        (folder := Path(root, f"videos/{number}")).mkdir(parents=True)
        pictures = [marked(number, 40 if frame % 3 else frame // 3) for frame in range(count)]
        write_video(folder / "0.mp4", pictures, fps=30)
    return Path(root)
