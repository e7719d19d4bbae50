"""Simulated robots that note every command that they get."""

import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from canter.envs.operators import Command, Operator

COMMANDS = []  # (time, action)
BOUND = [5.0]


class Robot(gymnasium.Env):
    def __init__(self, fps=None, positions=False):
        self.metadata, self.positions = {"render_fps": fps}, positions
        self.action_space = Box(-BOUND[0], BOUND[0], (2,), np.float64)

    def reset(self, seed=None, options=None):
        self.joints = np.float32([3, -2])
        return self.joints, {}

    def step(self, action):
        assert self.action_space.contains(action)
        COMMANDS.append((time.monotonic(), action.copy()))
        self.joints = np.float32(action if self.positions else self.joints + 0.01 * action)
        return self.joints, -np.abs(self.joints).sum(), False, False, {}


class Watcher(Operator):
    """Takes over at every third decision."""

    asked = 0

    def command(self, observation, proposed):
        Watcher.asked += 1
        return Command(np.float32([9, 0.25]) if self.demonstrating or Watcher.asked % 3 == 0 else None)
