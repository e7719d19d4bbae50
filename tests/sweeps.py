"""What the tests of sweeps share."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import SHORT, TINY

from canter.cli import main
from canter.cluster.status import survey
from canter.cluster.sweep import find_jobs

SMALL = [*TINY["sac"], *SHORT, "num_steps=100", "max_episode_steps=20", "eval_every_episodes=4"]
STEERED = [*SMALL, "env=custom", "env.factory=sweep_toy:Steered"]
LUMI = ["hydra/launcher=lumi", "hydra.launcher.account=project_123"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working directory, with an environment of their own in mine.py."""
    folder = tmp_path / "mon café"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("sweep_toy.py"), folder / "mine.py")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return folder


def sweep(*overrides):
    """`canter train -m` in this process, into ./sweep. Of two overrides of one key, the later counts."""
    last = {override.partition("=")[0]: override for override in ("hydra.sweep.dir=sweep", *overrides)}
    main(["train", "-m", *sorted(last.values(), key=lambda word: word[0] != "-")])


def dry_run(capsys, *overrides):
    with pytest.raises(SystemExit) as stop:
        sweep(*overrides, "hydra.launcher.dry_run=true")
    assert stop.value.code == 0 and not Path("sweep").exists()
    return capsys.readouterr().out


def holding(text, folder="sweep"):
    """The files that a copy of `folder` would hold `text` in."""
    files = [Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names]
    return [str(file) for file in files if text.encode() in file.read_bytes()]


def status(folder="sweep"):
    return survey(find_jobs([folder]))


def states(folder="sweep"):
    return [row["state"] for row in status(folder)]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        logs = (f"{log}:\n{log.read_text()[-2000:]}" for log in Path().glob("sweep/*/*.log"))
        assert time.monotonic() < deadline, "\n".join(logs)
        time.sleep(0.2)
    return value


def held(role):
    """The process of the run that has reached its `hold` step."""
    file = Path(f"held-{role}")
    pid = until(lambda: file.exists() and file.read_text())
    file.unlink()
    return psutil.Process(int(pid))


def processes(folder):
    """The supervisors, runs and loader workers of the sweeps in `folder`."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * any(word.startswith(str(folder)) for word in process.cmdline())
    return found
