"""The settings that agents share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from canter.agents.networks.vision import VisionConfig
from canter.utils.options import option
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from canter.agents.base import Agent


@dataclass
class AgentConfig:
    """An agent with only these settings learns from a dataset alone."""

    kind: str = option("", "The implementation; set by the `agent` group.")
    name: str = option("", "The name in run folders and reports; set by the `agent` group.")
    obs_types: list[str] | None = option(None, "The observations that the agent sees; null means all.")
    batch_size: int = option(256, "Windows per update, over all processes.", ge=1)
    logging_freq: int = option(100, "Updates between rows of `train/*` metrics.", ge=1)
    device: str = option("cpu", "Follows the top-level `device`.")
    precision: str = option("fp32", "Follows the top-level `precision`.")
    compile: bool | str = option(False, "Follows the top-level `compile`.")
    cuda_graphs: bool | str = option(False, "Follows the top-level `cuda_graphs`.")
    verbose: bool = option(False, "Follows the top-level `verbose`.")

    @property
    def asks_for_pixels(self) -> bool:
        return any(name.startswith("pixels") for name in self.obs_types or ())

    @property
    def captures(self) -> bool:
        """Whether work is replayed as CUDA graphs. They change no result, so each machine decides anew."""
        if self.cuda_graphs == "auto":
            return self.device != "cpu" and not torch.version.hip and not torch.distributed.is_initialized()
        return self.cuda_graphs is True

    def check(self) -> None:
        """Raise `CanterError` for settings that are possible alone but not together."""

    def observed(self, spec: Spec) -> Spec:
        """What the agent would see of a dataset, which an environment must then give too."""
        return spec

    def build(self, spec: Spec) -> "Agent":
        raise NotImplementedError


@dataclass
class RLConfig(AgentConfig):
    """An agent that learns from rewards, and so can collect its own experience."""

    obs_types: list[str] | None = option(
        ["state"], "The observations that the agent sees: state, pixels or both."
    )
    utd_ratio: float = option(1.0, "Updates per decision.", gt=0)
    update_every: str = option(
        "step", "Whether the updates follow every step or every episode.", choices=("step", "episode")
    )
    gamma: float = option(0.99, "Discount per decision.", ge=0, le=1)
    nstep: int = option(1, "Rewards summed before the critic's target bootstraps.", ge=1, le=1000)
    frame_stack: int | None = option(
        None, "Observations seen at once; null is 3 for pixels alone, else 1.", ge=1
    )
    vision: VisionConfig = option(
        VisionConfig(widths=[16, 32, 32], crop=1.0, shift=4), "The cameras' encoder."
    )
    camera_features: int = option(64, "Numbers to which each camera is reduced.", ge=1)

    def check(self) -> None:
        self.vision.check()
