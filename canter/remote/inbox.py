"""The learner's write-ahead log: a piece is on disk here before it is acknowledged, and until checkpoints have it."""

import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from canter.remote.pieces import Header, Refused, read_header
from canter.utils.errors import CanterError
from canter.utils.files import sync_folder, write_atomic

MAX_WAITING_PIECES = 100_000  # for each actor


class Full(Exception):
    """Nothing is wrong with the piece, but there is no room for it now."""


class Entry(NamedTuple):
    header: Header
    path: Path
    size: int


def _path(folder: Path, header: Header) -> Path:
    return folder / f"{header.actor}-{header.number:012}.safetensors"


def _files(folder: Path, taken: dict[str, int], kept: bool) -> list[Path]:
    files = sorted(folder.glob(f"{'[0-9a-f]' * 16}-{'[0-9]' * 12}.safetensors"))
    return [path for path in files if (int(path.stem[17:]) <= taken.get(path.stem[:16], 0)) == kept]


def waiting_pieces(folder: Path, taken: dict[str, int]) -> Iterator[tuple[Header, bytes]]:
    """Those after each actor's piece in `taken`, in order."""
    for path in _files(folder, taken, kept=False):
        piece = path.read_bytes()
        try:
            yield read_header(piece), piece
        except Refused as error:
            raise CanterError(f"{path} is damaged. Delete it to go on without it. {error}") from None


class Inbox:
    """The server's threads put pieces in, and the loop takes them out, each actor's in order."""

    def __init__(self, folder: Path, taken: dict[str, int], wanted: int, unit: str, max_bytes: float) -> None:
        """`taken` is each actor's last piece in the replay buffer; `wanted` is what is left of the budget."""
        self.folder, self.taken, self.wanted, self.unit, self.max_bytes = (
            folder,
            taken,
            wanted,
            unit,
            max_bytes,
        )
        self.waiting_steps = 0
        self._received = dict(taken)
        self._waiting: dict[str, deque[Entry]] = {}  # the actor that has waited longest comes first
        self._bytes: dict[str, int] = {}
        self._changed = threading.Condition()
        self._writing = threading.Lock()  # apart, so that the loop never waits for the disk
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.parent)
        for path in folder.glob(".*.partial"):
            path.unlink()
        for header, piece in waiting_pieces(folder, taken):
            self._list(Entry(header, _path(folder, header), len(piece)))

    def put(self, header: Header, piece: bytes) -> bool:
        """Whether the piece is on disk, now or from before. It is not once the budget is collected."""
        actor = header.actor
        with self._writing:
            if header.number <= self._received.get(actor, 0):
                return True
            if self.wanted <= 0:
                return False
            if (
                self._bytes.get(actor, 0) >= self.max_bytes
                or len(self._waiting.get(actor, ())) >= MAX_WAITING_PIECES
            ):
                raise Full("The learner's inbox is full; see learner.inbox_mb.")
            path = _path(self.folder, header)
            write_atomic(path, piece)
            self._list(Entry(header, path, len(piece)))
            return True

    def _list(self, entry: Entry) -> None:
        header = entry.header
        with self._changed:
            self._received[header.actor] = header.number
            self._waiting.setdefault(header.actor, deque()).append(entry)
            self._bytes[header.actor] = self._bytes.get(header.actor, 0) + entry.size
            self.waiting_steps += header.steps
            self.wanted -= header.env_steps if self.unit == "steps" else bool(header.end)
            self._changed.notify()

    def take(self, seconds: float) -> Entry | None:
        """The next piece of whoever has waited longest. Waits for one at most `seconds`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, seconds):
                return None
            actor = next(iter(self._waiting))
            queue = self._waiting.pop(actor)
            entry = queue.popleft()
            if queue:
                self._waiting[actor] = queue
            self._bytes[actor] -= entry.size
            self.waiting_steps -= entry.header.steps
            self.taken[actor] = entry.header.number
            return entry

    def forget(self, taken: dict[str, int]) -> None:
        """Delete the files of the pieces up to those in `taken`."""
        for path in _files(self.folder, taken, kept=True):
            path.unlink()
