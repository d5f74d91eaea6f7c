"""Makes the policy of `end_to_end` known to `lerobot-train`, as the type `plain`."""

from dataclasses import dataclass
from typing import Any

from _policy import Network
from lerobot.configs.policies import PreTrainedConfig
from lerobot.optim.optimizers import AdamWConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.processor import make_default_pre_post_processors
from torch import Tensor


@PreTrainedConfig.register_subclass("plain")
@dataclass
class PlainConfig(PreTrainedConfig):  # type: ignore[misc]
    size: str = "small"
    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    @property
    def normalization_mapping(self) -> dict[str, Any]:
        return {}

    def get_optimizer_preset(self) -> Any:
        return AdamWConfig(lr=1e-3, grad_clip_norm=0, fused=True)

    def get_scheduler_preset(self) -> None: ...

    def validate_features(self) -> None: ...


class PlainPolicy(PreTrainedPolicy):  # type: ignore[misc]
    config_class, name = PlainConfig, "plain"

    def __init__(self, config: PlainConfig, **_: Any) -> None:
        super().__init__(config)
        self.network = Network(config.size)

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, None]:
        (camera,) = self.config.image_features
        return self.network(batch[camera], batch["observation.state"], batch["action"]), None

    def get_optim_params(self) -> Any:
        return self.parameters()

    def reset(self) -> None: ...

    def select_action(self, *_: Any, **__: Any) -> Tensor:
        raise NotImplementedError("The benchmark only trains.")

    predict_action_chunk = select_action


def make_plain_pre_post_processors(config: PlainConfig, dataset_stats: Any = None) -> Any:
    return make_default_pre_post_processors(config, dataset_stats, normalizer_device=config.device)
