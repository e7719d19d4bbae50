"""Slots in worker processes, for simulators that are slow.

Workers are new interpreters: a fork would inherit render contexts and threads, and multiprocessing's spawn
would run the user's script again. Each talks only to its parent, over a private socket pair, and ends when
that closes.
"""

import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from canter.envs.base import EnvConfig
from canter.envs.slots import Slots
from canter.utils.errors import CanterError


class Workers:
    """Stands in for `Slots`. Slot i lives in worker i % workers."""

    def __init__(self, cfg: EnvConfig, count: int, pixels: bool, workers: int) -> None:
        self.label, self.count = cfg.label, min(workers, count)
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        for index in range(self.count):
            ours, theirs = Pipe()
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            with (
                theirs
            ):  # in its own session, so that Ctrl-C reaches only the parent; its prints go to stderr
                process = subprocess.Popen(
                    command, stdout=2, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
                )
            self._workers.append((process, ours))
            ours.send_bytes(cloudpickle.dumps((cfg, len(range(index, count, self.count)), pixels)))

    def call(self, method: str, indices: Sequence[int], *arguments: Sequence[Any] | np.ndarray) -> list[Any]:
        shares: dict[int, list[int]] = {}
        for position, index in enumerate(indices):
            shares.setdefault(index % self.count, []).append(position)
        try:
            for worker, share in shares.items():
                items = [[values[position] for position in share] for values in arguments]
                self._workers[worker][1].send((method, [indices[p] // self.count for p in share], *items))
            replies = [self._workers[worker][1].recv() for worker in shares]
        except (EOFError, OSError):
            raise CanterError(
                f"A worker process of {self.label} died. eval_workers=0 may show why."
            ) from None
        results: dict[int, Any] = {}
        for share, reply in zip(shares.values(), replies, strict=True):
            if isinstance(reply, Exception):
                raise reply
            results.update(zip(share, reply, strict=True))
        return [results[position] for position in range(len(indices))]

    def close(self) -> None:
        for _, connection in self._workers:
            connection.close()
        for process, _ in self._workers:
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


def _serve(connection: Connection) -> None:
    settings, slots = connection.recv_bytes(), None
    try:
        while True:
            request = connection.recv()
            reply: Any
            try:
                slots = slots or Slots(*cloudpickle.loads(settings))
                reply = slots.call(*request)
            except CanterError as error:
                reply = error
            except Exception:
                reply = RuntimeError(f"In a worker process:\n{traceback.format_exc()}")
            connection.send(reply)
    finally:
        if slots is not None:
            slots.close()


if __name__ == "__main__":
    with closing(Connection(int(sys.argv[1]))) as parent, suppress(EOFError, ConnectionError):
        _serve(parent)
