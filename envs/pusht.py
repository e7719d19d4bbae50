"""PushT (Florence et al., 2021; Chi et al., 2023): push a T-shaped block onto its outline. Uses gym-pusht."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.envs.base import Observation, Outcome, Simulator
from canter.envs.cameras import CameraConfig
from canter.utils.errors import require
from canter.utils.options import option
from canter.utils.spec import GOAL, Spec

STATE_SIZES = {"pose": 5, "pusher": 2, "keypoints": 20, "corners": 18}
# Where Diffusion Policy's recording has its nine keypoints, in the block's frame.
KEYPOINTS = np.array(
    [
        [9.27, -60.983, 60.913, -0.27, -14.065, 39.003, -39.966, -16.824, 23.542],
        [90.041, -1.187, -1.393, 25.544, 122.816, 32.858, 32.73, 62.863, -1.7],
    ]
).T


@dataclass
class PushTConfig(CameraConfig):
    state: str | None = option(
        None,
        "pose: pusher, block and angle. pusher: it alone. keypoints: nine, then the pusher. corners: the pusher, "
        "then eight. null follows the dataset, or is pose.",
        choices=tuple(STATE_SIZES),
    )
    goal: bool | None = option(
        None, "Also observe the solved scene as `goal.*`; null does if the agent asks."
    )

    def adopt(self, dataset: Spec, env_args: dict[str, Any] | None) -> None:
        super().adopt(dataset, env_args)
        seen = dataset.observations
        if self.state is None and "state" in seen:
            self.state = next(
                (name for name, size in STATE_SIZES.items() if size == seen["state"].size), None
            )
        if self.goal is None:
            self.goal = any(key.startswith(GOAL) for key in seen)

    def make(self, pixels: bool) -> Simulator:
        return PushT(self, pixels)


class PushT(Simulator):
    """The reward is the covered share of the outline over 0.95; covering more than that succeeds and ends."""

    action_low, action_high = np.zeros(2, np.float32), np.full(2, 512, np.float32)
    fps, max_episode_steps = 10, 300

    def __init__(self, cfg: PushTConfig, pixels: bool) -> None:
        height, width = cfg.image_size or (96, 96)
        self.env = require("gym_pusht.envs", "pusht").PushTEnv(
            observation_height=height,
            observation_width=width,
            visualization_height=384,
            visualization_width=384,
        )
        self.state, self.cameras = cfg.state or "pose", cfg.camera_names("top", ["top"]) if pixels else {}
        self.goal: Observation = {}
        if cfg.goal:
            # Apart, since an overlap at a random start would push the block off its goal in the step below.
            self.env.reset(options={"reset_to_state": [100, 100, 256, 256, 0]})
            x, y, self.env.block.angle = self.env.goal_pose  # the angle first, because it moves the origin
            self.env.block.position, self.env.agent.position = (x, y), (256, 400)
            self.env.space.step(self.env.dt)
            self.goal = {GOAL + key: value for key, value in self.observe().items()}

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self.env._last_action = None  # which videos mark

    def step(self, action: np.ndarray) -> Outcome:
        _, reward, solved, _, _ = self.env.step(action)
        return Outcome(float(reward), terminated=bool(solved), success=bool(solved))

    def observe(self) -> Observation:
        pose = self.env.get_obs()
        pusher, block, angle = pose[:2], pose[2:4], pose[4]
        if self.state == "keypoints":
            cos, sin = np.cos(angle), np.sin(angle)
            state = np.append(KEYPOINTS @ [[cos, sin], [-sin, cos]] + block, pusher)
        elif self.state == "corners":
            state = np.append(pusher, self.env.get_keypoints(self.env._block_shapes))
        else:
            state = pose[: STATE_SIZES[self.state]]
        camera = {key: self.env._render() for key in self.cameras}
        return {"state": state.astype(np.float32), **camera, **self.goal}

    def render(self) -> np.ndarray:
        return self.env.render()
