"""envpool (Weng et al., 2022): simulators in C++ on a pool of threads, MuJoCo Playground's robots among them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from canter.envs.gym import GymConfig
from canter.utils.options import option

if TYPE_CHECKING:
    from canter.envs.batch import Batch


@dataclass
class EnvPoolConfig(GymConfig):
    name: str = option("Go1JoystickFlatTerrain-v1", "An envpool id.")
    separate: list[str] = option(
        ["privileged_state"], "Entries of the observation that are not joined into `state`."
    )

    def make_batch(self, count: int | None, pixels: bool) -> "Batch":
        from canter.envs.pool import Pool  # which loads torch

        return Pool(self, count or 1)
