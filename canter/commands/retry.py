"""`canter retry`: continue a sweep's unfinished jobs, with the code and configs that it froze."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from canter.cluster import credentials, launching, ownership, slurm
from canter.cluster.config import LocalConfig, SlurmConfig
from canter.cluster.status import survey
from canter.cluster.sweep import Job, Launch, Sweep, hold
from canter.utils.errors import CanterError, unknown

PREFIX = "hydra.launcher."
FIXED = ("_target_", "include", "max_runs")  # they have done their work once the sweep exists


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter retry", description="Continue a sweep's unfinished jobs.")
    parser.add_argument("sweep", help="a sweep's folder")
    parser.add_argument("changes", nargs="*", metavar=f"{PREFIX}KEY=VALUE", help="such as more memory")
    parser.add_argument("--trust", action="store_true", help="run the frozen code of someone else's sweep")
    options = parser.parse_intermixed_args(arguments)
    sweep = Sweep(options.sweep)
    if "launch" not in sweep.record:
        raise CanterError(f"{sweep.dir} is not a sweep. A single run continues with run_dir=... resume=true.")
    with hold(sweep.launches / "retry.lock"):
        previous = Launch.read(sweep.launches / sweep.record["launch"])
        settings, jobs = _settings(previous, options.changes), sweep.jobs
        # Where Slurm cannot be asked, a pending job may be lost. If it is not, its old element finds nothing to do.
        blind = previous.on_slurm and slurm.queue(previous.user) is None
        left_alone = ("finished", "running") if blind else ("finished", "running", "pending")
        jobs = [job for job, row in zip(jobs, survey(jobs), strict=True) if row["state"] not in left_alone]
        if not jobs:
            print("Nothing to retry: every job has finished, or is running or pending.")
            return
        if not options.trust:
            ownership.check(previous, jobs)
        settings = launching.resolve(settings)
        _follow_move(sweep, settings, jobs)
        for job in jobs:
            credentials.needed(job.plan)  # a missing one is named now, not after a wait in the queue
        print(f"Continuing {', '.join(f'#{sweep.name(job)}' for job in jobs)}.")
        launch = launching.prepare(sweep, settings, jobs)
        waits = launching.submit(launch, settings, jobs)
    if waits:
        launching.follow(launch, jobs)
        launching.conclude(sweep)


def _follow_move(sweep: Sweep, settings: LocalConfig, jobs: list[Job]) -> None:
    """A sweep that was moved or copied runs its own code, and writes nothing to where it was."""
    for job in jobs:
        before = Path(job.plan["config"]["run_dir"].removesuffix(f"/{sweep.name(job)}"))
        if before == sweep.dir:
            continue
        old, new = (json.dumps(f"{folder / sweep.code.name}/")[:-1] for folder in (before, sweep.dir))
        job.plan.update(json.loads(json.dumps(job.plan).replace(old, new)))
        job.plan["config"]["run_dir"] = str(job.dir)
        if isinstance(settings, SlurmConfig) and Path(settings.submitit_folder) == before / "launches":
            settings.submitit_folder = str(sweep.launches)


def _settings(previous: Launch, changes: list[str]) -> LocalConfig:
    """Those of the last launch, except that a retry waits unless it is told not to."""
    kind = SlurmConfig if previous.on_slurm else LocalConfig
    known = [PREFIX + field.name for field in dataclasses.fields(kind) if field.name not in FIXED]
    changes = [change.lstrip("+") for change in changes]
    for change in changes:
        if not change.startswith(PREFIX) or "=" not in change:
            raise CanterError(f"The jobs' configs are frozen: give only {PREFIX}KEY=VALUE, not {change}.")
        if (key := ".".join(change.partition("=")[0].split(".")[:3])) not in known:
            raise unknown("key", key, known)
    saved: Any = previous.settings | {"wait": True}
    try:
        changed = OmegaConf.from_dotlist([change.removeprefix(PREFIX) for change in changes])
        # Of the saved settings, only tables are merged: OmegaConf would resolve the ${...} in shell lines.
        tables = {key: saved[key] for key in changed if isinstance(saved[key], dict)}
        merged: Any = OmegaConf.merge(kind, tables, changed)
        saved |= OmegaConf.to_container(OmegaConf.masked_copy(merged, list(map(str, changed))), resolve=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise CanterError(f"Impossible value for {PREFIX}{error.full_key}: {reason}") from None
    return kind(**saved)
