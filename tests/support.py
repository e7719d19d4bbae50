"""What many tests need: small configs, real processes, and a run's weights."""

import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

import canter

ROOT = Path(__file__).parent.parent
REACH = ["env=custom", "env.factory=toys:Reach", "max_episode_steps=20"]
COUNTING = ["env=custom", "env.factory=toys:Counting", "max_episode_steps=5"]
TINY = {
    "iqrl": ["agent=iqrl", "agent.mlp_dims=[32]", "agent.enc_mlp_dims=[32]", "agent.latent_dim=8"],
    "sac": ["agent=sac-small", "agent.critic_dims=[32]", "agent.actor_dims=[32]"],
    "sac-classic": ["agent=sac-classic", "agent.critic_dims=[32]", "agent.actor_dims=[32]"],
}
SHORT = [
    *("num_episodes=6", "random_episodes=2", "eval_every_episodes=2", "num_eval_episodes=2"),
    *("agent.batch_size=16", "agent.logging_freq=10", "device=cpu"),
]


def train(run_dir, *overrides):
    """Train in this process. Of two overrides of one key, the later counts."""
    return canter.train(canter.load_config(*overrides, f"run_dir='{run_dir}'"))


def start(*arguments, **options):
    """`canter <arguments>` as a process of its own, with both its outputs in one pipe."""
    command = [sys.executable, "-m", "canter", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def weights(run_dir, checkpoint="last"):
    """Every tensor of a checkpoint: networks, targets, optimisers and random state."""
    folder = Path(run_dir, "checkpoints", checkpoint)
    files = sorted(folder.glob("*.safetensors"))
    return {
        f"{file.stem}/{k}": v for file in files for k, v in safetensors.torch.load(file.read_bytes()).items()
    }


def assert_same_weights(one, other):
    assert weights(one)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
