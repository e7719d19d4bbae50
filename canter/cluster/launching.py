"""Starting some of a sweep's jobs, for the first time or again, and following them to their end."""

import dataclasses
import getpass
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from canter.cluster import pool, slurm
from canter.cluster.config import LocalConfig, SlurmConfig
from canter.cluster.status import ACTIVE, survey, table
from canter.cluster.sweep import Job, Launch, Sweep, hold, store
from canter.utils.errors import CanterError
from canter.utils.options import check_options

MAX_POLL_SECONDS = 30


def command(name: str, sweep: Sweep) -> str:
    return f"canter {name} {shlex.quote(str(sweep.dir))}"


def resolve(settings: LocalConfig) -> LocalConfig:
    """Checked settings that say where the jobs will run."""
    check_options(settings, "hydra.launcher.")
    if not isinstance(settings, SlurmConfig):
        return settings
    if settings.or_local and not slurm.answers():
        if settings.nodes > 1 or settings.partition or settings.account or settings.container:
            raise CanterError(
                "The settings under hydra.launcher are for Slurm, but no Slurm controller answers."
            )
        print("No Slurm controller answers, so the sweep runs on this machine.")
        return LocalConfig(**{f.name: getattr(settings, f.name) for f in dataclasses.fields(LocalConfig)})
    settings.or_local = False
    settings.submitit_folder = str(Path(settings.submitit_folder).expanduser().resolve())
    settings.container = settings.container and str(Path(settings.container).expanduser().absolute())
    return settings


def check(settings: LocalConfig, jobs: Sequence[Job]) -> None:
    if settings.tasks_per_node * getattr(settings, "nodes", 1) > 1:
        if any(job.plan["collects"] for job in jobs):
            raise CanterError(
                "Several processes can share only offline training. "
                "Set hydra.launcher.tasks_per_node and nodes to 1, or num_episodes=0."
            )
        if settings.runs_per_job > 1:
            raise CanterError(
                "A run of several processes has its job to itself: set hydra.launcher.runs_per_job=1."
            )
    if isinstance(settings, SlurmConfig):
        slurm.check(settings, jobs)
        if not (shutil.which("sbatch") or settings.container or settings.dry_run):
            raise CanterError("This machine has no sbatch. To run here, set hydra/launcher=local.")


def describe(sweep: Sweep, settings: LocalConfig, jobs: Sequence[Job]) -> str:
    if isinstance(settings, SlurmConfig):
        return "\n" + slurm.script(Launch(sweep.launches / "dry-run.json"), settings, jobs, sys.executable)
    shares = pool.local_shares(jobs, dataclasses.asdict(settings))
    return (
        f"{len(jobs)} runs on this machine, {len(shares)} at a time, with {shares[0].threads} threads each."
    )


def submit(sweep: Sweep, settings: LocalConfig, jobs: Sequence[Job]) -> Launch | None:
    """Start the jobs. Returns their launch, if the caller is to wait for it."""
    sweep.launches.mkdir(exist_ok=True)
    number = len(list(sweep.launches.glob("*.json"))) + 1
    launch = Launch(
        sweep.launches / f"{number}-{secrets.token_hex(4)}.json"
    )  # its name finds it in the queue
    on_slurm = isinstance(settings, SlurmConfig)
    size = settings.runs_per_job if on_slurm else len(jobs)
    elements = [
        [sweep.name(job) for job in jobs[start : start + size]] for start in range(0, len(jobs), size)
    ]
    record = {"on_slurm": on_slurm, "user": getpass.getuser(), "elements": elements}
    store(launch.path, record | {"settings": dataclasses.asdict(settings)})
    sweep.update(launch=launch.path.name)
    for index, job in enumerate(jobs):
        job.replan(launch=os.path.relpath(launch.path, job.dir), element=index // size, stalls=0)
        job.error_file.unlink(missing_ok=True)
        job.mark("pending")
    started = (
        _on_slurm(launch, settings, jobs) if isinstance(settings, SlurmConfig) else _here(launch, settings)
    )
    print(
        f"Each run's output is in its folder's job.log. To see them all: {command('status', sweep)}",
        flush=True,
    )
    return launch if started and settings.wait else None


def _on_slurm(launch: Launch, settings: SlurmConfig, jobs: Sequence[Job]) -> bool:
    script = launch.path.with_suffix(".sh")
    script.write_text(slurm.script(launch, settings, jobs, launch.sweep.record["python"]))
    Path(settings.submitit_folder).mkdir(parents=True, exist_ok=True)
    if not shutil.which("sbatch"):
        print(
            f"There is no sbatch here. Outside the container, submit with: sbatch {shlex.quote(str(script))}"
        )
        return False
    try:
        array = slurm.sbatch(script)
    except CanterError as error:
        again = f"{command('retry', launch.sweep)} hydra.launcher.KEY=VALUE"
        raise CanterError(f"{error}\nTo submit it with other settings: {again}") from None
    print(f"Submitted {len(jobs)} runs as Slurm array {array}. To stop them: scancel {array}")
    return True


def _here(launch: Launch, settings: LocalConfig) -> bool:
    if not settings.wait:
        with hold(launch.file(0, "lock")) as lock, launch.file(0, "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, launch.sweep.code, launch.path, "0", "held"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],  # so that the jobs are never seen without a supervisor
                start_new_session=True,
            )
        print(f"The sweep runs in the background. To stop it: kill {process.pid}")
    return True


def follow(launch: Launch, jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """Run a local launch, or watch one on Slurm, until none of its jobs is left."""
    on_slurm, shown, pause = launch.record["on_slurm"], "", 1.0
    try:
        if not on_slurm:
            with hold(launch.file(0, "lock")):
                pool.supervise(launch, 0)
        while True:
            rows = survey([Job(job.dir) for job in jobs])
            if not any(row["state"] in ACTIVE for row in rows):
                return rows
            counts = ", ".join(f"{n} {state}" for state, n in Counter(row["state"] for row in rows).items())
            if counts != shown:
                print(time.strftime("%X"), shown := counts, flush=True)
            time.sleep(pause := min(pause * 1.1, MAX_POLL_SECONDS))
    except KeyboardInterrupt:
        print("\nThe jobs stay with Slurm." if on_slurm else f"To continue: {command('retry', launch.sweep)}")
        raise


def conclude(sweep: Sweep) -> None:
    """Print the jobs and the results, and fail if any job did."""
    from canter.reports import load_results, tables

    rows = survey(sweep.jobs)
    print(f"\n{table(rows)}\n")
    if any(row["score"] is not None for row in rows):
        print(tables.markdown(load_results(sweep.dir)))
        print(f"For figures and a web page: {command('report', sweep)}")
    if left := sum(row["state"] not in ("finished", *ACTIVE) for row in rows):
        raise CanterError(
            f"{left} of {len(rows)} runs did not finish. To continue them: {command('retry', sweep)}"
        )
