"""Frames from arrays, encoded pictures and videos, always as uint8 [height, width, 3]."""

import io
import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.files import reading
from canter.utils.errors import CanterError, require

_BLOCK_BYTES = 2**26
DROP_CAMERA = "Set dataset.cameras without it."


def is_camera(shape: Sequence[int], dtype: Any) -> bool:
    """Whether one step's array is a picture. A float array with one channel is a depth map."""
    channels = (1, 3, 4) if dtype == np.uint8 else (3,) if np.dtype(dtype).kind == "f" else ()
    return len(shape) == 3 and any(
        shape[end] in channels and min(shape[1], shape[2 - end]) > 4 for end in (0, 2)
    )


def decode_picture(data: Any) -> np.ndarray:
    pillow = require("PIL.Image", "data")
    picture = pillow.open(io.BytesIO(bytes(data)), formats=["PNG", "JPEG", "WEBP", "BMP"])
    if picture.mode.startswith(("I", "F")):
        raise CanterError(f"A camera holds depth maps, which are not supported. {DROP_CAMERA}")
    return np.asarray(picture.convert("RGB"))


def array_frames(array: Any, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    """Rows of an array that may be on disk: pixels in either axis order, or one encoded picture each."""
    stop = array.shape[0] if stop is None else stop
    block = max(1, _BLOCK_BYTES // (int(np.prod(array.shape[1:])) * array.dtype.itemsize))
    scale = 255  # floats span 0..1, until one proves to be larger
    for low in range(start, stop, block):
        rows = array[low : min(low + block, stop)]
        if rows.ndim < 3:
            yield from map(decode_picture, rows)
            continue
        rows = rows[..., None] if rows.ndim == 3 else rows
        if rows.dtype != np.uint8:
            if not 0 <= rows.min() <= rows.max() <= 255:
                raise CanterError(f"A camera has NaN, or values outside 0..255. {DROP_CAMERA}")
            scale = scale if rows.max() <= 1 else 1
            rows = np.rint(rows * scale).astype(np.uint8)
        if rows.shape[3] > 4:
            rows = np.moveaxis(rows, 1, 3)
        yield from rows.repeat(3, axis=3) if rows.shape[3] == 1 else rows[..., :3]


def video_frames(
    path: Path, times: np.ndarray, start: float = 0.0, seconds: float = math.inf
) -> Iterator[np.ndarray]:
    """One frame for each of `times`, which count from `start`, out of the `seconds` that follow it.

    Where there are as many frames as times they are paired in order, since recorded times are often off.
    """
    import av

    with reading(path), av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        assert stream.time_base is not None
        fps = float(stream.guessed_rate or stream.average_rate or 1)
        count = round(seconds * fps) if seconds < math.inf else stream.frames or len(times)
        if count < len(times):
            raise CanterError(f"{path} has {count} frames for an episode of {len(times)} steps.")
        origin, half = float((stream.start_time or 0) * stream.time_base) + start, 0.5 / fps
        if start:
            container.seek(int((origin + half) / stream.time_base), stream=stream)
        later = (frame for frame in container.decode(stream) if frame.time > origin - half)
        frames = takewhile(lambda frame: frame.time < origin + seconds - half, later)
        convert = av.video.reformatter.VideoReformatter()  # one per frame would cost more than decoding
        frame = None
        for step, time in enumerate(origin + times.astype(np.float64)):
            if count == len(times):
                frame = next(frames, None)
            elif frame is None or frame.time < time - half:
                frame = next((frame for frame in frames if frame.time >= time - half), None)
            if frame is None or (count != len(times) and not frame.time <= time + half):
                raise CanterError(f"{path} has no frame for step {step} of the episode at {start:.3f} s.")
            yield convert.reformat(frame, format="rgb24").to_ndarray()


def video_seconds(path: Path) -> float:
    """How long a video's header says that it is, with half a frame to spare; infinite if it does not say."""
    import av

    with reading(path), av.open(str(path)) as container:
        stream = container.streams.video[0]
        fps = float(stream.guessed_rate or stream.average_rate or 1)
        seconds = max(float((stream.duration or 0) * (stream.time_base or 0)), stream.frames / fps)
    return seconds + 0.5 / fps if seconds else math.inf


def resize(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    if frame.shape[:2] == tuple(size):
        return frame
    pillow = require("PIL.Image", "data")
    return np.asarray(pillow.fromarray(frame).resize((size[1], size[0]), pillow.Resampling.BILINEAR))
