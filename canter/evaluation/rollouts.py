"""Scoring a policy on fixed seeds."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch

from canter.agents.base import Agent
from canter.agents.common.controller import Controller
from canter.cfgs.resolve import changed_env
from canter.cfgs.train import TrainConfig
from canter.envs.base import EnvConfig
from canter.envs.env import Env
from canter.envs.rollout import Episode, Step, rollout
from canter.logs.videos import VideoRecorder
from canter.training.matching import check_match
from canter.utils.devices import generators, randomness_kept


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Draws inside are the same every time, and leave those of training as they were."""
    with randomness_kept(device):
        for generator in generators(device).values():
            generator.manual_seed(seed)
        yield


def play(
    agent: Agent,
    env: Env,
    seeds: range,
    stop_on_success: bool,
    watchers: Sequence[Callable[[Step], None]] = (),
) -> list[Episode]:
    """One episode per seed, without exploration."""
    episodes = []
    with own_randomness(seeds.start, agent.device):
        for step in rollout(env, Controller(agent), seeds, stop_on_success):
            for watch in watchers:
                watch(step)
            if step.done:
                episodes.append(step.episode)
    return sorted(episodes, key=lambda episode: episode.number)


def scores(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """Each measure's value in every episode."""
    measures = {
        "episodic_return": [episode.episodic_return for episode in episodes],
        "max_reward": [episode.max_reward if episode.steps else 0.0 for episode in episodes],
        "episode_length": [episode.steps for episode in episodes],
    }
    if any(episode.success is not None for episode in episodes):
        measures["episodic_success"] = [bool(episode.success) for episode in episodes]
    return {name: np.array(values, float) for name, values in measures.items()}


def interval(name: str, values: np.ndarray) -> list[float]:
    """A 95% interval of the mean: Wilson's for success, a bootstrap for the rest."""
    count, mean, z = len(values), values.mean(), 1.96
    if name == "episodic_success":
        spread = z * math.sqrt(mean * (1 - mean) / count + (z / count / 2) ** 2)
        return [float((mean + z**2 / count / 2 + sign * spread) / (1 + z**2 / count)) for sign in (-1, 1)]
    rng = np.random.default_rng(0)
    return np.quantile([rng.choice(values, count).mean() for _ in range(2000)], [0.025, 0.975]).tolist()


def open_env(cfg: TrainConfig, env: EnvConfig, agent: Agent, episodes: int) -> Env:
    """An environment in which to evaluate `agent`."""
    pixels = any(feature.is_image for feature in agent.spec.observations.values())
    return Env(env, 1 if env.real else min(episodes, cfg.eval_batch_size), pixels, cfg.eval_workers)


class Evaluator:
    """The evaluations during a run. Their environments open on first use, so that training starts sooner."""

    def __init__(self, cfg: TrainConfig, agent: Agent, videos: VideoRecorder, robot: Env | None) -> None:
        self.cfg, self.agent, self.videos = cfg, agent, videos
        self.configs = {f"eval_{name}": changed_env(cfg, changes) for name, changes in cfg.eval_envs.items()}
        self.configs = {"eval": cfg.env, **self.configs}
        if cfg.env.simulator == "none" or not cfg.num_eval_episodes or (cfg.env.real and robot is None):
            self.configs = {}
        for name, env_cfg in self.configs.items():
            if name != "eval" and not env_cfg.real:  # `Parts` has checked the main one
                with closing(open_env(cfg, env_cfg, agent, 1)) as env:
                    check_match(agent.spec, env.task_spec, f"eval_envs.{name.removeprefix('eval_')}")
        self._robot = robot
        self._envs: dict[str, Env] = {}

    def __call__(self, update: int) -> dict[str, float]:
        cfg, row = self.cfg, dict[str, float]()
        for name, env_cfg in self.configs.items():
            if name not in self._envs:
                self._envs[name] = self._robot or open_env(cfg, env_cfg, self.agent, cfg.num_eval_episodes)
            env, start = self._envs[name], time.perf_counter()
            if cfg.capture_eval_video:
                self.videos.start(name, update, env)
            seeds = range(cfg.eval_seed, cfg.eval_seed + cfg.num_eval_episodes)
            watchers = [lambda step, name=name: self.videos.film(name, step)]
            episodes = play(self.agent, env, seeds, cfg.eval_stop_on_success, watchers)
            row |= {f"{name}/{measure}": float(values.mean()) for measure, values in scores(episodes).items()}
            row[f"time/{name}_s"] = time.perf_counter() - start
        return row

    def close(self) -> None:
        for env in self._envs.values():
            if env is not self._robot:
                env.close()
