"""Random training windows from a video dataset: canter against LeRobot's own loader.

    python benchmarks/data_loading.py LEROBOT_PYTHON

LeRobot writes the dataset with its default encoding. A window has 2 frames, 2 states and 16 actions.
LeRobot's faster decoder, torchcodec, needs FFmpeg's shared libraries.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from common import record
from data_scene import episode

EPISODES, STEPS, HEIGHT, WIDTH, FPS, BATCH = 24, 100, 240, 320, 30, 64
BATCHES = EPISODES * STEPS // BATCH  # one epoch
CAMERA = "observation.images.top"


def lerobot_side(root):
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {
        CAMERA: {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    }
    features |= {
        key: {"dtype": "float32", "shape": (14,), "names": None} for key in ("observation.state", "action")
    }
    writer = LeRobotDataset.create(
        "local/bench",
        FPS,
        features,
        root,
        streaming_encoding=True,
        encoder_drop_on_full=False,
        encoder_queue_maxsize=STEPS,
    )
    for number in range(EPISODES):
        for row in zip(*episode(number, STEPS, HEIGHT, WIDTH), strict=True):
            writer.add_frame(dict(zip(features, row, strict=True)) | {"task": "pan"})
        writer.save_episode()
    writer.finalize()

    offsets = {key: [step / FPS for step in range(-1, 15 if key == "action" else 1)] for key in features}
    rates = {}
    for backend, workers in ("torchcodec", os.cpu_count()), ("pyav", os.cpu_count()), ("torchcodec", 0):
        dataset = LeRobotDataset(
            "local/bench", root, delta_timestamps=offsets, video_backend=backend, return_uint8=True
        )
        loader = torch.utils.data.DataLoader(
            dataset, BATCH, shuffle=True, num_workers=workers, drop_last=True
        )
        times = [time.perf_counter() for _ in loader]
        rates[f"{backend}, {workers} workers"] = round(
            (len(times) - 5) * BATCH / (times[-1] - times[4])
        )  # once warm
    codec = dataset.meta.features[CAMERA]["info"]["video.codec"]
    result = {"version": version("lerobot"), "codec": codec, "windows_per_s": rates}
    root.with_suffix(".json").write_text(json.dumps(result))


def canter_side(root, batches, **settings):
    from canter.buffers.dataset import open_dataset
    from canter.buffers.dataset_config import DatasetConfig
    from canter.buffers.windows import Draw
    from canter.utils.spec import Window

    window = Window(("state", "pixels"), range(-1, 15), history=2)
    start = time.perf_counter()
    buffer = open_dataset(DatasetConfig(str(root), cache_dir=str(root.with_name("cache")), **settings)).train
    opened = time.perf_counter()
    for update in range(batches):
        buffer.sample(window, Draw((0,), update, BATCH, slice(None)))
    rate = batches * BATCH / (time.perf_counter() - opened)
    return {"open_s": round(opened - start, 2), "windows_per_s": round(rate)}


def main(python):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "set"
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": folder, "SVT_LOG": "1"}
        subprocess.run([python, __file__, "--lerobot", root], check=True, env=env)
        result = {"frames": EPISODES * STEPS, "size": [HEIGHT, WIDTH], "batch": BATCH}
        result["lerobot"] = json.loads(root.with_suffix(".json").read_text())
        result["filling the cache, then one epoch"] = canter_side(root, BATCHES)
        result["cached"] = canter_side(root, 10 * BATCHES)
        # The pool holds a quarter of the data, and one frame is decoded for every window drawn.
        quarter = EPISODES * STEPS * HEIGHT * WIDTH * 3 / 4e9
        result["streamed"] = canter_side(root, 2 * BATCHES, cache_gb=0, stream_gb=quarter, stream_steps=BATCH)
    best = max(result["lerobot"]["windows_per_s"].values())
    result["speedup"] = {
        name: round(result[name]["windows_per_s"] / best, 1) for name in ("cached", "streamed")
    }
    record("data_loading", result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    lerobot_side(Path(sys.argv[2])) if sys.argv[1] == "--lerobot" else main(sys.argv[1])
