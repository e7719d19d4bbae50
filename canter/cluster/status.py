"""What has become of each job, from its folder, its locks and Slurm's queue."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.cluster import slurm
from canter.cluster.sweep import Job, is_held

ACTIVE = ("pending", "running")


def survey(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """A row for each job: dir, settings, state, progress, score, attempts, slurm_id and error."""
    queue = functools.cache(slurm.queue)
    return [_row(job, settings, queue) for job, settings in zip(jobs, varied(jobs), strict=True)]


def _row(job: Job, settings: dict[str, str], queue: Callable[[str], Any]) -> dict[str, Any]:
    # Who is alive is asked before the status is read, or a run that ends in between would seem to have died.
    launch, element = (
        None if job.status.get("state") == "finished" else job.launch,
        job.plan.get("element", 0),
    )
    listed = queue(launch.user) if launch and launch.on_slurm else {}
    slurm_id, queued = (listed or {}).get((launch and launch.path.stem, str(element)), (None, ""))
    alive = queued or job.is_training or (launch and is_held(launch.file(element, "lock")))
    status = job.status
    state, error = status.get("state", "pending"), status.get("error")
    if state == "finished":
        slurm_id = error = None
    elif (
        queued.startswith(("PENDING", "REQUEUE"))
        or (state == "pending" and (alive or listed is None))
        or (state == "interrupted" and queued)  # Slurm has yet to say whether it requeues the job
    ):
        state, error = "pending", None
    elif state in ACTIVE and not alive:
        state, error = _lost(job, state, error)
    return {
        "dir": str(job.dir),
        "settings": settings,
        "state": state,
        "progress": status.get("progress"),
        "score": job.run.score if job.run else None,
        "attempts": status.get("attempts", 0),
        "slurm_id": slurm_id,
        "error": error,
    }


def _lost(job: Job, state: str, error: str | None) -> tuple[str, str]:
    """The state and the error of a job that nobody is left to report on."""
    if job.error_file.exists():
        return "failed", job.error_file.read_text().partition("\n")[0]
    last_words = ""
    if (launch := job.launch) and launch.on_slurm:
        log = Path(launch.settings["submitit_folder"], launch.file(job.plan["element"], "log").name)
        with suppress(OSError, IndexError):
            last_words = f". {log} ends: {log.read_text(errors='replace').strip().splitlines()[-1]}"
    if state == "pending":
        return "interrupted", f"{error or 'never started'}{last_words}"
    return "died", f"ended without a word{last_words}"


def varied(jobs: Sequence[Job]) -> list[dict[str, str]]:
    """The overrides that differ between jobs. A run outside a sweep has its agent, task and seed."""
    settings = [_settings(job) for job in jobs]
    shared = set.intersection(*(set(own.items()) for own in settings)) if len(jobs) > 1 else set()
    return [dict(item for item in own.items() if item not in shared) for own in settings]


def _settings(job: Job) -> dict[str, str]:
    if job.plan or not job.run:
        return dict(item.replace("\\", "").partition("=")[::2] for item in job.plan.get("overrides", []))
    return {
        "agent": job.config["agent"]["name"],
        "env": job.status.get("env", ""),
        "seed": str(job.config["seed"]),
    }


def align(table: Iterable[Iterable[str]]) -> list[list[str]]:
    """Pad each cell to the width of its column."""
    rows = [list(row) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def table(rows: Sequence[dict[str, Any]]) -> str:
    root = os.path.commonpath([Path(row["dir"]).parent for row in rows])
    columns = {
        "job": [os.path.relpath(row["dir"], root) for row in rows],
        "settings": [" ".join(f"{key}={value}" for key, value in row["settings"].items()) for row in rows],
        "state": [row["state"] for row in rows],
        "progress": [
            row["progress"] and "{done:,}/{total:,} {unit}".format(**row["progress"]) for row in rows
        ],
        "score": ["" if row["score"] is None else f"{row['score']:.4g}" for row in rows],
        "slurm": [row["slurm_id"] for row in rows],
        "error": [row["error"] and " ".join(row["error"].split()) for row in rows],
    }
    used = [[name, *(cell or "" for cell in cells)] for name, cells in columns.items() if any(cells)]
    return "\n".join("  ".join(line).rstrip() for line in align(zip(*used, strict=True)))
