"""Acting on a real robot, which neither chance nor an untrained policy may move far."""

from collections.abc import Sequence

import torch
from torch import Tensor

from canter.agents.base import Observation, Policy
from canter.agents.common.controller import Controller
from canter.utils.spec import GOAL, Spec


class CautiousController(Controller):
    """Keeps each action near the one that leaves the robot where it is, until the policy has learnt.

    That is the present position for an action that has the name of an observed number, and otherwise the mean of
    the demonstrations or the middle of the bounds. `limit` bounds the exploration noise, as a share of half the
    range. For a position it is per second, because there the noise adds up.
    """

    def __init__(
        self,
        policy: Policy,
        robot: Spec,
        texts: Sequence[str],
        explore: bool,
        limit: float,
        ramp_updates: int,
    ) -> None:
        super().__init__(policy, 1, texts, explore)
        self.ramp_updates = ramp_updates
        low, high = torch.tensor([robot.action_low, robot.action_high], device=self.device)
        self._middle, stats = (low + high) / 2, policy.input_spec.stats
        self._neutral = low.new_tensor(stats["action"]["mean"]) if "action" in stats else self._middle
        keys = [
            key for key in (*robot.observations, "state") if not key.startswith(GOAL)
        ]  # the last one wins
        places = {name: (key, place) for key in keys for place, name in enumerate(robot.names_of(key))}
        self._joints = [
            (i, places[name]) for i, name in enumerate(robot.names_of("action")) if name in places
        ]
        self._limit = torch.full_like(low, limit)
        self._limit[[index for index, _ in self._joints]] /= max(robot.fps or 1, 1)
        self._furthest, self._still = self._limit * (high - low) / 2, self._neutral

    def remember(self, observation: Observation) -> None:
        super().remember(observation)
        self._still = self._neutral.clone()
        for index, (key, place) in self._joints:
            self._still[index] = observation[key][0, place]

    def _forward(self, observation: Observation) -> Tensor:
        greedy = self.policy(observation, False)
        share = min(self.updates / self.ramp_updates, 1) if self.ramp_updates else 1
        action = greedy if share == 1 else self._still + share * (greedy - self._still)
        if self.explore:
            action = action + (self.policy(observation, True) - greedy).clamp(-self._furthest, self._furthest)
        return action

    def tame(self, action: Tensor) -> Tensor:
        return self._still + self._limit.clamp(max=1) * (action.to(self.device) - self._middle)
