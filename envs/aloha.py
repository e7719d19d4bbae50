"""ALOHA's two simulated two-arm tasks (Zhao et al., 2023), from gym-aloha."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.envs.base import Diverged, Observation, Outcome, Simulator
from canter.envs.cameras import CameraConfig
from canter.envs.rendering import require_opengl, without_opengl
from canter.utils.errors import require
from canter.utils.options import option
from canter.utils.spec import Spec

JOINTS = 14


@dataclass
class AlohaConfig(CameraConfig):
    task: str = option("transfer_cube", "The task.", choices=("transfer_cube", "insertion"))
    objects: bool | None = option(
        None, "`state` has the objects' poses after the joints; null follows the dataset, or is true."
    )

    def adopt(self, dataset: Spec, env_args: dict[str, Any] | None) -> None:
        super().adopt(dataset, env_args)
        if self.objects is None and "state" in dataset.observations:
            self.objects = dataset.observations["state"].size != JOINTS

    def make(self, pixels: bool) -> Simulator:
        return Aloha(self, pixels)


class Aloha(Simulator):
    """Actions are joint targets. The reward counts the stages reached; the fourth succeeds and ends."""

    fps, max_episode_steps = 50, 400

    def __init__(self, cfg: AlohaConfig, pixels: bool) -> None:
        with without_opengl():
            self.env = require("gym_aloha.env", "aloha").AlohaEnv(cfg.task)
            from dm_control.rl.control import PhysicsError

        self._error, self.objects, self.size = (
            PhysicsError,
            cfg.objects is not False,
            cfg.image_size or (480, 640),
        )
        self.physics, self.task = self.env._env.physics, self.env._env.task
        # It would draw three large images at every step, whether or not they are used.
        self.task.get_observation = lambda physics: {"images": {"top": np.zeros(0)}}
        model = self.physics.model
        self.cameras = (
            cfg.camera_names("top", [model.camera(i).name for i in range(model.ncam)]) if pixels else {}
        )
        # Its own action space of [-1, 1] is narrower than its demonstrations. A gripper goes from 0 to 1.
        arms = model.actuator_ctrlrange.reshape(2, 8, 2)[:, :6]
        limits = np.concatenate([arms, [[[0, 1]]] * 2], 1).reshape(JOINTS, 2)
        self.action_low, self.action_high = limits.T.astype(np.float32)
        self._drawing = False

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> Outcome:
        try:
            _, reward, solved, _, _ = self.env.step(action)
        except self._error as error:
            raise Diverged from error
        return Outcome(float(reward), terminated=bool(solved), success=bool(solved))

    def observe(self) -> Observation:
        parts = [self.task.get_qpos(self.physics), self.task.get_env_state(self.physics)]
        images = {key: self._draw(name, *self.size) for key, name in self.cameras.items()}
        return {"state": np.concatenate(parts[: 1 + self.objects], dtype=np.float32), **images}

    def render(self) -> np.ndarray:
        return self._draw("angle", 240, 320)

    def _draw(self, camera: str, height: int, width: int) -> np.ndarray:
        if not self._drawing:
            require_opengl()
            self._drawing = True
        return self.physics.render(height, width, camera).copy()

    def close(self) -> None:
        self.physics.free()
