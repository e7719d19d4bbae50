"""From a batch of Hydra's overrides to checked, frozen jobs, and from their ends to Hydra's results."""

import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from canter.buffers.dataset_config import is_hub_id
from canter.cfgs.compose import note_overrides
from canter.cfgs.resolve import changed_env, collects, resolve
from canter.cfgs.train import TrainConfig
from canter.cluster import launching, slurm
from canter.cluster.config import LocalConfig, SlurmConfig
from canter.cluster.freezing import UserCode, freeze_canter, locate
from canter.cluster.status import varied
from canter.cluster.sweep import Job, Sweep
from canter.logs.trackers import check_installed
from canter.runs.folder import check_unused
from canter.utils.errors import CanterError, unknown


class Planner:
    def __init__(self, master: DictConfig, loader: ConfigLoader) -> None:
        """Runs before the sweeper has written anything."""
        self.master, self.loader = master, loader
        self.sweep = Sweep(master.hydra.sweep.dir)
        if self.sweep.file.exists():
            fix = f"Change hydra.sweep.dir, or continue it with: {self.sweep.command('retry')}"
            raise CanterError(f"{self.sweep.dir} already holds a sweep. {fix}")
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CanterError("Start a sweep as one process, and set hydra.launcher.tasks_per_node.")
        self.settings = launching.resolve(cast(LocalConfig, OmegaConf.to_object(master.hydra.launcher)))
        self.searching = not master.hydra.sweeper._target_.endswith(".BasicSweeper")
        if self.searching and not self.settings.wait:
            raise CanterError("A search goes by the scores so far, so it needs hydra.launcher.wait=true.")
        self.is_new = not self.sweep.dir.exists()

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        try:
            jobs, code = zip(*(self._plan(list(each), n) for n, each in enumerate(batch, first)), strict=True)
            names = [*self.sweep.record.get("jobs", []), *map(self.sweep.name, jobs)]
            if len(set(names)) < len(names):
                raise CanterError("hydra.sweep.subdir gives two jobs the same folder.")
            for job, settings in zip(jobs, varied(jobs), strict=True):
                print(f"#{self.sweep.name(job)}", *map("=".join, settings.items()))
            launch = launching.prepare(self.sweep, self.settings, jobs)
            for user_code in code:
                user_code.freeze()
        except BaseException:
            if self.is_new and not first:
                (self.sweep.dir / "multirun.yaml").unlink(missing_ok=True)
                with suppress(OSError):
                    self.sweep.dir.rmdir()
            raise
        if not first:
            freeze_canter(self.sweep)
        for job in jobs:
            job.replan()
        self.sweep.update(jobs=names, cwd=str(Path.cwd()), python=sys.executable)
        if not launching.submit(launch, self.settings, jobs):
            if self.searching:
                raise CanterError("A search needs sbatch, to submit its later trials.")
            return [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in batch]
        rows = launching.follow(launch, jobs)
        if not self.searching and first == 0 and self.master.hydra.sweeper.max_batch_size is None:
            launching.conclude(self.sweep)
        return list(map(_result, jobs, rows))

    def _plan(self, overrides: list[str], number: int) -> tuple[Job, UserCode]:
        composed = self.loader.load_sweep_config(self.master, overrides)
        composed.hydra.job.id = composed.hydra.job.num = number
        before = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(composed)  # for ${hydra:...}
        try:
            job = Job(self.sweep.dir / str(composed.hydra.sweep.subdir))
            environment = {key: str(value) for key, value in composed.hydra.job.env_set.items()}
            if composed.run_dir is not None or composed.resume:
                raise CanterError("A sweep takes hydra.sweep.dir for run_dir, and `canter retry` for resume.")
            with read_write(composed), open_dict(composed):
                del composed["hydra"]
            composed.run_dir = str(job.dir)
            note_overrides(composed, overrides)
            cfg = resolve(composed)
            self._check(cfg)
            check_unused(job.dir)
        except CanterError as error:
            raise CanterError(f"{error}\nThat is job {number}: {' '.join(overrides)}") from None
        finally:
            HydraConfig.instance().cfg = before
        code = UserCode(self.sweep, dataclasses.asdict(cfg))
        job.plan.update(
            overrides=overrides,
            task=cfg.env.label,
            collects=collects(cfg),
            environment=environment,
            copies=code.copies,
            config=code.config,
        )
        return job, code

    def _check(self, cfg: TrainConfig) -> None:
        """What a single run finds out as it starts, but a sweep should know before it queues."""
        check_installed(cfg)
        for changes in cfg.eval_envs.values():
            changed_env(cfg, changes)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", cfg.device):
            raise unknown("device", cfg.device, ("cpu", "cuda", "cuda:N"))
        evaluates = cfg.env.simulator != "none" and cfg.num_eval_episodes > 0
        wrong, right = ("minimize", "maximize") if evaluates else ("maximize", "minimize")
        if wrong in str(self.master.hydra.sweeper.get("direction")):
            score = "success rate or return" if evaluates else "validation error"
            raise CanterError(f"These runs are scored by their {score}. Set hydra.sweeper.direction={right}.")
        if isinstance(self.settings, SlurmConfig) and slurm.may_stage(self.settings):
            return
        datasets = [("dataset.path", part.path) for part in cfg.dataset.parts.values()]
        for key, path in [("checkpoint", cfg.checkpoint), *datasets]:
            if path and not Path(path).exists() and not is_hub_id(path):
                raise CanterError(f"{key}={path} does not exist.")
        source = getattr(cfg.env, "factory", "").rpartition(":")[0]
        if source and not (Path(source).exists() if source.endswith(".py") else locate(source)):
            raise CanterError(f"env.factory names {source}, which does not exist.")


def _result(job: Job, row: dict[str, Any]) -> JobReturn:
    failed = row["state"] != "finished"
    status = JobStatus.FAILED if failed else JobStatus.COMPLETED
    value = CanterError(f"{job.dir}: {row['error']}") if failed else row["score"]
    return JobReturn(job.plan["overrides"], working_dir=str(job.dir), status=status, _return_value=value)
