"""SIGKILL every agent at random moments, resume it, and compare the result with a run that was left alone.

    python benchmarks/kills.py [KILLS]

In every second attempt the run saves after each action, so most of those kills land inside a save. Each run is
also stopped once by a file size limit, as by a full disk. remote_kills.py covers actors and learner.
"""

import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import record

import canter
import canter.training
from canter.cli import main as command
from canter.runs.checkpoints import POLICY, TRAINING
from canter.runs.weights import load_tensors

SHARED = ["env=cartpole-swingup", "max_episode_steps=40", "agent.batch_size=16", "agent.logging_freq=7"]
SHARED += ["num_eval_episodes=1", "device=cpu", "threads=1", "compile=false"]
ONLINE = ["num_episodes=16", "random_episodes=1", "eval_every_episodes=3", "buffer_size=100"]
OFFLINE = [
    "dataset.path={demos}",
    "dataset.valid_fraction=0.2",
    "offline_steps=300",
    "eval_every_updates=150",
]
SAC = ["agent.critic_dims=[32]", "agent.actor_dims=[32]"]
RUNS = {
    "iqrl": ["agent=iqrl", "agent.mlp_dims=[32]", "agent.latent_dim=8", *ONLINE],
    "sac": ["agent=sac", *SAC, *ONLINE],
    "sac-small, compiled": ["agent=sac-small", *SAC, *ONLINE, "num_episodes=60", "compile=true"],
    "sac-classic, pixels": [
        "agent=sac-classic",
        *SAC,
        *ONLINE,
        "agent.obs_types=[pixels]",
        "env.image_size=16",
    ],
    "rlpd, offline then online": ["agent=rlpd", *SAC, *ONLINE, "dataset.path={demos}", "offline_steps=150"],
    "diffusion": ["agent=diffusion", "agent.widths=[32]", *OFFLINE],
    "act, loader workers": [
        "agent=act",
        "agent.width=16",
        "agent.feedforward=32",
        *OFFLINE,
        "data_workers=1",
    ],
}


def started(work, *arguments):
    """Forked, to save the time of the imports."""

    def quietly():
        os.setsid()
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    return process


def finished(work, *arguments):
    (process := started(work, *arguments)).join()
    return process.exitcode == 0


def train(*settings):
    canter.train(canter.load_config(*settings, "resume=true"))


def train_on_a_full_disk(*settings):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, 2**14))
    train(*settings)


def outcome(folder):
    run = canter.Run(folder)
    tensors = [load_tensors(run.checkpoint("last") / name) for name in (POLICY, TRAINING)]
    rows = [{key: value for key, value in row.items() if "time" not in key} for row in run.rows()]
    return [{key: tensor.tolist() for key, tensor in each.items()} for each in tensors], rows


def newest_update(folder):
    lines = (folder / "metrics.jsonl").exists() and canter.Run(folder).rows()
    return lines[-1]["update"] if lines else -1


def torment(folder, settings, kills, rng):
    whole, killed, in_saves = folder / "whole", folder / "killed é", 0
    assert finished(train, *settings, f"run_dir={whole}")
    settings = [*settings, f"run_dir={killed}"]
    for attempt, update in enumerate(sorted(rng.sample(range(int(0.7 * newest_update(whole))), kills))):
        process = started(train, *settings, f"checkpoint_every_seconds={1e-6 if attempt % 2 else 0.2}")
        while process.is_alive() and not (
            (killed / "status.json").exists()
            and canter.Run(killed).status["pid"] == process.pid
            and newest_update(killed) >= update
        ):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.1))
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        in_saves += (killed / "checkpoints" / ".saving").exists()
    assert not finished(train_on_a_full_disk, *settings)
    assert finished(train, *settings, "checkpoint_every_seconds=300")
    return {"kills": kills, "inside_a_save": in_saves, "identical": outcome(killed) == outcome(whole)}


def main(kills="56"):
    torch.set_num_threads(1)
    rng, results = random.Random(0), {}
    with tempfile.TemporaryDirectory() as name:
        folder, demos = Path(name), Path(name, "demos")
        assert finished(train, *SHARED, *RUNS["sac"], "num_episodes=2", f"run_dir={folder / 'expert'}")
        assert finished(command, ["eval", str(folder / "expert"), "--record", str(demos)])
        for index, (label, settings) in enumerate(RUNS.items()):
            settings = [setting.format(demos=demos) for setting in (*SHARED, *settings)]
            results[label] = torment(folder / str(index), settings, int(kills) // len(RUNS), rng)
            print(label, results[label], flush=True)
    record("kills", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
