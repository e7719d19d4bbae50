"""Training processes, canter's and the peers', that take turns on the same cores and are timed from outside."""

import os
import re
import signal
import statistics
import subprocess
import sys
import time

from common import ROOT

# How each peer is told to use one thread, or every core.
PEERS = {
    "sbx": {},
    "sbx, one thread": {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"},
    "sb3": {},
    "sb3, one thread": {"OMP_NUM_THREADS": "1"},
}


class Trainer:
    """A process that prints its environment step now and then. It runs only while it is being read."""

    counter = r'step"?:? (\d+),'

    def __init__(self, command, environment=None):
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})
        )

    def rows(self):
        """(step, seconds since the process started, the line)."""
        for line in self.process.stdout:
            if found := re.search(self.counter, line):
                yield int(found[1]), time.perf_counter() - self.started, line
        if self.process.wait():
            sys.exit(f"This failed: {' '.join(self.process.args)}")

    def run_to(self, step):
        """Returns the step that it reached, and when."""
        self.process.send_signal(signal.SIGCONT)
        reached = next(row[:2] for row in self.rows() if row[0] >= step)
        self.process.send_signal(signal.SIGSTOP)
        return reached

    def ms_per_step(self, seconds):
        self.process.send_signal(signal.SIGCONT)
        rows = self.rows()
        first_step, start, _ = next(rows)
        step, end, _ = next(row for row in rows if row[1] > start + seconds)
        self.process.send_signal(signal.SIGSTOP)
        return round(1000 * (end - start) / (step - first_step), 3)

    def close(self):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()


def canter(run_dir, *overrides, environment=None):
    return Trainer([sys.executable, ROOT / "train.py", f"run_dir={run_dir}", *overrides], environment)


def peer(python, name, task, *arguments):
    return Trainer([python, ROOT / "benchmarks/peers/sac.py", name[:3], task, *arguments], PEERS[name])


def spread(values, unit=""):
    """The median, and the range."""
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"
