"""Owning a run folder: its lock, its config and its status."""

import dataclasses
import logging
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
from canter.cfgs.secrets import redacted, storable
from canter.cfgs.train import TrainConfig
from canter.remote.access import TOKEN_FILE
from canter.runs.run import FORMAT_VERSION, Run, with_changes
from canter.runs.status import BACKUP, STATUS, parse_status, read_status
from canter.runs.trust import signature
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic, write_json
from canter.utils.spec import Spec

log = logging.getLogger(__name__)

_RESULTS = ("metrics.jsonl", "checkpoints", "replay", "inbox", "videos", "figures", "curves.png")
_WRITTEN_IN_PLACE = ("metrics.jsonl", "train.log")
MAX_SIGNATURES = 16  # a run that moves between machines has one from each
_PACKAGES = ("canter", "torch", "torchrl", "tensordict", "numpy", "mujoco", "dm_control", "gymnasium")


def new_run_dir(cfg: TrainConfig) -> str:
    group = f"{cfg.env.label}-{cfg.agent.name}".replace("/", "-").replace(":", "-")
    return str(
        Path("output", group, f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{secrets.token_hex(2)}").resolve()
    )


def check_unused(folder: Path) -> None:
    if (folder / "config.yaml").exists():
        raise CanterError(f"{folder} already holds a run. Add resume=true to continue it, or change run_dir.")
    names = list(_RESULTS)
    # A sweep writes a status before its job starts, and a start that was killed may have left these files.
    status = parse_status(folder / STATUS)
    if status is None or "attempts" in status:
        names += [STATUS, BACKUP]
    if status is None or "id" not in status:
        names.append("spec.json")
    if not (folder / TOKEN_FILE).exists():  # a learner hears of its robot before the run begins
        names.append("robot.json")
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise CanterError(f"{folder} already holds {taken[0]}, which a run would overwrite. Change run_dir.")


class RunFolder:
    """The right to write to a run folder, which one process has at a time. It ends with that process."""

    def __init__(self, folder: Path) -> None:
        self.dir = folder
        if linked := [name for name in _WRITTEN_IN_PLACE if (folder / name).is_symlink()]:
            raise CanterError(
                f"{folder / linked[0]} is a link, so training would change another file. Replace it with a copy."
            )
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
        self.status = read_status(folder)
        if self.status.pop("damaged", False) and (folder / "config.yaml").exists():
            kept = (
                f"It is rebuilt from {BACKUP}"
                if "id" in self.status
                else "Changes of earlier resumes are lost"
            )
            log.warning(f"{folder / STATUS} is damaged. {kept}.")

    def create(self, cfg: TrainConfig, spec: Spec) -> None:
        """config.yaml comes last, because it makes the folder a run."""
        check_unused(self.dir)
        settings = storable(cfg)
        self.update(state="pending", id=secrets.token_hex(8), signatures=self._signatures(settings))
        write_json(self.dir / "spec.json", dataclasses.asdict(spec))
        text = yaml.safe_dump(
            {"format_version": FORMAT_VERSION, **settings}, sort_keys=False, allow_unicode=True
        )
        write_atomic(self.dir / "config.yaml", text.encode())

    def begin_attempt(self, cfg: TrainConfig, changes: dict[str, Any]) -> None:
        """From here on the run is the user's own: its code has been imported with their consent."""
        changes = storable(changes)
        installed = {package.name.replace("-", "_"): package.version for package in _installed()}
        self.update(
            state="running",
            error=None,
            id=self.status.get("id") or secrets.token_hex(8),
            env=cfg.env.label,
            attempts=self.status.get("attempts", 0) + 1,
            changes=changes,
            signatures=self._signatures(with_changes(Run(self.dir).config, changes)),
            host=socket.gethostname(),
            pid=os.getpid(),
            versions={"python": platform.python_version(), **installed},
            git_commit=git_commit(),
        )
        write_json(self.dir / BACKUP, self.status)

    def update(self, **fields: Any) -> None:
        fields |= {key: redacted(fields[key]) for key in ("error", "traceback") if fields.get(key)}
        self.status.update(fields, format_version=FORMAT_VERSION, updated=time.time())
        write_json(self.dir / STATUS, self.status)

    def _signatures(self, settings: dict[str, Any]) -> list[str]:
        new = signature(settings, self.dir)
        earlier = [each for each in self.status.get("signatures", []) if each != new]
        return [*earlier, *filter(None, [new])][-MAX_SIGNATURES:]

    def close(self) -> None:
        self._lock.release()


def _installed() -> list[metadata.Distribution]:
    return [found for name in _PACKAGES for found in list(metadata.distributions(name=name))[:1]]


def git_commit() -> str | None:
    """canter's own commit, where it runs from a checkout."""
    root = Path(canter.__file__).parent.parent
    if (frozen := root / "canter" / "COMMIT").exists():  # in the copy that a sweep runs
        return frozen.read_text() or None
    if not (root / ".git").exists():
        return None
    command = "git --no-optional-locks describe --always --dirty --abbrev=40 --exclude '*'"
    return (
        subprocess.run(command, shell=True, cwd=root, capture_output=True, text=True).stdout.strip() or None
    )
