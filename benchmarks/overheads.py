"""What canter adds around the physics and the updates: collecting, evaluating, logging and starting.

python benchmarks/overheads.py [stepping] [bookkeeping] [starting]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np
import trainers
from common import ROOT, record, stored

import canter
from canter.agents.common import graphs
from canter.cfgs.resolve import resolve
from canter.envs.env import Env
from canter.envs.slots import Slots
from canter.training.loop import Loop
from canter.training.ranks import Ranks
from canter.training.setup import set_up
from canter.utils import signals
from canter.utils.matching import Alignment

ROUNDS, DECISIONS = 5, 500
CHECKS = {
    "checks": [
        (Alignment, "observation"),
        (Alignment, "to_given"),
        (Env, "_bounded"),
        (Slots, "_check_finite"),
    ],
    "purity": [(graphs._Variant, "_compare"), (graphs._State, "gather")],
}


def microseconds(work, decisions=DECISIONS):
    start = time.perf_counter()
    work()
    return round(1e6 * (time.perf_counter() - start) / decisions)


def stepping():
    """One decision, policy included, against two bare dm_control steps with the same actions."""
    results = {}
    for task in ("cartpole-swingup", "walker-walk", "dog-run"):
        settings = ["agent=sac-small", f"env={task}", "device=cpu", "random_episodes=0", "run_dir=unused"]
        with ExitStack() as cleanup, signals.deferred():
            parts = set_up(resolve(canter.load_config(*settings)), Ranks("cpu"), cleanup)
            results[task] = rounds = [_one_round(parts, number) for number in range(ROUNDS + 1)][1:]
        for name in ("collect", "evaluate"):
            shares = [times[name] / (1.5 * times["bare"] + 150) for times in rounds]
            medians = [statistics.median(times[key] for times in rounds) for key in (name, "bare")]
            print(
                f"{task:17}{name:9}{medians[0]:5} us, bare {medians[1]:5} us; of 1.5 x bare + 150:", end=" "
            )
            print(trainers.spread(shares))
    return results


def _one_round(parts, number):
    collect = microseconds(lambda: [parts.source.collect(True) for _ in range(DECISIONS)])
    actions = list(parts.experience.online.episodes())[-1]["action"][:-1]
    bare = parts.source.env.simulator.env  # the collector is between two episodes
    times = {
        "collect": collect,
        "bare": microseconds(lambda: [bare.reset(), *map(bare.step, actions.repeat(2, axis=0))]),
    }
    episodes = parts.cfg.num_eval_episodes
    return times | {"evaluate": microseconds(lambda: parts.evaluator.play(number), episodes * DECISIONS)}


def bookkeeping():
    """The share of a run that goes to logging, checkpoints and checks, with the quickest agent and 1M steps stored."""
    spent, result, run = {"logging": 0.0, "checkpoints": 0.0, "checks": 0.0, "purity": 0.0}, {}, Loop.run

    def timed(kind, method):
        def wrapper(*arguments):
            start = time.perf_counter()
            returned = method(*arguments)
            spent[kind] += time.perf_counter() - start
            return returned

        return wrapper

    def filled(loop):
        replay, rng = loop.experience.online, np.random.default_rng(0)
        rows = {
            key: rng.uniform(-1, 1, (501, *column.shape[1:])).astype(column.dtype)
            for key, column in replay.rows(0, 0).items()
        }
        rows |= {"back": np.minimum(np.arange(501), 1), "terminated": np.zeros(501, bool)}
        for _ in range(2000):
            replay.restore(replay.written, rows)
        loop.save()
        loop.save, loop._log_training = timed("checkpoints", loop.save), timed("logging", loop._log_training)
        loop.experience.log = timed("logging", loop.log)
        loop.state.averages.add = timed("logging", loop.state.averages.add)
        result["run_s"] = microseconds(lambda: run(loop), 1) / 1e6

    settings = ["agent=sac-small", "env=walker-walk", "device=cpu", "num_episodes=40", "random_episodes=0"]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Loop, "run", filled),
        ExitStack() as patches,
    ):
        for kind, methods in CHECKS.items():
            for owner, name in methods:
                patches.enter_context(mock.patch.object(owner, name, timed(kind, getattr(owner, name))))
        canter.train(canter.load_config(*settings, f"run_dir={folder}"))
    print({kind: f"{seconds / result['run_s']:.2%}" for kind, seconds in spent.items()})
    return result | {f"{kind}_s": round(seconds, 3) for kind, seconds in spent.items()}


def starting():
    def command(*arguments):
        line = [sys.executable, ROOT / "train.py", *arguments]
        return round(microseconds(lambda: subprocess.run(line, capture_output=True), 1) / 1e6, 2)

    def first_step(*settings):
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(trainers.canter(folder, *settings, "verbose=true", "max_episode_steps=1")) as process,
        ):
            return round(process.run_to(1)[1], 2)

    timers = {
        "--help": lambda: command("--help"),
        "a misspelt key": lambda: command("agent.lrr=1"),
        "an impossible value": lambda: command("agent.lr=-1"),
        "first step, walker-walk": lambda: first_step("env=walker-walk"),
        "first step, dog-run": first_step,
    }
    results = {name: [timer() for _ in range(3)] for name, timer in timers.items()}
    for name, seconds in results.items():
        print(f"{name:25}{trainers.spread(seconds, ' s')}")
    return results


if __name__ == "__main__":
    parts = {each.__name__: each for each in (stepping, bookkeeping, starting)}
    for name in sys.argv[1:] or parts:
        record("overheads", stored("overheads") | {name: parts[name]()})
