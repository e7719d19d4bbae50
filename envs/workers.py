"""Slots in worker processes, for simulators that are slow.

Workers are new interpreters: a fork would inherit render contexts and threads, and multiprocessing's spawn
would run the user's script again. Each talks only to its parent, over a private socket pair, and ends when
that closes.
"""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import safetensors.numpy

from canter.envs.base import EnvConfig, Outcome
from canter.envs.rendering import CannotRender
from canter.envs.slots import Decision, Slots
from canter.utils.errors import CanterError
from canter.utils.spec import Spec

_ERRORS = {"CannotRender": CannotRender, "RuntimeError": RuntimeError}
# JSON turns these methods' results into plain lists.
_REBUILT: dict[str, Callable[[Any], Any]] = {
    "describe": lambda result: (Spec.from_dict(result[0]), result[1]),
    "advance": lambda result: Decision(result[0], Outcome(*result[1]), result[2]),
}


class Workers:
    """Stands in for `Slots`. Slot i lives in worker i % workers."""

    def __init__(self, cfg: EnvConfig, count: int, pixels: bool, workers: int) -> None:
        module, name = type(cfg).__module__, type(cfg).__name__
        if module == "__main__":
            raise CanterError(f"eval_workers must import {name}. Move it to a file of its own.")
        self.label, self.count = cfg.label, min(workers, count)
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        for index in range(self.count):
            ours, theirs = Pipe()
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # In its own session, so that Ctrl-C reaches only the parent. Its prints go to stderr.
            with theirs:
                process = subprocess.Popen(
                    command, stdout=2, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
                )
            self._workers.append((process, ours))
            _send(ours, [module, name, cfg, len(range(index, count, self.count)), pixels])

    def call(self, method: str, indices: Sequence[int], *arguments: Sequence[Any] | np.ndarray) -> list[Any]:
        shares: dict[int, list[int]] = {}
        for position, index in enumerate(indices):
            shares.setdefault(index % self.count, []).append(position)
        try:
            for worker, share in shares.items():
                items = [[values[position] for position in share] for values in arguments]
                _send(self._workers[worker][1], [method, [indices[p] // self.count for p in share], *items])
            replies = [_receive(self._workers[worker][1]) for worker in shares]
        except (EOFError, OSError):
            raise CanterError(
                f"A worker process of {self.label} died. eval_workers=0 may show why."
            ) from None
        results: dict[int, Any] = {}
        for share, reply in zip(shares.values(), replies, strict=True):
            if "error" in reply:
                raise _ERRORS.get(reply["kind"], CanterError)(reply["error"])
            results.update(
                zip(share, map(_REBUILT.get(method, lambda same: same), reply["results"]), strict=True)
            )
        return [results[position] for position in range(len(indices))]

    def close(self) -> None:
        for _, connection in self._workers:
            connection.close()
        for process, _ in self._workers:
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


def _send(connection: Connection, message: Any) -> None:
    """As JSON, followed by its arrays."""
    arrays: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            return dataclasses.asdict(value)
        if value.dtype.kind == "U":
            return {"$text": value.tolist()}
        arrays[name := str(len(arrays))] = np.asarray(value, order="C")
        return {"$array": name}

    connection.send_bytes(json.dumps(message, default=plain).encode())
    connection.send_bytes(safetensors.numpy.save(arrays))


def _receive(connection: Connection) -> Any:
    text, arrays = connection.recv_bytes(), safetensors.numpy.load(connection.recv_bytes())

    def restored(value: dict[str, Any]) -> Any:
        if "$text" in value:
            return np.array(value["$text"])
        return arrays[value["$array"]] if "$array" in value else value

    return json.loads(text, object_hook=restored)


def _filled(defaults: Any, values: Any) -> Any:
    """A config from its `asdict`, nested dataclasses included."""
    kind: Any = type(defaults)
    if not dataclasses.is_dataclass(defaults) or values is None:
        return values
    return kind(**{key: _filled(getattr(defaults, key), value) for key, value in values.items()})


def _serve(connection: Connection) -> None:
    (module, name, settings, count, pixels), slots = _receive(connection), None
    try:
        while True:
            request = _receive(connection)
            try:
                if slots is None:
                    config = getattr(importlib.import_module(module), name)
                    slots = Slots(_filled(config(), settings), count, pixels)
                reply: dict[str, Any] = {"results": slots.call(*request)}
            except CanterError as error:
                reply = {"error": str(error), "kind": type(error).__name__}
            except Exception:
                reply = {"error": f"In a worker process:\n{traceback.format_exc()}", "kind": "RuntimeError"}
            _send(connection, reply)
    finally:
        if slots is not None:
            slots.close()


if __name__ == "__main__":
    with closing(Connection(int(sys.argv[1]))) as parent, suppress(EOFError, ConnectionError):
        _serve(parent)
