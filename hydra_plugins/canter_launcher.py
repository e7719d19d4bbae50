"""canter's launcher. Hydra imports this in every application, so it loads little."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import BaseSubmititLauncher

from canter.cluster.config import LocalConfig, SlurmConfig

ConfigStore.instance().store("canter_local", LocalConfig, group="hydra/launcher")
ConfigStore.instance().store("canter_slurm", SlurmConfig, group="hydra/launcher")


class SweepLauncher(BaseSubmititLauncher):
    """Sends each job as its checked config, where the base class would pickle the overrides to compose later."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from canter.cluster.planning import Planner

        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        self.planner = Planner(config, hydra_context.config_loader)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self.planner.launch(job_overrides, initial_job_idx)
