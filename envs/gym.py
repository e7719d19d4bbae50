"""Gymnasium environments with continuous actions: registered ids, and whatever a user's factory builds."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.envs.base import EnvConfig, Observation, Outcome, Simulator
from canter.envs.batch import Batch
from canter.envs.observations import Layout
from canter.envs.rendering import CannotRender, require_opengl, without_opengl
from canter.envs.slots import scalar
from canter.utils.errors import CanterError, unknown
from canter.utils.imports import import_object
from canter.utils.options import option

# Running statistics that no checkpoint would hold, and no deployed policy would have.
_OBSERVATIONS = "Set agent.normalize_observations=true, which keeps the statistics in the policy."
_REWARDS = "agent=sac scales rewards itself (see agent.num_atoms), and logs the task's own returns."
_NORMALISERS = {
    "NormalizeObservation": _OBSERVATIONS,
    "NormalizeReward": _REWARDS,
    **dict.fromkeys(("VecNorm", "VecNormV2"), f"{_OBSERVATIONS} {_REWARDS}"),
}


@dataclass
class GymConfig(EnvConfig):
    name: str = option("Pendulum-v1", "A Gymnasium id; `module:id` imports the module that registers it.")
    kwargs: dict[str, Any] = option({}, "Arguments for the environment, such as `+env.kwargs.g=9.8`.")
    image_size: int = option(64, "Height and width of `pixels`, where they come from `render()`.", ge=8)
    state: list[str] | None = option(
        None, "The entries of the observation that make `state`; null is all numbers."
    )
    separate: list[str] = option([], "Entries of the observation that are not joined into `state`.")
    images: str = option(
        "any",
        "`any` finds images in every usual layout; `hwc` takes only uint8 height, width, channels.",
        choices=("any", "hwc"),
    )

    keep_wrappers: bool = option(
        False, "Allow wrappers with running statistics, and let an own `TimeLimit` end episodes early."
    )

    def keep_apart(self, keys: list[str]) -> None:
        own = ("state", "pixels", "instruction", "goal")
        self.separate = list(
            dict.fromkeys([*self.separate, *(k for k in keys if k.partition(".")[0] not in own)])
        )

    def layout(self, example: Any, batched: bool = False) -> Layout:
        return Layout(example, self.state, self.separate, self.images == "any", batched)

    def make(self, pixels: bool) -> Simulator:
        with without_opengl():
            import gymnasium

            limit = {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
            try:
                env = gymnasium.make(self.name, disable_env_checker=True, **limit | self.kwargs)
            except gymnasium.error.UnregisteredEnv:
                raise unknown("Gymnasium id", self.name, gymnasium.registry) from None
            except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
                raise CanterError(f"Cannot make env.name={self.name} with env.kwargs: {error}") from error
        return adapted(env, self, pixels)


@dataclass
class CustomConfig(GymConfig):
    name: str = option("", "The name in run folders and reports.")
    factory: str = option(
        "",
        "`module:name` or `file.py:name` of what builds a Gymnasium `Env` or `VectorEnv`, or a TorchRL env.",
    )

    def check(self) -> None:
        if ":" not in self.factory:
            raise CanterError(f"env.factory='{self.factory}' must be module:name or file.py:name.")

    def make(self, pixels: bool) -> Simulator:
        made = self.make_batch(None, pixels)
        if isinstance(made, Batch):
            made.close()
            raise CanterError(f"{self.label} is a batch by itself, so it needs no workers. Set them to 0.")
        return made

    def make_batch(self, count: int | None, pixels: bool) -> Simulator | Batch:
        with suppress(
            CannotRender
        ):  # it may draw its own cameras with MuJoCo, which chooses a backend on import
            if pixels and not self.real:
                require_opengl()
        with without_opengl():
            build: Callable[..., Any] = import_object(self.factory, "env.factory")
            kwargs = dict(self.kwargs)
            size = inspect.signature(build).parameters.get("num_envs")
            if size is not None and (count or ("num_envs" not in kwargs and size.default is size.empty)):
                kwargs["num_envs"] = count or 1
            env = build(**kwargs)
        return adapted(env, self, pixels)


def adapted(env: Any, cfg: GymConfig, pixels: bool) -> Any:
    """The simulator or the batch for any kind of environment. One that is refused is closed."""
    try:
        if isinstance(env, getattr(sys.modules.get("torchrl.envs"), "EnvBase", ())):
            from canter.envs.torchrl import TorchRLBatch, TorchRLSimulator, is_batched

            return TorchRLBatch(env, cfg) if is_batched(env) else TorchRLSimulator(env, cfg)
        if hasattr(env, "single_action_space") and hasattr(env, "num_envs"):
            from canter.envs.vector import Vector

            return Vector(env, cfg)
        if not hasattr(env, "action_space"):
            raise CanterError(f"env.factory built {env!r:.60}, not a Gymnasium or a TorchRL environment.")
        return Gym(env, cfg, pixels)
    except CanterError:
        getattr(env, "close", lambda: None)()
        raise


def action_bounds(space: Any, cfg: GymConfig) -> tuple[np.ndarray, np.ndarray]:
    from gymnasium.spaces import Box

    if not isinstance(space, Box) or space.dtype is None or space.dtype.kind != "f":
        raise CanterError(
            f"{cfg.label} has the action space {space}, but canter's agents need continuous actions "
            "(a float Box). Choose another env."
        )
    return space.low.astype(np.float32).ravel(), space.high.astype(np.float32).ravel()


def wrappers_of(env: Any) -> list[Any]:
    """From the outermost to the environment itself, and on into those of a vector environment."""
    members = getattr(env, "__dict__", {})
    inside = members["envs"] if isinstance(members.get("envs"), list) else [members.get("env")]
    return [env, *(each for inner in inside if hasattr(inner, "unwrapped") for each in wrappers_of(inner))]


def time_limits(wrappers: Iterable[Any]) -> list[Any]:
    from gymnasium.wrappers import TimeLimit

    return [each for each in wrappers if isinstance(each, TimeLimit)]


def lengthen(wrappers: Iterable[Any], cfg: GymConfig) -> None:
    """Or the environment's own time limit would cut a longer episode short."""
    for limit in time_limits(wrappers) if cfg.max_episode_steps and not cfg.keep_wrappers else ():
        limit._max_episode_steps = cfg.max_episode_steps


def check_wrappers(wrappers: Iterable[Any], cfg: GymConfig) -> None:
    for wrapper in () if cfg.keep_wrappers else wrappers:
        members = getattr(wrapper, "__dict__", {})
        is_running = members.get("_update_running_mean", not members.get("frozen"))
        for name in (kind.__name__ for kind in type(wrapper).__mro__):
            if name in _NORMALISERS and is_running:
                raise cannot_keep(name)


def cannot_keep(normaliser: str) -> CanterError:
    return CanterError(
        f"{normaliser} keeps running statistics that canter cannot save, evaluate or deploy. Leave it out. "
        + _NORMALISERS[normaliser]
    )


class Gym(Simulator):
    """Success is `info["success"]` or `info["is_success"]`."""

    gives_plain_images = True

    def __init__(self, env: Any, cfg: GymConfig, pixels: bool, max_episode_steps: int | None = None) -> None:
        self.env, self.cfg, self.space = env, cfg, env.action_space
        self.action_low, self.action_high = action_bounds(self.space, cfg)
        check_wrappers(wrappers := wrappers_of(env), cfg)
        lengthen(wrappers, cfg)
        limits = time_limits(wrappers)
        declared = max_episode_steps or getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self.max_episode_steps = min((limit._max_episode_steps for limit in limits), default=declared)
        self.fps = env.metadata.get("render_fps")
        self.image_size = cfg.image_size if pixels else None
        self.raw: Any = None
        self.layout: Layout | None = None
        self._drawing = False

    def reset(self, seed: int) -> None:
        self.raw, _ = self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> Outcome:
        space = self.space
        shaped = action.astype(space.dtype).reshape(space.shape)
        if space.dtype != np.float32:  # a bound that float32 rounded outwards
            shaped = shaped.clip(space.low, space.high)
        self.raw, reward, terminated, truncated, info = self.env.step(shaped)
        success = info.get("success", info.get("is_success"))
        success = None if success is None else bool(scalar(success, "success"))
        # An environment with its own controls reports a takeover as HIL-SERL's do, or as gym-hil's.
        taken = info.get("teleop_action") if info.get("is_intervention") else None
        taken = info.get("intervene_action", taken)
        taken = None if taken is None else np.array(taken, np.float32).reshape(action.shape)
        flags = bool(scalar(terminated, "terminated")), bool(scalar(truncated, "truncated"))
        return Outcome(scalar(reward, "reward"), *flags, success, taken)

    def observe(self) -> Observation:
        if self.layout is None:
            self.layout = self.cfg.layout(self.raw)
            self.names = self.layout.names
        observation = self.layout(self.raw)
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
