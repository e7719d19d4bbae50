"""Steps in the rollout's layout: made by hand, or by playing an environment."""

import numpy as np
import torch
from tensordict import TensorDict

from canter.envs.rollout import Rollout


def step(obs, action, reward, next_obs, is_init=False, stream=0, terminated=False, truncated=False, **info):
    def row(values):
        arrays = {key: np.array(value)[None] for key, value in values.items()}
        return {key: np.float32(value) if value.dtype == float else value for key, value in arrays.items()}

    after = {"terminated": [terminated], "truncated": [truncated], "done": [terminated or truncated]}
    after |= {
        "reward": [float(reward)],
        "success": -1,
        "env_steps": 1,
        "diverged": False,
        "intervened": False,
    }
    root = row({**obs, "action": np.float32(action), "stream": stream, "is_init": [is_init]})
    return TensorDict(root | {"next": row({**next_obs, **after, **info})}, [1])


class Constant:
    def __init__(self, env, value=0.3):
        self.action = torch.full((env.count, env.task_spec.action_dim), float(value))

    def act(self, observation, active):
        return self.action

    def reset(self, which):
        pass

    replan = reset


def rollout(env, seeds, acting=None, **options):
    return Rollout(env, acting or Constant(env), seeds.__getitem__, len(seeds), **options)


def played(env, seeds, acting=None, **options):
    """All steps, episode after episode."""
    playing = rollout(env, seeds, acting, **options)
    steps = [each.set("episode", playing.numbers[each["stream"].numpy()]) for each in playing]
    steps = torch.cat(steps)
    return steps[steps["episode"].argsort(stable=True)]


def begin(env, *seeds):
    """A rollout whose episodes have begun."""
    playing = rollout(env, seeds)
    playing.begin()
    return playing
