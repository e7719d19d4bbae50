"""The actors that a learner starts on its own machine, and sharing the cores with them."""

import logging
import os
import signal
import subprocess
import sys

import torch

from canter.cfgs.resolve import from_dict
from canter.cfgs.train import TrainConfig
from canter.remote.access import split_address
from canter.remote.settings import as_arguments, for_actors, needing_consent
from canter.utils import signals
from canter.utils.errors import CanterError

log = logging.getLogger(__name__)

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class LocalActors:
    def __init__(self, cfg: TrainConfig) -> None:
        self.cfg = cfg
        self._processes: list[subprocess.Popen[bytes]] = []
        if cfg.env.real and cfg.learner.local_actors > 1:
            raise CanterError("env.real=true is one robot, so learner.local_actors can be 1 at most.")

    @property
    def settings(self) -> list[str]:
        """What an actor's command line has to name."""
        plugins = {"plugins": self.cfg.plugins} if self.cfg.plugins else {}
        return as_arguments(plugins | needing_consent(from_dict(for_actors(self.cfg))))

    def start(self) -> None:
        self._processes += [
            self._launch() for _ in range(len(self._processes), self.cfg.learner.local_actors)
        ]

    def give_way(self) -> None:
        """If the updates would take every core, leave one to an actor here that has a rate to hold."""
        learner, threads = self.cfg.learner, torch.get_num_threads()
        only_here = learner.local_actors or split_address(learner.listen or "0", "")[0] in LOOPBACK
        if (
            only_here
            and (learner.actor_hz or self.cfg.env.real)
            and threads >= len(os.sched_getaffinity(0)) > 1
        ):
            log.info("One core is left to the actor, so that its steps begin on time.")
            torch.set_num_threads(threads - 1)  # which `train` undoes

    def _launch(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "canter", "actor", str(self.cfg.run_dir), *self.settings]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path)
        }  # a checkout need not be installed
        # In a session of its own, so that Ctrl-C lets the learner save first.
        return subprocess.Popen(
            [*command, f"--parent={os.getpid()}"], env=environment, start_new_session=True
        )

    def check(self) -> None:
        for index, process in enumerate(self._processes):
            if process.poll() == -signal.SIGKILL:
                log.warning("A local actor was killed, so another takes its place.")
                self._processes[index] = self._launch()
            elif process.returncode and not signals.received():
                raise CanterError(f"A local actor ended with code {process.returncode}; its error is above.")

    def close(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
