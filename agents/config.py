"""The settings that agents share."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch

from canter.agents.networks.vision import VisionConfig
from canter.utils.options import Config, option
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from canter.agents.base import Agent, Policy

MAX_BATCH = 2**20


@dataclass
class AgentConfig(Config):
    """An agent with only these settings learns from a dataset alone."""

    needs_rewards: ClassVar[bool] = False  # and so can collect experience of its own

    kind: str = option("", "The implementation; set by the `agent` group.")
    name: str = option("", "The name in run folders and reports; set by the `agent` group.")
    obs_types: list[str] | None = option(None, "The observations that the agent sees; null means all.")
    batch_size: int = option(256, "Windows per update, over all processes.", ge=1, le=MAX_BATCH)
    logging_freq: int = option(100, "Updates between rows of `train/*` metrics.", ge=1)
    device: str = option("cpu", "Follows the top-level `device`.")
    precision: str = option("fp32", "Follows the top-level `precision`.")
    compile: bool | str = option(False, "Follows the top-level `compile`.")
    cuda_graphs: bool | str = option(False, "Follows the top-level `cuda_graphs`.")
    verbose: bool = option(False, "Follows the top-level `verbose`.")

    @property
    def all_obs_types(self) -> list[str] | None:
        """What a dataset or an environment has to give; None means whatever it has."""
        return self.obs_types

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

    def for_policy(self, spec: Spec) -> Spec:
        """The agent's spec without what only its critics see."""
        return spec

    def adopt(self, spec: Spec) -> None:
        """Fill in the settings that follow from the data or from a model hub. After this the config is frozen."""

    def build(self, spec: Spec) -> "Agent":
        raise NotImplementedError

    def build_policy(self, spec: Spec) -> "Policy":
        """The policy alone, with its `input_spec` and `n_obs_steps`. Without this, deploying builds the agent."""
        raise NotImplementedError


@dataclass
class RLConfig(AgentConfig):
    """An agent that learns from rewards, and so can collect its own experience."""

    needs_rewards: ClassVar[bool] = True

    obs_types: list[str] | None = option(
        ["state"], "The observations that the agent sees: state, pixels or both."
    )
    critic_obs_types: list[str] = option(
        [], "Vectors that only the critics see, such as a simulator's `privileged_state`."
    )
    normalize_observations: bool = option(
        False, "Standardise vectors by running statistics, unless a dataset gives its own."
    )
    utd_ratio: float = option(1.0, "Updates per decision.", gt=0)
    update_every: str = option(
        "step", "Whether the updates follow every step or every episode.", choices=("step", "episode")
    )
    recency: float = option(
        0.0,
        "Replay draws a step in proportion to its place in time, to this power; 0 is uniform.",
        ge=0,
        le=10,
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

    @property
    def all_obs_types(self) -> list[str] | None:
        return self.obs_types and [*self.obs_types, *self.critic_obs_types]

    def check(self) -> None:
        self.vision.check()

    def for_policy(self, spec: Spec) -> Spec:
        hidden = set(self.critic_obs_types) - set(self.obs_types or ())
        groups = tuple(f"{name}." for name in hidden)  # as `Spec.select` reads a name
        seen = {
            key: feature
            for key, feature in spec.observations.items()
            if key in (self.obs_types or ()) or not (key in hidden or key.startswith(groups))
        }
        return replace(spec, observations=seen)

    def adopt(self, spec: Spec) -> None:
        self.vision.adopt(spec)
