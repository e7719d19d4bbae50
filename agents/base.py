"""The Agent contract."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from canter.agents.common.purity import pure
from canter.agents.config import AgentConfig
from canter.agents.networks.targets import Target
from canter.utils.errors import CanterError
from canter.utils.spec import Spec, Window

if TYPE_CHECKING:
    from tensordict import TensorDict

__all__ = ["Agent", "Metrics", "Observation", "Policy", "observation_at", "pure"]

Metrics = dict[str, Any]  # numbers, or tensors of one number
Observation = Mapping[str, Tensor]

UPGRADE = "Write `update(self, batch)` in place of `learn` and `schedule`, as CHANGELOG.md shows."


def observation_at(batch: "TensorDict", index: int) -> dict[str, Tensor]:
    """What the policy would see at `Window.observe_at[index]`."""
    return {key: value[:, index] for key, value in batch["observation"].items()}


class Policy(nn.Module, ABC):
    """The weights and normalisation that turn observations into actions: all that acting needs.

    It remembers nothing between calls. `Controller` keeps each environment's history and queued actions.
    """

    # What it sees and does, and over how many steps. Unless it sets them, they are its agent's.
    input_spec: Spec
    n_obs_steps: int
    optional: tuple[str, ...] = ()  # observations for which it has a default
    # If set, the policy is asked at every step, and its overlapping predictions are averaged with weights
    # exp(-ensemble_decay * i), where i = 0 is the oldest.
    ensemble_decay: float | None = None

    @abstractmethod
    def forward(self, observation: Observation, explore: bool = False) -> Tensor:
        """From {key: [batch, history, *shape]} to [batch, steps, action_dim], both in the robot's units."""


class Agent(nn.Module):
    """A learning method. A subclass sets `window` and `policy`, and writes `update`.

    Checkpoints hold its modules, optimisers, schedulers, `counters` and other attributes.
    """

    window: Window
    policy: Policy
    uniform_warmup = True  # whether warm-up actions are uniform, or the untrained policy's
    planned_updates = 0  # the run's `offline_steps`, for learning-rate schedules
    validates = False  # whether each evaluation scores the policy's actions on held-out demonstrations
    gains_from_compiling = True  # whether `compile=auto` may choose to

    def __init__(self, cfg: AgentConfig, spec: Spec) -> None:
        super().__init__()
        self.cfg: Any = cfg
        self.spec = spec
        self.device = torch.device(cfg.device)
        self.counters: dict[str, Any] = {"updates": 0}  # the loop keeps `updates` at the number made so far

    def update(self, batch: "TensorDict") -> Metrics:
        """One gradient step on a batch of windows, whose shapes `Window` gives. Returns numbers to log.

        It runs as it is written, on every call. Only the methods marked `@pure` that it calls may be compiled.
        """
        raise CanterError(f"{type(self).__name__} has no `update`. {UPGRADE}")

    def random_actions(self, count: int) -> Tensor:
        """Warm-up actions in the robot's units, as [count, action_dim] on the CPU."""
        low, high = torch.tensor([self.spec.action_low, self.spec.action_high])
        return low + (high - low) * torch.rand(count, len(low))

    def calibrate(self, sample: Callable[[Window], "TensorDict"]) -> None:
        """Measure the dataset before the first update. `sample` gives many windows, the same on every rank."""

    def observe(self, reward: float, done: bool, warmup: bool) -> None:
        """Called for each collected step of any environment, for schedules and running statistics."""

    def observe_batch(self, steps: "TensorDict", episodes: int) -> None:
        """Called with the steps that were collected together: those of `envs.rollout`, and their `warmup` flags.

        A schedule that goes by training episodes should move on by `episodes`.
        """
        if type(self).observe is not Agent.observe:
            columns = (steps["next", "reward"], steps["next", "done"], steps["warmup"])
            for step in zip(*(column.flatten().tolist() for column in columns), strict=True):
                self.observe(*step)

    def diagnose(self, batch: "TensorDict") -> dict[str, float]:
        """Run the networks without learning, and return measures that are too costly for every update."""
        self.policy(observation_at(batch, 0))
        return {}

    def validation_losses(self, batch: "TensorDict") -> Metrics:
        """With `validates`, these are averaged over held-out windows and logged as `valid/*`."""
        return {}

    def preview(self, batch: "TensorDict") -> dict[str, Tensor]:
        """With `validates`, pictures of a few windows as the network gets them: uint8 images, or [windows, numbers]."""
        return {}

    def adopt_policy(self) -> None:
        """`policy` was loaded alone: start the training state from it."""
        for module in self.modules():
            if isinstance(module, Target):
                module.soft_update(1.0)

    def mixed_precision(self) -> AbstractContextManager[Any]:
        """Wraps forward passes. On a CPU it caches cast weights, so no optimiser step may come inside."""
        kind = self.device.type
        return torch.autocast(kind, torch.bfloat16, self.cfg.precision == "bf16", cache_enabled=kind == "cpu")
