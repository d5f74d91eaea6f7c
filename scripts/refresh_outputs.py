"""Run the tutorials and the training notebooks, and store their outputs in them.

Usage: refresh_outputs.py [NAME ...]. The outputs let people read a notebook on a git host and on
the site. Each runs in an empty folder with an empty cache and without the Hub, so it can only show
data that robowb collects. Pictures are made small, and a video becomes a row of its frames.
"""

import base64
import html
import io
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import av
import nbformat
import numpy as np
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

from robowb.base.errors import check_names
from robowb.base.processes import cores
from robowb.jobs.notebooks import shipped

NOTEBOOKS = shipped("train") | shipped("tutorials")
#: The notebooks whose usual preset takes ten minutes or more, and what they are run with instead.
SHORTENED: dict[str, dict[str, Any]] = {
    name: {"preset": "smoke"} for name in ("cte", "lerobot", "prise", "vla", "world_model")
}
STILLS = 5
MOST_BYTES = 600_000
_MEDIA = re.compile(r'<(?:img|video)\b[^>]*src="data:(\w+/\w+);base64,([^"]+)"[^>]*>(?:</video>)?')


def small_png(content: bytes, moves: bool = False) -> str:
    """A picture with a palette, in base64. Of a video or an animation it has a few frames."""
    if moves:
        with av.open(io.BytesIO(content), "r") as video:
            frames = [own.to_ndarray(format="rgb24") for own in video.decode(video=0)]
        chosen = np.unique(np.linspace(0, len(frames) - 1, STILLS).round().astype(int))
        gap = ((0, 0), (0, 4), (0, 0))
        picture = Image.fromarray(
            np.hstack([np.pad(frames[n], gap, constant_values=255) for n in chosen])
        )
        picture.thumbnail((800, 160))
    else:
        picture = Image.open(io.BytesIO(content)).convert("RGB")
    few = picture.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    few.save(buffer := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def _still(media: re.Match[str]) -> str:
    moves = media[1] in ("video/mp4", "image/gif")
    source = f"data:image/png;base64,{small_png(base64.b64decode(media[2]), moves)}"
    alt = re.search(r' alt="[^"]*"', media[0])
    return f'<img style="max-width:100%"{alt[0] if alt else ""} src="{source}">'


def _viewer_stills(frame: str) -> str:
    """In place of the episode viewer, whose script a git host does not run, its cameras' frames."""
    videos = re.findall(r'"video": "([^"]+)"', html.unescape(frame))
    rows = (small_png(base64.b64decode(own), moves=True) for own in videos)
    images = "".join(f'<p><img alt="frames" src="data:image/png;base64,{own}"></p>' for own in rows)
    return f"{images}<p><i>When you run this cell, it shows the episode in a viewer.</i></p>"


def shrink(output: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """An output with small pictures."""
    data = output.get("data", {})
    if "image/png" in data:
        data["image/png"] = small_png(base64.b64decode(data["image/png"]))
    if "<iframe" in data.get("text/html", ""):
        data["text/html"] = _viewer_stills(data["text/html"])
    elif "text/html" in data:
        # A link would lead to a file of this run, which is not kept.
        data["text/html"] = re.sub(r"</?a\b[^>]*>", "", _MEDIA.sub(_still, data["text/html"]))
    if "execution_count" in output:
        output.execution_count = None
    return output


def executed(name: str, folder: str) -> nbformat.NotebookNode:
    """The notebook with the outputs of a run in `folder`."""
    notebook: nbformat.NotebookNode = nbformat.read(NOTEBOOKS[name], 4)
    (parameters,) = (own for own in notebook.cells if "parameters" in own.metadata.get("tags", ()))
    shipped_source = parameters.source
    if changes := ", ".join(f"{k} = {v!r}" for k, v in SHORTENED.get(name, {}).items()):
        notice = f"The stored outputs are from a short run with {changes}, which learns little. "
        notice += "The manual has this method's results."
        parameters.source += f"\nglobals().update({SHORTENED[name]!r})\nprint({notice!r})"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ROBOWB_")}
    environment |= {"ROBOWB_CACHE_DIR": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
    environment |= {"HF_HOME": f"{folder}/hub", "XDG_STATE_HOME": f"{folder}/state"}
    metadata = dict(notebook.metadata)
    manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/.kernel")
    client = NotebookClient(notebook, manager, record_timing=False, coalesce_streams=True)
    client.execute(cwd=folder, env=environment, cleanup_kc=True)
    notebook.metadata = metadata
    parameters.source = shipped_source
    return notebook


def refresh(name: str) -> str:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        notebook = executed(name, folder)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = list(map(shrink, cell.outputs))
        cell.execution_count = None
    text = nbformat.writes(notebook).replace(f"{folder}/", "") + "\n"
    if len(text) > MOST_BYTES:
        raise SystemExit(f"{name} would have {len(text):,} bytes, and {MOST_BYTES:,} are allowed.")
    NOTEBOOKS[name].write_text(text)
    return f"{name}: {len(text) // 1000} kB, in {time.monotonic() - began:.0f} s"


if __name__ == "__main__":
    check_names(sys.argv[1:], NOTEBOOKS, "There is no notebook")
    with ThreadPoolExecutor(cores()) as pool:
        for line in pool.map(refresh, sys.argv[1:] or NOTEBOOKS):
            print(line, flush=True)
