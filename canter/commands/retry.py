"""`canter retry`: continue a sweep's unfinished jobs, with the code and configs that it froze."""

import argparse
import dataclasses
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from canter.cluster import launching, slurm
from canter.cluster.config import LocalConfig, SlurmConfig
from canter.cluster.status import survey
from canter.cluster.sweep import Launch, Sweep, hold
from canter.utils.errors import CanterError, unknown

PREFIX = "hydra.launcher."


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter retry", description="Continue a sweep's unfinished jobs.")
    parser.add_argument("sweep", help="a sweep's folder")
    parser.add_argument("changes", nargs="*", metavar=f"{PREFIX}KEY=VALUE", help="such as more memory")
    options = parser.parse_args(arguments)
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
        print(f"Continuing {', '.join(f'#{sweep.name(job)}' for job in jobs)}.")
        launch = launching.prepare(sweep, settings, jobs)
        waits = launching.submit(launch, settings, jobs)
    if waits:
        launching.follow(launch, jobs)
        launching.conclude(sweep)


def _settings(previous: Launch, changes: list[str]) -> LocalConfig:
    """Those of the last launch, except that a retry waits unless it is told not to."""
    kind = SlurmConfig if previous.on_slurm else LocalConfig
    known = [PREFIX + field.name for field in dataclasses.fields(kind) if field.name != "_target_"]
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
    return launching.resolve(kind(**saved))
