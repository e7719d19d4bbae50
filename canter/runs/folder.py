"""Owning a run folder: its lock, its config and its status."""

import dataclasses
import os
import platform
import secrets
import socket
import subprocess
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import yaml

import canter
from canter.cfgs.train import TrainConfig
from canter.runs.run import FORMAT_VERSION, Run
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic, write_json
from canter.utils.spec import Spec

_OURS = ("config.yaml", "metrics.jsonl", "checkpoints", "replay", "inbox", "videos", "curves.png")
_PACKAGES = ("canter", "torch", "torchrl", "tensordict", "numpy", "mujoco", "dm_control", "gymnasium")


def new_run_dir(cfg: TrainConfig) -> str:
    group = f"{cfg.env.label}-{cfg.agent.name}".replace("/", "-").replace(":", "-")
    return str(
        Path("output", group, f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{secrets.token_hex(2)}").resolve()
    )


def check_unused(folder: Path) -> None:
    if (folder / "config.yaml").exists():
        raise CanterError(f"{folder} already holds a run. Add resume=true to continue it, or change run_dir.")
    if taken := [name for name in _OURS if (folder / name).exists()]:
        raise CanterError(f"{folder} already holds {taken[0]}, which a run would overwrite. Change run_dir.")


class RunFolder:
    """The right to write to a run folder, which one process has at a time. A kill gives it up too."""

    def __init__(self, folder: Path) -> None:
        self.dir = folder
        self._lock = filelock.FileLock(folder / ".lock", timeout=0)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise CanterError(
                f"Another process is training in {folder}. Stop it, or change run_dir."
            ) from None
        except OSError as error:
            raise CanterError(f"Cannot write to run_dir={folder}: {error.strerror}.") from None
        self.status: dict[str, Any] = Run(folder).status if (folder / "config.yaml").exists() else {}

    def create(self, cfg: TrainConfig, spec: Spec) -> None:
        check_unused(self.dir)
        write_json(self.dir / "spec.json", dataclasses.asdict(spec))
        data = {"format_version": FORMAT_VERSION, **dataclasses.asdict(cfg)}
        write_atomic(
            self.dir / "config.yaml", yaml.safe_dump(data, sort_keys=False, allow_unicode=True).encode()
        )

    def begin_attempt(self, cfg: TrainConfig, changes: dict[str, Any]) -> None:
        installed = {package.name.replace("-", "_"): package.version for package in _installed()}
        self.update(
            format_version=FORMAT_VERSION,
            state="running",
            error=None,
            id=self.status.get("id") or secrets.token_hex(8),
            env=cfg.env.label,
            attempts=self.status.get("attempts", 0) + 1,
            changes=changes,
            host=socket.gethostname(),
            pid=os.getpid(),
            versions={"python": platform.python_version(), **installed},
            git_commit=git_commit(),
        )

    def update(self, **fields: Any) -> None:
        self.status.update(fields, updated=time.time())
        write_json(self.dir / "status.json", self.status)

    def close(self) -> None:
        self._lock.release()


def _installed() -> list[metadata.Distribution]:
    return [found for name in _PACKAGES for found in list(metadata.distributions(name=name))[:1]]


def git_commit() -> str | None:
    """canter's own commit, where it runs from a checkout."""
    root = Path(canter.__file__).parent.parent
    if (frozen := root / "canter" / "COMMIT").exists():  # a sweep's copy
        return frozen.read_text() or None
    if not (root / ".git").exists():
        return None
    command = "git --no-optional-locks describe --always --dirty --abbrev=40 --exclude '*'"
    return (
        subprocess.run(command, shell=True, cwd=root, capture_output=True, text=True).stdout.strip() or None
    )
