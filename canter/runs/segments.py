"""A replay buffer's rows as files in `replay/`. Checkpoints share them, so a save writes only what is new."""

import zlib
from pathlib import Path
from typing import Any

import safetensors.numpy

from canter.buffers.replay import Replay, row_bytes
from canter.runs.weights import METADATA
from canter.utils.files import write_atomic

SEGMENT_BYTES = 2**27  # bounds the memory that saving or loading replay takes

Segments = list[dict[str, Any]]  # file, start, stop and crc32


def save_new_rows(run_dir: Path, name: str, replay: Replay, saved: Segments) -> Segments:
    """Returns the segments that hold all of `replay`."""
    segments = [segment for segment in saved if segment["stop"] > replay.oldest]
    if replay.written == (segments[-1]["stop"] if segments else 0):
        return segments
    first = segments[-1]["stop"] - 1 if segments else replay.oldest
    size = max(SEGMENT_BYTES // row_bytes(replay.spec), 1)
    (run_dir / "replay").mkdir(exist_ok=True)
    for start in range(first, replay.written, size):
        stop = min(start + size, replay.written)
        file = f"replay/{name}-{start}-{stop}.safetensors"
        data = safetensors.numpy.save(replay.rows(start, stop), METADATA)
        write_atomic(run_dir / file, data)
        segments.append({"file": file, "start": start, "stop": stop, "crc32": zlib.crc32(data)})
    return segments


def load_rows(run_dir: Path, replay: Replay, segments: Segments) -> None:
    for segment in segments:
        replay.restore(segment["start"], safetensors.numpy.load_file(run_dir / segment["file"]))
