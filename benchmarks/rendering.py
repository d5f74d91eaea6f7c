"""Frames a second of `two_room` and `tabletop` at 64 px on one core, beside Pillow.

Ours draws 64 worlds at once. The peer draws each larger and averages it down, which is the
usual way to smooth edges. The states are those of the expert's episodes. The last line has the
slowest of our cases.
"""

import json
import os
import statistics
import time
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import robowb
from robowb.envs import tabletop
from robowb.envs.simulator import Floats, Picture
from robowb.envs.tabletop import BODIES

SIZE = 64
WORLDS = 64
STEPS = 20
ROUNDS = 5
FINER = 4


def two_room_by_pillow(env: Any, state: Floats, camera: str) -> Picture:
    draw = ImageDraw.Draw(picture := Image.new("RGB", (224, 224), "white"))
    for box in [(107, 0, 117, 34), (107, 64, 117, 223)]:
        draw.rectangle(box, "black")
    for start in (10, 210):
        draw.rectangle((start, 0, start + 3, 223), "black")
        draw.rectangle((0, start, 223, start + 3), "black")
    x, y = np.exp(-((np.arange(224) - state[:2, None]) ** 2) / 98)
    picture.paste("red", mask=Image.fromarray((255 * np.outer(y, x)).astype(np.uint8)))
    return np.asarray(picture.resize((448, 448), Image.Resampling.NEAREST).reduce(7))


def tabletop_by_pillow(env: Any, state: Floats, camera: str) -> Picture:
    scene = tabletop.Scene(state[None])
    side = SIZE * FINER
    tool = env.body.tool(scene.joints)[0]
    centre, scale = (tool, side / tabletop.WRIST_SPAN) if camera == "wrist" else (0, side)
    draw = ImageDraw.Draw(picture := Image.new("RGB", (side, side), tabletop.TABLE))

    def pixels(places: Floats) -> Any:
        return ((places - centre) * [scale, -scale] + side / 2).tolist()

    def put(shape: Any, place: Floats, radius: float, colour: Any) -> None:
        (x, y) = pixels(place)
        r = radius * scale
        shape([round(v) for v in (x - r, y - r, x + r - 1, y + r - 1)], tuple(map(int, colour)))

    for place, colour in zip(scene.pad_places[0], scene.pad_colours[0], strict=True):
        put(draw.rectangle, place, tabletop.PAD_RADIUS, tabletop.PALE[int(colour)])
    if env.body.links:
        points = env.body.points(scene.joints)[0]
        draw.line(
            list(map(tuple, pixels(points))), tabletop.ARM, round(2 * tabletop.ARM_RADIUS * scale)
        )
        for point in points[1:-1]:
            put(draw.ellipse, point, 2 * tabletop.ARM_RADIUS, tabletop.ARM)
    for speck in scene.specks[scene.dust > 0]:
        put(draw.ellipse, speck, tabletop.SPECK_RADIUS, tabletop.DUST)
    for place, colour, disc in zip(scene.places[0], scene.colours[0], scene.shapes[0], strict=True):
        shape, share = (draw.ellipse, 1.0) if disc else (draw.rectangle, 0.9)
        put(shape, place, share * tabletop.OBJECT_RADIUS, tabletop.PALETTE[int(colour)])
    put(draw.ellipse, tool, tabletop.TOOL_RADIUS, tabletop.TOOL)
    if not scene.lowered[0]:
        put(draw.ellipse, tool, 0.55 * tabletop.TOOL_RADIUS, tabletop.TABLE)
    return np.asarray(picture.reduce(FINER))


def expert_states(name: str, **options: Any) -> list[Floats]:
    envs: Any = robowb.make_env(name, num_envs=WORLDS, cameras=[], **options)
    envs.reset(seed=0)
    states = []
    for _ in range(STEPS):
        envs.step(envs.expert_action())
        states.append(np.array([env.state for env in envs.envs]))
    return states


def measure(name: str, camera: str, by_pillow: Any, **options: Any) -> dict[str, Any]:
    env: Any = robowb.make_env(name, **options)
    batches = expert_states(name, **options)

    def ours(states: Floats) -> Any:
        return env.draw(states, camera, SIZE)

    def peer(states: Floats) -> Any:
        return np.array([by_pillow(env, state, camera) for state in states])

    # Of 255 levels. Pictures of other states differ by more than 8.
    if (unlike := np.abs(ours(batches[-1]) - peer(batches[-1]).astype(float)).mean()) > 1:
        raise SystemExit(f"The two draw {name} differently, by {unlike:.1f} levels.")
    rates: dict[str, list[float]] = {"ours": [], "peer": []}
    for _ in range(ROUNDS):
        for contender in (ours, peer):
            began = time.perf_counter()
            for states in batches:
                contender(states)
            rates[contender.__name__].append(WORLDS * STEPS / (time.perf_counter() - began))
    mine, theirs = map(statistics.median, rates.values())
    case = " ".join([name, *options.values(), camera])
    figures = {"ours": round(mine), "peer": round(theirs), "unit": "frames a second"}
    print(f"{case:30} {mine:8,.0f} against {theirs:6,.0f} frames a second")
    return figures | {"ratio": round(mine / theirs, 2), "case": case}


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # type: ignore[attr-defined]
    cases = [measure("two_room", "pixels", two_room_by_pillow)]
    for body in BODIES:
        for camera in ("overhead", "wrist"):
            cases.append(measure("tabletop", camera, tabletop_by_pillow, body=body))
    print(json.dumps(min(cases, key=lambda case: case["ours"])))


if __name__ == "__main__":
    main()
