"""The one rollout, behind collecting, evaluating, recording and remote acting."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from canter.envs.base import Observation, Outcome
from canter.envs.env import Env


class Acting(Protocol):
    """Chooses actions for some slots of an environment, and keeps each slot's own state."""

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> np.ndarray: ...

    def reset(self, slot: int) -> None:
        """A new episode starts in `slot`."""

    def replan(self, slot: int) -> None:
        """Someone else acted in `slot`, so queued actions are void."""


@dataclass
class Episode:
    """Running totals of one episode."""

    number: int  # its position among the rollout's seeds
    slot: int
    steps: int = 0
    episodic_return: float = 0.0
    max_reward: float = -np.inf
    success: bool | None = None  # at any step so far
    interventions: int = 0

    def count(self, outcome: Outcome) -> None:
        self.steps += 1
        self.episodic_return += outcome.reward
        self.max_reward = max(self.max_reward, outcome.reward)
        self.success = self.success or outcome.success
        self.interventions += outcome.intervention is not None


class Step(NamedTuple):
    episode: Episode  # this step included
    observation: Observation
    action: np.ndarray  # as executed: the operator's during an intervention
    reward: float
    next_observation: Observation | None  # None after a physics blow-up: the step must not be learnt from
    terminated: bool
    truncated: bool
    intervened: bool
    env_steps: int

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


def rollout(env: Env, acting: Acting, seeds: Iterable[int], stop_on_success: bool = False) -> Iterator[Step]:
    """Play one episode per seed, as many at a time as `env` has slots.

    Nothing runs ahead: while the caller holds a step, its slot still shows that step's result.
    """
    waiting = enumerate(seeds)
    running: dict[int, tuple[Episode, Observation]] = {}
    while True:
        free = [slot for slot in range(env.count) if slot not in running]
        if starts := list(zip(free, waiting, strict=False)):
            observations = env.begin(free[: len(starts)], [seed for _, (_, seed) in starts])
            for (slot, (number, _)), observation in zip(starts, observations, strict=True):
                acting.reset(slot)
                running[slot] = Episode(number, slot), observation
        if not running:
            return
        slots = list(running)
        actions = acting.act(slots, [observation for _, observation in running.values()])
        for slot, action, decision in zip(slots, actions, env.advance(slots, actions), strict=True):
            episode, observation = running.pop(slot)
            after, outcome, env_steps = decision
            if after is not None:
                episode.count(outcome)
            if outcome.intervention is not None:
                action = outcome.intervention
                acting.replan(slot)
            terminated, intervened = outcome.terminated, outcome.intervention is not None
            truncated = outcome.truncated or (stop_on_success and bool(outcome.success) and not terminated)
            if after is not None and not (terminated or truncated):
                running[slot] = episode, after
            yield Step(
                episode,
                observation,
                action,
                outcome.reward,
                after,
                terminated,
                truncated,
                intervened,
                env_steps,
            )
