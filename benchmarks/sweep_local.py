"""Four small runs as a local sweep, against the same four commands one after another.

python benchmarks/sweep_local.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import record

SEEDS = (1, 2, 3, 4)
RUN = "agent=sac-small env=cartpole-swingup action_repeat=4 num_episodes=5 random_episodes=1 num_eval_episodes=2"


def seconds(*overrides):
    command = [
        sys.executable,
        Path(__file__).parent.parent / "train.py",
        *overrides,
        *RUN.split(),
        "device=cpu",
    ]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - start, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seeds = f"seed={','.join(map(str, SEEDS))}"
        sweep = seconds("-m", seeds, "hydra/launcher=local", f"hydra.sweep.dir={folder}/sweep")
        alone = [seconds(f"seed={seed}", f"run_dir={folder}/{seed}") for seed in SEEDS]
    results = {
        "run": RUN,
        "seeds": SEEDS,
        "alone_s": alone,
        "sweep_s": sweep,
        "speedup": round(sum(alone) / sweep, 2),
    }
    print(results)
    record("sweep_local", results)
