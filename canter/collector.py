"""Experience from an environment in this process."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import numpy as np

from canter.agents.controller import Controller, Observation
from canter.envs.env import Env
from canter.envs.rollout import Step, rollout
from canter.experience import Experience, Source
from canter.utils.devices import randomness_kept
from canter.videos import Camera

log = logging.getLogger(__name__)


def episode_seed(*identity: int) -> int:
    """A training episode's seed. It has bit 31 set, so it is never an evaluation seed."""
    return int(np.random.SeedSequence(identity).generate_state(1)[0]) | 2**31


class Collector(Source, Controller):
    """Takes one step whenever the loop is idle.

    Simulators cannot be saved in general. So a checkpoint keeps the actions of the unfinished episode, and
    resuming plays them again from that episode's seed.
    """

    def __init__(self, experience: Experience, env: Env, camera: Camera) -> None:
        Source.__init__(self, experience)
        agent, fast = experience.agent, not env.cfg.real  # compiling would stall a robot within an episode
        Controller.__init__(
            self, agent, True, fast and agent.cfg.compile is True, fast and agent.cfg.captures
        )
        self.env, self.camera = env, camera
        self._taken: list[np.ndarray] = []
        self._to_repeat: deque[np.ndarray] = deque()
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
        if self._to_repeat:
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
            self.camera.start("train", progress.update, self.env)
        # If the simulator fails, a resumed run must draw the action's noise again.
        with randomness_kept(self.device, unless_successful=True):
            step = next(self._steps)
        self.experience.add(step)
        self.camera.follow("train", step)

    def state(self) -> Any:
        return np.array(self._taken).tolist()

    def restore(self, state: Any) -> None:
        self._steps = self._rollout()
        if not state:
            return
        if self.env.cfg.real or not self._repeat(np.array(state, np.float32)):
            log.warning("The unfinished episode cannot be rebuilt in this environment, so a new one begins.")
            self.experience.cut()
            self._taken = []
            self._to_repeat.clear()
            self._steps = self._rollout()

    def _repeat(self, actions: np.ndarray) -> bool:
        """Play `actions`, and say whether they led to the observation that the replay buffer ends with."""
        self._to_repeat.extend(actions)
        for step in islice(self._steps, len(actions)):
            if step.done:
                return False
        replay, seen = self.experience.online, step.next_observation or {}
        newest = replay.rows(replay.written - 1, replay.written)
        return all(np.array_equal(newest[key][0], seen[key]) for key in replay.spec.observations)
