"""Where collected steps go, whichever source they come from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from canter.agents.base import Agent
from canter.buffers.replay import Replay
from canter.cfgs.resolve import collects
from canter.cfgs.train import TrainConfig
from canter.envs.rollout import Step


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
    """Stores steps, counts them and logs their episodes. Steps come in order, one episode at a time."""

    def __init__(self, cfg: TrainConfig, agent: Agent, progress: Progress, expected_rows: int) -> None:
        self.cfg, self.agent, self.progress = cfg, agent, progress
        self.online = Replay(agent.spec, cfg.buffer_size, expected_rows)
        self.interventions = Replay(agent.spec, cfg.buffer_size)
        self.log: Callable[[dict[str, float]], None] = lambda row: None
        self.in_episode = self._in_intervention = False

    @property
    def replays(self) -> dict[str, Replay]:
        return {"online": self.online, "interventions": self.interventions}

    @property
    def warming_up(self) -> bool:
        if self.cfg.random_steps is None:
            return self.progress.episode < self.cfg.random_episodes
        return self.progress.env_step < self.cfg.random_steps

    @property
    def acts_uniformly(self) -> bool:
        """A policy that has already learnt something explores better than chance, so it plays the warm-up."""
        pretrained = self.cfg.offline_steps or self.cfg.checkpoint
        return self.agent.uniform_warmup and self.warming_up and not pretrained

    @property
    def budget(self) -> Budget:
        if self.cfg.num_steps is None:
            return Budget(self.progress.episode, self.cfg.num_episodes, "episodes")
        return Budget(self.progress.env_step, self.cfg.num_steps, "steps")

    @property
    def complete(self) -> bool:
        done, total, _ = self.budget
        return done >= total or not collects(self.cfg)

    @property
    def earned_updates(self) -> int:
        """How many updates the run should have made by now."""
        decisions = self.progress.earning_decisions
        return self.cfg.offline_steps + (int(decisions * self.cfg.agent.utd_ratio + 1e-6) if decisions else 0)

    def add(self, step: Step) -> None:
        progress, warmup = self.progress, self.warming_up
        progress.env_step += step.env_steps
        if step.next_observation is None:
            progress.physics_errors += 1
        else:
            transition = (step.action, step.reward, step.next_observation, step.terminated, step.intervened)
            if not self.in_episode:
                self.online.begin(step.observation)
            self.online.add(*transition)
            if step.intervened:
                if not self._in_intervention:
                    self.interventions.begin(step.observation)
                self.interventions.add(*transition)
            progress.learning_decisions += not warmup
        self.agent.observe(step.reward, step.done, warmup)
        self.in_episode, self._in_intervention = not step.done, step.intervened and not step.done
        progress.episode += step.done
        if step.done or self.cfg.agent.update_every == "step" or self.complete:
            progress.earning_decisions = progress.learning_decisions
        if step.done:
            self._log_episode(step)

    def cut(self) -> None:
        """The open episode will get no more steps. What it has is kept, as if a time limit had ended it."""
        self.in_episode = self._in_intervention = False

    def _log_episode(self, step: Step) -> None:
        episode = step.episode
        row = {"rollout/episodic_return": episode.episodic_return, "rollout/episode_length": episode.steps}
        if episode.success is not None:
            row["rollout/episodic_success"] = float(episode.success)
        if self.interventions.written:
            row["rollout/intervention_rate"] = episode.interventions / max(episode.steps, 1)
        if self.progress.physics_errors:
            row["rollout/physics_errors"] = self.progress.physics_errors
        self.log(row)

    def state(self) -> list[bool]:
        return [self.in_episode, self._in_intervention]

    def restore(self, state: list[bool]) -> None:
        self.in_episode, self._in_intervention = state


class ExperienceSource:
    """Where new experience comes from. This base is nowhere, as in an offline run."""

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
        """JSON for the checkpoint."""

    def restore(self, state: Any) -> None:
        """Called with the checkpoint's `state()`, after the agent and the buffers are loaded."""

    def saved(self) -> None:
        """A checkpoint with the newest `state()` is on disk."""

    def close(self) -> None:
        pass
