"""A bounded folder of decoded data, shared by all of a user's jobs."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from canter.utils.errors import CanterError
from canter.utils.files import read_json, write_json

VERSION = 2  # part of every entry's name; raise it when a reader or a stored layout changes
IN_MEMORY_BYTES = 2**25
log = logging.getLogger(__name__)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:32]


def progress(
    items: Iterable[Any], action: str, total: int | None = None, unit: str = "episode"
) -> Iterable[Any]:
    return tqdm(items, action, total, leave=False, unit=unit, delay=2, mininterval=1)


def load_rows(path: Path, dtype: str, shape: Iterable[int]) -> np.ndarray:
    """A small file is read into memory. A large one is mapped, so that only the page cache holds it."""
    if path.stat().st_size <= IN_MEMORY_BYTES:
        return np.fromfile(path, dtype).reshape(-1, *shape)
    return np.asarray(np.memmap(path, dtype, "r")).reshape(-1, *shape)


class Entry:
    """A folder in the cache. No job evicts it while this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        held = os.open(folder.with_suffix(".used"), os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, held)
        fcntl.flock(held, fcntl.LOCK_SH)
        folder.mkdir(exist_ok=True)
        os.utime(folder)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lets one job write at a time. The kernel drops the lock of a job that is killed."""
        with self.folder.with_suffix(".writing").open("a") as lock, _cache_errors(self.folder.parent):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another job to fill %s", self.folder)
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def json(self, name: str, compute: Callable[[], Any]) -> Any:
        """The stored result of `compute`, which only the first job to ask has to run."""
        path = self.folder / f"{name}.json"
        with self.writing():
            if not path.exists():
                write_json(path, compute())
        return read_json(path)


class Cache:
    def __init__(self, folder: str | None, gigabytes: float) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "canter"
        self.folder = Path(folder or usual).expanduser().resolve() / "decoded"
        self.limit = int(gigabytes * 1e9)

    def place(self, kind: str, *key: Any) -> Path:
        return self.folder / f"v{VERSION}-{kind}-{digest(*key)}"

    def hold(self, place: Path) -> Entry:
        with _cache_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            return Entry(place)

    def trim(self, kind: str = "*") -> None:
        """Evict idle entries, least recently used first, until those of `kind` fit."""
        entries = []
        for folder in self.folder.glob(f"v*-{kind}-" + "[0-9a-f]" * 32):
            with suppress(FileNotFoundError):  # another job is evicting too
                entries.append((folder.stat().st_mtime, folder, size_of(folder)))
        excess = sum(size for _, _, size in entries) - self.limit
        for _, folder, size in sorted(entries):
            if excess > 0 and evict(folder):
                excess -= size


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.bin"))


def evict(folder: Path) -> bool:
    """Remove an entry, unless a job is using it."""
    with folder.with_suffix(".used").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        (folder / "index.json").unlink(missing_ok=True)  # first, so that a half-removed entry is an empty one
        shutil.rmtree(folder, ignore_errors=True)
    return True


@contextmanager
def _cache_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CanterError(
            f"Cannot write the cache in {folder}: {error}. Set dataset.cache_dir, or lower dataset.cache_gb."
        ) from error
