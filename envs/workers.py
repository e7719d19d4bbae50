"""Slots in worker processes, which step side by side.

Workers are new interpreters: a fork would inherit render contexts and threads, and multiprocessing's spawn
would run the user's script again. Each talks only to its parent, over a private socket pair, and ends when
that closes. A message is one letter for its kind, followed by JSON or by the bytes of an array.
"""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from canter.envs.base import EnvConfig, Simulator
from canter.envs.batch import Batch, Outcomes
from canter.envs.rendering import CannotRender
from canter.envs.slots import Slots, observations_of, outcomes_of, record_type
from canter.utils.errors import CanterError
from canter.utils.spec import Spec

RESET, STEP, RENDER, ANSWER, ERROR = b"r", b"s", b"v", b"a", b"e"
_ERRORS = {"CannotRender": CannotRender, "RuntimeError": RuntimeError}


class Workers(Batch):
    """Each process has a run of neighbouring slots. With `first`, this process has the first run itself."""

    def __init__(
        self, cfg: EnvConfig, count: int, pixels: bool, workers: int, first: Simulator | None
    ) -> None:
        module, name = type(cfg).__module__, type(cfg).__name__
        if module == "__main__":
            raise CanterError(f"Worker processes must import {name}. Move it to a file of its own.")
        self.label, self.count, self.own = cfg.label, count, None
        processes = min(workers + (first is not None), count)
        shares = [
            slice(*ends) for ends in pairwise(count * index // processes for index in range(processes + 1))
        ]
        self._own_share = shares.pop(0) if first is not None else slice(0)
        self._workers: list[tuple[subprocess.Popen[bytes], Connection, slice]] = []
        try:
            for share in shares:
                self._workers.append((*_launch(), share))
                settings = [module, name, dataclasses.asdict(cfg), share.stop - share.start, pixels]
                self._workers[-1][1].send_bytes(json.dumps(settings).encode())
            if first is not None:
                self.own = Slots(cfg, self._own_share.stop, pixels, first)
            with self._talking():
                described = [
                    json.loads(_answer(connection.recv_bytes())) for _, connection, _ in self._workers
                ]
        except BaseException:
            self.close()
            raise
        self.spec, self.max_episode_steps = Spec.from_dict(described[0][0]), described[0][1]
        self.records = np.zeros(count, record_type(self.spec))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise CanterError(
                f"A worker process of {self.label} died. env_workers=0 and eval_workers=0 may show why."
            ) from None

    def _call(self, kind: bytes, mask: np.ndarray, values: np.ndarray, own: Callable[..., None]) -> None:
        asked = [(connection, share) for _, connection, share in self._workers if mask[share].any()]
        with self._talking():
            for connection, share in asked:
                connection.send_bytes(kind + mask[share].tobytes() + values[share].tobytes())
        if self.own is not None:
            own(self.own, self._own_share)
            self.records[self._own_share] = self.own.records
        with self._talking():
            replies = [connection.recv_bytes() for connection, _ in asked]
        for (_, share), reply in zip(asked, replies, strict=True):
            self.records[share] = np.frombuffer(_answer(reply), self.records.dtype)

    def reset(
        self, mask: np.ndarray, seeds: np.ndarray, running: np.ndarray, anew: bool
    ) -> tuple[dict[str, Any], np.ndarray]:
        seeds = seeds.astype(np.int64)
        self._call(RESET, mask, seeds, lambda slots, share: slots.reset_records(mask[share], seeds[share]))
        return observations_of(self.records), mask

    def step(self, action: Any, active: np.ndarray) -> Outcomes:
        self._call(
            STEP, active, action, lambda slots, share: slots.step_records(action[share], active[share])
        )
        return outcomes_of(self.records)

    def render(self, index: int) -> np.ndarray:
        if self.own is not None and index < self.own.count:
            return self.own.render(index)
        _, connection, share = next(worker for worker in self._workers if index < worker[2].stop)
        with self._talking():
            connection.send_bytes(RENDER + str(index - share.start).encode())
            shape, _, frame = _answer(connection.recv_bytes()).partition(b"\n")
        return np.frombuffer(frame, np.uint8).reshape(json.loads(shape))

    def close(self) -> None:
        for _, connection, _ in self._workers:
            connection.close()
        if self.own is not None:
            self.own.close()
        for process, _, _ in self._workers:
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


def _launch() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with theirs:  # in its own session, so that Ctrl-C reaches only the parent; its prints go to stderr
        process = subprocess.Popen(
            command, stdout=2, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
        )
    return process, ours


def _answer(reply: bytes) -> bytes:
    if reply[:1] == ERROR:
        kind, message = json.loads(reply[1:])
        raise _ERRORS.get(kind, CanterError)(message)
    return reply[1:]


def _filled(defaults: Any, values: Any) -> Any:
    """A config from its `asdict`, nested dataclasses included."""
    kind: Any = type(defaults)
    if not dataclasses.is_dataclass(defaults) or values is None:
        return values
    return kind(**{key: _filled(getattr(defaults, key), value) for key, value in values.items()})


def _work(slots: Slots, request: bytes) -> bytes:
    kind, body = request[:1], request[1:]
    if kind == RENDER:
        frame = slots.render(int(body))
        return f"{list(frame.shape)}\n".encode() + frame.tobytes()
    mask, values = np.frombuffer(body[: slots.count], bool), body[slots.count :]
    if kind == RESET:
        slots.reset_records(mask, np.frombuffer(values, np.int64))
    else:
        slots.step_records(np.frombuffer(values, np.float32).reshape(slots.count, -1), mask)
    return slots.records.tobytes()


def _serve(connection: Connection) -> None:
    slots = None
    try:
        while True:
            request = connection.recv_bytes()
            try:
                if slots is None:
                    module, name, settings, count, pixels = json.loads(request)
                    slots = Slots(
                        _filled(getattr(importlib.import_module(module), name)(), settings), count, pixels
                    )
                    reply = (
                        ANSWER
                        + json.dumps([dataclasses.asdict(slots.spec), slots.max_episode_steps]).encode()
                    )
                else:
                    reply = ANSWER + _work(slots, request)
            except CanterError as error:
                reply = ERROR + json.dumps([type(error).__name__, str(error)]).encode()
            except Exception:
                reply = (
                    ERROR
                    + json.dumps(["RuntimeError", f"In a worker process:\n{traceback.format_exc()}"]).encode()
                )
            connection.send_bytes(reply)
    finally:
        if slots is not None:
            slots.close()


if __name__ == "__main__":
    with closing(Connection(int(sys.argv[1]))) as parent, suppress(EOFError, ConnectionError):
        _serve(parent)
