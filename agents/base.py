"""The Agent contract."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from canter.agents.common.graphs import Graphs
from canter.agents.config import AgentConfig
from canter.agents.networks.targets import Target
from canter.utils.spec import Spec, Window

if TYPE_CHECKING:
    from tensordict import TensorDict

Metrics = dict[str, Tensor]
Forward = Callable[[Mapping[str, Tensor], bool], Tensor]


@dataclass(frozen=True)
class Batch:
    """The tensors of a batch of windows; `utils.spec.Window` gives their shapes."""

    observation: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor

    @classmethod
    def of(cls, windows: "TensorDict") -> "Batch":
        return cls(**windows.to_dict())

    def tensors(self) -> list[Tensor]:
        return [self.action, self.reward, self.terminated, self.valid, *self.observation.values()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        """The inverse of `tensors`."""
        return Batch(dict(zip(self.observation, tensors[4:], strict=True)), *tensors[:4])

    def from_step(self, start: int) -> "Batch":
        """Without the window's first `start` steps."""
        return (
            Batch(self.observation, *(tensor[:, start:] for tensor in self.tensors()[:4])) if start else self
        )

    def observation_at(self, index: int) -> dict[str, Tensor]:
        """What the policy would see at `Window.observe_at[index]`."""
        return {key: value[:, index] for key, value in self.observation.items()}


class Policy(nn.Module, ABC):
    """An agent's acting state: the weights and normalisation that turn observations into actions.

    It remembers nothing between calls; `agents.common.controller.Controller` keeps each environment's history and
    queued actions.
    """

    # If set, the policy is asked at every step, and its overlapping predictions are averaged with weights
    # exp(-ensemble_decay * i), where i = 0 is the oldest.
    ensemble_decay: float | None = None
    recordable = False  # whether `forward` keeps to the rule of `Agent.learn`, so that it can be compiled

    @abstractmethod
    def forward(self, observation: Mapping[str, Tensor], explore: bool = False) -> Tensor:
        """From {key: [batch, history, *shape]} to [batch, steps, action_dim], both in the robot's units."""

    def accelerated(self, compile: bool, cuda_graphs: bool) -> Forward:
        """`forward` for acting, without gradients, on observations from any device."""
        graphs = Graphs(self, "policy", compile and self.recordable, cuda_graphs and self.recordable)

        def forward(observation: Mapping[str, Tensor], explore: bool) -> Tensor:
            def eager(tensors: Sequence[Tensor]) -> Metrics:
                return {"action": self(dict(zip(observation, tensors, strict=True)), explore)}

            return graphs.run(eager, list(observation.values()), explore, *observation)["action"]

        return forward


class Agent(nn.Module, ABC):
    """A learning method. All its state is in `state_dict()` and `counters`, which checkpoints hold.

    A subclass sets `window` and `policy`, and writes `learn`.
    """

    window: Window
    policy: Policy
    uniform_warmup = True  # whether warm-up actions are uniform, or the untrained policy's
    planned_updates = 0  # the run's `offline_steps`, for learning-rate schedules
    gains_from_compiling = True  # whether `compile=auto` may choose to

    def __init__(self, cfg: AgentConfig, spec: Spec) -> None:
        super().__init__()
        self.cfg: Any = cfg
        self.spec = spec
        self.device = torch.device(cfg.device)
        self.counters: dict[str, float] = {"updates": 0}
        self._graphs: Graphs | None = None

    @abstractmethod
    def learn(self, batch: Batch, **schedule: bool) -> Metrics:
        """One gradient step, in place. Returns scalar tensors.

        It may be recorded once and replayed (`agents.common.graphs`), so it must not read a tensor's value in Python
        or change a Python object.
        """

    def schedule(self, updates: int) -> dict[str, bool]:
        """The arguments of `learn` after `updates` updates, such as whether the actor is due."""
        return {}

    def update(self, windows: "TensorDict") -> Metrics:
        batch, schedule = Batch.of(windows), self.schedule(int(self.counters["updates"]))

        def eager(tensors: Sequence[Tensor]) -> Metrics:
            metrics = self.learn(batch.with_tensors(tensors), **schedule)
            return {name: value.detach() for name, value in metrics.items()}

        if self._graphs is None:  # only now, because `compile=auto` goes by the size of the built agent
            self._graphs = Graphs(self, "update", bool(self.cfg.compile), self.cfg.captures)
        metrics = self._graphs.run(eager, batch.tensors(), *schedule.values(), *batch.observation)
        self.counters["updates"] += 1
        return metrics

    def random_action(self) -> Tensor:
        """A warm-up action in the robot's units, on the CPU."""
        low, high = torch.tensor([self.spec.action_low, self.spec.action_high])
        return low + (high - low) * torch.rand(len(low))

    def calibrate(self, sample: Callable[[Window], Batch]) -> None:
        """Measure the dataset before the first update. `sample` gives many windows, the same on every rank."""

    def observe(self, reward: float, done: bool, warmup: bool) -> None:
        """Hear of a collected step, for running statistics and exploration schedules."""

    def diagnose(self, batch: Batch) -> dict[str, float]:
        """Run the networks without learning, and return measures that are too costly for every update."""
        self.policy(batch.observation_at(0))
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
