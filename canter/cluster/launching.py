"""Starting some of a sweep's jobs, for the first time or again, and following them to their end."""

import dataclasses
import getpass
import os
import secrets
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from canter.cluster import credentials, ownership, pool, slurm
from canter.cluster.config import LocalConfig, SlurmConfig
from canter.cluster.status import ACTIVE, survey, table
from canter.cluster.sweep import Job, Launch, Sweep, hold
from canter.utils.errors import CanterError
from canter.utils.options import check_options

MAX_POLL_SECONDS = 30


def resolve(settings: LocalConfig) -> LocalConfig:
    """Checked settings that say where the jobs will run."""
    check_options(settings, "hydra.launcher.")
    if not isinstance(settings, SlurmConfig):
        return settings
    if settings.or_local and not slurm.answers():
        if settings.nodes > 1 or settings.partition or settings.account or settings.container:
            raise CanterError("hydra.launcher has settings for Slurm, but no Slurm controller answers.")
        print("No Slurm controller answers, so the sweep runs on this machine.")
        return LocalConfig(**{f.name: getattr(settings, f.name) for f in dataclasses.fields(LocalConfig)})
    settings.or_local = False
    credentials.keep_out_of_script(settings)
    settings.submitit_folder = str(Path(settings.submitit_folder).expanduser().resolve())
    settings.container = settings.container and str(Path(settings.container).expanduser().absolute())
    return settings


def prepare(sweep: Sweep, settings: LocalConfig, jobs: Sequence[Job]) -> Launch:
    """Check that the jobs can start, and write nothing. In a dry run, print how they would, and exit."""
    if settings.tasks_per_node * getattr(settings, "nodes", 1) > 1:
        if any(job.plan["collects"] for job in jobs):
            fix = "Set hydra.launcher.tasks_per_node and nodes to 1, or num_episodes=0."
            raise CanterError(f"Several processes can share only offline training. {fix}")
        if settings.runs_per_job > 1:
            raise CanterError("A run of several processes shares no job: set hydra.launcher.runs_per_job=1.")
    on_slurm, names = isinstance(settings, SlurmConfig), [sweep.name(job) for job in jobs]
    size = settings.runs_per_job if on_slurm else len(jobs)
    elements = [names[start : start + size] for start in range(0, len(jobs), size)]
    number = len(list(sweep.launches.glob("*.json"))) + 1
    path = sweep.launches / f"{number}-{secrets.token_hex(4)}.json"  # its name finds it in the queue
    launch = Launch(path, on_slurm, getpass.getuser(), elements, dataclasses.asdict(settings))
    if isinstance(settings, SlurmConfig):
        slurm.check(settings, jobs)
        outline = f"\n{slurm.script(launch, settings, jobs)}"
    else:
        shares = pool.local_shares(jobs, launch.settings)
        at_once, threads = len(shares), shares[0].threads
        outline = f"{len(jobs)} runs on this machine, {at_once} at a time, with {threads} threads each."
    if settings.dry_run:
        print(outline)
        sys.exit(0)
    return launch


def submit(launch: Launch, settings: LocalConfig, jobs: Sequence[Job]) -> bool:
    """Hand the jobs over. Returns whether the caller is to `follow` them."""
    sweep, wait = launch.sweep, settings.wait
    launch.save()
    sweep.update(launch=launch.path.name, signature=ownership.claim(launch, jobs))
    for index, job in enumerate(jobs):
        element = index // len(launch.elements[0])
        job.replan(launch=os.path.relpath(launch.path, job.dir), element=element, stalls=0)
        job.error_file.unlink(missing_ok=True)
        job.mark("pending")
    if isinstance(settings, SlurmConfig):
        wait &= slurm.submit(launch, settings, jobs)
    elif not wait:
        with hold(launch.file(0, "lock")) as lock, launch.file(0, "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, sweep.code, launch.path, "0", "held"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],  # so that the jobs are never seen without a supervisor
                start_new_session=True,
            )
        print(f"The sweep runs in the background. To stop it: kill {process.pid}")
    print(f"Each run's output is in its folder's job.log. See all: {sweep.command('status')}", flush=True)
    return wait


def follow(launch: Launch, jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """Run a local launch, or watch one on Slurm, until none of its jobs is left."""
    shown, pause, retry = "", 1.0, launch.sweep.command("retry")
    try:
        if not launch.on_slurm:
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
        print("\nThe jobs stay with Slurm." if launch.on_slurm else f"To continue: {retry}")
        raise


def conclude(sweep: Sweep) -> None:
    """Print the jobs and the results, and fail if any job did."""
    from canter.reports import load_results, tables

    rows = survey(sweep.jobs)
    print(f"\n{table(rows)}\n")
    if any(row["score"] is not None for row in rows):
        print(tables.markdown(load_results(sweep.dir)))
        print(f"For figures and a web page: {sweep.command('report')}")
    if left := sum(row["state"] not in ("finished", *ACTIVE) for row in rows):
        raise CanterError(f"{left} of {len(rows)} runs did not finish. To continue: {sweep.command('retry')}")
