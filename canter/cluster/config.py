"""The settings under `hydra.launcher`. Slurm's extend those of hydra-submitit-launcher."""

from dataclasses import dataclass
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

from canter.utils.options import option


@dataclass
class LocalConfig:
    _target_: str = "hydra_plugins.canter_launcher.SweepLauncher"
    wait: bool = option(True, "Stay until the runs end; false gives the shell back.")
    dry_run: bool = option(False, "Check and print the runs and the batch script, and start nothing.")
    runs_per_job: int = option(1, "Runs that share one Slurm allocation or, locally, one GPU.", ge=1)
    tasks_per_node: int = option(1, "Processes of one offline run on each node, one for each GPU.", ge=1)
    array_parallelism: int = option(256, "Jobs that run at once, at most.", ge=1)
    max_runs: int = option(1000, "A larger sweep is refused, as checking each run takes time.", ge=1)
    include: list[str] = option([], "Files and folders to freeze although they are git-ignored or private.")


@dataclass
class Partition:
    """What a partition allows. Cores, GPUs and memory are those of one node; null is no limit."""

    timeout_min: int | None = None
    jobs: int | None = None
    nodes: int | None = None
    cores: int | None = None
    gpus: int | None = None
    mem_gb: int | None = None


@dataclass
class SlurmConfig(LocalConfig, SlurmQueueConf):
    or_local: bool = option(False, "Run on this machine where Slurm is not set up.")
    name: Any = option(None, "The name in the queue; null is the task's.")
    submitit_folder: str = option("${hydra.sweep.dir}/launches", "Holds Slurm's own logs.")
    stderr_to_stdout: bool = option(True, "Keep one Slurm log for each job.")
    timeout_min: int = option(1440, "The time limit, at which a job saves and requeues.", ge=2)
    signal_delay_s: int = option(300, "Seconds before the time limit at which to save.", ge=10, le=65535)
    max_num_timeout: int = option(3, "Requeues in a row that a run gets without making progress.", ge=0)
    nodes: int = option(1, "Nodes for one offline run.", ge=1)
    cpus_per_task: int | None = option(5, "Cores for each process.", ge=1)
    mem_gb: int | None = option(32, "Memory on each node.", ge=0)
    gres: str | None = option("auto", "auto is a GPU for each process, and none with device=cpu.")
    srun_args: list[str] = option([], "More arguments for srun.")
    container: str | None = option(None, "The image in which the runs start.", path=True)
    container_command: list[str] = option(["singularity", "exec", "--nv"], "Goes before the image.")
    python: str | None = option(None, "The Python on the nodes; null is this one, or the image's.")
    mujoco_gl: str | None = option(None, "MUJOCO_GL for runs that draw, unless it is set already.")
    account_pattern: str | None = option(None, "Require an account that matches this regular expression.")
    partitions: dict[str, Partition] = option({}, "Limits by partition, checked before submitting.")
