"""The time of one iQRL update, sampling included, against a stand-in for the authors' code.

    python benchmarks/iqrl_update.py [walker-walk|dog-run] [overrides...]

Their code is not on PyPI. Timed beside float32 products of 256x2048 by 2048x512, its update took as long as
55 GFLOP of them at the walker-walk defaults, and 100 GFLOP at dog-run's. So those products are the clock here,
timed in turns with canter so that both meet the same machine.
"""

import statistics
import sys
import time
from contextlib import ExitStack

import torch
from common import record
from trainers import spread

from canter import load_config
from canter.agents.common.graphs import Graphs
from canter.cfgs.resolve import resolve
from canter.training.ranks import Ranks
from canter.training.setup import set_up
from canter.utils.devices import has_fast_bf16, pick_device, reusing_freed_memory

AUTHORS_GFLOP = {"walker-walk": 55, "dog-run": 100}
ROUNDS, UPDATES = 7, 10


def seconds_per_gflop():
    a, b = torch.randn(256, 2048), torch.randn(2048, 512)
    a @ b
    start = time.perf_counter()
    for _ in range(100):
        a @ b
    return (time.perf_counter() - start) / (100 * 2 * 256 * 2048 * 512 / 1e9)


def updater(cleanup, *overrides):
    cfg = resolve(load_config("agent=iqrl", "device=cpu", *overrides))
    cfg.device = cfg.agent.device = pick_device(cfg.device)
    parts = set_up(cfg, Ranks(cfg.device), cleanup)
    graphs = Graphs(parts.agent, parts.cfg.compile, parts.cfg.agent.captures)
    for _ in range(1000):
        parts.source.collect(idle=True)

    def seconds_per_update(count):
        start = time.perf_counter()
        for batch in parts.batches.stream(range(count), cfg.prefetch, 0):
            metrics = graphs.call(parts.agent.update, batch.to(parts.agent.device))
        assert metrics["critic_loss"].isfinite()  # which also waits for a GPU
        return (time.perf_counter() - start) / count

    seconds_per_update(22)  # compiles, and passes the first checks of the recorded steps
    return seconds_per_update


def main(task="walker-walk", *overrides):
    precisions = (
        ["fp32", "bf16"] if has_fast_bf16("cuda" if "device=cuda" in overrides else "cpu") else ["fp32"]
    )
    settings = [
        f"precision={precision} compile={compiled}"
        for precision in precisions
        for compiled in ("false", "true")
    ]
    with ExitStack() as cleanup, reusing_freed_memory():
        timers = {name: updater(cleanup, f"env={task}", *name.split(), *overrides) for name in settings}
        rounds = []
        for _ in range(ROUNDS):
            authors = AUTHORS_GFLOP[task] * seconds_per_gflop()
            seconds = {"authors": authors, **{name: timer(UPDATES) for name, timer in timers.items()}}
            rounds.append({name: round(1000 * value, 2) for name, value in seconds.items()})
    for name in rounds[0]:
        ratios = [times["authors"] / times[name] for times in rounds]
        print(
            f"{name:30}{statistics.median(times[name] for times in rounds):7.2f} ms   {spread(ratios, 'x')}"
        )
    name = "_".join(["iqrl_update", task, *overrides]).replace("=", "-")
    record(name, {"overrides": overrides, "threads": torch.get_num_threads(), "ms": rounds})


if __name__ == "__main__":
    main(*sys.argv[1:])
