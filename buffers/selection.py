"""Choose the training and validation episodes, by the numbers that they have in the file."""

import re
from collections.abc import Sequence

import numpy as np

from canter.buffers.dataset_config import PartConfig
from canter.buffers.formats.base import VALID_NAMES, Source
from canter.utils.errors import CanterError, unknown


def parse_episodes(items: Sequence[str | int], numbers: Sequence[int], setting: str) -> set[int]:
    """Numbers and inclusive ranges. A range may span gaps, but both its ends must exist."""
    known, chosen = set(numbers), set()
    for item in items:
        ends = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", str(item).strip())
        if ends is None or int(ends[1]) > int(ends[2] or ends[1]):
            raise CanterError(
                f"Cannot parse '{item}' in {setting}. Write a number, or a range such as 10-19."
            )
        low, high = int(ends[1]), int(ends[2] or ends[1])
        if absent := {low, high} - known:
            raise CanterError(
                f"{setting} names episode {min(absent)}, which does not exist: "
                f"there are {len(known)}, from {min(known)} to {max(known)}."
            )
        chosen |= {low} if low == high else {number for number in numbers if low <= number <= high}
    return chosen


def choose(cfg: PartConfig, source: Source) -> tuple[list[int], list[int]]:
    """The training and validation episodes, before any has been read."""
    if not source.numbers:
        raise CanterError(f"{source.root} has no episodes. Check dataset.path.")
    if cfg.valid_fraction and cfg.valid_split not in (None, "none"):
        raise CanterError("Set dataset.valid_fraction or dataset.valid_split, not both.")
    splits = {"all": source.numbers, "none": [], **source.splits}
    name = cfg.split or ("train" if "train" in splits else "all")
    # robomimic pairs NAME_train with NAME_valid. Any other filter key stands alone.
    stem = "" if name == "all" else name.removesuffix("train")
    paired = [] if cfg.valid_fraction else [stem + end for end in VALID_NAMES]
    valid_name = cfg.valid_split or next((other for other in paired if other in splits), "none")
    for setting, value in ("split", name), ("valid_split", valid_name):
        if value not in splits:
            raise unknown(f"split of {source.root} in dataset.{setting}", value, splits)
    wanted = set(source.numbers)
    if cfg.episodes is not None:
        wanted = parse_episodes(cfg.episodes, source.numbers, "dataset.episodes")
    wanted -= parse_episodes(cfg.exclude, source.numbers, "dataset.exclude")
    valid = wanted.intersection(splits[valid_name])
    if cfg.split == "all" and cfg.valid_split is None:  # a test split must not end up in training either
        valid = wanted & {number for other in paired for number in splits.get(other, [])}
    train = wanted.intersection(splits[name]) - valid
    if cfg.episodes is not None and (outside := wanted - train - valid):
        raise CanterError(
            f"Episode {min(outside)} in dataset.episodes is not in '{name}'. Set dataset.split=all."
        )
    if cfg.split is None and (unused := len(wanted - train - valid)):
        source.problems.append(
            f"{source.root}: {unused} episode(s) outside '{name}' are unused."
            " Set dataset.split=all to train on them."
        )
    if not train:
        raise CanterError(
            f"No episode of {source.root} is left to train on. "
            "Check dataset.episodes, dataset.split and dataset.valid_split."
        )
    return sorted(train), sorted(valid)


def hold_out(cfg: PartConfig, numbers: Sequence[int]) -> set[int]:
    """`valid_fraction` of the episodes: at least one, and never all."""
    if not cfg.valid_fraction:
        return set()
    if len(numbers) < 2:
        raise CanterError("A single episode cannot be split. Set dataset.valid_fraction=0.")
    count = min(max(round(cfg.valid_fraction * len(numbers)), 1), len(numbers) - 1)
    return set(np.random.default_rng(cfg.split_seed).permutation(numbers)[:count].tolist())
