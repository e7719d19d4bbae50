"""The one rollout, behind collecting, evaluating, recording and remote acting.

Steps are a TensorDict of size [steps] in TorchRL's layout, and stay one on their way to the replay buffer:

  <observation keys>, action      what was seen, and what was executed
  stream                          the environment or actor that made the step
  is_init                         whether it is its episode's first, as [steps, 1]
  next/<observation keys>         the true next observation, also where the episode ended
  next/reward, terminated, truncated, done      each [steps, 1]
  next/success, env_steps, diverged, intervened     each [steps]; see `envs.env.INFO`

Either every step has a stream of its own, or all are consecutive steps of one episode.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict

from canter.envs.batch import UNDEFINED
from canter.envs.env import Env


class Acting(Protocol):
    """Chooses the actions of a batch of environments, and keeps each one's own state."""

    def act(self, observation: TensorDict, active: np.ndarray) -> torch.Tensor: ...

    def reset(self, which: Any) -> None:
        """A new episode starts in these environments."""

    def replan(self, which: Any) -> None:
        """Someone else acted in these environments, so queued actions are void."""


@dataclass
class EpisodeStats:
    number: int  # episodes are numbered in the order in which they start
    steps: int = 0
    episodic_return: float = 0.0
    max_reward: float = -np.inf
    success: bool | None = None  # at any step so far
    interventions: int = 0


class Rollout:
    """Episode n starts from `seed_of(n)`, in whichever environment is free, until `episodes` have started.

    Nothing runs ahead: an environment whose episode has ended is reset only by the next `begin`.
    """

    def __init__(
        self,
        env: Env,
        acting: Acting,
        seed_of: Callable[[int], int],
        episodes: int | None = None,
        stop_on_success: bool = False,
    ) -> None:
        self.env, self.acting, self.seed_of = env, acting, seed_of
        self.episodes, self.stop_on_success = episodes, stop_on_success
        self.started = 0
        self.running = np.zeros(env.count, bool)
        self.ended: list[EpisodeStats] = []  # in the newest step
        self.observation = TensorDict({}, [env.count])
        self.numbers, self.lengths = np.zeros((2, env.count), np.int64)
        self._returns, self._max_rewards = np.zeros((2, env.count))
        self._successes, self._interventions = np.zeros((2, env.count), np.int64)
        self._streams, self._anew = torch.arange(env.count), True

    def __iter__(self) -> Iterator[TensorDict]:
        while self.begin():
            yield self.step(self.acting.act(self.observation, self.running))

    def begin(self) -> bool:
        """Start episodes in the free environments. Returns whether any is running."""
        if self.running.all():
            return True
        free = np.flatnonzero(~self.running)[
            : None if self.episodes is None else self.episodes - self.started
        ]
        if len(free):
            # Those that have to wait for their own reset take their numbers later.
            began = self.restart(free, self.started + np.arange(len(free)))
            self.numbers[began] = self.started + np.arange(len(began))
            self.started += len(began)
        return bool(self.running.any())

    def restart(self, which: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Start these episodes in these environments. Returns the environments in which they did start."""
        mask, seeds = np.zeros(self.env.count, bool), np.zeros(self.env.count, np.int64)
        mask[which], seeds[which] = True, [self.seed_of(number) for number in numbers.tolist()]
        first = self.env.reset(mask=mask, seeds=seeds, running=self.running, anew=self._anew)
        self.observation, self._anew = first.select(*self.env.observed_keys), False
        began = np.flatnonzero(first["started"].numpy())
        self.numbers[which], self.running[began] = numbers, True
        self.lengths[began] = self._returns[began] = self._interventions[began] = 0
        self._max_rewards[began], self._successes[began] = -np.inf, UNDEFINED
        self.acting.reset(began)
        return began

    def step(self, action: torch.Tensor) -> TensorDict:
        """The steps of the running environments."""
        active, steps = self.running.copy(), self.observation.copy().set("action", action)
        everyone = active.all()
        if not everyone:
            steps.set("_step", torch.from_numpy(active))
        after = self.env.step(steps)["next"]
        self.observation = after.select(*self.env.observed_keys)
        steps.set("stream", self._streams).set("is_init", torch.from_numpy(self.lengths[:, None] == 0))

        reward, success = after["reward"].numpy()[:, 0], after["success"].numpy()
        counted, intervened = active & ~after["diverged"].numpy(), active & after["intervened"].numpy()
        self.lengths += counted
        np.add(self._returns, reward, out=self._returns, where=counted)
        np.maximum(self._max_rewards, reward, out=self._max_rewards, where=counted)
        np.maximum(self._successes, success, out=self._successes, where=counted)
        if intervened.any():
            self._interventions += intervened
            self.acting.replan(intervened)
        if self.stop_on_success:
            after["done"] = after["done"] | (after["success"][:, None] > 0)
            after["truncated"] = after["done"] & ~after["terminated"]
        done = active & after["done"].numpy()[:, 0]
        self.running &= ~done
        self.ended = [self.stats(index) for index in done.nonzero()[0].tolist()]
        return steps if everyone else steps[torch.from_numpy(active.nonzero()[0])]

    def stats(self, index: int) -> EpisodeStats:
        """The totals so far of one environment's newest episode."""
        success = self._successes[index]
        return EpisodeStats(
            int(self.numbers[index]),
            int(self.lengths[index]),
            float(self._returns[index]),
            float(self._max_rewards[index]),
            None if success == UNDEFINED else bool(success),
            int(self._interventions[index]),
        )
