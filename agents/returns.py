"""The reward side of a temporal-difference target."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.utils.spec import Window

if TYPE_CHECKING:
    from tensordict import TensorDict


def n_step_return(batch: "TensorDict", gamma: float, steps: int) -> tuple[Tensor, Tensor]:
    """The discounted sum of the first `steps` rewards, and the weight of the value that follows; [batch] each.

    The sum stops at the episode's end. Only termination removes the value; a time limit does not.
    """
    valid = batch["valid"][:, :steps]
    discounts = gamma ** torch.arange(steps, device=valid.device)
    total = (batch["reward"][:, :steps] * valid * discounts).sum(1)
    ended = (batch["terminated"][:, :steps] & valid).any(1)
    return total, gamma ** valid.sum(1) * ~ended


def transitions(batch: "TensorDict") -> "TensorDict":
    """Windows of one step with `observe_at=(0, 1)`, in the layout that TorchRL's losses take.

    A vector's history is flattened into it.
    """
    ended = batch["terminated"][:, :1]
    result = batch.empty().update({"action": batch["action"][:, 0]})
    result["next"] = {"reward": batch["reward"][:, :1], "terminated": ended, "done": ended}
    for key, value in batch["observation"].items():
        result[key], result["next", key] = (value.flatten(2) if value.is_floating_point() else value).unbind(
            1
        )
    return result


class RewardScale(nn.Module):
    """Divides rewards by the spread of the running discounted return, or by more to keep returns within `limit`.

    With no limit, rewards stay as they are. The statistics live in the agent's `counters`.
    """

    scale: Tensor

    def __init__(self, gamma: float, limit: float | None, counters: dict[str, Any]) -> None:
        super().__init__()
        self.gamma, self.limit, self.counters = gamma, limit, counters
        self.register_buffer("scale", torch.ones(()))
        counters.update(running_return=0, returns=0, mean=0, squares=0, largest=0)

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.scale

    def observe(self, steps: "TensorDict") -> None:
        """Each stream has a running return of its own."""
        if self.limit is None:
            return
        streams, after = steps["stream"].numpy(), steps["next"]
        returns, done = after["reward"].numpy()[:, 0].astype(float), after["done"].numpy()[:, 0]
        running = np.array(self.counters["running_return"], float, ndmin=1)
        if len(running) <= streams.max():
            running = np.pad(running, (0, streams.max() + 1 - len(running)))
        if streams[0] == streams[-1]:  # one after another
            for index, stream in enumerate(streams):
                returns[index] += self.gamma * running[stream]
                running[stream] = returns[index] * (not done[index])
        else:
            returns += self.gamma * running[streams]
            running[streams] = returns * ~done
        self.counters["running_return"] = running
        self._count(returns)

    def calibrate(self, sample: Callable[[Window], "TensorDict"]) -> None:
        """Count a dataset's returns too, which are often far above those of an untrained policy."""
        if self.limit is not None:
            past = sample(Window((), range(-299, 1)))
            discounts = self.gamma ** torch.arange(299, -1, -1, device=self.scale.device)
            self._count((past["reward"] * past["valid"] * discounts).sum(1).numpy(force=True).astype(float))

    def _count(self, returns: np.ndarray) -> None:
        """Welford's update, for many values at once."""
        assert self.limit is not None
        c = self.counters
        c["returns"] += len(returns)
        deviations = returns - c["mean"]
        c["mean"] += float(deviations.sum()) / c["returns"]
        c["squares"] += float(deviations @ (returns - c["mean"]))
        c["largest"] = max(c["largest"], float(np.abs(returns).max()))
        self.scale.fill_(max(math.sqrt(c["squares"] / c["returns"] + 1e-8), c["largest"] / self.limit))
