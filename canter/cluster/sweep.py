"""A sweep's folder: its jobs, and the launches that run them. Nothing here loads torch or Hydra."""

import fcntl
import os
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from canter.runs.run import FORMAT_VERSION, Run, check_version
from canter.runs.status import read_status
from canter.utils.errors import CanterError
from canter.utils.files import read_json, write_json


def load(path: Path) -> dict[str, Any]:
    try:
        data = read_json(path)
        check_version(data.pop("format_version"), path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CanterError(f"Cannot read {path}: {error}") from None
    return data


def store(path: Path, data: dict[str, Any], like: Path | None = None) -> None:
    """A sweep's files keep the format of `like` or of themselves, since its frozen code reads no newer one."""
    model = like or path
    version = read_json(model)["format_version"] if model.exists() else FORMAT_VERSION
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": version, **data})


def hold(path: Path) -> IO[str]:
    """Lock `path` until the result is closed or its process ends, however that happens."""
    file = path.open("a")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Job:
    """The folder of a run, which in a sweep exists before the run starts."""

    def __init__(self, folder: Path) -> None:
        self.dir = folder
        self.error_file = folder / "error.txt"  # the message, then the traceback

    @cached_property
    def plan(self) -> dict[str, Any]:
        """Its overrides and frozen config, and the launch that it is in. Empty for a run outside a sweep."""
        return load(self.dir / "job.json") if (self.dir / "job.json").exists() else {}

    def replan(self, **fields: Any) -> None:
        self.plan.update(fields)
        store(self.dir / "job.json", self.plan)

    @cached_property
    def run(self) -> Run | None:
        """None if it has not started."""
        return Run(self.dir) if (self.dir / "config.yaml").exists() else None

    @property
    def config(self) -> dict[str, Any]:
        return self.run.config if self.run else self.plan["config"]

    @property
    def status(self) -> dict[str, Any]:
        status = read_status(self.dir)
        check_version(status.pop("format_version", FORMAT_VERSION), self.dir / "status.json")
        return status

    def mark(self, state: str, error: str | None = None, traceback: str | None = None) -> None:
        """Only while no trainer has the folder."""
        fields = {"state": state, "error": error, "traceback": traceback, "updated": time.time()}
        store(self.dir / "status.json", self.status | fields, like=self.dir / "job.json")

    @property
    def is_training(self) -> bool:
        return self.status.get("state") == "running" and is_held(self.dir / ".lock")

    @property
    def launch(self) -> "Launch | None":
        path = Path(os.path.normpath(self.dir / self.plan.get("launch", "none")))
        return Launch.read(path) if path.is_file() else None


@dataclass
class Launch:
    """One submission of some of a sweep's jobs: a Slurm array, or a queue on one machine."""

    path: Path  # holds the other fields
    on_slurm: bool
    user: str
    elements: list[list[str]]  # the jobs of each array element
    settings: dict[str, Any]  # those of `hydra.launcher`

    @property
    def sweep(self) -> "Sweep":
        return Sweep(self.path.parent.parent)

    @classmethod
    def read(cls, path: Path) -> "Launch":
        try:
            return cls(path, **load(path))
        except TypeError:
            raise CanterError(f"{path} is not the record of a launch.") from None

    def save(self) -> None:
        store(self.path, {key: value for key, value in vars(self).items() if key != "path"}, self.sweep.file)

    def file(self, element: int | str, kind: str) -> Path:
        return self.path.with_suffix(f".{element}.{kind}")


class Sweep:
    def __init__(self, folder: str | Path) -> None:
        self.dir = Path(folder).expanduser().resolve()
        self.file, self.launches = self.dir / "sweep.json", self.dir / "launches"
        self.code = self.dir / ".code"

    @property
    def record(self) -> dict[str, Any]:
        """`jobs`, the submitter's `cwd`, `python` and `signature`, and the newest `launch`."""
        return load(self.file) if self.file.exists() else {}

    def update(self, **fields: Any) -> None:
        store(self.file, self.record | fields)

    @property
    def jobs(self) -> list[Job]:
        """Without those whose folders the user has deleted."""
        return [job for name in self.record.get("jobs", []) if (job := Job(self.dir / name)).plan]

    def command(self, name: str) -> str:
        return f"canter {name} {shlex.quote(str(self.dir))}"

    def name(self, job: Job) -> str:
        return os.path.relpath(job.dir, self.dir)


def find_jobs(paths: Iterable[str | Path]) -> list[Job]:
    """The runs in or below `paths`, each once, including those of sweeps that have not started."""
    found: dict[Path, Job] = {}
    for path in paths:
        root = Path(path).expanduser().resolve()
        jobs: list[Job] = []
        for folder, folders, files in os.walk(root):
            if "sweep.json" in files:
                jobs += Sweep(folder).jobs
            elif "job.json" in files or {"config.yaml", "metrics.jsonl"} <= set(files):
                jobs.append(Job(Path(folder)))
            else:
                folders[:] = sorted((f for f in folders if f[0] != "."), key=lambda f: (len(f), f))
                continue
            folders.clear()
        if not jobs:
            raise CanterError(f"{root} {'holds no run or sweep' if root.exists() else 'does not exist'}.")
        found |= {job.dir: job for job in jobs}
    return list(found.values())
