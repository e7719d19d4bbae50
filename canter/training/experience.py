"""Where collected steps go, whichever source they come from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from canter.agents.base import Agent
from canter.buffers.replay import Replay
from canter.buffers.replays import Replays
from canter.cfgs.resolve import collects
from canter.cfgs.train import TrainConfig
from canter.envs.rollout import EpisodeStats

MOST_ROWS = 32  # for the episodes that end in one step; more than this share rows, which hold their means


@dataclass
class Progress:
    """The counters from which the loop decides what to do next. A checkpoint holds all of them."""

    env_step: int = 0
    episode: int = 0  # finished ones
    update: int = 0
    elapsed_time: float = 0.0
    learning_decisions: int = 0  # stored after the warm-up
    earning_decisions: int = 0  # those of them whose updates have come due
    physics_errors: int = 0
    evaluate_at: int | None = None  # the update at which an evaluation is due
    evaluated: list[int] = field(default_factory=list)  # update and env_step of the newest evaluation


class Budget(NamedTuple):
    done: int
    total: int
    unit: str


class Experience:
    """Stores steps, counts them and logs their episodes."""

    def __init__(
        self, cfg: TrainConfig, agent: Agent, progress: Progress, online: Replay, episode_steps: int | None
    ) -> None:
        """`episode_steps` is the environment's time limit."""
        self.cfg, self.agent, self.progress, self.online = cfg, agent, progress, online
        self.interventions = Replay(agent.spec, cfg.buffer_size, device=str(online.device))
        self.log: Callable[[dict[str, float]], None] = lambda row: None
        self.buffers = Replays(online, self.interventions)
        # Side by side, episodes end late and all at once. Their steps say how many one environment would have played.
        self._episode_steps = episode_steps if (cfg.num_envs or 1) > 1 else None

    @property
    def replays(self) -> dict[str, Replay]:
        return {"online": self.online, "interventions": self.interventions}

    @property
    def episodes(self) -> int:
        """The count for schedules that go by episodes, which keeps their pace for any number of environments."""
        progress = self.progress
        return max(progress.episode, progress.env_step // self._episode_steps if self._episode_steps else 0)

    @property
    def warmup_steps(self) -> float:
        """The step at which the warm-up ends, as far as is known now."""
        cfg = self.cfg
        if cfg.random_steps is not None:
            return cfg.random_steps
        if self.progress.episode >= cfg.random_episodes:
            return 0
        return cfg.random_episodes * self._episode_steps if self._episode_steps else math.inf

    @property
    def acts_uniformly(self) -> bool:
        """A policy that has already learnt something explores better than chance, so it plays the warm-up."""
        pretrained = self.cfg.offline_steps or self.cfg.checkpoint
        return self.agent.uniform_warmup and self.progress.env_step < self.warmup_steps and not pretrained

    @property
    def budget(self) -> Budget:
        if self.cfg.num_steps is None:
            return Budget(self.progress.episode, self.cfg.num_episodes, "episodes")
        return Budget(self.progress.env_step, self.cfg.num_steps, "steps")

    @property
    def completion(self) -> Budget:
        """Of the current phase."""
        if self.progress.update < self.cfg.offline_steps or not collects(self.cfg):
            return Budget(self.progress.update, self.cfg.offline_steps, "updates")
        return self.budget

    @property
    def complete(self) -> bool:
        done, total, _ = self.budget
        return done >= total or not collects(self.cfg)

    @property
    def earned_updates(self) -> int:
        """How many updates the run should have made by now."""
        decisions = self.progress.earning_decisions
        return self.cfg.offline_steps + (int(decisions * self.cfg.agent.utd_ratio + 1e-6) if decisions else 0)

    def add(self, steps: TensorDict, ended: Sequence[EpisodeStats]) -> None:
        """`steps` are laid out as in `envs.rollout`, and `ended` are the episodes that they end."""
        progress, after, episodes = self.progress, steps["next"], self.episodes
        env_steps, diverged = after["env_steps"].numpy(), after["diverged"].numpy()
        reached = progress.env_step + env_steps.cumsum()
        warmup = reached - env_steps < self.warmup_steps
        steps.set("warmup", torch.from_numpy(warmup[:, None]))
        self.buffers.add(steps)
        progress.env_step, progress.episode = int(reached[-1]), progress.episode + len(ended)
        progress.physics_errors += int(np.count_nonzero(diverged))
        progress.learning_decisions += len(warmup) - int(np.count_nonzero(warmup | diverged))
        passed = self.episodes - episodes
        self.agent.observe_batch(steps, 0 if warmup[-1] else passed)
        if passed or self.cfg.agent.update_every == "step" or self.complete:
            progress.earning_decisions = progress.learning_decisions
        for first in range(min(len(ended), MOST_ROWS)):
            self._log_episodes(ended[first::MOST_ROWS])

    def _log_episodes(self, episodes: Sequence[EpisodeStats]) -> None:
        steps = sum(episode.steps for episode in episodes)
        row = {
            "rollout/episodic_return": fmean(episode.episodic_return for episode in episodes),
            "rollout/episode_length": steps if len(episodes) == 1 else steps / len(episodes),
        }
        if len(episodes) > 1:
            row["rollout/episodes"] = len(episodes)
        if any(episode.success is not None for episode in episodes):
            row["rollout/episodic_success"] = fmean(bool(episode.success) for episode in episodes)
        if self.interventions.written:
            row["rollout/intervention_rate"] = sum(episode.interventions for episode in episodes) / max(
                steps, 1
            )
        if self.progress.physics_errors:
            row["rollout/physics_errors"] = self.progress.physics_errors
        self.log(row)


class ExperienceSource:
    """Where new experience comes from. This base is nowhere, as in an offline run."""

    is_busy = False  # whether a real robot is within an episode, and so cannot be evaluated

    def __init__(self, experience: Experience) -> None:
        self.experience = experience

    def start(self) -> None:
        """The run folder is ready, and any checkpoint is loaded."""

    def collect(self, idle: bool) -> None:
        """Pass new steps to `experience`. Unless the loop is `idle`, take only what is there without waiting."""

    def allowed_updates(self) -> int:
        """The update count up to which the loop may go before it calls `collect` again."""
        return self.experience.earned_updates

    def metrics(self) -> dict[str, float]:
        """Added to each row of training metrics."""
        return {}

    def state(self) -> Any:
        """For the checkpoint: whatever `runs.packing` takes."""

    def restore(self, state: Any) -> None:
        """Called with the checkpoint's `state()`, after the agent and the buffers are loaded."""

    def saved(self) -> None:
        """A checkpoint with the newest `state()` is on disk."""

    def close(self) -> None:
        pass
