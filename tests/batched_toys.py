"""One counting task as every kind of environment, used as `env=custom env.factory=batched_toys:name`.

The observation is [the episode's tag, its step, its length, the last action], and the reward is the step.
Episodes last 2 to 8 steps. Even lengths terminate, and odd ones are truncated.
"""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, InitTracker, RewardSum, SerialEnv, StepCounter


class Tagged(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.random(), 0, self.np_random.integers(2, 9), 0])
        return self.seen, {}

    def step(self, action):
        self.seen[1], self.seen[3] = self.seen[1] + 1, action[0]  # in place, as drivers do
        t, length = self.seen[1:3]
        assert t <= length, "stepped past its end"
        ended = t == length
        return self.seen.copy(), t, ended and length % 2 == 0, ended and length % 2 == 1, {"success": t == 4}


def sync(num_envs, mode):
    return SyncVectorEnv([Tagged] * num_envs, autoreset_mode=AutoresetMode(mode))


def in_processes(num_envs, shared_memory):
    return AsyncVectorEnv([Tagged] * num_envs, shared_memory=shared_memory, context="fork")


class Tensors:
    """The task on one tensor, with torch's global generator."""

    def __init__(self, count, length=None):
        self.seen, self.length = torch.zeros(count, 4), length

    def restart(self, mask):
        first = torch.zeros_like(self.seen)
        first[:, 0], first[:, 2] = torch.rand(len(first)), self.length or torch.randint(2, 9, (len(first),))
        self.seen.copy_(first.where(mask[:, None], self.seen))

    def advance(self, action):
        self.seen[:, 1] += 1
        self.seen[:, 3] = action[:, 0]
        _, t, length, _ = self.seen.clone().T
        return t, (t == length) & (length % 2 == 0), (t == length) & (length % 2 == 1)


class OwnVector(VectorEnv):
    """Like a GPU simulator: it gives tensors, writes into them later, and ignores masks unless it needs them."""

    single_action_space = Box(-1, 1, (1,))

    def __init__(self, num_envs=3, mode="NextStep"):
        self.num_envs, self.mode, self.task = num_envs, mode, Tensors(num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode in ("NextStep", "Disabled") else {}

    def reset(self, seed=None, options=None):
        self.ended = torch.zeros(self.num_envs, dtype=torch.bool)
        masked = options and self.mode == "Disabled"
        self.task.restart(torch.from_numpy(options["reset_mask"]) if masked else ~self.ended)
        return self.task.seen, {}

    def step(self, action):
        assert isinstance(action, torch.Tensor)
        reward, terminated, truncated = self.task.advance(action)
        info = {"success": reward == 4}
        if self.mode == "NextStep":
            self.task.restart(self.ended)
            terminated, truncated = terminated & ~self.ended, truncated & ~self.ended
        self.ended = terminated | truncated
        if self.mode in ("SameStep", "Lost") and self.ended.any():
            info |= {"final_observation": self.task.seen.clone()} if self.mode == "SameStep" else {}
            self.task.restart(self.ended)
        return self.task.seen, reward, terminated, truncated, info


class InTorchRL(EnvBase):
    def __init__(self, count, length):
        super().__init__(batch_size=[count])
        self.task, flag = Tensors(count, length), Categorical(2, (count, 1), dtype=torch.bool)
        self.observation_spec = Composite(observation=Unbounded((count, 4)), shape=[count])
        self.action_spec, self.reward_spec = Bounded(-1, 1, (count, 1)), Unbounded((count, 1))
        self.done_spec = Composite(done=flag, terminated=flag.clone(), truncated=flag.clone(), shape=[count])

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, data):
        everyone = torch.ones(*self.batch_size, 1, dtype=torch.bool)
        self.task.restart((everyone if data is None else data.get("_reset", everyone))[:, 0])
        return TensorDict({"observation": self.task.seen.clone()}, self.batch_size)

    def _step(self, data):
        reward, terminated, truncated = (column[:, None] for column in self.task.advance(data["action"]))
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        return TensorDict({"observation": self.task.seen.clone(), "reward": reward, **flags}, self.batch_size)


def torchrl_batch(num_envs, length=None):
    env = InTorchRL(num_envs, length).append_transform(StepCounter(20))
    return env.append_transform(InitTracker()).append_transform(RewardSum())


class _Copying(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation.copy()


def torchrl_single():
    return GymWrapper(_Copying(Tagged())).append_transform(StepCounter(20))


def torchrl_serial(num_envs):
    return SerialEnv(num_envs, torchrl_single)


def torchrl_over_vector(num_envs):
    return GymWrapper(sync(num_envs, "SameStep"))


class Asymmetric(gymnasium.Env):
    """One step, whose reward only the entry `critic` foretells."""

    action_space = Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {
            "actor": np.float32([5, 7]) + self.np_random.normal(size=2),
            "critic": self.np_random.random(),
        }
        return self.seen, {}

    def step(self, action):
        return self.seen, 4 * self.seen["critic"], True, False, {}
