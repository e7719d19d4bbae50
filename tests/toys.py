"""Tiny Gymnasium tasks, used as `env=custom env.factory=toys:Name`."""

import os
import signal
import time
from contextlib import suppress

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Reach(gymnasium.Env):
    """Move a point on a line to the origin. Each step costs 1 until it arrives, which terminates.

    With `shaped`, a step costs the distance instead.
    `signal_at=[step, number]` makes the process signal itself at that step since the environment was made.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = Box(-2, 2, (1,))
    action_space = Box(-2, 2, (1,))

    def __init__(self, signal_at=(0, 0), shaped=False):
        self.steps, self.signal_at, self.shaped = 0, signal_at, shaped

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(0.5, 1) * self.np_random.choice([-1, 1])
        return np.float32([self.x]), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.signal_at[0] and not os.environ.get("TOY_QUIET"):
            os.kill(os.getpid(), self.signal_at[1])
        self.x = np.clip(self.x + 0.1 * action[0], -2, 2)
        arrived = abs(self.x) < 0.15
        return (
            np.float32([self.x]),
            -abs(self.x) if self.shaped else -1.0,
            arrived,
            False,
            {"success": arrived},
        )

    def render(self):
        frame = np.zeros((16, 32, 3), np.uint8)
        column = int((self.x + 2) * 7.5)
        frame[:, :column], frame[:, column] = 150, 255
        return frame


class Counting(gymnasium.Env):
    """The observation is 100 * episode + step, and the reward is the step. `fault` happens at `fault_at`."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, terminate_at=None, fault=None, fault_at=7):
        self.terminate_at, self.fault, self.fault_at = terminate_at, fault, fault_at
        self.episode, self.total = -2, 0  # canter resets once to learn the shapes

    def reset(self, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.float32([100 * self.episode]), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        observation, reward = np.float32([100 * self.episode + self.t]), float(self.t)
        if self.total == self.fault_at:
            if self.fault == "diverge":
                from canter.envs.base import Diverged

                raise Diverged
            if self.fault in ("hang", "hang and signal"):
                if self.fault != "hang":
                    os.kill(os.getpid(), signal.SIGTERM)
                while True:
                    with suppress(Exception):
                        time.sleep(60)
            if self.fault == "raise":
                raise RuntimeError("the toy broke")
            observation *= np.nan if self.fault == "blind" else 1
            reward *= 1e38 if self.fault == "huge" else 1
        return observation, reward, self.t == self.terminate_at, False, {}
