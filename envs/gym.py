"""Gymnasium environments with continuous actions: registered ids, and a user's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.envs.base import EnvConfig, Observation, Outcome, Simulator, gather
from canter.envs.rendering import CannotRender, require_opengl, without_opengl
from canter.utils.errors import CanterError, unknown
from canter.utils.imports import import_object
from canter.utils.options import option


@dataclass
class GymConfig(EnvConfig):
    name: str = option("Pendulum-v1", "A Gymnasium id; `module:id` imports the module that registers it.")
    kwargs: dict[str, Any] = option({}, "Arguments for the environment, such as `+env.kwargs.g=9.8`.")
    image_size: int = option(64, "Height and width of `pixels`, where they come from `render()`.", ge=8)

    def make(self, pixels: bool) -> Simulator:
        with without_opengl():
            import gymnasium

            try:
                # Its time limit is applied by canter, which lets `max_episode_steps` exceed it.
                env = gymnasium.make(self.name, max_episode_steps=-1, disable_env_checker=True, **self.kwargs)
            except gymnasium.error.UnregisteredEnv:
                raise unknown("Gymnasium id", self.name, gymnasium.registry) from None
            except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
                raise CanterError(f"Cannot make env.name={self.name} with env.kwargs: {error}") from error
        assert env.spec is not None
        return Gym(env, self, pixels, gymnasium.spec(env.spec.id).max_episode_steps)


@dataclass
class CustomConfig(GymConfig):
    name: str = option("", "The name in run folders and reports.")
    factory: str = option("", "`module:name` or `file.py:name` of what builds a Gymnasium environment.")

    def check(self) -> None:
        if ":" not in self.factory:
            raise CanterError(f"env.factory='{self.factory}' must be module:name or file.py:name.")

    def make(self, pixels: bool) -> Simulator:
        with without_opengl():
            build: Callable[..., Any] = import_object(self.factory, "env.factory")
            env = build(**self.kwargs)
        return Gym(env, self, pixels, env.spec and env.spec.max_episode_steps)


class Gym(Simulator):
    """Success is `info["success"]` or `info["is_success"]`."""

    def __init__(self, env: Any, cfg: GymConfig, pixels: bool, max_episode_steps: int | None) -> None:
        from gymnasium.spaces import Box

        space = env.action_space
        if not isinstance(space, Box) or space.dtype is None or space.dtype.kind != "f":
            env.close()
            raise CanterError(
                f"{cfg.label} has the action space {space}, but canter's agents need continuous actions "
                "(a float Box). Choose another env."
            )
        self.env, self.space, self.max_episode_steps = env, space, max_episode_steps
        self.action_low, self.action_high = (b.astype(np.float32).ravel() for b in (space.low, space.high))
        self.fps = env.metadata.get("render_fps")
        self.image_size = cfg.image_size if pixels else None
        self.raw: Any = None
        self._drawing = False

    def reset(self, seed: int) -> None:
        self.raw, _ = self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> Outcome:
        shaped = action.astype(self.space.dtype).reshape(self.space.shape)
        self.raw, reward, terminated, truncated, info = self.env.step(shaped)
        success = info.get("success", info.get("is_success"))
        success = None if success is None else bool(success)
        # An environment with its own controls reports a takeover as HIL-SERL's do, or as gym-hil's.
        taken = info.get("teleop_action") if info.get("is_intervention") else None
        taken = info.get("intervene_action", taken)
        taken = None if taken is None else np.array(taken, np.float32).reshape(action.shape)
        return Outcome(float(reward), bool(terminated), bool(truncated), success, taken)

    def observe(self) -> Observation:
        observation = gather(self.raw)
        if self.image_size and not any(key.startswith("pixels") for key in observation):
            from PIL import Image

            resized = Image.fromarray(self.render()).resize((self.image_size,) * 2, Image.Resampling.BILINEAR)
            observation["pixels"] = np.array(resized)
        return observation

    def render(self) -> np.ndarray:
        import gymnasium

        if not self._drawing:
            if "rgb_array" not in self.env.metadata.get("render_modes", ()):
                raise CannotRender("The environment has no 'rgb_array' among its metadata['render_modes'].")
            if hasattr(self.env.unwrapped, "mujoco_renderer"):
                require_opengl()
            # Only now, because some environments draw at every step once they have a render mode.
            self.env.unwrapped.render_mode = "rgb_array"
            self._drawing = True
        try:
            return self.env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise CannotRender(str(error)) from error

    def close(self) -> None:
        self.env.close()
