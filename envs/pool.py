"""An envpool pool as a batch."""

from typing import Any

import numpy as np

from canter.envs.gym import GymConfig, action_bounds
from canter.envs.native import NativeBatch, Observation, Transition
from canter.envs.rendering import CannotRender
from canter.envs.vector import success_of
from canter.utils.errors import CanterError, require, unknown


class Pool(NativeBatch):
    """A pool takes its seed when it is made, so each rollout makes a new one."""

    seeds, resets_by_mask = "first", True

    def __init__(self, cfg: GymConfig, count: int) -> None:
        self.envpool, self.pool = require("envpool", "envpool"), None
        if cfg.name not in (known := self.envpool.list_all_envs()):
            raise unknown("envpool id", cfg.name, known)
        limit = {"max_episode_steps": cfg.max_episode_steps} if cfg.max_episode_steps else {}
        self.settings = {**cfg.kwargs, **limit, "num_envs": count}
        try:
            spec = self.envpool.make_spec(cfg.name, **self.settings)
        except (TypeError, ValueError, AssertionError) as error:
            raise CanterError(f"Cannot make env.name={cfg.name} with env.kwargs: {error}") from error
        self.space = spec.gymnasium_action_space
        example = _rows(spec.gymnasium_observation_space.sample(), count)
        super().__init__(cfg, count, example, action_bounds(self.space, cfg), spec.config.max_episode_steps)

    def _reset_all(self, seeds: np.ndarray, anew: bool) -> Observation:
        if anew or self.pool is None:
            self.close()
            # Its seeds are int32, and one is added for each environment. A training seed has bit 31 set.
            seed = int(seeds[0]) % 2**29 + 2**30 * (int(seeds[0]) >= 2**31)
            self.pool = self.envpool.make_gymnasium(self.cfg.name, **self.settings, seed=seed)
        return self._reset_some(np.ones(self.count, bool), seeds)

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray) -> Observation:
        assert self.pool is not None
        raw, info = self.pool.reset(np.flatnonzero(mask).astype(np.int32))
        places = np.zeros(self.count, np.int64)
        places[info["env_id"]] = np.arange(len(info["env_id"]))
        return self.read(
            {key: value[places] for key, value in raw.items()} if isinstance(raw, dict) else raw[places]
        )

    def _step(self, action: Any) -> Transition:
        assert self.pool is not None
        action = action.reshape(self.count, *self.space.shape).astype(self.space.dtype)
        raw, reward, terminated, truncated, info = self.pool.step(
            action.clip(self.space.low, self.space.high)
        )
        return Transition(self.read(raw), reward, terminated, truncated, success_of(info))

    def render(self, index: int) -> np.ndarray:
        raise CannotRender(
            "envpool ends the whole process where it cannot draw, so canter does not ask it to."
        )

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()


def _rows(sample: Any, count: int) -> Any:
    if isinstance(sample, dict):
        return {key: _rows(value, count) for key, value in sample.items()}
    return np.zeros((count, *np.shape(sample)), np.asarray(sample).dtype)
