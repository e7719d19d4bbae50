"""Videos for people to watch."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np


class VideoFile:
    """H.264, which browsers and notebooks play. The file appears under its name only when it is complete."""

    def __init__(self, path: Path, fps: float) -> None:
        import av

        self.path, self._partial = path, path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(str(self._partial), "w", format="mp4")
        rate = Fraction(fps).limit_denominator(100)
        self._stream: Any = self._container.add_stream("libx264", rate, {"preset": "veryfast"})
        self._frames = 0

    def add(self, frame: np.ndarray) -> None:
        """Append a uint8 [height, width, 3] frame."""
        import av

        if not self._frames:  # H.264 needs even sides
            self._stream.height, self._stream.width = (side + side % 2 for side in frame.shape[:2])
        self._frames += 1
        self._container.mux(
            self._stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24"))
        )

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()
        self._partial.replace(self.path)

    def discard(self) -> None:
        self._container.close()
        self._partial.unlink(missing_ok=True)
