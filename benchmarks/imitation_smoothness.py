"""How much Diffusion Policy moves from step to step, as a multiple of what its demonstrations do.

    python benchmarks/imitation_smoothness.py NAME OVERRIDE ...

The overrides give a dataset and whatever else differs from `agent=diffusion`. The policy learns from the state
alone, and is scored on its training episodes and on any that are held out. The result is stored under NAME.
"""

import sys
import tempfile

import numpy as np
import torch
from common import record, stored, train

from canter.agents.common.building import build_agent
from canter.buffers.dataset import open_dataset
from canter.deploy.loading import load_trained
from canter.evaluation.validation import play_along, scores
from canter.runs.resume import saved_config

BASE = "agent=diffusion env=none agent.obs_types=[state] offline_steps=1500 device=cpu threads=1 seed=42"


@torch.no_grad()
def measure(run):
    cfg, result = saved_config(run), {}
    dataset = open_dataset(cfg.dataset, keys=["state"])
    agent = build_agent(cfg.agent, run.spec)
    agent.policy = load_trained(run, "last", "cpu").policy
    for split in ("train", "valid") if dataset.valid else ("train",):
        torch.manual_seed(0)
        scored = scores(agent, getattr(dataset, split), 1024, 0)
        played = [play_along(agent.policy, episode) for episode in dataset.episodes(split)]
        true, predicted = np.sum([[np.abs(np.diff(x, axis=0)).sum() for x in pair] for pair in played], 0)
        result[split] = {
            "action_error": round(scored["valid/action_error"], 4),
            "motion_ratio": round(scored["valid/motion_ratio"], 2),
            "episode_motion_ratio": round(float(predicted / true), 2),
        }
    return result


def main(name, *overrides):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        result = measure(train(folder, *BASE.split(), *overrides))
    print(name, result)
    result["overrides"] = [each for each in overrides if not each.startswith("dataset.path=")]
    record("imitation_smoothness", stored("imitation_smoothness") | {"base": BASE, name: result})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
