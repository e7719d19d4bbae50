"""Experience from an environment in this process."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import count, islice
from typing import Any

import numpy as np

from canter.agents.base import Agent
from canter.agents.common.controller import Controller, Observation
from canter.envs.env import Env
from canter.envs.rollout import Step, rollout
from canter.logs.videos import VideoRecorder
from canter.training.experience import Experience, ExperienceSource
from canter.utils.devices import randomness_kept

log = logging.getLogger(__name__)


def episode_seed(*identity: int) -> int:
    """A training episode's seed. It has bit 31 set, so it is never an evaluation seed."""
    return int(np.random.SeedSequence(identity).generate_state(1)[0]) | 2**31


def decides_early(agent: Agent) -> bool:
    """Whether an action comes before the updates that the last step earned, so a GPU learns during the step."""
    return agent.device.type == "cuda" and agent.cfg.update_every == "step"


class Collector(ExperienceSource, Controller):
    """Takes one step whenever the loop is idle.

    Simulators cannot be saved in general. So a checkpoint keeps the actions of the unfinished episode, and
    resuming plays them again from that episode's seed.
    """

    def __init__(self, experience: Experience, env: Env, videos: VideoRecorder) -> None:
        ExperienceSource.__init__(self, experience)
        agent, fast = experience.agent, not env.cfg.real  # compiling would stall a robot within an episode
        Controller.__init__(
            self, agent, True, fast and agent.cfg.compile is True, fast and agent.cfg.captures
        )
        self.env, self.videos = env, videos
        self._taken: list[np.ndarray] = []
        self._to_repeat: deque[np.ndarray] = deque()
        self._decides_early = decides_early(agent)
        self._decided: Callable[[], np.ndarray] | None = None
        self._filmed_after: list[int] | None = None
        self._steps = self._rollout()

    def _rollout(self) -> Iterator[Step]:
        episodes = count(self.experience.progress.episode)
        seeds = (episode_seed(self.experience.cfg.seed, number) for number in episodes)
        for step in rollout(self.env, self, seeds):
            self._taken.append(self._proposed)  # only now, because the simulator may fail
            if step.done:
                self._taken = []
            yield step

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> np.ndarray:
        if self._decided:
            action = self._decided()[0]
        elif self._to_repeat:
            self.remember(slots, observations)
            action = self._to_repeat.popleft()
        elif self.experience.acts_uniformly:
            self.remember(slots, observations)
            action = self.experience.agent.random_action().numpy()
        else:
            action = super().act(slots, observations)[0]
        self._proposed = action
        return action[None]

    def collect(self, idle: bool) -> None:
        if not idle:
            return
        progress = self.experience.progress
        if (
            self.experience.cfg.capture_train_video
            and not self._taken
            and self._filmed_after != progress.evaluated
        ):
            self._filmed_after = progress.evaluated
            self.videos.start("train", progress.update, self.env)
        # If the simulator fails, a resumed run must draw the action's noise again.
        with nullcontext() if self._decided else randomness_kept(self.device, unless_successful=True):
            step = next(self._steps)
        self.experience.add(step)
        self.videos.film("train", step)
        self._decided = None
        if self._decides_early and not (step.done or self.experience.acts_uniformly):
            self._decided = cache(self.decide([0], [step.next_observation or {}]))

    def state(self) -> Any:
        return {"taken": np.array(self._taken).tolist(), "next": self._decided and self._decided().tolist()}

    def restore(self, state: Any) -> None:
        """Older checkpoints hold the list of taken actions alone."""
        taken, decided = (state, None) if isinstance(state, list) else (state["taken"], state["next"])
        self._steps, self._decided = self._rollout(), None
        if not taken:
            return
        if self.env.cfg.real or not (seen := self._repeat(np.array(taken, np.float32))):
            log.warning("The unfinished episode cannot be rebuilt in this environment, so a new one begins.")
            self.experience.cut()
            self._taken = []
            self._to_repeat.clear()
            self._steps = self._rollout()
        elif decided:
            self.remember([0], [seen])
            self._decided = lambda: np.array(decided, np.float32)

    def _repeat(self, actions: np.ndarray) -> Observation | None:
        """The observation that `actions` lead to, if it is the one that the replay buffer ends with."""
        self._to_repeat.extend(actions)
        for step in islice(self._steps, len(actions)):
            if step.done:
                return None
        replay, seen = self.experience.online, step.next_observation or {}
        newest = replay.rows(replay.written - 1, replay.written)
        return (
            seen
            if all(np.array_equal(newest[key][0], seen[key]) for key in replay.spec.observations)
            else None
        )
