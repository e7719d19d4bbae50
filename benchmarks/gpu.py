"""Steps per second of textbook SAC on a GPU, with one update per step. LeanRL reports 725 on an H100.

python benchmarks/gpu.py
"""

import sys
import tempfile
from contextlib import closing

import torch
import trainers
from common import record

SETTINGS = ["agent=sac-classic", "env=cheetah-run", "action_repeat=1", "random_steps=200", "verbose=true"]


def steps_per_second(*options):
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(trainers.canter(folder, *SETTINGS, "num_eval_episodes=0", *options)) as process,
    ):
        process.run_to(1000)
        rates = [round(1000 / process.ms_per_step(3)) for _ in range(5)]
    print(f"{' '.join(options):48}{trainers.spread(rates)}")
    return rates


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    ways = [f"device=cuda compile={a} cuda_graphs={b}" for a in ("false", "true") for b in ("false", "true")]
    record("gpu", {way: steps_per_second(*way.split()) for way in ways})
