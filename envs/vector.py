"""A Gymnasium `VectorEnv`, in any of its auto-reset modes."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from canter.envs.batch import UNDEFINED
from canter.envs.gym import GymConfig, action_bounds, cannot_keep, check_wrappers, time_limits, wrappers_of
from canter.envs.native import NativeBatch, Observation, OwnRandomness, Transition, where
from canter.envs.rendering import CannotRender, require_opengl
from canter.utils.errors import CanterError

MODES = ("NextStep", "SameStep", "Disabled")


class Vector(NativeBatch):
    def __init__(self, env: Any, cfg: GymConfig) -> None:
        self.env, self.space, inner = env, env.single_action_space, env.unwrapped
        bounds = action_bounds(self.space, cfg)
        check_wrappers(wrappers_of(env), cfg)
        if (
            isinstance(inner, AsyncVectorEnv) and not cfg.keep_wrappers
        ):  # its environments are in other processes
            for name, mark in ("NormalizeObservation", "obs_rms"), ("NormalizeReward", "return_rms"):
                if any(inner.call("has_wrapper_attr", mark)) and any(inner.get_attr("update_running_mean")):
                    raise cannot_keep(name)
        declared = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = getattr(declared, "value", declared)
        # Without shared memory, Gymnasium's workers reset once more at the step after an ending, whatever is asked.
        self._insists = self.mode == "NextStep" and not getattr(inner, "shared_memory", True)
        self._takes_seeds = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self.resets_by_mask = self.mode == "Disabled" or (self._takes_seeds and not self._insists)
        self.resets_next_step = self.mode == "NextStep"
        self.seeds = "episode" if self._takes_seeds and self.resets_by_mask else "batch"
        with OwnRandomness()(0):
            example, _ = env.reset(seed=0)
        super().__init__(cfg, env.num_envs, example, bounds, _own_limit(env), env.metadata.get("render_fps"))
        first = example
        while isinstance(first, dict | tuple):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        self._takes_tensors = isinstance(first, torch.Tensor)

    def _reset_all(self, seeds: np.ndarray, anew: bool) -> Observation:
        idle = np.zeros((self.count, self.spec.action_dim), np.float32)
        while (
            self._insists and self._ended[0]
        ):  # so that one at least can start; the others follow a step later
            self._ended = np.logical_or(*self.env.step(self._shaped(idle))[2:4])
        if self._insists:
            self._fresh &= ~self._ended
        return self.read(self.env.reset(seed=seeds.tolist() if self._takes_seeds else int(seeds[0]))[0])

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray) -> Observation:
        seed = seeds.tolist() if self._takes_seeds else None
        return self.read(self.env.reset(seed=seed, options={"reset_mask": mask.copy()})[0])

    def _shaped(self, action: Any) -> Any:
        action = action.reshape(self.count, *self.space.shape)
        if self._takes_tensors:
            return torch.as_tensor(action).clone()
        return action.astype(self.space.dtype).clip(self.space.low, self.space.high)

    def _step(self, action: Any) -> Transition:
        raw, reward, terminated, truncated, info = self.env.step(self._shaped(action))
        if not isinstance(info, dict):
            raise CanterError(f"{self.cfg.label} gives `info` as a list. Leave out DictInfoToList.")
        if "intervene_action" in info or np.any(info.get("is_intervention")):
            raise CanterError(
                f"{self.cfg.label} reports a takeover, which needs a single environment, not a batch."
            )
        observation, success = self.read(raw), success_of(info)
        if (final := info.get("final_obs", info.get("final_observation"))) is None and self.mode in MODES[
            ::2
        ]:
            return Transition(observation, reward, terminated, truncated, success)
        ended = (torch.as_tensor(terminated).bool() | torch.as_tensor(truncated).bool()).flatten()
        if not (mask := ended.numpy(force=True)).any():
            return Transition(observation, reward, terminated, truncated, success)
        if final is None:
            raise CanterError(
                f"{self.cfg.label} ended an episode, and canter cannot tell where its last observation is. Put it in "
                "info['final_obs'], or set metadata['autoreset_mode'] to NEXT_STEP or DISABLED if that is true."
            )
        if (last := success_of(info.get("final_info", {}))) is not None:
            success = torch.as_tensor(UNDEFINED if success is None else success).to(ended.device, torch.int8)
            success = torch.as_tensor(last).to(success).flatten().where(ended, success.flatten())
        final = where(mask, self.read(_whole_batch(final, raw, mask)), observation)
        return Transition(final, reward, terminated, truncated, success, restarted=observation)

    def render(self, index: int) -> np.ndarray:
        inner = self.env.unwrapped
        if self.env.render_mode != "rgb_array" or isinstance(
            inner, AsyncVectorEnv
        ):  # whose workers have no OpenGL
            raise CannotRender(
                "A vector environment must be in this process, and have render_mode='rgb_array'."
            )
        if not isinstance(inner, SyncVectorEnv):
            frame = self.env.render()[index]
            return frame.numpy(force=True) if isinstance(frame, torch.Tensor) else frame
        if hasattr(inner.envs[index].unwrapped, "mujoco_renderer"):
            require_opengl()
        return np.asarray(inner.envs[index].render())

    def close(self) -> None:
        self.env.close()


def success_of(info: Any) -> Any:
    if not isinstance(info, dict):
        return None
    success = info.get("success", info.get("is_success"))
    return (
        None
        if success is None
        else (success if isinstance(success, torch.Tensor) else np.asarray(success, bool))
    )


def _whole_batch(final: Any, raw: Any, ended: np.ndarray) -> Any:
    """Gymnasium lists the final observations one by one. ManiSkill and Isaac Lab give a whole batch."""
    if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
        return final
    if isinstance(raw, dict | tuple) and not (isinstance(raw, tuple) and isinstance(raw[0], str)):
        keys = list(raw) if isinstance(raw, dict) else range(len(raw))
        parts = [
            _whole_batch(
                [each[key] if has else None for each, has in zip(final, ended, strict=True)], raw[key], ended
            )
            for key in keys
        ]
        return dict(zip(keys, parts, strict=True)) if isinstance(raw, dict) else tuple(parts)
    rows = [last if has else now for last, now, has in zip(final, raw, ended, strict=True)]
    return torch.stack(rows) if isinstance(raw, torch.Tensor) else np.array(rows)


def _own_limit(env: Any) -> int | None:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return min((limit._max_episode_steps for limit in time_limits(wrappers_of(env))), default=None)
    spec = inner.get_attr("spec")[0] if isinstance(inner, AsyncVectorEnv) else env.spec
    return getattr(spec, "max_episode_steps", None) or getattr(inner, "max_episode_steps", None)
