"""What actors cost a learner, how steady they are, and how much they can send. All on loopback, with TLS.

    python benchmarks/remote_speed.py streaming | streaming_robot | throughput | soak

The learner and each actor are processes of their own, forked to save the time of their imports.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import torch
from common import record
from gymnasium.spaces import Box

import canter
import canter.training.train
from canter.remote.actor import Actor, Options
from canter.remote.link import Link

fork = multiprocessing.get_context("fork")
COMMON = ["agent=rlpd", "device=cpu", "compile=false", "num_episodes=100000", "eval_every_episodes=100000"]
FACTORY = "remote_speed:Still"


class Still(gymnasium.Env):
    """Costs nothing to step. It has 18 numbers, and perhaps two 128x128 cameras of noise."""

    action_space = Box(-1, 1, (4,))

    def __init__(self, cameras):
        rng = np.random.default_rng(0)
        self.seen = {"state": rng.normal(size=18)}
        if cameras:
            self.seen["pixels"] = {name: rng.integers(256, size=(128, 128, 3), dtype="u1") for name in "ab"}

    def reset(self, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, False, False, {}


def still(cameras):
    seen = "[state,pixels]" if cameras else "[state]"
    env = ["env=custom", f"env.factory={FACTORY}", f"+env.kwargs.cameras={cameras}", "max_episode_steps=100"]
    return [*env, f"agent.obs_types={seen}"]


def learn(folder, settings):
    sys.stdout = sys.stderr
    with suppress(KeyboardInterrupt):
        canter.train(canter.load_config(*COMMON, *settings, f"run_dir={folder}"))


def act(folder, own, stop, delays):
    torch.set_num_threads(1)
    with closing(Link(folder / "actor.token")) as link, ExitStack() as cleanup:
        actor = Actor(link, Options(folder / "spool", 256, 60, settings=own), stop.is_set, cleanup)
        actor.run()
    delays.extend(actor.metronome.delays)


@contextmanager
def running(settings, actors, ready):
    """Gives the run, its processes and the actors' delays, once a row of metrics mentions `ready`."""
    own = {"env.factory": FACTORY} if "env=custom" in settings else {}
    settings = [*settings, "learner.listen=0"] if actors else settings
    with tempfile.TemporaryDirectory() as name, fork.Manager() as manager:
        folder, stop, delays = Path(name), fork.Event(), manager.list()
        processes = [fork.Process(target=learn, args=(folder, settings))]

        def wait_until(condition):
            while not condition():
                assert all(process.is_alive() for process in processes)
                time.sleep(0.2)

        processes[0].start()
        try:
            wait_until((folder / ("actor.token" if actors else "metrics.jsonl")).exists)
            for _ in range(actors):
                processes.append(fork.Process(target=act, args=(folder, own, stop, delays)))
                processes[-1].start()
            wait_until(lambda: canter.Run(folder).rows(ready))
            result = {"run": canter.Run(folder), "processes": processes}
            yield result
        finally:
            stop.set()
            for process in processes[1:]:
                process.join()
            processes[0].kill()
            processes[0].join()
        result["delays"] = np.array(list(delays))


def rate(run, counter, mention, seconds):
    """How fast `counter` rises, between the first and the last row of the next `seconds`."""
    before = len(run.rows(mention))
    time.sleep(seconds)
    first, *_, last = run.rows(mention)[before:]
    return round((last[counter] - first[counter]) / (last["elapsed_time"] - first["elapsed_time"]), 1)


def steadiness(delays):
    return {
        "steps": len(delays),
        "within_10_ms": round(float((delays < 0.01).mean()), 4),
        "delay_ms": {f"p{q}": round(1000 * np.percentile(delays, q), 2) for q in (50, 99, 100)},
    }


def streaming(env=("env=hil-pick",)):
    """An actor at 10 Hz. Alone is a run with no server, in a long stretch of updates."""
    settings, rounds, delays = [*env, "random_steps=0", "agent.logging_freq=20"], [], []
    for _ in range(4):
        with running([*settings, "agent.utd_ratio=100000"], 0, "train/") as alone:
            before = rate(alone["run"], "update", "train/", 8)
        with running([*settings, "learner.run_freely=true", "learner.actor_hz=10"], 1, "train/") as both:
            after = rate(both["run"], "update", "train/", 12)
        rounds.append({"alone": before, "with_actor": after, "kept": round(after / before, 3)})
        delays.append(both["delays"])
    return {"updates_per_second": rounds, "actor": steadiness(np.concatenate(delays))}


def streaming_robot():
    """As with a real robot, no physics competes for the cores."""
    return streaming(still(False))


def throughput():
    """Steps into the replay buffer. The warm-up never ends, so there are no updates and actions are random."""
    result = {}
    for cameras in (False, True):
        for actors in (1, 8):
            settings = [*still(cameras), "random_episodes=100000", "buffer_size=2000", "threads=1"]
            with running([*settings, "learner.max_lead=2000"], actors, "rollout/") as busy:
                time.sleep(2)
                result[f"{actors=}, {cameras=}"] = rate(busy["run"], "env_step", "rollout/", 5)
    return {"transitions_per_second": result}


def soak():
    """Ten minutes of one actor with cameras at 10 Hz, with a buffer that is full after 30 seconds."""
    settings = [*still(True), "random_episodes=0", "buffer_size=300", "learner.actor_hz=10", "threads=1"]
    settings += [
        "agent.batch_size=8",
        "agent.utd_ratio=0.1",
        "agent.logging_freq=5",
        "checkpoint_every_seconds=60",
    ]
    result = {"learner_mb": [], "actor_mb": [], "run_folder_mb": []}
    with running(settings, 1, "train/") as long:
        for _ in range(20):
            time.sleep(30)
            for name, process in zip(result, long["processes"], strict=False):
                result[name].append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
            size = 0
            for path in long["run"].dir.rglob("*.safetensors"):
                with suppress(FileNotFoundError):
                    size += path.stat().st_size
            result["run_folder_mb"].append(round(size / 1e6))
        last = long["run"].rows()[-1]
    result = {name: " ".join(map(str, values)) for name, values in result.items()}
    counts = {key: last[key] for key in ("env_step", "update")}
    return {
        "every_30_seconds": result,
        **counts,
        "actor": steadiness(long["delays"]),
        "load": os.getloadavg()[1],
    }


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    benchmarks = {each.__name__: each for each in (streaming, streaming_robot, throughput, soak)}
    record(f"remote_{name}", benchmarks[name]())
