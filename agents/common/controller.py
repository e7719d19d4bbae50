"""Per-environment acting state: observation history, queued actions and temporal ensembling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.agents.base import Observation, Policy
from canter.agents.common.graphs import Graphs
from canter.agents.networks.pretrained import Instructions
from canter.utils.devices import device_of
from canter.utils.spec import GOAL


@contextmanager
def evaluating(policy: Policy) -> Iterator[None]:
    """torch's eval mode, undone afterwards. canter's own networks take their mode as an argument instead."""
    is_own = type(policy).__module__.startswith("canter.")
    training = [] if is_own else [module for module in policy.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _is_task(key: str) -> bool:
    """Only the newest value of these counts, and a change voids the queued actions."""
    return key == "instruction" or key.startswith(GOAL)


class Controller:
    """Plays a policy in `count` environments, with one call for all. Training and evaluation each have their own.

    Observations are {key: [count, *shape]} on any device. An `instruction` is an index into `texts`, a list that
    its owner may extend, or else into the instructions that the policy was trained on.
    """

    def __init__(
        self,
        policy: Policy,
        count: int = 1,
        texts: Sequence[str] | None = None,
        explore: bool = False,
        graphs: Graphs | None = None,
    ) -> None:
        self.policy, self.count, self.texts, self.explore = policy, count, texts, explore
        self.graphs, self.device = graphs or Graphs(policy), device_of(policy)
        self.updates = 0  # behind the policy's weights, which matters on a real robot
        self._history: dict[str, Tensor] = {}  # [count, n_obs_steps, *shape]
        self._is_new = np.ones(count, bool)  # whether the next observation is an episode's first
        self._plan: Tensor | None = None  # [count, steps, action_dim], from the next action on
        self._age = np.zeros(
            count, np.int64
        )  # actions taken from it since it was made; 0 means there is none

    def reset(self, which: Any = slice(None)) -> None:
        """A new episode starts in these environments."""
        self._is_new[which] = True
        self.replan(which)

    def replan(self, which: Any = slice(None)) -> None:
        """Someone else acted in these environments, so their queued actions are void."""
        self._age[which] = 0

    def remember(self, observation: Observation) -> None:
        """Add to the history; `act` does this itself. An episode's first observation fills all of it."""
        steps, history = self.policy.n_obs_steps, {}
        for key in self.policy.input_spec.observations:
            newest, before = observation.get(key, None), self._history.get(key)
            if _is_task(key) and self._plan is not None:
                self.replan(self._has_changed(before, newest))
            if newest is None:  # the policy has a default
                continue
            newest = newest.to(self.device, non_blocking=True)[:, None]
            if steps == 1:
                history[key] = newest
            elif before is None or _is_task(key):
                history[key] = newest.expand(-1, steps, *newest.shape[2:])
            else:
                history[key] = torch.cat([before[:, 1:], newest], 1)
                if new := np.flatnonzero(self._is_new).tolist():
                    history[key][new] = newest[new]
        self._history = history
        self._is_new[:] = False

    def _has_changed(self, before: Tensor | None, newest: Tensor | None) -> np.ndarray:
        if before is None or newest is None:
            return np.full(self.count, before is not newest)
        return (before[:, -1] != newest.to(self.device)).reshape(self.count, -1).any(1).numpy(force=True)

    @torch.inference_mode()
    def act(self, observation: Observation, active: np.ndarray | None = None) -> Tensor:
        """[count, action_dim] on the policy's device. Only the rows that are `active` mean anything."""
        self.remember(observation)
        decay = self.policy.ensemble_decay
        if self._plan is None:  # so far, every chunk has had one action
            chunk = self._predict(active)
            if chunk.shape[1] == 1:
                return chunk[:, 0]
            self._plan = chunk
        elif decay is not None:
            # A running weighted mean: the i-th prediction of a step has the share 1 / sum(exp(decay * k), k <= i).
            steps = self._plan.shape[1]
            shares = np.exp(-np.logaddexp.accumulate(decay * np.arange(steps))).astype(np.float32)
            earlier = np.minimum(self._age[:, None], np.arange(steps)[::-1])
            share = torch.from_numpy(shares[earlier][..., None]).to(self.device)
            self._plan = self._plan.lerp(self._predict(active), share)
        else:
            self._age[self._age == self._plan.shape[1]] = 0
            asking = (self._age == 0) if active is None else (self._age == 0) & active
            if rows := np.flatnonzero(asking).tolist():
                self._plan = self._plan.clone()  # `state` may have handed it out
                self._plan[rows] = self._predict(asking)[rows]
        action, self._plan = self._plan[:, 0], self._plan.roll(-1, 1)
        self._age += 1
        return action

    def _predict(self, asking: np.ndarray | None) -> Tensor:
        """A chunk for every environment, which is zero for those that do not ask."""
        observation, rows = self._history, None
        if asking is not None and not asking.all():
            rows = torch.from_numpy(np.flatnonzero(asking)).to(self.device)
            observation = {key: value[rows] for key, value in observation.items()}
        if self.texts is not None and "instruction" in observation:
            observation = {**observation, "instruction": self._encode(observation["instruction"], self.texts)}
        with evaluating(self.policy):
            chunk = self._forward(observation)
        return (
            chunk
            if rows is None
            else chunk.new_zeros(self.count, *chunk.shape[1:]).index_copy_(0, rows, chunk)
        )

    def _forward(self, observation: Observation) -> Tensor:
        return self.graphs.call(self.policy, observation, self.explore)

    def _encode(self, indices: Tensor, texts: Sequence[str]) -> Tensor:
        instructions = next(module for module in self.policy.modules() if isinstance(module, Instructions))
        vectors = [instructions.vector(texts[index]) for index in indices.flatten().tolist()]
        return torch.stack(vectors).unflatten(0, indices.shape)

    def check(self) -> None:
        """Raise unless a recorded policy still does what the plain one does."""
        with evaluating(self.policy):
            self.graphs.check()

    def tame(self, action: Tensor) -> Tensor:
        """What to execute for a uniformly random action, after `remember`."""
        return action

    def state(self) -> dict[str, Any]:
        """The queued actions. The history is rebuilt by showing it the episodes again."""
        return {"plan": self._plan, "age": self._age.copy()}

    def restore(self, state: dict[str, Any]) -> None:
        self._plan = None if state["plan"] is None else state["plan"].to(self.device)
        self._age = state["age"]
