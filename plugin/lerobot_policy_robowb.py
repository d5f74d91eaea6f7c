"""LeRobot's commands import this module, which registers the policy types of robowb's exports."""

import robowb.experiment.lerobot_plugin
import robowb.methods.vla.lerobot  # noqa: F401
