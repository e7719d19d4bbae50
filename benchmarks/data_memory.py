"""Peak memory while a video dataset is opened and sampled, at one and at ten times the size.

    python benchmarks/data_memory.py

Counts a fresh process's anonymous memory, which leaves out the page cache. Needs Linux.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import record
from data_scene import episode

EPISODES, STEPS, SIDE, BATCH = 20, 150, 96, 64
MODES = {"cached": {}, "streamed": {"cache_gb": 0, "stream_gb": 0.07, "stream_steps": BATCH}}


def write(root, episodes):
    from canter.buffers.episode import Episode
    from canter.buffers.formats.lerobot_writer import LeRobotWriter
    from canter.utils.spec import Feature, Spec

    features = {"state": Feature((14,)), "pixels": Feature((SIDE, SIDE, 3), "uint8")}
    writer = LeRobotWriter(root, Spec(features, [0] * 14, [1] * 14, fps=30), "pan", video=True)
    never = np.zeros(STEPS, bool)
    for number in range(episodes):
        frames, states, actions = episode(number, STEPS, SIDE, SIDE)
        writer.add(Episode({"state": states, "pixels": frames}, actions, np.zeros(STEPS), never, never))
    writer.commit()


def one_epoch(root, mode):
    from canter.buffers.dataset import open_dataset
    from canter.buffers.dataset_config import DatasetConfig
    from canter.buffers.windows import Draw
    from canter.utils.spec import Window

    buffer = open_dataset(DatasetConfig(root, cache_dir=f"{root}-{mode}", **MODES[mode])).train
    for update in range(len(buffer) // BATCH):
        buffer.sample(
            Window(("state", "pixels"), range(16), history=2), Draw((0,), update, BATCH, slice(None))
        )


def peak_mb(root, mode):
    process, peak = subprocess.Popen([sys.executable, __file__, root, mode]), 0
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(found[1]))
        time.sleep(0.005)
    if process.returncode:
        sys.exit(process.returncode)
    return round(peak * 1024 / 1e6)


def main():
    result = {"frames": [EPISODES * STEPS, 10 * EPISODES * STEPS], "size": [SIDE, SIDE]}
    with tempfile.TemporaryDirectory() as folder:
        roots = [Path(folder) / "small", Path(folder) / "large"]
        for root, times in zip(roots, (1, 10), strict=True):
            write(root, times * EPISODES)
        for mode in MODES:
            small, large = (peak_mb(root, mode) for root in roots)
            result[mode] = {"peak_mb": [small, large], "growth_percent": round(100 * (large / small - 1), 1)}
    record("data_memory", result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    one_epoch(*sys.argv[1:]) if sys.argv[1:] else main()
