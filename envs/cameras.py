"""The settings of a simulator whose cameras follow those of a dataset."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from canter.envs.base import EnvConfig
from canter.utils.errors import CanterError, unknown
from canter.utils.options import option
from canter.utils.spec import GOAL, Spec


@dataclass
class CameraConfig(EnvConfig):
    is_costly = True

    cameras: dict[str, str] = option(
        {}, "Each image observation's camera, such as `+env.cameras.pixels=top`; the dataset's are added."
    )
    image_size: list[int] | None = option(None, "[height, width]; null follows the dataset.", ge=8, le=4096)

    def check(self) -> None:
        if self.image_size is not None and len(self.image_size) != 2:
            raise CanterError(f"env.image_size={self.image_size} is impossible: write [height,width].")

    def adopt(self, dataset: Spec, env_args: dict[str, Any] | None) -> None:
        for key, feature in dataset.observations.items():
            if feature.is_image:
                key = key.removeprefix(GOAL)
                self.cameras.setdefault(key, key.partition(".")[2].removesuffix("_image"))
                self.image_size = self.image_size or list(feature.shape[:2])

    def camera_names(self, default: str, known: Collection[str]) -> dict[str, str]:
        """By observation key. An unnamed camera is the default one."""
        names = {key: name or default for key, name in (self.cameras or {"pixels": ""}).items()}
        for name in names.values():
            if name not in known:
                raise unknown(f"camera of {self.label} (see env.cameras and dataset.cameras)", name, known)
        return names
