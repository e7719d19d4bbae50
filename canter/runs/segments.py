"""A replay buffer's rows as files in `replay/`. Checkpoints share them, so a save writes only what is new."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from canter.buffers.episode import STEP_KEYS
from canter.buffers.replay import Replay, row_bytes
from canter.runs.weights import METADATA
from canter.utils.files import write_atomic

SEGMENT_BYTES = 2**27  # bounds the memory that saving or loading replay takes

Segments = list[dict[str, Any]]  # file, start, stop and crc32


def save_new_rows(run_dir: Path, name: str, replay: Replay, saved: Segments) -> Segments:
    """Returns the segments that hold all of `replay`."""
    segments = [segment for segment in saved if segment["stop"] > replay.oldest]
    first = segments[-1]["stop"] if segments else replay.oldest
    size = max(SEGMENT_BYTES // row_bytes(replay.spec), 1)
    for start in range(first, replay.written, size):
        (run_dir / "replay").mkdir(exist_ok=True)
        stop = min(start + size, replay.written)
        file = f"replay/{name}-{start}-{stop}.safetensors"
        data = safetensors.numpy.save(replay.rows(start, stop), METADATA)
        write_atomic(run_dir / file, data)
        segments.append({"file": file, "start": start, "stop": stop, "crc32": zlib.crc32(data)})
    return segments


def load_rows(run_dir: Path, replay: Replay, segments: Segments) -> None:
    before: dict[str, np.ndarray] = {}
    for segment in segments:
        start, rows = segment["start"], safetensors.numpy.load_file(run_dir / segment["file"])
        if "is_first" in rows:
            rows, before = _from_format_1(rows, before), {key: rows[key][-1:] for key in STEP_KEYS}
        repeated = max(
            replay.written - start, 0
        )  # format 1 began each save with the last row of the one before
        if start + repeated < segment["stop"]:
            replay.restore(start + repeated, {key: column[repeated:] for key, column in rows.items()})


def _from_format_1(rows: dict[str, np.ndarray], before: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """It had one stream, and kept each step with the observation that it began from. `before` is the row before."""
    steps = {
        key: np.concatenate([before.get(key, np.zeros_like(rows[key][:1])), rows[key][:-1]])
        for key in STEP_KEYS
    }
    back = (~rows["is_first"]).astype(np.int32)
    return rows | steps | {"back": back, "stream": np.zeros_like(back)}
