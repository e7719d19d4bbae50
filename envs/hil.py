"""gym-hil's pick task: a Franka arm lifts a block by 10 cm, for a reward of 1."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from canter.envs.base import EnvConfig, Observation, Outcome, Simulator
from canter.envs.observations import gather
from canter.envs.rendering import require_opengl, without_opengl
from canter.utils.errors import require
from canter.utils.options import option

STRIDE = 0.025  # metres that the hand's target moves at most in a step, as in gym-hil's own wrapper
BLOCK_AREA = (0.3, -0.15), (0.5, 0.15)
OPEN, STAY, CLOSE = 0, 1, 2


@dataclass
class HilPickConfig(EnvConfig):
    is_costly = True

    random_block: bool = option(
        True, "Place the block anywhere in a 20 by 30 cm area, or always at one spot."
    )
    image_size: int = option(128, "Height and width of the front and wrist cameras.", ge=8, le=2048)

    def make(self, pixels: bool) -> Simulator:
        return Pick(self, pixels)


class Pick(Simulator):
    """Actions are x, y, z movements and the gripper. With cameras, `state` leaves out the block."""

    action_low, action_high = np.array([[-1, -1, -1, OPEN], [1, 1, 1, CLOSE]], np.float32)
    fps, max_episode_steps = 10, 100

    def __init__(self, cfg: HilPickConfig, pixels: bool) -> None:
        self.cfg, self.pixels = cfg, pixels
        with without_opengl():
            self.mujoco, tasks = require("mujoco", "hil"), require("gym_hil.envs", "hil")
        # It draws one frame as it starts, which would need OpenGL for states too.
        renderer = vars(self.mujoco).get("Renderer")
        vars(self.mujoco)["Renderer"] = lambda *args, **kwargs: SimpleNamespace(render=lambda: None)
        try:
            self.env = tasks.PandaPickCubeGymEnv()
        finally:
            vars(self.mujoco).update(Renderer=renderer) if renderer else vars(self.mujoco).pop("Renderer")
        self.env._viewer = None

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        if self.cfg.random_block:  # gym-hil's own option ignores the seed
            self.env.data.joint("block").qpos[:2] = np.random.default_rng(seed).uniform(*BLOCK_AREA)
            self.mujoco.mj_forward(self.env.model, self.env.data)

    def step(self, action: np.ndarray) -> Outcome:
        full = np.array([*STRIDE * action[:3], 0, 0, 0, action[3] - STAY])
        _, reward, terminated, _, info = self.env.step(full)
        return Outcome(float(reward), terminated, success=bool(info["succeed"]))

    def observe(self) -> Observation:
        raw = self.env._compute_observation()
        if self.pixels:
            raw = {
                "agent_pos": raw["agent_pos"],
                "pixels": dict(zip(("front", "wrist"), self._views(), strict=True)),
            }
        return gather(raw)

    def _views(self) -> list[np.ndarray]:
        if self.env._viewer is None:
            require_opengl()
            size, screen = self.cfg.image_size, self.env.model.vis.global_
            screen.offwidth = screen.offheight = size
            renderer = require("mujoco.rendering.classic.renderer", "hil").Renderer
            self.env._viewer = renderer(self.env.model, size, size)
        return self.env.render()

    def render(self) -> np.ndarray:
        return np.hstack(self._views())

    def advise(self) -> tuple[np.ndarray, float]:
        """For the scripted operator: move above the block, descend, close, lift."""
        data = self.env.data
        hand, block = data.sensor("2f85/pinch_pos").data, data.sensor("block_pos").data
        apart, above = np.abs(block - hand)[:2].max(), hand[2] - block[2]
        closed = self.env.get_gripper_pose()[0] > 127
        at_block = apart < 0.015 and above < 0.015
        if closed and np.linalg.norm(block - hand) < 0.03:
            goal, gripper = [*hand[:2], hand[2] + 0.1], CLOSE
            remaining = (self.env._z_success - block[2]) / STRIDE
        else:
            height = 0 if apart < 0.02 else 0.06
            goal, gripper = [*block[:2], block[2] + height], CLOSE if at_block else OPEN
            remaining = 6 + (apart + abs(above)) / STRIDE
        movement = ((goal - data.mocap_pos[0]) / STRIDE).clip(-1, 1)
        return np.array([*movement, gripper], np.float32), float(remaining)

    def close(self) -> None:
        self.env.close()
