"""robosuite's manipulation tasks (Zhu et al., 2020), also as a robomimic file's `env_args` describe them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.envs.base import Observation, Outcome, Simulator
from canter.envs.cameras import CameraConfig
from canter.envs.rendering import require_opengl, without_opengl
from canter.utils.errors import CanterError, require, unknown
from canter.utils.names import joined
from canter.utils.options import option
from canter.utils.spec import Spec

log = logging.getLogger(__name__)

USUAL_STATE = ["robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", "object"]
# canter draws the cameras and keeps the time limit itself.
_FIXED = {
    "has_renderer": False,
    "has_offscreen_renderer": False,
    "use_camera_obs": False,
    "ignore_done": True,
}


@dataclass
class RobosuiteConfig(CameraConfig):
    task: str = option("", "Lift, PickPlaceCan, NutAssemblySquare...; empty follows the dataset, or is Lift.")
    max_episode_steps: int | None = option(400, "Time limit in simulator steps.", ge=1)
    kwargs: dict[str, Any] = option(
        {}, "Arguments of `robosuite.make`, such as `+env.kwargs.robots=Sawyer`. They override the dataset's."
    )
    state: list[str] | None = option(None, "Observations joined into `state`; null follows the dataset.")

    def adopt(self, dataset: Spec, env_args: dict[str, Any] | None) -> None:
        super().adopt(dataset, env_args)
        if env_args is None:
            return
        if env_args.get("type", 1) != 1 and not self.task:
            raise CanterError(
                f"The dataset comes from {env_args.get('env_name')}, which is not a robosuite task. Choose "
                "another env or env=none, or set env.task."
            )
        self.task = self.task or env_args.get("env_name", "")
        self.kwargs = _merged(env_args.get("env_kwargs", {}), self.kwargs)
        if self.state is None and env_args.get("state"):
            self.state = [column.removeprefix("obs/") for column in env_args["state"]]
        if not str(env_args.get("env_version")).startswith("1.5") and "object" in (self.state or ()):
            log.warning(
                "The dataset does not say that robosuite 1.5 made it, and `object` varies with the version."
            )

    def make(self, pixels: bool) -> Simulator:
        return Robosuite(self, pixels)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        k: _merged(base[k], v)
        for k, v in changes.items()
        if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return {**base, **changes, **nested}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """robosuite draws from NumPy's global generator."""
    before = np.random.get_state()
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        np.random.set_state(before)


class Robosuite(Simulator):
    def __init__(self, cfg: RobosuiteConfig, pixels: bool) -> None:
        with without_opengl():
            import mujoco  # noqa: F401 (which reads MUJOCO_GL, and so comes first)

            suite = require("robosuite", "robosuite")
            from robosuite.controllers.composite.composite_controller_factory import (
                refactor_composite_controller_config,
            )
        suite.ROBOSUITE_DEFAULT_LOGGER.setLevel(logging.ERROR)  # it reports on its controllers at every reset
        task, kwargs = cfg.task or "Lift", {"robots": "Panda", **cfg.kwargs, **_FIXED}
        if task not in suite.ALL_ENVIRONMENTS:
            raise unknown("robosuite task", task, suite.ALL_ENVIRONMENTS)
        try:
            if controller := kwargs.get("controller_configs"):  # files from before 1.5 have one arm's
                robot = np.ravel(kwargs["robots"])[0]
                kwargs["controller_configs"] = refactor_composite_controller_config(
                    controller, robot, ["right"]
                )
            with _seeded(0):
                self.env = suite.make(task, **kwargs)
                self.raw = self.env.reset()
        except (TypeError, KeyError, ValueError, AssertionError) as error:
            raise CanterError(f"Cannot make robosuite's {task} with env.kwargs: {error!r}") from error
        self.action_low, self.action_high = (bound.astype(np.float32) for bound in self.env.action_spec)
        self.fps, self.size = self.env.control_freq, cfg.image_size or (84, 84)
        self.cameras = cfg.camera_names("agentview", self.env.sim.model.camera_names) if pixels else {}
        self.state = ["object-state" if key == "object" else key for key in cfg.state or USUAL_STATE]
        for key in self.state:
            if key not in self.raw:
                raise unknown(f"observation of {task} (see env.state and dataset.state)", key, self.raw)
        sizes = {key.replace("object-state", "object"): np.size(self.raw[key]) for key in self.state}
        self.names = {"state": joined(sizes)}
        self._renderers: dict[tuple[int, int], Any] = {}

    def reset(self, seed: int) -> None:
        self._forget_model()  # a reset builds a new one
        if hasattr(self.env, "rng"):  # from 1.5.2 on; its samplers hold this very generator
            self.env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        with _seeded(seed):
            self.raw = self.env.reset()

    def step(self, action: np.ndarray) -> Outcome:
        self.raw, reward, _, _ = self.env.step(action.astype(np.float64))
        return Outcome(float(reward), success=bool(self.env._check_success()))

    def observe(self) -> Observation:
        state = np.concatenate([np.ravel(self.raw[key]) for key in self.state], dtype=np.float32)
        return {"state": state, **{key: self._draw(name, *self.size) for key, name in self.cameras.items()}}

    def render(self) -> np.ndarray:
        return self._draw("frontview", 240, 320)

    def _draw(self, camera: str, height: int, width: int) -> np.ndarray:
        """Upright, as robomimic stores its images."""
        import mujoco

        if (height, width) not in self._renderers:
            require_opengl()
            model = self.env.sim.model._model
            model.vis.global_.offheight, model.vis.global_.offwidth = height, width
            self._renderers[height, width] = mujoco.Renderer(model, height, width)
        renderer, shown = self._renderers[height, width], mujoco.MjvOption()
        shown.geomgroup[0] = False  # the shapes that collide
        renderer.update_scene(self.env.sim.data._data, camera, shown)
        return renderer.render()

    def _forget_model(self) -> None:
        while self._renderers:
            self._renderers.popitem()[1].close()

    def close(self) -> None:
        self._forget_model()
        self.env.close()
