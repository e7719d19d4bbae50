"""Writes the results of the actor and learner benchmarks."""

import json
import os
import platform
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def report(name, result):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
    text = json.dumps({"hardware": {"cpu": cpu, "cores": os.cpu_count()}, **result}, indent=1)
    (ROOT / f"benchmarks/results/{name}.json").write_text(text + "\n")
    print(text)
