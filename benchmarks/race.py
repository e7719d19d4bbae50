"""Seconds until walker-walk scores 900: `recipe=sac-quick` and a tuned SBX take turns, each from a cold start.

    python benchmarks/race.py PEERS_PYTHON [SEED ...]

Start-up and compiling count. The 5 evaluation episodes every 10,000 steps do not.
"""

import json
import statistics
import sys
import tempfile
from contextlib import closing

import trainers
from common import record

from canter import Run

TASK, SCORE, MOST_STEPS = "walker-walk", 900, 150_000


def ours(seed):
    with tempfile.TemporaryDirectory() as folder:
        settings = ["recipe=sac-quick", f"env={TASK}", f"seed={seed}", f"num_steps={MOST_STEPS}"]
        with closing(trainers.canter(folder, *settings)) as trainer:
            for step, seconds, _ in trainer.rows():
                rows = Run(folder).rows("eval/")
                yield (
                    step,
                    seconds - sum(row["time/eval_s"] for row in rows),
                    rows[-1]["eval/episodic_return"],
                )


def sbx(python, seed):
    arguments, evaluating = ["--tuned", "--seed", seed, "--steps", MOST_STEPS, "--episodes", 5], 0
    with closing(trainers.peer(python, "sbx", TASK, *arguments)) as trainer:
        for step, seconds, line in trainer.rows():
            row = json.loads(line)
            evaluating += row["eval_s"]
            yield step, seconds - evaluating, row["return"]


def until_good(curve):
    """A run that never gets there is given the time at which it ends."""
    points = []
    with closing(curve):
        for step, seconds, score in curve:
            points.append({"step": step, "seconds": round(seconds, 1), "return": round(score)})
            if score >= SCORE:
                break
    return points


def main(python, *seeds):
    results = {"canter": {}, "sbx": {}}
    for seed in seeds or range(1, 6):
        for name, curve in ("canter", ours(seed)), ("sbx", sbx(python, seed)):
            results[name][seed] = until_good(curve)
            print(name, seed, results[name][seed][-1], flush=True)
    medians = {
        name: statistics.median(c[-1]["seconds"] for c in each.values()) for name, each in results.items()
    }
    print(medians, f"{medians['sbx'] / medians['canter']:.2f}x")
    record("race", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
