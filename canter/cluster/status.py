"""What has become of each job, from its folder, its locks and Slurm's queue."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.cluster import slurm
from canter.cluster.sweep import Job, is_held
from canter.run import Run

ACTIVE = ("pending", "running")


def survey(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """A row for each job: dir, settings, state, progress, score, attempts, slurm_id and error."""
    queue = functools.cache(slurm.queue)
    rows = []
    for job, settings in zip(jobs, varied(jobs), strict=True):
        state, error, slurm_id = _state(job, queue)
        status = job.status
        rows.append(
            {
                "dir": str(job.dir),
                "settings": settings,
                "state": state,
                "progress": status.get("progress"),
                "score": Run(job.dir).score if (job.dir / "config.yaml").exists() else None,
                "attempts": status.get("attempts", 0),
                "slurm_id": slurm_id,
                "error": error,
            }
        )
    return rows


def _state(job: Job, queue: Callable[[str], Any]) -> tuple[str, str | None, str | None]:
    if job.status.get("state") == "finished":
        return "finished", None, None
    # Who is alive is asked before the status is read, or a run that ends in between would seem to have died.
    launch, element = job.launch, job.plan.get("element", 0)
    listed = queue(launch.record["user"]) if launch and launch.record["on_slurm"] else {}
    slurm_id, queued = (listed or {}).get((launch and launch.path.stem, str(element)), (None, None))
    alive = queued or job.is_training or (launch and is_held(launch.file(element, "lock")))
    status = job.status
    state, error = status.get("state", "pending"), status.get("error")
    if state == "finished":
        return state, None, None
    if (queued and queued.startswith(("PENDING", "REQUEUE"))) or (
        state == "pending" and (alive or listed is None)
    ):
        return "pending", None, slurm_id
    if state == "interrupted" and queued:  # Slurm has yet to say whether it requeues the job
        return "pending", None, slurm_id
    if state not in ACTIVE or alive:
        return state, error, slurm_id
    if job.error_file.exists():
        return "failed", job.error_file.read_text().partition("\n")[0], None
    last_words = ""
    if launch and launch.record["on_slurm"]:
        with suppress(OSError, IndexError):
            log = slurm.log_file(launch.record["settings"]["submitit_folder"], launch, element)
            last_words = f". {log} ends: {log.read_text(errors='replace').strip().splitlines()[-1]}"
    if state == "pending":
        return "interrupted", f"{error or 'never started'}{last_words}", None
    return "died", f"ended without a word{last_words}", None


def varied(jobs: Sequence[Job]) -> list[dict[str, str]]:
    """The overrides that differ between jobs. A run outside a sweep has its agent, task and seed."""
    settings = []
    for job in jobs:
        if job.plan or not (job.dir / "config.yaml").exists():
            settings.append(
                dict(item.replace("\\", "").partition("=")[::2] for item in job.plan.get("overrides", []))
            )
        else:
            cfg = Run(job.dir).config
            settings.append(
                {"agent": cfg["agent"]["name"], "env": job.status.get("env"), "seed": str(cfg["seed"])}
            )
    keys = {key for own in settings for key, value in own.items() if settings[0].get(key) != value}
    keys |= {key for key in settings[0] if any(key not in own for own in settings)}
    return [{key: value for key, value in own.items() if key in keys or len(jobs) == 1} for own in settings]


def table(rows: Sequence[dict[str, Any]]) -> str:
    root = os.path.commonpath([Path(row["dir"]).parent for row in rows])
    lines = [["job", "settings", "state", "progress", "score", "slurm", "error"]]
    for row in rows:
        lines.append(
            [
                os.path.relpath(row["dir"], root),
                " ".join(f"{key}={value}" for key, value in row["settings"].items()),
                row["state"],
                "{done:,}/{total:,} {unit}".format(**row["progress"]) if row["progress"] else "",
                "" if row["score"] is None else f"{row['score']:.4g}",
                row["slurm_id"] or "",
                " ".join((row["error"] or "").split()),
            ]
        )
    columns = [
        [cell.ljust(max(map(len, column))) for cell in column]
        for column in zip(*lines, strict=True)
        if any(column[1:])
    ]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
