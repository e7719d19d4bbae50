"""The batch script, the cluster's limits, and Slurm's commands. None of it needs accounting."""

import dataclasses
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from shlex import join, quote
from typing import TYPE_CHECKING, Any

from canter.cluster.sweep import Job, Launch
from canter.utils.errors import CanterError, unknown

if TYPE_CHECKING:
    from canter.cluster.config import SlurmConfig

PING_SECONDS = 5
# The settings that are sbatch's options under the same name.
_PASSED_ON = (
    *("partition", "account", "qos", "comment", "constraint", "exclude", "nodes", "signal_delay_s"),
    *("cpus_per_task", "cpus_per_gpu", "gpus_per_node", "gpus_per_task", "mem_per_gpu", "mem_per_cpu"),
    *("array_parallelism", "stderr_to_stdout"),
)
_GIGABYTES = {"K": 2**-20, "M": 2**-10, "": 2**-10, "G": 1, "T": 2**10}

# The script requeues, not the run, because a container has no scontrol.
_BODY = """\
export MASTER_ADDR=$(hostname) MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
unfinished={stem}.$SLURM_ARRAY_TASK_ID.unfinished
rm -f "$unfinished"
trap 'cancelled=1' TERM
trap : USR2
{srun} "$SLURM_ARRAY_TASK_ID"
code=$?
job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
if [ -e "$unfinished" ]; then
    if [ "$(cat "$unfinished")$cancelled" = SIGUSR2 ] || scontrol show job "$job" | grep -q ' PreemptTime=[0-9]'; then
        scontrol requeue "$job"
    fi
    exit 1
fi
exit $code"""


def _ask(*command: str, seconds: float) -> str | None:
    plain = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=seconds, env=plain
        )
    except (OSError, subprocess.SubprocessError):
        return None


def answers() -> bool:
    """False only where Slurm is not set up: a silent controller must not put a sweep on a login node."""
    try:
        text = subprocess.run(
            ["scontrol", "ping"], capture_output=True, text=True, timeout=PING_SECONDS
        ).stdout
    except FileNotFoundError:
        return False
    except subprocess.TimeoutExpired:
        text = "DOWN"
    if "DOWN" in text and " UP" not in text:
        raise CanterError(
            "Slurm is set up here, but its controller does not answer. Try again, or choose with "
            "hydra/launcher=slurm or hydra/launcher=local."
        )
    return " UP" in text


def queue(user: str) -> dict[tuple[str, str], tuple[str, str]] | None:
    """(launch, array element): (Slurm's id, its state) for the user's jobs, or None if Slurm does not answer."""
    text = _ask(
        "squeue", "--all", "--noheader", "--array", f"--user={user}", "--format=%K %i %T %o", seconds=20
    )
    if text is None:
        return None
    rows = re.findall(r"^(\d+) (\S+) (\S+) (.*)$", text, re.MULTILINE)
    return {(Path(script).stem, element): (name, state) for element, name, state, script in rows}


def sbatch(script: Path) -> str:
    # A sweep that is submitted from inside an allocation must not inherit its shape.
    plain = {key: value for key, value in os.environ.items() if not re.match("SLURM_(?!CONF)|SLURMD_", key)}
    done = subprocess.run(["sbatch", "--parsable", script], capture_output=True, text=True, env=plain)
    if done.returncode:
        raise CanterError(f"Slurm refused the sweep. {done.stderr.strip()}")
    return done.stdout.strip().split(";")[0]


def may_stage(settings: "SlurmConfig") -> bool:
    """Whether the nodes may have files that this machine lacks."""
    return any(not line.startswith(("export ", "module ")) for line in settings.setup or [])


def _gres(settings: "SlurmConfig", jobs: Sequence[Job]) -> str | None:
    if settings.gres != "auto":
        return settings.gres
    on_cpu = all(job.plan["config"]["device"] == "cpu" for job in jobs)
    said = settings.gpus_per_node is not None or settings.gpus_per_task is not None
    return None if on_cpu or said else f"gpu:{settings.tasks_per_node}"


def check(settings: "SlurmConfig", jobs: Sequence[Job]) -> None:
    """Refuse what Slurm would refuse, or would accept and never start."""
    s = settings
    if s.account_pattern and not re.fullmatch(s.account_pattern, s.account or ""):
        example = s.account_pattern.replace(r"\d+", "123")
        raise CanterError(f"This cluster needs your own account, as in hydra.launcher.account={example}.")
    if s.timeout_min * 60 <= s.signal_delay_s + 60:  # Slurm may signal a minute early
        raise CanterError(
            f"hydra.launcher.timeout_min={s.timeout_min} leaves no time to train before the warning. "
            f"Raise it, or lower hydra.launcher.signal_delay_s={s.signal_delay_s}."
        )
    for rivals in (("mem_gb", "mem_per_gpu", "mem_per_cpu"), ("cpus_per_task", "cpus_per_gpu")):
        if len(given := [f"hydra.launcher.{key}" for key in rivals if getattr(s, key) is not None]) > 1:
            raise CanterError(f"Slurm takes only one of {' and '.join(given)}. Set the other to null.")
    if s.container and not Path(s.container).exists() and not may_stage(s):
        raise CanterError(f"hydra.launcher.container={s.container} does not exist.")
    if any("\n" in str(value) for value in (s.name, s.submitit_folder, *_options(s, jobs).values())):
        raise CanterError("A setting under hydra.launcher has a line break, which sbatch cannot take.")
    if not s.partitions:
        return
    if s.partition not in s.partitions:
        raise unknown("hydra.launcher.partition", str(s.partition), s.partitions)
    counted = re.search(r"gpu(?::\w+)?:(\d+)", _gres(s, jobs) or "")
    gpus = s.gpus_per_node or (s.gpus_per_task or 0) * s.tasks_per_node or int(counted[1] if counted else 0)
    cores = (s.cpus_per_task or 0) * s.tasks_per_node or (s.cpus_per_gpu or 0) * gpus
    memory = s.mem_gb or _gigabytes(s.mem_per_gpu) * gpus or _gigabytes(s.mem_per_cpu) * cores
    asked = {
        "timeout_min": (s.timeout_min, "minutes", "Lower hydra.launcher.timeout_min; runs continue past it"),
        "jobs": (-(-len(jobs) // s.runs_per_job), "jobs", "Raise hydra.launcher.runs_per_job"),
        "nodes": (s.nodes, "nodes", "Lower hydra.launcher.nodes"),
        "gpus": (gpus, "GPUs on a node", "Lower hydra.launcher.gpus_per_node or tasks_per_node"),
        "cores": (cores, "cores on a node", "Lower hydra.launcher.cpus_per_task"),
        "mem_gb": (memory, "GB on a node", "Lower hydra.launcher.mem_gb or mem_per_gpu"),
    }
    for key, limit in dataclasses.asdict(s)["partitions"][s.partition].items():
        amount, unit, fix = asked[key]
        if limit is not None and amount > limit:
            raise CanterError(
                f"{s.partition} allows {limit} {unit}, and the sweep asks for {amount:g}. {fix}."
            )


def _gigabytes(size: str | None) -> float:
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", (size or "0").upper())
    if match is None:
        raise CanterError(f"'{size}' under hydra.launcher is not an amount of memory, such as 60G.")
    return int(match[1]) * _GIGABYTES[match[2]]


def _options(settings: "SlurmConfig", jobs: Sequence[Job]) -> dict[str, Any]:
    tasks = {job.plan["task"] for job in jobs}
    return {key: getattr(settings, key) for key in _PASSED_ON} | {
        "job_name": settings.name or (tasks.pop() if len(tasks) == 1 and tasks != {"none"} else "canter"),
        "time": settings.timeout_min,
        "mem": None if settings.mem_gb is None else f"{settings.mem_gb}G",
        "gres": _gres(settings, jobs),
        "gpus_per_node": settings.gpus_per_node or None,
        "ntasks_per_node": settings.tasks_per_node,
        "map_count": -(-len(jobs) // settings.runs_per_job),
        "wckey": None,
    }


def log_file(folder: str, launch: Launch, element: int | str, kind: str = "log") -> Path:
    return Path(folder, launch.file(element, kind).name)


def script(launch: Launch, settings: "SlurmConfig", jobs: Sequence[Job], python: str) -> str:
    from submitit.slurm.slurm import _make_sbatch_string

    s, setup = settings, list(settings.setup or [])
    if s.mujoco_gl and any(map(_draws, jobs)):
        setup.append(f"export MUJOCO_GL=${{MUJOCO_GL:-{quote(s.mujoco_gl)}}}")
    elif s.mujoco_gl:
        setup.append(f"# These runs draw nothing, so they need no MUJOCO_GL={quote(s.mujoco_gl)}.")
    if s.container and s.container != os.environ.get("SINGULARITY_CONTAINER"):
        python = "python"
    srun = [
        *("srun", "--unbuffered", "--kill-on-bad-exit"),
        *(
            [f"--cpus-per-task={s.cpus_per_task}"] if s.cpus_per_task else []
        ),  # which Slurm 22.05 does not pass on
        *s.srun_args,
        *([*s.container_command, s.container] if s.container else []),
        *(s.python or python, str(launch.sweep.code), str(launch.path)),
    ]
    streams = {"output": "log"} if s.stderr_to_stdout else {"output": "out", "error": "log"}
    logs = {
        key: log_file(s.submitit_folder.replace("%", "%%"), launch, "%a", kind)
        for key, kind in streams.items()
    }
    return _make_sbatch_string(
        _BODY.format(stem=quote(str(launch.path.with_suffix(""))), srun=join(srun)),
        s.submitit_folder,
        setup=setup,
        use_srun=False,
        additional_parameters={"requeue": True, **logs, **s.additional_parameters},
        **_options(s, jobs),
    )


def _draws(job: Job) -> bool:
    cfg = job.plan["config"]
    return cfg["capture_eval_video"] or cfg["capture_train_video"] or cfg["agent"]["obs_types"] != ["state"]
