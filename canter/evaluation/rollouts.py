"""Scoring a policy on fixed seeds."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tensordict import TensorDict

from canter.agents.base import Policy
from canter.cfgs.train import TrainConfig
from canter.envs.base import EnvConfig
from canter.envs.env import Env
from canter.envs.operators import operate
from canter.envs.rollout import EpisodeStats, Rollout
from canter.training.acting import controller_for
from canter.utils.devices import device_of, own_randomness
from canter.utils.matching import check_match
from canter.utils.spec import Spec

Watcher = Callable[[TensorDict], None]


def open_env(cfg: TrainConfig, env_cfg: EnvConfig, spec: Spec, episodes: int, name: str | None = None) -> Env:
    """An environment in which to evaluate a policy that sees `spec`. A real robot keeps its rate and its operator."""
    pixels = any(feature.is_image for feature in spec.observations.values())
    count, workers = (1, 0) if env_cfg.real else (min(episodes, cfg.eval_batch_size), cfg.eval_workers)
    env = Env(env_cfg, count, pixels, workers)
    try:
        env.align(spec, "the policy")
        check_match(spec, env.task_spec, name or env_cfg.label, "The policy")
        if env_cfg.real:
            operate(env, cfg.operator, cfg.learner.actor_hz or spec.fps)
    except BaseException:
        env.close()
        raise
    return env


def play(
    policy: Policy,
    env: Env,
    seeds: range,
    stop_on_success: bool,
    updates: int,
    watchers: Sequence[Watcher] = (),
) -> list[EpisodeStats]:
    """One episode per seed, without exploration. `updates` is how many the policy has had."""
    controller, episodes = controller_for(env, policy, explore=False), []
    controller.updates = updates
    with own_randomness(seeds.start, device_of(policy)):
        for steps in (rollout := Rollout(env, controller, seeds.__getitem__, len(seeds), stop_on_success)):
            for watch in watchers:
                watch(steps)
            episodes += rollout.ended
    return sorted(episodes, key=lambda episode: episode.number)


def scores(episodes: Sequence[EpisodeStats]) -> dict[str, np.ndarray]:
    """Each measure's value in every episode."""
    measures = {
        "episodic_return": [episode.episodic_return for episode in episodes],
        "max_reward": [episode.max_reward if episode.steps else 0.0 for episode in episodes],
        "episode_length": [episode.steps for episode in episodes],
    }
    if any(episode.success is not None for episode in episodes):
        measures["episodic_success"] = [bool(episode.success) for episode in episodes]
    if any(episode.interventions for episode in episodes):
        measures["intervention_rate"] = [
            episode.interventions / max(episode.steps, 1) for episode in episodes
        ]
    return {name: np.array(values, float) for name, values in measures.items()}


def interval(name: str, values: np.ndarray) -> list[float]:
    """A 95% interval of the mean: Wilson's for success, a bootstrap for the rest."""
    count, mean, z = len(values), values.mean(), 1.96
    if name == "episodic_success":
        spread = z * math.sqrt(mean * (1 - mean) / count + (z / count / 2) ** 2)
        return [float((mean + z**2 / count / 2 + sign * spread) / (1 + z**2 / count)) for sign in (-1, 1)]
    rng = np.random.default_rng(0)
    return np.quantile([rng.choice(values, count).mean() for _ in range(2000)], [0.025, 0.975]).tolist()
