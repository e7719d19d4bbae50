"""The whole training loop of `sac-classic` beside Stable-Baselines3's and SBX's SAC, whose settings it shares.

    python benchmarks/sac_loop.py PEERS_PYTHON

Every process stays alive, and they take turns. Times are per environment step, of which a decision has two.
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack, closing

import trainers
from common import record

ROUNDS, SECONDS = 5, 2.5
SETTINGS = ["device=cpu", "verbose=true", "num_eval_episodes=0", "random_steps=200"]


def in_turns(python, task, peers):
    """Each trainer's milliseconds per step in every round, and the seconds that each peer takes to start."""
    with ExitStack() as cleanup:
        running, firsts = {}, {}
        for name in peers:
            arguments = ["--steps", 10**7, "--every", 100, "--episodes", 0]
            running[name] = cleanup.enter_context(closing(trainers.peer(python, name, task, *arguments)))
            firsts[name] = running[name].run_to(400)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        ours = trainers.canter(folder, "agent=sac-classic", f"env={task}", *SETTINGS)
        running["canter"] = cleanup.enter_context(closing(ours))
        ours.run_to(400)
        rounds = [{name: each.ms_per_step(SECONDS) for name, each in running.items()} for _ in range(ROUNDS)]
    ms = {name: [times[name] for times in rounds] for name in running}
    start = {name: end - step * statistics.median(ms[name]) / 1000 for name, (step, end) in firsts.items()}
    return {"ms_per_step": ms, "start_s": {name: round(seconds, 1) for name, seconds in start.items()}}


def main(python):
    results = {task: in_turns(python, task, trainers.PEERS) for task in ("walker-walk", "dog-run")}
    for task, result in results.items():
        ms = result["ms_per_step"]
        for name, times in ms.items():
            ratios = [theirs / ours for theirs, ours in zip(times, ms["canter"], strict=True)]
            print(f"{task:13}{name:17}{statistics.median(times):6.2f} ms   {trainers.spread(ratios, 'x')}")
    record("sac_loop", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
