"""The synthetic episodes of the data benchmarks: a camera that pans over a textured scene."""

import numpy as np
from PIL import Image


def episode(number, steps, height, width):
    """Frames, states and actions."""
    rng = np.random.default_rng(number)
    coarse = Image.fromarray(rng.integers(256, size=(height // 12, width // 12, 3), dtype=np.uint8))
    scene = np.asarray(coarse.resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
    path = (np.sin(np.arange(steps)[:, None] / [40, 55] + rng.uniform(0, 6, 2)) + 1) / 2 * [height, width]
    frames = np.stack([scene[y : y + height, x : x + width] for y, x in path.astype(int)])
    return frames, *rng.normal(size=(2, steps, 14)).astype(np.float32)
