"""Supervising runs side by side: all of a local launch, or one element of a Slurm array."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from canter.cluster.sweep import Job, Launch, hold
from canter.runs.run import Run
from canter.utils import signals
from canter.utils.errors import CanterError
from canter.utils.files import read_json

BYTES_PER_PROCESS = 2e9  # what a small run takes, which bounds how many start at once
SAVING_SHARE = 0.8  # of the warning time; the rest is for requeueing a run that has not saved by then
_GPU_LISTS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass
class Share:
    """One run's part of the machine."""

    threads: int
    gpus: list[str]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _gpus(jobs: Sequence[Job]) -> list[str]:
    if all(job.plan["config"]["device"] != "cuda" for job in jobs):
        return []
    for name in _GPU_LISTS:
        if name in os.environ:
            return [gpu for gpu in os.environ[name].split(",") if gpu not in ("", "-1")]
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


def divide(count: int, ranks: int, cores: int, gpus: list[str]) -> list[Share]:
    """Shares for `count` runs of `ranks` processes each. With too few GPUs, runs take turns to share one."""
    each = max(cores // (count * ranks), 1)
    threads = min(each, int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or each))
    return [
        Share(threads, [gpus[(run * ranks + rank) % len(gpus)] for rank in range(ranks) if gpus])
        for run in range(count)
    ]


def local_shares(jobs: Sequence[Job], settings: dict[str, Any]) -> list[Share]:
    ranks, cores, gpus = settings["tasks_per_node"], _cores(), _gpus(jobs)
    if 0 < len(gpus) < ranks:
        raise CanterError(f"hydra.launcher.tasks_per_node={ranks} needs as many GPUs; there are {len(gpus)}.")
    threads = max(job.plan["config"]["threads"] or 1 for job in jobs)
    processes = min(cores // threads, int(psutil.virtual_memory().total // BYTES_PER_PROCESS))
    devices = {job.plan["config"]["device"] for job in jobs}
    if gpus or any(device.startswith("cuda:") for device in devices):
        processes = len(gpus or devices) * settings["runs_per_job"]
    count = min(processes // ranks, len(jobs), settings["array_parallelism"])
    return divide(max(count, 1), ranks, cores, gpus)


class Attempt:
    """The processes of one run that this supervisor starts: all its ranks or, under Slurm, one."""

    def __init__(self, launch: Launch, job: Job, share: Share) -> None:
        self.launch, self.job, self.share = launch, job, share
        self.on_slurm, self.settings = launch.on_slurm, launch.settings
        self.is_main = not self.on_slurm or os.environ["SLURM_PROCID"] == "0"
        self.stopped_by, self.deadline, self.reached = 0, float("inf"), _reached(job)
        if self.is_main:
            job.error_file.unlink(missing_ok=True)
            job.mark("running")
            print(time.strftime("%X"), f"#{launch.sweep.name(job)} started", flush=True)
        self.processes = [self._start(variables) for variables in self._ranks()]

    def _ranks(self) -> list[dict[str, Any]]:
        local = self.settings["tasks_per_node"]
        world = {"WORLD_SIZE": local * self.settings.get("nodes", 1), "LOCAL_WORLD_SIZE": local}
        if world["WORLD_SIZE"] == 1:
            return [{}]
        if self.on_slurm:
            return [world | {"RANK": os.environ["SLURM_PROCID"], "LOCAL_RANK": os.environ["SLURM_LOCALID"]}]
        with socket.create_server(("127.0.0.1", 0)) as free:
            world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
        return [world | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(local)]

    def _start(self, variables: dict[str, Any]) -> subprocess.Popen[bytes]:
        sweep, rank = self.launch.sweep, int(variables.get("RANK", 0))
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), self.share.threads)
        if self.share.gpus and self.job.plan["config"]["device"] == "cuda":
            names = [name for name in _GPU_LISTS if name in os.environ] or _GPU_LISTS[-1:]
            variables |= dict.fromkeys(names, ",".join(self.share.gpus))
        paths = str(sweep.code), os.environ.get("PYTHONPATH")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        variables["PYTHONSAFEPATH"] = 1  # or a checkout in the working directory would come first
        variables |= self.job.plan["environment"]
        cwd = sweep.record["cwd"]
        with (self.job.dir / (f"job-rank{rank}.log" if rank else "job.log")).open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", "canter.cluster.worker", self.job.dir],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd if Path(cwd).is_dir() else self.job.dir,
                env=os.environ | {key: str(value) for key, value in variables.items()},
                process_group=0,
            )

    def stop(self, number: int) -> None:
        """Ask the run to save. What goes wrong after this is the signal's doing, not a failure."""
        if self.stopped_by or self.job.error_file.exists():
            return
        self.stopped_by = number
        if self.on_slurm and number == signal.SIGUSR2:
            self.deadline = time.monotonic() + SAVING_SHARE * self.settings["signal_delay_s"]
        for process in self.processes:
            process.send_signal(number)

    def is_over(self) -> bool:
        codes = [process.poll() for process in self.processes]
        crashed = any(code and not _signal_of(code) for code in codes) and not self.stopped_by
        return None not in codes or crashed or time.monotonic() > self.deadline

    def kill(self) -> None:
        """Also whatever the run has started and left behind."""
        while self.processes:
            process = self.processes.pop()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def end(self) -> bool:
        """Leave the folder saying how the attempt went. Returns whether it failed."""
        job, code = self.job, next((p.returncode for p in self.processes if p.returncode), 0)
        self.kill()
        stopped_by = self.stopped_by or _signal_of(code)
        if not self.is_main:
            return bool(code) and not stopped_by
        if job.status.get("state") == "finished":
            pass
        elif stopped_by and (self.stopped_by or not job.error_file.exists()):
            job.error_file.unlink(missing_ok=True)
            self._interrupted(signal.Signals(stopped_by))
        elif job.error_file.exists():
            job.mark("failed", *job.error_file.read_text().split("\n", 1))
        else:
            cause = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
            job.mark("failed", cause + ", perhaps for lack of memory" * (code == -signal.SIGKILL))
        status = job.status
        error = f": {status['error']}" if status["error"] else ""
        print(time.strftime("%X"), f"#{self.launch.sweep.name(job)} {status['state']}{error}", flush=True)
        return status["state"] == "failed"

    def _interrupted(self, cause: signal.Signals) -> None:
        job, requeues = self.job, self.on_slurm and cause == signal.SIGUSR2
        if requeues:
            job.replan(stalls=job.plan["stalls"] + 1 if _reached(job) == self.reached else 0)
            if job.plan["stalls"] > self.settings["max_num_timeout"]:
                advice = "Raise hydra.launcher.timeout_min or signal_delay_s."
                job.mark("failed", f"saved no progress in {job.plan['stalls']} attempts in a row. {advice}")
                return
        job.mark("pending" if requeues else "interrupted", f"stopped by {cause.name}")
        if self.on_slurm:
            self.launch.file(job.plan["element"], "unfinished").write_text(cause.name)


def _signal_of(code: int) -> int:
    """The request to stop that an exit code stands for, or 0."""
    number = -code if code < 0 else code - 128
    return number if number in signals.SIGNALS else 0


def _reached(job: Job) -> tuple[int, int]:
    with suppress(CanterError, OSError, ValueError, KeyError):
        progress = read_json(Run(job.dir).checkpoint("last") / "state.json")["state"]["progress"]
        return progress["update"], progress["env_step"]
    return 0, 0


def supervise(launch: Launch, element: int) -> int:
    """Run an element's unfinished jobs, and return how many failed."""
    with signals.deferred(), ExitStack() as cleanup:
        waiting = [Job(launch.sweep.dir / name) for name in launch.elements[element]]
        waiting = [
            job
            for job in waiting  # but not those that a later launch or the user has taken over
            if job.launch and job.launch.path == launch.path and job.status.get("state") != "finished"
            if not job.is_training
        ]
        if not waiting:
            return 0
        if launch.on_slurm:
            cores = min(int(os.environ.get("SLURM_CPUS_PER_TASK", _cores())), _cores())
            free = divide(len(waiting), 1, cores, _gpus(waiting) if len(waiting) > 1 else [])
        else:
            free = local_shares(waiting, launch.settings)
        running, failures = list[Attempt](), 0

        while running or waiting:
            while waiting and free:
                running.append(Attempt(launch, waiting.pop(0), free.pop(0)))
                cleanup.callback(running[-1].kill)
            time.sleep(0.05)
            if signals.received():
                waiting.clear()
            for attempt in list(running):
                if signals.received():
                    attempt.stop(signals.received())
                if attempt.is_over():
                    failures += attempt.end()
                    running.remove(attempt)
                    free.append(attempt.share)
        if signals.received() and not launch.on_slurm:
            raise signals.Interrupted(signals.received())
        return failures


def main() -> None:
    """The arguments are a launch's file and an element, and `held` if its lock is inherited."""
    launch, element = Launch.read(Path(sys.argv[1])), int(sys.argv[2])
    locks = "held" not in sys.argv[3:] and os.environ.get("SLURM_PROCID") == "0"
    with hold(launch.file(element, "lock")) if locks else nullcontext(), suppress(signals.Interrupted):
        sys.exit(min(supervise(launch, element), 1))
