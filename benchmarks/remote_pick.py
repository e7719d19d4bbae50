"""The pick task with 20 scripted demonstrations and a scripted operator, against plain SAC with neither.

    python benchmarks/remote_pick.py [SEED...]

Each run is a learner and one actor. Its last checkpoint is scored without help, on seeds that training never uses.
"""

import json
import subprocess
import sys
import tempfile

import numpy as np
from common import ROOT, record

from canter import Run

STEPS, STRETCH = 8000, 1000


def canter(*arguments):
    command = [sys.executable, "-m", "canter", *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(folder, settings, episodes):
    common = [f"num_steps={STEPS}", "num_eval_episodes=0", "device=cpu", "compile=false", "threads=1"]
    canter("train", *settings, *common, "learner.local_actors=1", f"run_dir={folder}")
    score = json.loads(canter("eval", folder, "--checkpoint=last", f"--episodes={episodes}", "--json"))
    rows, result = Run(folder).rows("rollout/"), {}
    for name in ("episodic_success", "intervention_rate"):
        stretches = [
            [row for row in rows if 0 < row["env_step"] - start <= STRETCH]
            for start in range(0, STEPS, STRETCH)
        ]
        means = [np.mean([row.get(f"rollout/{name}", 0) for row in stretch]) for stretch in stretches]
        result[f"training_{name}"] = " ".join(f"{mean:.3f}" for mean in means)
    return {
        "success": score["episodic_success"],
        "episodes": episodes,
        "updates": int(score["checkpoint"]),
        **result,
    }


if __name__ == "__main__":
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        canter("record", f"{scratch}/demos", "env=hil-pick", "operator=scripted")
        methods = {
            "hil": (["recipe=hil-pick", f"dataset.path={scratch}/demos", "operator=scripted"], 100),
            "sac": (
                [
                    "agent=sac-small",
                    "env=hil-pick",
                    "learner.max_lead=100",
                    "learner.publish_every_seconds=1",
                ],
                30,
            ),
        }
        for seed in sys.argv[1:] or ["1"]:
            for name, (settings, episodes) in methods.items():
                results[f"{name}, seed {seed}"] = measure(
                    f"{scratch}/{name}-{seed}", [*settings, f"seed={seed}"], episodes
                )
                record("remote_pick", results)
