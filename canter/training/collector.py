"""Experience from environments in this process, or in its workers."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from canter.agents.base import Agent
from canter.agents.common.graphs import Graphs
from canter.envs.env import Env
from canter.envs.rollout import Rollout
from canter.logs.videos import VideoRecorder
from canter.training.acting import controller_for, episode_seed
from canter.training.experience import Experience, ExperienceSource
from canter.utils.devices import fetch, randomness_kept, using_threads

log = logging.getLogger(__name__)

SMALL_CALL = 1e8  # a policy's weights times the environments


def decides_early(agent: Agent) -> bool:
    """Whether an action comes before the updates that the last step earned, so a GPU learns during the step."""
    return agent.device.type == "cuda" and agent.cfg.update_every == "step"


class Collector(ExperienceSource):
    """Takes one step in every environment whenever the loop is idle.

    Simulators cannot be saved in general. So a checkpoint keeps the actions of the unfinished episodes, and
    resuming plays them again from those episodes' seeds.
    """

    def __init__(self, experience: Experience, env: Env, videos: VideoRecorder) -> None:
        super().__init__(experience)
        self.env, self.videos, self.agent, self.progress = env, videos, experience.agent, experience.progress
        policy, settings = self.agent.policy, self.agent.cfg
        graphs = Graphs(policy, settings.compile is True, settings.captures)
        self.controller = controller_for(env, policy, explore=True, graphs=graphs)
        self.rollout = Rollout(env, self.controller, partial(episode_seed, experience.cfg.seed))
        self._actions: deque[torch.Tensor] = deque()  # as proposed, since the oldest unfinished episode began
        self._decides_early = decides_early(self.agent) and env.batch.device == "cpu"
        self._decided: Callable[[], np.ndarray] | None = None
        # Threads that had helped with so small a call would go on spinning on the simulators' cores.
        is_small = env.count * sum(weight.numel() for weight in policy.parameters()) < SMALL_CALL
        is_alone = is_small and env.count > 1 and env.cfg.is_costly and not settings.asks_for_pixels
        self._threads: Callable[[], Any] = partial(using_threads, 1) if is_alone else nullcontext
        self._filmed_after: list[int] | None = None

    @property
    def is_busy(self) -> bool:  # type: ignore[override]
        return self.env.cfg.real and bool(self.rollout.running.any())

    def start(self) -> None:
        self.rollout.started = max(
            self.rollout.started, self.progress.episode
        )  # actors may have played those

    def collect(self, idle: bool) -> None:
        if not idle:
            return
        rollout, plans = self.rollout, self.controller.state()
        self._film_if_due()
        try:  # if the simulator fails, a resumed run must decide this step again, with the same noise
            with randomness_kept(self.agent.device, unless_successful=True):
                rollout.begin()
                action = torch.from_numpy(self._decided()) if self._decided else self._decide()
                steps = rollout.step(action)
        except BaseException:
            self.controller.restore(plans)
            raise
        self._keep(action)
        self.experience.add(steps, rollout.ended)
        self.videos.film("train", steps)
        self._decided = None
        if self._decides_early and rollout.running.all() and not self.experience.acts_uniformly:
            self._decided = cache(fetch(self._decide()))

    def _decide(self) -> torch.Tensor:
        controller, rollout = self.controller, self.rollout
        controller.updates = self.progress.update
        if not self.experience.acts_uniformly:
            with self._threads():
                return controller.act(rollout.observation, rollout.running)
        controller.remember(rollout.observation)
        return controller.tame(self.agent.random_actions(self.env.count))

    def _film_if_due(self) -> None:
        is_due = self.experience.cfg.capture_train_video and self._filmed_after != self.progress.evaluated
        if is_due and not self.rollout.running[0]:
            self._filmed_after = self.progress.evaluated
            self.videos.start("train", self.progress.update, self.env)

    def _keep(self, action: torch.Tensor) -> None:
        self._actions.append(action.cpu() if self.env.batch.device == "cpu" else action)
        if self.rollout.ended:
            lengths = self._lengths()
            for _ in range(len(self._actions) - (max(lengths.max(), 0) if self._can_repeat(lengths) else 0)):
                self._actions.popleft()

    def _lengths(self) -> np.ndarray:
        """Of the unfinished episodes, and -1 where there is none."""
        return np.where(self.rollout.running, self.rollout.lengths, -1)

    def _can_repeat(self, lengths: np.ndarray) -> bool:
        seeds = self.env.batch.seeds
        together = seeds == "batch" and (lengths == lengths[0]).all()
        return not self.env.cfg.real and (seeds == "episode" or bool(together))

    def state(self) -> Any:
        self.controller.check()
        lengths = self._lengths()
        actions = [action.cpu() for action in self._actions if self._can_repeat(lengths)]
        return {
            "started": self.rollout.started,
            "numbers": self.rollout.numbers,
            "lengths": lengths,
            "actions": torch.stack(actions) if actions else [],
            "next": self._decided and self._decided(),
            "controller": self.controller.state(),
        }

    def restore(self, state: Any) -> None:
        if isinstance(state, list) or "taken" in state:
            state = self._from_format_1(state)
        rollout, lengths = self.rollout, state["lengths"]
        rollout.started, lost = state["started"], lengths >= 0
        if lost.any() and self._can_repeat(lengths) and len(state["actions"]) >= lengths.max():
            lost &= ~self._repeat(lengths, state["numbers"], state["actions"])
            self.controller.restore(state["controller"])
        if lost.any():
            log.warning(
                f"{lost.sum()} unfinished episode(s) cannot be rebuilt in this environment. Their steps are kept, "
                "as if a time limit had ended them, and new episodes begin."
            )
            rollout.running &= ~lost
        elif self.env.batch.seeds == "first":
            log.warning(
                "This environment cannot be put back as it was, so other episodes follow than without the stop."
            )
        elif state["next"] is not None:
            self.controller.remember(rollout.observation)
            self._decided = lambda: state["next"]

    def _repeat(self, lengths: np.ndarray, numbers: np.ndarray, actions: Any) -> np.ndarray:
        """Play the unfinished episodes again, so that all end now. Returns which reached the stored observation."""
        rollout = self.rollout
        for left in reversed(range(lengths.max() + 1)):
            if len(which := np.flatnonzero(lengths == left)):
                rollout.restart(which, numbers[which])
            if left:
                self._actions.append(actions[-left])
                if rollout.running.any():
                    self.controller.remember(rollout.observation)
                    rollout.step(actions[-left])
        stored, same = self.experience.online.newest_observation(self.env.count)
        for key, value in stored.items():
            same &= (value.cpu() == rollout.observation[key].cpu()).reshape(len(same), -1).all(1).numpy()
        return rollout.running & (rollout.lengths == lengths) & (same | (lengths == 0))

    def _from_format_1(self, state: Any) -> dict[str, Any]:
        """One environment. The oldest checkpoints hold the list of its actions alone."""
        taken, decided = (state, None) if isinstance(state, list) else (state["taken"], state["next"])
        return {
            "started": self.progress.episode + bool(taken),
            "numbers": np.array([self.progress.episode]),
            "lengths": np.array([len(taken) or -1]),
            "actions": torch.tensor(taken)[:, None] if taken else [],
            "next": decided and np.array(decided, np.float32),
            "controller": self.controller.state(),
        }
