"""The runs that are tried on a device: on a GPU by test_gpu.py, and on a fake one by test_devices.py."""

import traceback
from contextlib import contextmanager
from pathlib import Path

import imitation_support
import imitation_toys
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from imitation_support import made
from support import REACH, ROOT, SHORT, TINY
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, StepCounter

from canter.buffers.episode import Episode
from canter.buffers.formats.lerobot_writer import LeRobotWriter
from canter.utils.spec import Feature, Spec

ENVS, NUMBERS = 7, 6
ARM = ["env=custom", "env.factory=device_cases:Arm", "max_episode_steps=5"]
CAMERAS = [*imitation_toys.ENV, "+env.kwargs.speaks=false", "agent.obs_types=[state,pixels]"]
RLPD = ["agent=rlpd", "agent.critic_dims=[32]", "agent.actor_dims=[32]"]
REWARDS = {
    "sac": [*TINY["sac"], *REACH, "agent.num_critics=3", "agent.q_sample_size=2"],
    "sac-classic": [*TINY["sac-classic"], *REACH],
    "sac, cameras": [*TINY["sac"], *CAMERAS, "agent.normalize_observations=true"],
    "iqrl": [*TINY["iqrl"], *REACH, "agent.q_dropout=0.1", "agent.use_rew_loss=true"],
    "iqrl, cameras": [*TINY["iqrl"], *CAMERAS],
    "rlpd, gripper, dataset": [*RLPD, *ARM, "agent.gripper_choices=3", "offline_steps=2"],
    "td3": [f"plugins=[{ROOT / 'examples/td3.py'}]", "agent=td3", *REACH],
}
DEMONSTRATIONS = {
    "diffusion": ["agent.obs_types=[state,goal.state]", "agent.goal_steps=[2,4]", "agent.relative_to=[0]"],
    "diffusion, trunk": ["agent.obs_types=[state,pixels,instruction]", "agent.accumulate=2"],
    "unet, cameras": ["agent.obs_types=[state,pixels]", "agent.vision.colour=0.2", "agent.sampler=ddpm"],
    "act, cameras": [
        "agent.obs_types=[state,pixels,instruction,goal.state]",
        "agent.dropout=0.1",
        "agent.ensemble_decay=0.01",
    ],
    "act, long chunks": ["agent.horizon=200", "agent.width=128", "agent.heads=2", "agent.decoder_layers=2"],
}
SIMULATORS = {
    "torchrl": [*TINY["sac"], "env.factory=device_cases:in_torchrl", "agent.normalize_observations=true"],
    "vector": [*TINY["iqrl"], "env.factory=device_cases:InGymnasium", "agent.critic_obs_types=[speed]"],
    "vector, dataset": [*TINY["sac"], "env.factory=device_cases:InGymnasium", "env.state=[joints]"],
}


def settings(case, device="cuda"):
    """Those of a whole run, and the budgets that stop it part of the way and finish it."""
    if case in REWARDS:
        return [*SHORT, *REWARDS[case], *_data(case), f"device={device}"], "num_episodes=4", "num_episodes=6"
    own = [*DEMONSTRATIONS[case], "agent.decay_steps=6", "eval_every_updates=3", "dataset.valid_fraction=0.2"]
    own += [f"agent.vision.trunk={made(imitation_toys.image_model)}"] if "trunk" in case else []
    whole = imitation_support.settings(case.split(",")[0], *own, f"device={device}")
    return whole, "offline_steps=3", "offline_steps=6"


def simulated(case, device):
    """A run whose simulator is on the learner's device."""
    budget = ["num_steps=70", "random_steps=28", "agent.utd_ratio=0.1", "agent.logging_freq=2"]
    env = ["env=custom", f"+env.kwargs.device={device}", f"num_envs={ENVS}", "max_episode_steps=6"]
    return [*SHORT, *env, *SIMULATORS[case], *_data(case), *budget, "eval_every_steps=70", f"device={device}"]


def _data(case):
    return [f"dataset.path={made(arm_demonstrations)}"] if "dataset" in case else []


class Arm:
    """One arm on the host. The action is how far each joint moves."""

    metadata, action_space = {}, Box(-1, 1, (NUMBERS,))

    def reset(self, seed=None):
        self.joints = np.random.default_rng(seed).uniform(-1, 1, NUMBERS)
        return self.joints, {}

    def step(self, action):
        self.joints = self.joints + 0.1 * action
        return self.joints, -np.abs(self.joints).mean(), False, False, {}

    def close(self):
        pass


def arm_demonstrations(out):
    writer = LeRobotWriter(out, Spec({"state": Feature((NUMBERS,))}, [-1.0] * NUMBERS, [1.0] * NUMBERS), "")
    for seed in range(3):
        joints = np.float32(Arm().reset(seed)[0] * 0.9 ** np.arange(6)[:, None])
        never = np.zeros(5, bool)
        writer.add(Episode({"state": joints}, -joints[:-1], -np.abs(joints[1:]).mean(1), never, never))
    writer.commit()
    return out


class Arms:
    """Many of them in torch. An episode lasts 3, 4 or 5 steps."""

    def __init__(self, count, device):
        self.joints, self.speed = torch.zeros(2, count, NUMBERS, device=device)
        self.steps = torch.zeros(count, device=device)
        self.lengths = 3 + torch.arange(count, device=device) % 3

    def restart(self, mask):
        self.joints = (2 * torch.rand_like(self.joints) - 1).where(mask[:, None], self.joints)
        self.speed, self.steps = self.speed * ~mask[:, None], self.steps * ~mask

    def advance(self, action):
        """The reward, and whether the episode is over. An action on the host raises here."""
        self.joints, self.speed, self.steps = self.joints + 0.1 * action, action, self.steps + 1
        return -self.joints.abs().mean(1), self.steps >= self.lengths


class InGymnasium(VectorEnv):
    single_action_space = Box(-1, 1, (NUMBERS,))
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs, device):
        self.num_envs, self.arms = num_envs, Arms(num_envs, device)

    def observe(self):
        return {"joints": self.arms.joints, "speed": self.arms.speed}

    def reset(self, seed=None, options=None):
        self.arms.restart(self.arms.steps >= 0)
        return self.observe(), {}

    def step(self, action):
        reward, over = self.arms.advance(action)
        info = {"final_obs": self.observe(), "final_info": {"success": reward > -0.4}}
        self.arms.restart(over)
        return self.observe(), reward, over, torch.zeros_like(over), info


class InTorchRL(EnvBase):
    def __init__(self, count, device):
        super().__init__(batch_size=[count], device=device)
        self.arms, flag = Arms(count, device), Categorical(2, (count, 1), dtype=torch.bool)
        self.observation_spec = Composite(joints=Unbounded((count, NUMBERS)), shape=[count])
        self.action_spec, self.reward_spec = Bounded(-1, 1, (count, NUMBERS)), Unbounded((count, 1))
        self.done_spec = Composite(done=flag, terminated=flag.clone(), shape=[count])

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, data):
        mask = None if data is None else data.get("_reset", None)
        self.arms.restart(self.arms.steps >= 0 if mask is None else mask[:, 0])
        return TensorDict({"joints": self.arms.joints}, self.batch_size, self.device)

    def _step(self, data):
        reward, over = (column[:, None] for column in self.arms.advance(data["action"]))
        entries = {"joints": self.arms.joints, "reward": reward, "terminated": over, "done": over.clone()}
        return TensorDict(entries, self.batch_size, self.device)


def in_torchrl(num_envs, device):
    return InTorchRL(num_envs, device).append_transform(StepCounter(6))


class _HostCopies(TorchDispatchMode):
    # Checkpoints and logged metrics, and what is read once: the action bounds and a dataset's returns.
    EXCUSED = frozenset(
        {
            ("state.py", "save"),
            ("averages.py", "fetch"),
            ("torchrl.py", "__init__"),
            ("returns.py", "calibrate"),
        }
    )

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu:
            for source in (each for each in args if isinstance(each, torch.Tensor) and not each.is_cpu):
                self.judge(source)
        return result

    def judge(self, source):
        """Rewards and flags are one number, or rows of one number per environment. All else has NUMBERS columns."""
        frames = [
            (Path(frame.f_code.co_filename).name, frame.f_code.co_name)
            for frame, _ in traceback.walk_stack(None)
        ]
        is_scalars = source.numel() <= 5 * ENVS and not any(size % NUMBERS == 0 for size in source.shape)
        if not is_scalars and not self.EXCUSED.intersection(frames):
            self.found.append((list(source.shape), frames[:12]))


@contextmanager
def host_copies():
    """Lists the shape and the callers of each copy to the host that may hold observations or actions."""
    with _HostCopies() as mode:
        yield mode.found
