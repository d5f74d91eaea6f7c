"""robowb's two_room as a simulator and as a robot of LeRobot's. Both log what they are sent."""

import json
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from lerobot.envs.configs import EnvConfig
from lerobot.robots import Robot, RobotConfig

import robowb

ROBOT_SEED = 7
JOINTS = ["x.pos", "y.pos"]


def log(seed, action):
    with open("sent.jsonl", "a") as file:
        print(json.dumps([seed, list(map(float, action))]), file=file)


class Room(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode="rgb_array"):
        self.render_mode = render_mode
        self.room = robowb.make_env("two_room", size=64)
        self.action_space = self.room.action_space
        pixels = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(
            pixels=pixels, agent_pos=gym.spaces.Box(0, 224, [2])
        )

    def shown(self, observation):
        self.seen = {"pixels": observation["images"]["pixels"], "agent_pos": observation["goal"]}
        return self.seen

    def reset(self, *, seed=None, options=None):
        self.episode_seed = seed
        return self.shown(self.room.reset(seed=seed)[0]), {"is_success": False}

    def step(self, action):
        log(self.episode_seed, action)
        observation, reward, done, _, _ = self.room.step(action)
        return self.shown(observation), reward, done, False, {"is_success": done}

    def render(self):
        return self.seen["pixels"]


gym.register("gym_room/Room-v0", Room, max_episode_steps=6)


@EnvConfig.register_subclass("room")
@dataclass
class RoomConfig(EnvConfig):
    task: str = "Room-v0"
    fps: int = 10


@RobotConfig.register_subclass("room")
@dataclass
class RoomRobotConfig(RobotConfig):
    pass


class RoomRobot(Robot):
    config_class = RoomRobotConfig
    name = "room"
    action_features = dict.fromkeys(JOINTS, float)
    observation_features = action_features | {"top": (64, 64, 3)}
    is_calibrated = True
    is_connected = False
    supports_position_hold = True

    def __init__(self, config):
        super().__init__(config)
        self.cameras = {}
        self.room = Room()
        self.room.reset(seed=ROBOT_SEED)

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self): ...

    def configure(self): ...

    def get_observation(self):
        seen = self.room.seen
        return dict(zip(JOINTS, seen["agent_pos"].tolist(), strict=True)) | {"top": seen["pixels"]}

    def send_action(self, action):
        wanted = np.float32([action[name] for name in JOINTS])
        # Until the server's first chunk has come, LeRobot sends the robot its own position.
        if (wanted != self.room.seen["agent_pos"]).any():
            self.room.step(wanted)
        return action
