"""A user's TorchRL environment, with its transforms: a batch if it is one, and otherwise one simulator."""

from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import AutoResetEnv, EnvBase, StepCounter, TransformedEnv, VecGymEnvTransform

from canter.envs.base import Outcome, Simulator
from canter.envs.gym import GymConfig, check_wrappers, lengthen, time_limits, wrappers_of
from canter.envs.native import NativeBatch, Observation, OwnRandomness, Transition
from canter.envs.rendering import CannotRender
from canter.utils.errors import CanterError

# What transforms and wrappers add for their own accounts is no observation.
_BOOKKEEPING = ("step_count", "is_init", "episode_reward", "traj_count", "success", "is_success", "final")


class _Reader:
    """Where one environment keeps its action, reward, flags and observations."""

    def __init__(self, env: EnvBase, cfg: GymConfig) -> None:
        self.env, self.transforms = env, _transforms(env)
        check_wrappers(self.transforms, cfg)
        if len(env.batch_size) > 1 or len(env.action_keys) != 1 or len(env.reward_keys) != 1:
            raise CanterError(
                f"{cfg.label} must have one action, one reward, and at most one batch dimension."
            )
        spec = env.full_action_spec[env.action_key]
        if not (isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point):
            raise CanterError(
                f"{cfg.label} has the action spec {spec}, but canter's agents need continuous actions."
            )
        self.action_spec, rows = spec, env.batch_size.numel()
        ends = (spec.space.low, spec.space.high) if isinstance(spec, Bounded) else (-torch.inf, torch.inf)
        low, high = (torch.as_tensor(end).expand(spec.shape).reshape(rows, -1).float().cpu() for end in ends)
        self.bounds = low.amax(0).numpy(), high.amin(0).numpy()  # which suit every environment
        limits = [
            each.max_steps for each in self.transforms if isinstance(each, StepCounter) and each.max_steps
        ]
        self.limit = min(
            [*limits, *(each._max_episode_steps for each in time_limits(self.transforms))], default=None
        )

    def observation(self, data: Any, spec: Composite | None = None) -> dict[str, Any]:
        """Nested dicts of tensors and text."""
        entries = (self.env.full_observation_spec if spec is None else spec).items()
        return {
            key: self.observation(data[key], each) if isinstance(each, Composite) else data[key]
            for key, each in entries
            if key not in _BOOKKEEPING
        }

    def with_action(self, data: Any, action: Any) -> Any:
        spec = self.action_spec
        action = torch.as_tensor(action).to(spec.device, spec.dtype, copy=True).reshape(spec.shape)
        if isinstance(spec, Bounded):
            action = action.clamp(spec.space.low, spec.space.high)
        return data.set(self.env.action_key, action)

    def scalars(self, after: Any) -> tuple[Any, Any, Any, Any]:
        """The reward, termination, truncation and success."""
        terminated = after["terminated"]
        success = after.get("success", after.get("is_success", None))
        return after[self.env.reward_key], terminated, after["done"] & ~terminated, success

    def close(self) -> None:
        self.env.close(raise_if_closed=False)


def is_batched(env: EnvBase) -> bool:
    return len(env.batch_size) > 0


def _transforms(env: Any) -> list[Any]:
    """With the wrappers of a Gymnasium environment inside it."""
    if hasattr(inner := vars(env).get("_env"), "unwrapped"):
        return wrappers_of(inner)
    if isinstance(env, TransformedEnv):
        return [*env.transform.modules(), *_transforms(env.base_env)]
    return [each for inner in vars(env).get("_envs", ()) for each in _transforms(inner)]  # a SerialEnv's


def _frame(env: EnvBase) -> Any:
    try:
        frame = env.render()
    except (AttributeError, NotImplementedError, TypeError):
        frame = None
    if frame is None:
        raise CannotRender("The TorchRL environment has no `render()` that returns a frame.")
    return frame


class TorchRLBatch(NativeBatch):
    def __init__(self, env: EnvBase, cfg: GymConfig) -> None:
        self.env, self.reader = env, _Reader(env, cfg)
        # These pass on a simulator's own resets, and ignore any other.
        relays = isinstance(env, AutoResetEnv) or vars(env).get("_torchrl_native_autoreset")
        self.resets_by_mask = not (
            relays or any(isinstance(t, VecGymEnvTransform) for t in self.reader.transforms)
        )
        self._has_reset_itself = False
        with OwnRandomness()(0):
            self.data = env.reset()
        example = self.reader.observation(self.data)
        super().__init__(cfg, env.batch_size[0], example, self.reader.bounds, self.reader.limit)

    def _reset_all(self, seeds: np.ndarray, anew: bool) -> Observation:
        self.env.set_seed(int(seeds[0]))
        # Without a mask, TorchRL would put the observations that a simulator last reset to in place of the new ones.
        everyone = self.data.empty().set("_reset", torch.ones_like(self.data["done"]))
        self.data = self.env.reset(everyone if self._has_reset_itself else None)
        return self.read(self.reader.observation(self.data))

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray) -> Observation:
        done = self.data["done"]
        self.data["_reset"] = torch.from_numpy(mask).to(done.device).view(done.shape)
        self.data = self.env.reset(self.data)
        return self.read(self.reader.observation(self.data))

    def _step(self, action: Any) -> Transition:
        data = self.reader.with_action(self.data, action)
        if self.resets_by_mask:  # read before the reset, which may write into the same tensors
            after = self.env.step(data)["next"]
            self.data = self.env.step_mdp(data)
            return Transition(self.read(self.reader.observation(after)), *self.reader.scalars(after))
        self._has_reset_itself = True
        data, self.data = self.env.step_and_maybe_reset(data)
        final, restarted = (self.read(self.reader.observation(each)) for each in (data["next"], self.data))
        return Transition(final, *self.reader.scalars(data["next"]), restarted)

    def render(self, index: int) -> np.ndarray:
        return np.asarray(_frame(self.env)[index])

    def close(self) -> None:
        self.reader.close()


class TorchRLSimulator(Simulator):
    gives_plain_images = True

    def __init__(self, env: EnvBase, cfg: GymConfig) -> None:
        self.env, self.cfg, self.reader, self.randomness = env, cfg, _Reader(env, cfg), OwnRandomness()
        (self.action_low, self.action_high), self.max_episode_steps = self.reader.bounds, self.reader.limit
        lengthen(self.reader.transforms, cfg)
        for counter in self.reader.transforms if cfg.max_episode_steps else ():
            if isinstance(counter, StepCounter) and counter.max_steps:
                counter.max_steps = cfg.max_episode_steps
        self.layout: Any = None

    def reset(self, seed: int) -> None:
        with self.randomness(seed):
            self.env.set_seed(seed)
            self.data = self.env.reset()

    def step(self, action: np.ndarray) -> Outcome:
        with self.randomness():
            data = self.env.step(self.reader.with_action(self.data, action))
        self.data = self.env.step_mdp(data)
        return Outcome(*self.reader.scalars(data["next"]))

    def observe(self) -> dict[str, np.ndarray]:
        raw = self.reader.observation(self.data)
        if self.layout is None:
            self.layout = self.cfg.layout(raw)
            self.names = self.layout.names
        return self.layout(raw)

    def render(self) -> np.ndarray:
        return np.asarray(_frame(self.env))

    def close(self) -> None:
        self.reader.close()
