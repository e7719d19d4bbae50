"""What the benchmarks share: the checkout's canter, and where results go."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
sys.path.insert(0, str(ROOT))


def record(name, results):
    """Write benchmarks/results/<name>.json, with the machine that it was measured on."""
    import torch

    from canter.utils.devices import has_fast_bf16

    cpu = torch.cpu.get_capabilities()
    machine = {
        "cpu": f"{cpu['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})",
        "cores": len(os.sched_getaffinity(0)),
        "bf16": has_fast_bf16("cpu"),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }
    text = json.dumps({"machine": machine, **results}, indent=1)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(f"Wrote {RESULTS / name}.json")


def stored(name):
    """The results that `record` last wrote under `name`, if any."""
    path = RESULTS / f"{name}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    return {key: value for key, value in results.items() if key != "machine"}


def train(run_dir, *overrides):
    """The finished run of `python train.py`, in a process of its own."""
    from canter import Run

    command = [sys.executable, ROOT / "train.py", f"run_dir={run_dir}", *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return Run(run_dir)
