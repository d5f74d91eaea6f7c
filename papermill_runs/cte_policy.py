"""Imitation on PushT by a policy that sees the state, and also a transition encoder's phase code.

`cte_policy_sweep.yaml` runs it, and says how to make the data and the encoders.
"""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

import robowb
from robowb.data.episodes import Episode
from robowb.envs.pusht import PushT
from robowb.envs.simulator import StepResult, unbounded
from robowb.methods.cte.model import TransitionEncoder
from robowb.methods.cte.networks import STRIDE
from robowb.methods.imitation.method import Imitation

STATE_WIDTH = 5


class CodedPushT(PushT):
    """PushT whose `state` is the agent, the block, and the latest phase code of its pictures."""

    published_columns: ClassVar = {}

    def __init__(self, encoder: TransitionEncoder) -> None:
        super().__init__(cameras=())
        self._encoder = encoder
        parts: Any = self.observation_space
        parts["state"] = unbounded(STATE_WIDTH + encoder.network.phase.out_features)

    def _read(self, action: Any) -> None:
        # The encoder looks only at every 4th frame, so the others need not be drawn.
        if self.steps % STRIDE == 0:
            self._frame = self._picture("pixels", self.size)
        if codes := self._stream.step(self._frame, action):
            self._phase = codes.phase[0].numpy()

    def _begin(self, options: Mapping[str, Any]) -> None:
        super()._begin(options)
        self._stream = self._encoder.stream()
        self._read(None)

    def _advance(self, action: Any) -> StepResult:
        result = super()._advance(action)
        self._read(action)
        return result

    def _vectors(self) -> dict[str, NDArray[Any]]:
        return super()._vectors() | {"state": np.r_[self.inner.get_obs(), self._phase]}


class CodePolicy(Imitation):
    """`codes` are those of the run `cte`, those of its weights before training, or none."""

    cte: str = ""
    codes: Literal["trained", "untrained", "none"] = "trained"

    @functools.cached_property
    def _encoder(self) -> Any:
        return robowb.Run(self.cte).load(0 if self.codes == "untrained" else None)

    def _state(self, episode: Episode) -> NDArray[Any]:
        parts = [episode["proprio"], episode["block"]]
        if self.codes != "none":
            phase = self._encoder.encode(episode).phase.numpy()
            parts.append(phase[np.arange(len(episode)) // STRIDE])
        return np.hstack(parts)

    def edit_data(self, episodes: robowb.Episodes) -> robowb.Episodes:
        return episodes.derive("state", self._state).without_cameras()

    def evaluate(self, model: Any, evaluation: robowb.Evaluation) -> dict[str, float]:
        env = PushT(cameras=()) if self.codes == "none" else CodedPushT(self._encoder)
        count = self.eval_episodes if evaluation.final else self.curve_episodes
        policy = evaluation.policy(self.execute, self.ensemble)
        return robowb.roll_out(env, policy, evaluation, episodes=count, workers=0).metrics
