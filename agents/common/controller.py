"""Per-environment acting state: observation history, queued actions and temporal ensembling."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from canter.agents.base import Agent
from canter.agents.networks.pretrained import Instructions
from canter.utils.devices import fetch
from canter.utils.spec import GOAL

Observation = Mapping[str, np.ndarray]


def _is_task(key: str) -> bool:
    """Only the newest value of these counts, and a change voids the queued actions."""
    return key == "instruction" or key.startswith(GOAL)


class Controller:
    """Plays an agent's policy in any number of slots. Training and evaluation each have their own."""

    def __init__(
        self, agent: Agent, explore: bool = False, compile: bool = False, cuda_graphs: bool = False
    ) -> None:
        self.policy, self.window, self.device = agent.policy, agent.window, agent.device
        self.explore = explore
        self._forward = self.policy.accelerated(compile, cuda_graphs)
        self._task_keys = [key for key in self.window.keys if _is_task(key)]
        self._history: dict[int, deque[Observation]] = {}
        # For each slot, what is left of the chunks that were predicted for it, oldest first.
        self._plans: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def reset(self, slot: int) -> None:
        self._history.pop(slot, None)
        self.replan(slot)

    def replan(self, slot: int) -> None:
        self._plans.pop(slot, None)

    def remember(self, slots: Sequence[int], observations: Sequence[Observation]) -> None:
        """Take note of observations; `act` does this itself. An episode's first fills the whole history."""
        for slot, observation in zip(slots, observations, strict=True):
            if slot in self._history:
                before = self._history[slot][-1]
                if any(
                    not np.array_equal(before.get(key, ()), observation.get(key, ()))
                    for key in self._task_keys
                ):
                    self.replan(slot)
                self._history[slot].append(observation)
            else:
                self._history[slot] = deque([observation] * self.window.history, self.window.history)

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> np.ndarray:
        """One action per slot, as [slots, action_dim]."""
        return self.decide(slots, observations)()

    def decide(self, slots: Sequence[int], observations: Sequence[Observation]) -> Callable[[], np.ndarray]:
        """`act`, without waiting for a GPU until the result is called."""
        self.remember(slots, observations)
        asking = [slot for slot in slots if self.policy.ensemble_decay is not None or not self._plans[slot]]
        chunks = fetch(self._predict(asking)) if asking else tuple

        def actions() -> np.ndarray:
            for slot, chunk in zip(asking, chunks(), strict=True):
                self._plans[slot].append(chunk)
            return np.array([self._next_action(slot) for slot in slots])

        return actions

    def _predict(self, slots: Sequence[int]) -> torch.Tensor:
        observation = {}
        for key in self.window.keys:
            if key not in self._history[slots[0]][-1]:  # the policy has a default
                continue
            stacked = np.array([self._recent(slot, key) for slot in slots])
            is_text = stacked.dtype.kind == "U"
            observation[key] = self._encode(stacked) if is_text else torch.from_numpy(stacked)
        with torch.inference_mode():
            return self._forward(observation, self.explore)

    def _recent(self, slot: int, key: str) -> list[np.ndarray]:
        history = self._history[slot]
        return [history[-1][key]] * len(history) if _is_task(key) else [each[key] for each in history]

    def _encode(self, texts: np.ndarray) -> torch.Tensor:
        instructions = next(module for module in self.policy.modules() if isinstance(module, Instructions))
        return torch.stack([instructions.vector(str(text)) for text in texts.flat]).unflatten(0, texts.shape)

    def _next_action(self, slot: int) -> np.ndarray:
        plans = self._plans[slot]
        self._plans[slot] = [plan[1:] for plan in plans if len(plan) > 1]
        if self.policy.ensemble_decay is None:
            return plans[0][0]
        weights = np.exp(-self.policy.ensemble_decay * np.arange(len(plans), dtype=np.float32))
        return np.average([plan[0] for plan in plans], axis=0, weights=weights)
