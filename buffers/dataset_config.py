"""Which data to train on, and how to shape it. Columns are written `key[:start:stop][:rotation]`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.utils.options import Config, option
from canter.utils.spec import Spec


def is_hub_id(path: str) -> bool:
    """`owner/name` or `owner/name@revision` names a Hugging Face dataset, unless `owner` is a folder here."""
    named = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@\S+)?", path)
    return named is not None and not Path(named[1]).exists()


def advise(prefix: str, message: object) -> str:
    """Messages name `dataset.x`; for a part of a mix, that setting is `dataset.mix.NAME.x`."""
    return re.sub(r"(?<![^ +])dataset\.(?!cache_|stream_|mix\.)(?=\w)", f"{prefix}.", str(message))


@dataclass
class PartConfig(Config):
    """One dataset: the only one, or a part of a mix."""

    path: str | None = option(None, "A dataset's folder or file, or a Hugging Face id.", path=True)
    pin: str | None = option(
        None, "A Hugging Face `path` and its commit, as `path@commit`. A new run fills it in and keeps to it."
    )
    weight: float = option(1.0, "Its share of each batch, relative to the other parts of a mix.", gt=0)

    state: list[str] | None = option(None, "Columns joined into `state`; null takes the robot's own state.")
    vectors: dict[str, list[str]] = option({}, "Further observations: each name's columns.")
    cameras: list[str] | None = option(None, "Cameras, as `camera` or `camera:new_name`; null takes all.")
    image_size: list[int] | None = option(None, "Resize every camera to [height, width].", ge=1, le=8192)
    bgr_cameras: list[str] = option([], "Cameras whose red and blue channels are stored swapped.")
    actions: list[str] | None = option(None, "Columns joined into the action; null takes the format's own.")
    action_scale: list[float] = option([], "Multiplies the action: one number, or one per dimension.")
    action_offset: list[float] = option([], "Added after scaling: one number, or one per dimension.")
    action_mask: list[int] = option([], "One flag per action dimension; 0 sets it to zero.", ge=0, le=1)
    names: dict[str, list[str]] = option(
        {}, "Names for the numbers of `action`, `state` or another vector; [] matches that one by position."
    )
    use_stored_names: bool = option(
        True, "Name numbers as the files do. If false, those not in `names` are matched by position."
    )
    fps: float | None = option(None, "Steps per second; null takes the file's.", gt=0)

    episodes: list[str] | None = option(None, "Episode numbers and ranges such as 10-19; null takes all.")
    exclude: list[str] = option([], "Episode numbers and ranges to leave out.")
    only_successful: bool = option(False, "Keep only episodes that succeeded.")
    only_labelled: bool = option(False, "Keep only episodes with a language instruction.")
    drop_last: int = option(0, "Steps to cut from the end of every episode.", ge=0)
    subsample_length: int | None = option(
        None, "A longer episode is drawn from only as often as one of this many steps.", ge=1
    )
    episode_end: str = option(
        "auto",
        "What an episode's last step counts as; auto is as stored, except at a time limit.",
        choices=("auto", "stored", "terminated", "truncated"),
    )
    allow_missing: bool = option(
        False, "Leave out episodes whose files are absent, and read absent zarr chunks as their fill value."
    )
    strict: bool = option(
        True, "Refuse files that disagree with their metadata or each other. If false, only report them."
    )

    split: str | None = option(None, "The file's split or filter key to train on, or `all`; null is `train`.")
    valid_split: str | None = option(
        None, "The file's split to validate on, or `none`; null takes the one that goes with `split`."
    )
    valid_fraction: float = option(
        0.0, "Validate on this share of the training episodes instead of the file's split.", ge=0, lt=1
    )
    split_seed: int = option(0, "Chooses the episodes that `valid_fraction` holds out.", ge=0)


@dataclass
class DatasetConfig(PartConfig):
    mix: dict[str, PartConfig] = option({}, "More datasets by name, each with its own settings as above.")
    cache_dir: str | None = option(None, "Holds decoded data; null is ~/.cache/canter.", path=True)
    cache_gb: float = option(50.0, "The cache's size. Cameras that need more are streamed.", ge=0)
    stream_gb: float = option(2.0, "Memory for the episodes that a stream shuffles among.", gt=0)
    stream_steps: int = option(64, "New steps that a stream decodes per update, on each rank.", ge=1)

    @property
    def given(self) -> bool:
        return self.path is not None or bool(self.mix)

    @property
    def parts(self) -> dict[str, PartConfig]:
        """Each dataset, by the prefix of its settings."""
        mixed = {f"dataset.mix.{name}": part for name, part in self.mix.items()}
        return mixed if self.path is None else {"dataset": self, **mixed}


def as_trained(saved: dict[str, Any], spec: Spec | None) -> dict[str, Any]:
    """A run's saved `dataset` settings, completed so that a run in format 1 reads its data as it did.

    Such a run matched numbers by position and made fewer checks. Its `spec`, if it saved one, shows
    whether it saw cameras: it may have skipped some that can be decoded now.
    """
    if "use_stored_names" in saved:
        return saved
    before: dict[str, Any] = {"use_stored_names": False, "strict": False}
    if spec is not None and not any(feature.is_image for feature in spec.observations.values()):
        before["cameras"] = []
    return saved | before | {"mix": {name: part | before for name, part in saved.get("mix", {}).items()}}
