"""SIGKILL a learner and its actors at random times, and compare what was acknowledged with what was stored.

    python benchmarks/remote_kills.py [KILLS]

The actors load this file as their environment. Each step has a number of its own, and each actor notes in a
file every step that the learner acknowledges to it.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import safetensors.numpy
from gymnasium.spaces import Box

ROOT = Path(__file__).resolve().parent.parent
FACTORY = f"env.factory={Path(__file__).resolve()}:Numbered"
SETTINGS = [
    *("agent=sac-small", "agent.critic_dims=[16]", "agent.actor_dims=[16]", "agent.batch_size=8"),
    *("env=custom", FACTORY, "max_episode_steps=30", "num_episodes=100000", "random_episodes=0"),
    *("agent.utd_ratio=0.1", "agent.logging_freq=1", "num_eval_episodes=0", "compile=false", "device=cpu"),
    *("learner.listen=0", "learner.actor_hz=50", "checkpoint_every_seconds=2", "resume=true"),
]


class Numbered(gymnasium.Env):
    """The observation is the process, the episode and the step."""

    observation_space, action_space = Box(0, np.inf, (3,)), Box(-1, 1, (1,))

    def __init__(self):
        self.process, self.episode = random.SystemRandom().randrange(2**24), 0
        if "ACKNOWLEDGED" in os.environ:
            note_acknowledgements(Path(os.environ["ACKNOWLEDGED"]))

    def reset(self, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.process, self.episode, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.process, self.episode, self.t]), 1.0, False, False, {}


def note_acknowledgements(path):
    from canter.remote.link import Link

    call, file = Link.call, path.open("ab", buffering=0)

    def noting(link, method, request, *rest, **more):
        reply = call(link, method, request, *rest, **more)
        if method == "Push" and request.piece and not reply.finished:
            file.write(safetensors.numpy.load(request.piece)["observation.state"][:-1].tobytes())
        return reply

    Link.call = noting


def measure(folder, victims, actors, seed):
    """Kill and restart each of `victims` in turn: "learner", or an actor's index."""
    from canter.runs.replays import load_replays
    from canter.runs.run import Run
    from canter.utils.files import read_json

    rng, run_dir, log = random.Random(seed), folder / "run", (folder / "output.log").open("ab")
    notes = [folder / f"acknowledged-{index}" for index in range(actors)]

    def start(name):
        arguments, more = ["train", *SETTINGS, f"run_dir={run_dir}"], {}
        if name != "learner":
            arguments, more = ["actor", run_dir, FACTORY, "--wait=600"], {"ACKNOWLEDGED": str(notes[name])}
        command = [sys.executable, "-m", "canter", *arguments]
        return subprocess.Popen(command, cwd=ROOT, env=os.environ | more, stdout=log, stderr=log)

    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            if time.monotonic() > deadline or any(each.poll() is not None for each in running.values()):
                raise RuntimeError((folder / "output.log").read_text()[-4000:])
            time.sleep(0.05)

    def sizes():
        return np.array([path.stat().st_size if path.exists() else 0 for path in notes])

    def checkpointed():
        with suppress(FileNotFoundError):
            return read_json(run_dir / "checkpoints/last/state.json")["state"]["progress"]["env_step"]
        return 0

    def wait_until_all_deliver():
        before = sizes()
        wait_until(lambda: (sizes() > before).all())

    running = {name: start(name) for name in ("learner", *range(actors))}
    try:
        for name in victims:
            wait_until_all_deliver()
            time.sleep(rng.uniform(0, 3))
            running[name].kill()
            running[name].wait()
            running[name] = start(name)
        wait_until_all_deliver()
        wait_until(lambda: not list(run_dir.glob("spool/*/*/*.safetensors")))
        for index in range(actors):
            running[index].terminate()
            assert running[index].wait(60) == 128 + signal.SIGTERM
            del running[index]
        acknowledged = {tuple(row) for path in notes for row in np.fromfile(path, "f4").reshape(-1, 3)}
        deadline = time.monotonic() + 60  # lost steps would never arrive
        wait_until(lambda: checkpointed() >= len(acknowledged) or time.monotonic() > deadline)
        running["learner"].terminate()
        running["learner"].wait(60)
    finally:
        for process in running.values():
            process.kill()
            process.wait()
        log.close()

    episodes = [rows["state"] for rows in load_replays(run_dir)["online"].episodes()]
    stored = Counter(tuple(row) for episode in episodes for row in episode[:-1])
    rows = Run(run_dir).rows()
    return {
        "kills": dict(Counter("learner" if name == "learner" else "actor" for name in victims)),
        "acknowledged": len(acknowledged),
        "stored": stored.total(),
        "lost": len(acknowledged - set(stored)),
        "stored_twice": stored.total() - len(stored),
        "out_of_order": sum(int((np.diff(episode, axis=0) != [0, 0, 1]).any()) for episode in episodes),
        "counters_rise": all(
            bool((np.diff([r[key] for r in rows]) >= 0).all()) for key in ("env_step", "update")
        ),
        "updates": rows[-1]["update"],
        "seed": seed,
    }


if __name__ == "__main__":
    from common import record

    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    victims = (["learner", 0, "learner", 1] * kills)[:kills]
    random.Random(0).shuffle(victims)
    with tempfile.TemporaryDirectory() as folder:
        record("remote_kills", measure(Path(folder), victims, actors=2, seed=0))
