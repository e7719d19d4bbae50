"""An actor's steps that the learner has not acknowledged yet. They are on disk, so they outlive the actor too."""

import secrets
import threading
from collections import deque
from itertools import count
from pathlib import Path

import filelock
import torch
from tensordict import TensorDict

from canter.buffers.replay import row_bytes
from canter.envs.rollout import EpisodeStats
from canter.remote import pieces
from canter.remote.protocol import MAX_MESSAGE_BYTES
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic
from canter.utils.spec import Spec

PIECE_BYTES = 2**22


class Spool:
    """Takes the first free folder below `root`, with whatever an earlier actor left in it."""

    def __init__(self, root: Path, spec: Spec) -> None:
        self.spec, self.actor, self._row = spec, secrets.token_hex(8), row_bytes(spec)
        if 2 * self._row > 0.9 * MAX_MESSAGE_BYTES:
            raise CanterError(
                f"One observation has {self._row:,} bytes, and two must fit in a 64 MiB message."
            )
        for slot in count():
            self.folder = root / str(slot)
            self._lock = filelock.FileLock(self.folder / ".lock", timeout=0, thread_local=False)
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
                break
            except filelock.Timeout:
                continue
            except OSError as error:
                raise CanterError(f"Cannot write to {self.folder}: {error.strerror}. Set --spool.") from None
        self.files = deque(sorted(self.folder.glob("[0-9]*-*.safetensors")))  # named POSITION-STEPS
        self._positions = count(int(self.files[-1].stem.split("-")[0]) + 1 if self.files else 0)
        self._numbers = count(1)
        self._fresh: deque[tuple[TensorDict, EpisodeStats, int]] = deque()
        self._writing = threading.Lock()
        # Each has one writer, so the control loop needs no lock.
        self._added, self._removed = sum(map(_steps_in, self.files)), 0

    def __len__(self) -> int:
        return self._added - self._removed

    @property
    def megabytes(self) -> float:
        return (len(self) * self._row + len(self.files) * 4096) / 2**20

    def add(self, step: TensorDict, episode: EpisodeStats, weights: int) -> None:
        """`episode` has the totals with this step. Touches neither disk nor network."""
        self._added += 1
        self._fresh.append((step, episode, weights))

    def flush(self) -> None:
        longest = min(max(PIECE_BYTES // self._row, 1), pieces.MAX_STEPS)
        with self._writing:
            left, run = len(self._fresh), []
            for remaining in reversed(range(left)):
                run.append(self._fresh.popleft())
                if run[-1][0]["next", "done"] or len(run) == longest or not remaining:
                    steps = torch.cat([step for step, _, _ in run]).cpu()
                    piece = pieces.encode(
                        steps, run[-1][1], self.spec, self.actor, next(self._numbers), run[0][2]
                    )
                    path = self.folder / f"{next(self._positions):012}-{len(run)}.safetensors"
                    try:
                        write_atomic(path, piece)
                    except OSError as error:
                        raise CanterError(f"Cannot write {path}: {error.strerror}. See --spool.") from None
                    self.files.append(path)
                    run = []

    def remove_first(self, set_aside: bool = False) -> int:
        """Returns the number of its steps."""
        path = self.files[0]
        if set_aside:
            path.rename(path.with_suffix(".refused"))
        else:
            path.unlink()
        self._removed += _steps_in(self.files.popleft())
        return _steps_in(path)

    def close(self) -> None:
        self._lock.release()


def _steps_in(path: Path) -> int:
    return int(path.stem.split("-")[1])
