"""The actors that a learner starts on its own machine, and sharing the cores with them."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import torch

from canter.cfgs.resolve import from_dict
from canter.cfgs.train import TrainConfig
from canter.remote.settings import as_arguments, for_actors, needing_consent
from canter.utils import signals
from canter.utils.errors import CanterError

log = logging.getLogger(__name__)

NICENESS = 10


def _set_niceness(value: int) -> None:
    """Linux keeps one for each thread, and only a privileged process may lower it."""
    for thread in psutil.Process().threads():
        with suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread.id, value)


class LocalActors:
    def __init__(self, cfg: TrainConfig) -> None:
        self.cfg = cfg
        self._processes: list[subprocess.Popen[bytes]] = []
        self._niceness: int | None = None  # from before `give_way`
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
        """If the updates take every core, let an actor that has a rate to hold go first."""
        in_real_time = self.cfg.learner.actor_hz or self.cfg.env.real
        if in_real_time and torch.get_num_threads() >= len(os.sched_getaffinity(0)):
            self._niceness = os.nice(0)
            _set_niceness(max(self._niceness, NICENESS))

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
        if self._niceness is not None:
            _set_niceness(self._niceness)
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
