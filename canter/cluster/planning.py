"""From a batch of Hydra's overrides to checked, frozen jobs, and from their ends to Hydra's results."""

import atexit
import math
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from canter.buffers.dataset_config import is_hub_id
from canter.cfgs.compose import note_overrides
from canter.cfgs.resolve import changed_env, collects, resolve
from canter.cfgs.secrets import redacted, storable
from canter.cfgs.train import TrainConfig
from canter.cluster import credentials, launching, slurm
from canter.cluster.config import LocalConfig, SlurmConfig
from canter.cluster.freezing import UserCode, freeze_canter, freeze_user_code, locate
from canter.cluster.status import varied
from canter.cluster.sweep import Job, Sweep
from canter.logs.trackers import check_installed
from canter.runs.folder import check_unused
from canter.utils.errors import CanterError, unknown

SWEEP_FILES = (".code", "multirun.yaml", "optimization_results.yaml")
JOB_FILES = ("job.json", "job.log", "error.txt", "status.json")


class Planner:
    def __init__(self, master: DictConfig, loader: ConfigLoader) -> None:
        """Runs before the sweeper has written anything."""
        self.master, self.loader = master, loader
        self.sweep = Sweep(master.hydra.sweep.dir)
        if self.sweep.file.exists():
            fix = f"Change hydra.sweep.dir, or continue it with: {self.sweep.command('retry')}"
            raise CanterError(f"{self.sweep.dir} already holds a sweep. {fix}")
        self.hydras_record = self.sweep.dir / "multirun.yaml"
        _check_free(self.sweep.dir, SWEEP_FILES)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CanterError("Start a sweep as one process, and set hydra.launcher.tasks_per_node.")
        self.settings = launching.resolve(cast(LocalConfig, OmegaConf.to_object(master.hydra.launcher)))
        self.searching = not master.hydra.sweeper._target_.endswith(".BasicSweeper")
        if self.searching and not self.settings.wait:
            raise CanterError("A search goes by the scores so far, so it needs hydra.launcher.wait=true.")
        self._check_size()
        self.is_new = not self.sweep.dir.exists()
        atexit.register(self._tidy)  # the sweeper may fail between writing its record and launching

    def _check_size(self) -> None:
        """Before the sweeper lists every job and composes its config."""
        sweeper, limit = self.master.hydra.sweeper, self.settings.max_runs
        if self.searching:
            count = min(sweeper.get("n_trials", 1), sweeper.get("n_jobs", 1))
        else:
            raw: Any = OmegaConf.to_container(self.master.hydra, resolve=False)
            preset = [f"{key}={value}" for key, value in (raw["sweeper"]["params"] or {}).items()]
            words = preset + raw["overrides"]["task"]
            overrides = OverridesParser.create(self.loader).parse_overrides(words)
            count = math.prod({each.get_key_element(): _size(each, limit + 1) for each in overrides}.values())
        if count > limit:
            raise CanterError(
                f"This sweep has more than {limit:,} runs. Split it, or raise hydra.launcher.max_runs."
            )

    def _tidy(self) -> None:
        """Remove what a sweep wrote, if it never came to be."""
        atexit.unregister(self._tidy)
        if not self.sweep.file.exists():
            self.hydras_record.unlink(missing_ok=True)
            shutil.rmtree(self.sweep.code, ignore_errors=True)
            with suppress(OSError):
                if self.is_new:
                    self.sweep.dir.rmdir()

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        try:
            jobs, code = zip(*(self._plan(list(each), n) for n, each in enumerate(batch, first)), strict=True)
            names = [*self.sweep.record.get("jobs", []), *map(self.sweep.name, jobs)]
            if len(set(names)) < len(names):
                raise CanterError("hydra.sweep.subdir gives two jobs the same folder.")
            credentials.hide_in(self.hydras_record)
            for job, settings in zip(jobs, varied(jobs), strict=True):
                print(f"#{self.sweep.name(job)}", *map("=".join, settings.items()))
            launch = launching.prepare(self.sweep, self.settings, jobs)
            freeze_user_code(self.sweep, code, self.settings.include)
            if not first:
                freeze_canter(self.sweep)
            for job in jobs:
                job.replan()
            self.sweep.update(jobs=names, cwd=str(Path.cwd()), python=sys.executable)
        finally:
            self._tidy()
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
            _check_free(job.dir, JOB_FILES)
        except CanterError as error:
            typed = " ".join(credentials.planned(overrides, {})["overrides"])
            raise CanterError(f"{error}\nThat is job {number}: {typed}") from None
        finally:
            HydraConfig.instance().cfg = before
        code = UserCode(self.sweep, storable(cfg) | {"trust": cfg.trust})
        if redacted(self.sweep.name(job)) != self.sweep.name(job):
            raise CanterError("hydra.sweep.subdir would put a credential in the name of a folder.")
        job.plan.update(
            credentials.planned(overrides, environment),
            task=cfg.env.label,
            collects=collects(cfg),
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


def _check_free(folder: Path, names: Sequence[str]) -> None:
    for path in (folder / name for name in names):
        if not os.path.lexists(path):
            continue
        if (
            path.name != "multirun.yaml" or b"canter_launcher" not in path.read_bytes()
        ):  # or a failed start left it
            raise CanterError(f"{path} exists, and the sweep would overwrite it. Change hydra.sweep.dir.")


def _size(override: Override, most: int) -> int:
    """The number of values that an override sweeps over, counted up to `most`."""
    if not override.is_discrete_sweep():
        return 1
    value = override.value() if override.is_range_sweep() else None
    values = value.range() if isinstance(value, RangeSweep) else override.sweep_iterator()
    return sum(1 for _ in islice(values, most))


def _result(job: Job, row: dict[str, Any]) -> JobReturn:
    failed = row["state"] != "finished"
    status = JobStatus.FAILED if failed else JobStatus.COMPLETED
    value = CanterError(f"{job.dir}: {row['error']}") if failed else row["score"]
    return JobReturn(job.plan["overrides"], working_dir=str(job.dir), status=status, _return_value=value)
