"""Memory, open files and speed at ten times a usual run's length and buffer, and on inputs that are large.

python benchmarks/scale.py [long_run] [large_buffer] [large_inputs]
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import psutil
import torch
from common import record
from gymnasium.spaces import Box

import canter
from canter.buffers.replay import Replay
from canter.buffers.windows import Draw
from canter.runs.checkpoints import Checkpoints, Snapshot
from canter.training.loop import Loop
from canter.utils.spec import Feature, Spec, Window


class Cameras(gymnasium.Env):
    """Costs nothing to step."""

    action_space = Box(-1, 1, (4,))

    def __init__(self, count=0):
        pictures = np.random.default_rng(0).integers(256, size=(count, 128, 128, 3), dtype="u1")
        self.seen = {"state": np.ones(8), **{str(index): each for index, each in enumerate(pictures)}}

    def reset(self, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, False, False, {}


FREE = ["env=custom", "env.factory=scale:Cameras"]


def train(*settings):
    with tempfile.TemporaryDirectory() as folder:
        return canter.train(canter.load_config(*settings, "device=cpu", f"run_dir={folder}")).metrics


def long_run():
    """30,000 short episodes, and so 1,500 evaluations and checkpoints. Gives the figures of each tenth."""
    process, saves, save = psutil.Process(), [], Loop.save

    def watched(loop):
        start = time.process_time()
        save(loop)
        now = time.process_time()
        saves.append((now, now - start, process.memory_info().rss, process.num_fds()))

    settings = ["agent=sac-classic", "agent.critic_dims=[8]", "agent.actor_dims=[8]", "agent.utd_ratio=0.05"]
    with mock.patch.object(Loop, "save", watched):
        train(*settings, *FREE, "max_episode_steps=2", "num_episodes=30000", "compile=false", "threads=1")
    clock, seconds, memory, files = np.array(saves).T.reshape(4, 10, -1)
    return {
        "cpu_s": (clock[:, -1] - clock[:, 0]).round(1).tolist(),
        "save_cpu_ms": (1000 * seconds.mean(1)).round(1).tolist(),
        "memory_mb": (memory.max(1) / 1e6).round().tolist(),
        "open_files": files.max(1).tolist(),
    }


def large_buffer():
    """walker-walk's rows. Saving writes all of them, as a run never has to."""
    spec, results = Spec({"state": Feature((24,))}, [-1.0] * 6, [1.0] * 6), {}
    for rows in 1_002_000, 10_020_000:
        before, replay = psutil.Process().memory_info().rss, Replay(spec, rows, rows)
        piece = {
            key: np.ones((50_100, *column.shape[1:]), column.dtype)
            for key, column in replay.rows(0, 0).items()
        }
        piece["back"] = np.minimum(np.arange(50_100) % 501, 1)
        for start in range(0, rows, 50_100):
            replay.restore(start, piece)
        result = results[rows] = {"memory_mb": round((psutil.Process().memory_info().rss - before) / 1e6)}
        with tempfile.TemporaryDirectory() as folder:
            checkpoints, window = Checkpoints(Path(folder)), Window(("state",), range(5), tuple(range(6)))
            start = time.process_time()
            for update in range(1000):
                replay.sample(window, Draw((0,), update, 256, slice(None)))
            result["sample_ms"] = round(time.process_time() - start, 2)
            start = time.perf_counter()
            checkpoints.save(
                0, Snapshot({"a": torch.ones(1)}, {"b": torch.ones(1)}, {}, {}), {"online": replay}
            )
            result["save_s"], start = round(time.perf_counter() - start, 1), time.perf_counter()
            checkpoints.newest()
            checkpoints.fill("online", replay := Replay(spec, rows, rows))
            result["load_s"] = round(time.perf_counter() - start, 1)
        del replay
    return results


def large_inputs():
    """Milliseconds per update, of which sampling, and per decision. Not compiled."""
    short = ["num_steps=60", "random_steps=20", "action_repeat=1", "max_episode_steps=20", "compile=false"]
    short += ["num_eval_episodes=0", "agent.utd_ratio=0.25", "agent.logging_freq=5"]
    cameras = ["agent=rlpd", "agent.obs_types=[state,pixels]", *FREE]
    runs = {
        "sac-small, humanoid-run": ["agent=sac-small", "env=humanoid-run"],
        "rlpd, walker-walk from pixels": ["agent=rlpd", "env=walker-walk", "agent.obs_types=[pixels]"],
        "rlpd, 1 camera": [*cameras, "+env.kwargs.count=1"],
        "rlpd, 4 cameras": [*cameras, "+env.kwargs.count=4"],
        "small iqrl, horizon 3": ["recipe=iqrl-walker"],
        "small iqrl, horizon 30": ["recipe=iqrl-walker", "agent.horizon=30"],
    }
    columns = ["time/update_ms", "time/data_ms", "time/env_step_ms"]
    return {
        name: train(*each, *short)[columns].ffill().iloc[-1].round(1).to_dict() for name, each in runs.items()
    }


if __name__ == "__main__":
    parts = {each.__name__: each for each in (long_run, large_buffer, large_inputs)}
    for name in sys.argv[1:] or parts:
        print(result := parts[name]())
        record(f"scale_{name}", {name: result})
