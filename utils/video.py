"""Videos for people to watch."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np


def write_video(path: Path, frames: Sequence[np.ndarray], fps: float) -> None:
    """Write uint8 [height, width, 3] frames as H.264, which browsers and notebooks play."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with av.open(str(partial), "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(100), {"preset": "veryfast"})
        stream.height, stream.width = (
            side + side % 2 for side in frames[0].shape[:2]
        )  # H.264 needs even sides
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    partial.replace(path)
