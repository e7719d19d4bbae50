"""The reward side of a temporal-difference target."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from canter.agents.base import Batch
from canter.utils.spec import Window


def n_step_return(batch: Batch, gamma: float, steps: int) -> tuple[Tensor, Tensor]:
    """The discounted sum of the first `steps` rewards, and the weight of the value that follows; [batch] each.

    The sum stops at the episode's end. Only termination removes the value; a time limit does not.
    """
    valid = batch.valid[:, :steps]
    discounts = gamma ** torch.arange(steps, device=valid.device)
    total = (batch.reward[:, :steps] * valid * discounts).sum(1)
    ended = (batch.terminated[:, :steps] & valid).any(1)
    return total, gamma ** valid.sum(1) * ~ended


class RewardScale(nn.Module):
    """Divides rewards by the spread of the running discounted return, or by more to keep returns within `limit`.

    With no limit, rewards stay as they are. The statistics live in the agent's `counters`.
    """

    scale: Tensor

    def __init__(self, gamma: float, limit: float | None, counters: dict[str, float]) -> None:
        super().__init__()
        self.gamma, self.limit, self.counters = gamma, limit, counters
        self.register_buffer("scale", torch.ones(()))
        counters.update(running_return=0, returns=0, mean=0, squares=0, largest=0)

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.scale

    def observe(self, reward: float, done: bool) -> None:
        value = self.gamma * self.counters["running_return"] + reward
        self.counters["running_return"] = 0.0 if done else value
        self._count(value)

    def calibrate(self, sample: Callable[[Window], Batch]) -> None:
        """Count a dataset's returns too, which are often far above those of an untrained policy."""
        past = sample(Window((), range(-299, 1)))
        discounts = self.gamma ** torch.arange(299, -1, -1, device=past.reward.device)
        for value in (past.reward * past.valid * discounts).sum(1).tolist():
            self._count(value)

    def _count(self, value: float) -> None:
        if self.limit is None:
            return
        c = self.counters
        c["returns"] += 1
        deviation = value - c["mean"]
        c["mean"] += deviation / c["returns"]
        c["squares"] += deviation * (value - c["mean"])
        c["largest"] = max(c["largest"], abs(value))
        self.scale.fill_(max(math.sqrt(c["squares"] / c["returns"] + 1e-8), c["largest"] / self.limit))
