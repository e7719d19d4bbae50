"""`canter status` and `canter report` on a sweep of 200 runs: 4 methods, 10 tasks and 5 seeds.

The runs are made up, in the shape of 3,000 episodes of the default agent: 18,000 rows and 150 evaluations each.

python benchmarks/sweep_report.py [FOLDER]
"""

import dataclasses
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from common import record

import canter
from canter.cfgs.resolve import resolve
from canter.cluster.sweep import Job, Sweep

METHODS = ("agent=iqrl", "agent=iqrl agent.lr=0.001", "agent=sac", "agent=sac-classic")
TASKS = (
    *("cartpole-swingup", "cheetah-run", "cup-catch", "dog-run", "finger-spin"),
    *("humanoid-walk", "quadruped-walk", "reacher-easy", "walker-run", "walker-walk"),
)
FILLER = json.dumps({f"train/a_loss_or_norm_{index}": 0.123456789012345 for index in range(12)}) + "\n"


def make(sweep):
    rng, names = np.random.default_rng(0), []
    for method, task in itertools.product(METHODS, TASKS):
        overrides = [*method.split(), f"env={task}"]
        config = dataclasses.asdict(resolve(canter.load_config(*overrides)))
        pace = rng.uniform(2e5, 2e6)
        for seed in range(1, 6):
            names.append(str(len(names)))
            job = Job(sweep.dir / names[-1])
            job.replan(overrides=[*overrides, f"seed={seed}"], task=task, config=config | {"seed": seed})
            job.mark("finished")
            saved = yaml.dump({"format_version": 1, **job.plan["config"]}, Dumper=yaml.CSafeDumper)
            (job.dir / "config.yaml").write_text(saved)
            speed = rng.uniform(90, 110)
            with (job.dir / "metrics.jsonl").open("w") as file:
                for step in range(20_000, 3_000_001, 20_000):
                    score = 950 * -np.expm1(-step / pace * speed / 100) + rng.normal(0, 15)
                    row = {"env_step": step, "update": step // 2, "elapsed_time": step / speed}
                    file.write(FILLER * 119 + json.dumps(row | {"eval/episodic_return": score}) + "\n")
    sweep.update(jobs=names)


def seconds(command, folder):
    start = time.perf_counter()
    root = Path(__file__).parent.parent
    subprocess.run(
        [sys.executable, "-m", "canter", command, folder], check=True, cwd=root, stdout=subprocess.DEVNULL
    )
    return round(time.perf_counter() - start, 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Sweep(sys.argv[1] if sys.argv[1:] else scratch)
        if not sweep.file.exists():
            make(sweep)
        size = sum(path.stat().st_size for path in sweep.dir.glob("*/metrics.jsonl"))
        results = {"runs": len(sweep.jobs), "metrics_gb": round(size / 1e9, 2)}
        results |= {f"{command}_s": seconds(command, sweep.dir) for command in ("status", "report")}
    print(results)
    record("sweep_report", results)
