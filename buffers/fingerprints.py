"""Tell whether files have changed: by their dates for the cache, and by their bytes for a resume."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from canter.buffers.cache import digest, progress

BLOCKS, BLOCK_BYTES = 16, 2**13


def stamp(paths: Iterable[Path]) -> str:
    """Changes when any of the files is written, replaced, created or removed."""
    return digest([(str(path), _size_and_dates(path)) for path in paths])


def _size_and_dates(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sample(path: Path) -> bytes:
    """A file's length and evenly spaced blocks of it, which cover all of a small file."""
    length = path.stat().st_size
    starts = np.unique(np.linspace(0, max(length - BLOCK_BYTES, 0), BLOCKS).astype(int))
    with path.open("rb") as file:
        blocks = [os.pread(file.fileno(), BLOCK_BYTES, start) for start in starts]
    return str(length).encode() + b"".join(blocks)


def exceeds_sample(path: Path) -> bool:
    return path.stat().st_size > BLOCKS * BLOCK_BYTES


def checksum(paths: list[Path]) -> str:
    """Of every byte of the files, or empty if there are none."""
    sums = []
    for path in progress(paths, "Fingerprinting", unit="file"):
        with path.open("rb") as file:
            sums.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(sums) if sums else ""
