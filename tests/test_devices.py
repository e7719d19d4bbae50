"""Mix-ups of devices, caught without a GPU."""

import subprocess
import sys

from support import ROOT


def test_every_agent_runs_on_a_device_that_is_not_the_cpu(tmp_path):
    """In a process of its own, because torch cannot forget a device once it is registered."""
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", "tests/on_fake_device.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
