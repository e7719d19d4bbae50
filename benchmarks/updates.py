"""Milliseconds per update of whole runs, beside another checkout of canter. They take turns on the same cores.

    python benchmarks/updates.py OTHER_CHECKOUT

Updates are made in long stretches between episodes, so that collecting plays almost no part. `per decision` is the
whole loop of one environment, with an update after every step.
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from common import ROOT, record
from trainers import Trainer, spread

ROUNDS = 5
COMMON = [
    "env=walker-walk",
    "device=cpu",
    "verbose=true",
    "num_eval_episodes=0",
    "random_episodes=1",
    "compile=true",
]
STRETCHES = ["agent.update_every=episode", "agent.utd_ratio=1000"]
WORK = {
    "iqrl": ["agent=iqrl", *STRETCHES, "agent.logging_freq=10"],
    "sac": ["agent=sac", *STRETCHES, "agent.logging_freq=30"],
    "sac-small": ["agent=sac-small", *STRETCHES],
    "sac-small, per decision": ["agent=sac-small"],
}


class Updating(Trainer):
    counter = r"update (\d+):"


def main(other):
    results = {}
    for name, settings in WORK.items():
        with ExitStack() as cleanup:
            running = {}
            for side, root in ("other", Path(other)), ("this", ROOT):
                folder = cleanup.enter_context(tempfile.TemporaryDirectory())
                command = [sys.executable, root / "train.py", f"run_dir={folder}", *COMMON, *settings]
                running[side] = cleanup.enter_context(closing(Updating(command)))
            for each in running.values():  # which compile side by side
                each.run_to(30)
            rounds = [{side: each.ms_per_step(2) for side, each in running.items()} for _ in range(ROUNDS)]
        results[name] = rounds = rounds[
            1:
        ]  # the first reads lines that piled up while the other side compiled
        medians = {side: statistics.median(times[side] for times in rounds) for side in running}
        print(
            f"{name:25}{medians}  {spread([times['other'] / times['this'] for times in rounds], 'x')}",
            flush=True,
        )
    record("updates", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
