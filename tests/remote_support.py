"""A learner that a test drives by hand, and actors in threads. Both use the real gRPC, on loopback."""

import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from steps import step
from support import COUNTING, SHORT, TINY

import canter
from canter.cfgs.resolve import resolve
from canter.envs.operators import Command, Operator
from canter.envs.rollout import EpisodeStats
from canter.remote import pieces
from canter.remote.actor import Actor, Options
from canter.remote.link import Link
from canter.remote.protocol import messages
from canter.remote.settings import own_settings
from canter.training.ranks import Ranks
from canter.training.setup import set_up

BASE = [*TINY["sac"], *COUNTING, *SHORT, "learner.listen=0", "num_episodes=1000", "compile=false"]
A, B = "a" * 16, "b" * 16


class Helper(Operator):
    """Takes over on steps 3 to 5."""

    def reset(self):
        self.step = 0

    def command(self, observation, proposed):
        self.step += 1
        return Command(np.float32([0.75]) if 3 <= self.step <= 5 else None)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Rig:
    """The parts of a learner's run, without the loop."""

    def __init__(self, run_dir, *overrides):
        self.dir, self.cleanup = Path(run_dir), ExitStack()
        cfg = resolve(canter.load_config(*BASE, *overrides, f"run_dir='{run_dir}'"))
        self.parts = set_up(cfg, Ranks("cpu"), self.cleanup)
        self.learner, self.experience, self.rows = self.parts.source, self.parts.experience, []
        self.experience.log = self.rows.append
        self.learner.start()
        self.server = self.learner.server
        self.link = self.cleanup.enter_context(closing(Link(self.dir / "actor.token")))

    def piece(self, actor=A, number=1, episode=0, start=0, steps=5, end="truncated"):
        """Steps whose observation is 100 * episode + step."""
        seen = [{"state": np.float32([100 * episode + t])} for t in range(start, start + steps + 1)]
        totals = EpisodeStats(episode, start + steps - (end == "diverged"), float(start + steps))
        made = [step(seen[t], [0.5], 1, seen[t + 1]) for t in range(steps - 1)]
        flags = {"terminated": end == "terminated", "truncated": end in ("truncated", "diverged")}
        made.append(step(seen[-2], [0.5], 1, seen[-1], diverged=end == "diverged", **flags))
        return pieces.encode(torch.cat(made), totals, self.parts.agent.spec, actor, number, weights=0)

    def push(self, actor=A, *arguments, **more):
        return self.link.call(
            "Push", messages.Steps(actor=actor, piece=self.piece(actor, *arguments, **more))
        )

    def stored(self):
        self.learner.collect(idle=False)
        while self.learner.inbox.waiting_steps:
            self.learner.collect(idle=False)
        return [rows["state"][:, 0].tolist() for rows in self.experience.online.episodes()]

    def collect_until(self, condition):
        wait_until(lambda: self.learner.collect(idle=True) or condition())

    def close(self):
        self.cleanup.close()


class Acting(threading.Thread):
    """An actor for the learner in `run_dir`, as soon as there is one. Leaving the `with` block stops it."""

    def __init__(self, run_dir, *settings, **options):
        super().__init__()
        self.token_file, self.stop = Path(run_dir, "actor.token"), threading.Event()
        options = {"spool": Path(run_dir, "spool"), "spool_mb": 64, "wait": 120, **options}
        self.options = Options(**options, settings=own_settings(settings or ["env.factory=toys:Counting"]))
        self.actor = self.error = None

    def run(self):
        try:
            wait_until(lambda: self.token_file.exists() or self.stop.is_set())
            with closing(Link(self.token_file)) as link, ExitStack() as cleanup:
                self.actor = Actor(link, self.options, self.stop.is_set, cleanup)
                self.actor.run()
        except BaseException as error:
            self.error = error

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop.set()
        self.join()
        if self.error is not None:
            raise self.error


class Expert(Operator):
    """Solves toys.Reach."""

    def command(self, observation, proposed):
        return Command(-20 * observation["state"])
