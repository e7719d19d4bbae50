"""The batch script, the cluster's limits, and Slurm's commands. None of it needs accounting."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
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
# sbatch lets a variable SBATCH_<OPTION> beat the script. These options also have rivals, or another name there.
_RIVALS = {
    "ARRAY": "ARRAY_INX",
    "TIME$": "TIMELIMIT",
    "(NO_)?REQUEUE": "(NO_)?REQUEUE",
    "OUTPUT": "ERROR",
    "MEM(_PER_.PU)?$": "MEM_PER_.*",
    "CPUS_PER_": "CPUS_PER_.*",
    "GRES$|GPUS": "GRES|GPUS.*",
}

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


def _call(
    *command: str | Path, seconds: float | None = None, without: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    hidden = {*_intruding(), *without}
    plain = {name: value for name, value in os.environ.items() if name not in hidden}
    return subprocess.run(command, capture_output=True, text=True, timeout=seconds, env=plain)


def _intruding() -> list[str]:
    """The user's filters for squeue, and the shape of an allocation that the sweep is submitted from."""
    return [name for name in os.environ if re.match("SQUEUE_|SLURM_(?!CONF)|SLURMD_", name)]


def _overruling(text: str, settings: "SlurmConfig") -> list[str]:
    """The shell's variables that would change what a script asks for. The others fill in what it leaves open."""
    options = [name.upper().replace("-", "_") for name in re.findall(r"^#SBATCH --([\w-]+)", text, re.M)]
    options += ["WAIT", *["GRES"] * (settings.gres == "auto")]  # decided by settings that need no line
    rivals = [rival for pattern, rival in _RIVALS.items() if any(re.match(pattern, each) for each in options)]
    return [name for name in os.environ if re.fullmatch(f"SBATCH_({'|'.join(options + rivals)})", name)]


def answers() -> bool:
    """False only where Slurm is not set up: a silent controller must not put a sweep on a login node."""
    try:
        text = _call("scontrol", "ping", seconds=PING_SECONDS).stdout if shutil.which("scontrol") else ""
    except subprocess.TimeoutExpired:
        text = "DOWN"
    if "DOWN" in text and " UP" not in text:
        fix = "Try again, or choose with hydra/launcher=slurm or hydra/launcher=local."
        raise CanterError(f"Slurm is set up here, but its controller does not answer. {fix}")
    return " UP" in text


def queue(user: str) -> dict[tuple[str, str], tuple[str, str]] | None:
    """(launch, array element): (Slurm's id, its state) for the user's jobs, or None if Slurm does not answer."""
    try:
        done = _call("squeue", "--all", "-h", "--array", f"--user={user}", "--format=%K %i %T %o", seconds=20)
        done.check_returncode()
    except (OSError, subprocess.SubprocessError):
        return None
    rows = re.findall(r"^(\d+) (\S+) (\S+) (.*)$", done.stdout, re.MULTILINE)
    return {(Path(script).stem, element): (name, state) for element, name, state, script in rows}


def submit(launch: Launch, settings: "SlurmConfig", jobs: Sequence[Job]) -> bool:
    """False if the user has to do it, as there is no sbatch inside a container."""
    path = launch.path.with_suffix(".sh")
    path.write_text(text := script(launch, settings, jobs))
    overruling = _overruling(text, settings)
    Path(settings.submitit_folder).mkdir(parents=True, exist_ok=True)
    if not shutil.which("sbatch"):
        unset = [word for name in sorted([*overruling, *_intruding()]) for word in ("-u", name)]
        command = join([*["env"] * bool(unset), *unset, "sbatch", str(path)])
        print(f"There is no sbatch here. Outside the container, submit with: {command}")
        return False
    done = _call("sbatch", "--parsable", path, without=overruling)
    if done.returncode:
        again = f"To submit it with other settings: {launch.sweep.command('retry')} hydra.launcher.KEY=VALUE"
        raise CanterError(f"Slurm refused the sweep. {done.stderr.strip()}\n{again}")
    array = done.stdout.strip().split(";")[0]
    print(f"Submitted {len(jobs)} runs as Slurm array {array}. To stop them: scancel {array}")
    return True


def may_stage(settings: "SlurmConfig") -> bool:
    """Whether the nodes may have files that this machine lacks."""
    return not all(re.match(r'(test "[$\w]+" \|\| )?(export|module) ', line) for line in settings.setup or [])


def check(settings: "SlurmConfig", jobs: Sequence[Job]) -> None:
    """Refuse what Slurm would refuse, or would accept and never start."""
    s, options = settings, _options(settings, jobs)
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
    if any("\n" in str(value) for value in (s.name, s.submitit_folder, *options.values())):
        raise CanterError("A setting under hydra.launcher has a line break, which sbatch cannot take.")
    if s.partitions:
        _check_limits(s, options["gres"] or "", options["map_count"])
    if not (shutil.which("sbatch") or s.container or s.dry_run):
        raise CanterError("This machine has no sbatch. To run here, set hydra/launcher=local.")


def _check_limits(s: "SlurmConfig", gres: str, elements: int) -> None:
    if s.partition not in s.partitions:
        raise unknown("hydra.launcher.partition", str(s.partition), s.partitions)
    counted = re.search(r"gpu(?::\w+)?:(\d+)", gres)
    gpus = s.gpus_per_node or (s.gpus_per_task or 0) * s.tasks_per_node or int(counted[1] if counted else 0)
    cores = (s.cpus_per_task or 0) * s.tasks_per_node or (s.cpus_per_gpu or 0) * gpus
    memory = s.mem_gb or _gigabytes(s.mem_per_gpu) * gpus or _gigabytes(s.mem_per_cpu) * cores
    asked = {
        "timeout_min": (s.timeout_min, "minutes", "Lower hydra.launcher.timeout_min; runs continue past it"),
        "jobs": (elements, "jobs", "Raise hydra.launcher.runs_per_job"),
        "nodes": (s.nodes, "nodes", "Lower hydra.launcher.nodes"),
        "gpus": (gpus, "GPUs on a node", "Lower hydra.launcher.gpus_per_node or tasks_per_node"),
        "cores": (cores, "cores on a node", "Lower hydra.launcher.cpus_per_task"),
        "mem_gb": (memory, "GB on a node", "Lower hydra.launcher.mem_gb or mem_per_gpu"),
    }
    for key, limit in dataclasses.asdict(s)["partitions"][s.partition].items():
        amount, unit, fix = asked[key]
        if limit is not None and amount > limit:
            raise CanterError(f"{s.partition} allows {limit} {unit}; the sweep asks for {amount:g}. {fix}.")


def _gigabytes(size: str | None) -> float:
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", (size or "0").upper())
    if match is None:
        raise CanterError(f"'{size}' under hydra.launcher is not an amount of memory, such as 60G.")
    return int(match[1]) * _GIGABYTES[match[2]]


def _options(settings: "SlurmConfig", jobs: Sequence[Job]) -> dict[str, Any]:
    tasks = {job.plan["task"] for job in jobs}
    on_cpu = all(job.plan["config"]["device"] == "cpu" for job in jobs)
    said = settings.gpus_per_node is not None or settings.gpus_per_task is not None
    automatic = None if on_cpu or said else f"gpu:{settings.tasks_per_node}"
    return {key: getattr(settings, key) for key in _PASSED_ON} | {
        "job_name": settings.name or (tasks.pop() if len(tasks) == 1 and tasks != {"none"} else "canter"),
        "time": settings.timeout_min,
        "mem": None if settings.mem_gb is None else f"{settings.mem_gb}G",
        "gres": automatic if settings.gres == "auto" else settings.gres,
        "gpus_per_node": settings.gpus_per_node or None,
        "ntasks_per_node": settings.tasks_per_node,
        "map_count": -(-len(jobs) // settings.runs_per_job),
        "wckey": None,
    }


def script(launch: Launch, settings: "SlurmConfig", jobs: Sequence[Job]) -> str:
    from submitit.slurm.slurm import _make_sbatch_string

    s, setup = settings, list(settings.setup or [])
    if s.mujoco_gl and any(map(_draws, jobs)):
        setup.append(f"export MUJOCO_GL=${{MUJOCO_GL:-{quote(s.mujoco_gl)}}}")
    elif s.mujoco_gl:
        setup.append(f"# These runs draw nothing, so they need no MUJOCO_GL={quote(s.mujoco_gl)}.")
    python = launch.sweep.record.get("python", sys.executable)
    if s.container and s.container != os.environ.get("SINGULARITY_CONTAINER"):
        python = "python"
    elif not shutil.which(python):  # the sweep comes from another machine
        python = sys.executable
    srun = [
        *("srun", "--unbuffered", "--kill-on-bad-exit"),
        *[f"--cpus-per-task={s.cpus_per_task}"] * bool(s.cpus_per_task),  # Slurm 22.05 does not pass it on
        *s.srun_args,
        *([*s.container_command, s.container] if s.container else []),
        *(s.python or python, str(launch.sweep.code), str(launch.path)),
    ]
    log = Path(s.submitit_folder.replace("%", "%%"), launch.file("%a", "log").name)
    logs = {"output": log} if s.stderr_to_stdout else {"output": log.with_suffix(".out"), "error": log}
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
