"""A robot whose numbers have names, in any order, and datasets of it."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from canter.buffers.episode import Episode
from canter.buffers.formats.lerobot_writer import LeRobotWriter
from canter.utils.spec import Feature, Spec

JOINTS = ["shoulder.pos", "elbow.pos", "wrist.pos", "grip"]  # not in sorted order
MOTORS = ["lift", "bend", "close"]
CENTRES, STEPS = dict(zip(JOINTS, (10.0, 20.0, 30.0, 0.5), strict=True)), 6
ROBOT = ["env=custom", "env.factory=named_toys:Robot", f"max_episode_steps={STEPS}"]


def reading(seed, step):
    rng = np.random.default_rng([seed, step])
    return {name: np.float32(centre + rng.uniform(-1, 1)) for name, centre in CENTRES.items()}


def expert(joints):
    offsets = [joints[name] - CENTRES[name] for name in JOINTS]
    return {"lift": 0.5 * offsets[0], "bend": 1 + 0.3 * offsets[1], "close": -1 + 0.2 * offsets[3]}


def nested(flat):
    """`a.b` becomes the entry `b` of the dict `a`."""
    result = {}
    for name, value in flat.items():
        *parents, last = name.split(".")
        holder = result
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    return result


class Robot(gymnasium.Env):
    """`form` is `dict`, `nested`, `array` (in the order of `joints`) or `parts` (that array, cut in two)."""

    def __init__(self, joints=JOINTS, motors=MOTORS, form="dict", limit=2.0, extra=False):
        self.joints, self.motors, self.form, self.extra = joints, motors, form, extra
        self.action_space = Box(-limit, limit, (len(motors),))

    def reset(self, seed=None, options=None):
        self.seed, self.t = seed or 0, 0
        return self.observe(), {}

    def step(self, action):
        wanted = expert(reading(self.seed, self.t))
        error = sum(abs(wanted.get(name, 0) - value) for name, value in zip(self.motors, action, strict=True))
        self.t += 1
        return self.observe(), -error, False, False, {}

    def observe(self):
        now = reading(self.seed, self.t)
        seen = {name: now.get(name, 0.0) for name in self.joints} | (
            {"battery": [1, 2]} if self.extra else {}
        )
        array = np.float32([seen[name] for name in self.joints])
        return {
            "dict": seen,
            "nested": nested(seen),
            "array": array,
            "parts": {"b": array[3:], "a": array[:3]},
        }[self.form]


def named_demonstrations(out, joints=JOINTS, motors=MOTORS, named=True, shift=0.0, reward=0.0):
    """`shift` moves the first joint and the first motor."""
    names = {"state": list(joints), "action": list(motors)} if named else {}
    spec = Spec({"state": Feature((len(joints),))}, [-2.0] * len(motors), [2.0] * len(motors), names=names)
    writer, never = LeRobotWriter(out, spec, ""), np.zeros(STEPS, bool)
    for seed in range(4):
        rows = [reading(seed, step) for step in range(STEPS + 1)]
        state = [[row.get(name, 0) + shift * (name == JOINTS[0]) for name in joints] for row in rows]
        action = [[expert(row).get(name, 0) + shift * (name == MOTORS[0]) for name in motors] for row in rows]
        rewards = np.full(STEPS, reward, np.float32)
        writer.add(Episode({"state": np.float32(state)}, np.float32(action[:-1]), rewards, never, never))
    writer.commit()
    return out
