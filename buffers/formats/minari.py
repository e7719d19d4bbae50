"""Minari, in HDF5, Arrow or parquet. Observations have one more row than actions."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.arrow import is_numeric, pictures, to_numpy
from canter.buffers.formats.base import DROP_COLUMN, MAX_DEPTH, MAX_EPISODES, RawEpisode, Source
from canter.buffers.formats.files import Missing, files_in, load_json, reading, some
from canter.buffers.formats.hdf5 import add_arrays, arrays_in, open_hdf5, text
from canter.buffers.formats.images import is_camera
from canter.utils.errors import CanterError, require, unknown

SMALLEST_JPEG = 32  # Minari itself decodes only spaces of at least this height and width


class Minari(Source):
    format = "minari"
    observation_prefix = "observations"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.files = files_in(root)
        metadata = load_json(root / "metadata.json")
        with reading(root / "metadata.json"):
            self.storage = metadata.get("data_format", "hdf5")
            if self.storage not in ("hdf5", "arrow", "parquet"):
                raise unknown(f"data_format in {root}", self.storage, ["hdf5", "arrow", "parquet"])
            if (total := int(metadata["total_episodes"])) > MAX_EPISODES:
                raise ValueError(f"it lists over {MAX_EPISODES} episodes")
            self.numbers = list(range(total))
            self.spaces = dict(_leaves("observations", json.loads(metadata["observation_space"])))
            self.state_keys = list(self.spaces)  # all that a policy sees, as Gymnasium flattens it
            actions = dict(_leaves("actions", json.loads(metadata["action_space"])))
        self.action_keys = list(actions)
        self.spaces |= actions
        self.images = {key: shape for key, space in self.spaces.items() if (shape := _picture_shape(space))}
        self.numeric = [k for k, s in self.spaces.items() if k not in self.images and s["type"] != "Text"]
        self.text = next((key for key, space in self.spaces.items() if space["type"] == "Text"), None)

    def read(self, number: int) -> RawEpisode:
        episode = self._read_hdf5(number) if self.storage == "hdf5" else self._read_arrow(number)
        episode.reward = episode.columns.pop("rewards")()
        episode.terminated = episode.columns.pop("terminations")()
        if (success := episode.flat("infos/success", "infos/is_success")) is not None:
            episode.success = bool(success.any())
        for key in self.numeric:
            if key in episode.columns:
                episode.columns[key] = partial(
                    self._declared, episode.columns[key], key, episode.file, episode.steps
                )
            elif key not in episode.cameras:
                stored = "is not stored as numbers" if key in episode.other else "is absent"
                episode.withhold(key, f"{stored}, though metadata.json declares it{self._hint(key)}")
        for key in self.images.keys() - episode.cameras.keys():
            episode.withhold(key, "is absent, though metadata.json declares it", camera=True)
        episode.other = [key for key in episode.other if key != self.text]
        return episode

    def _declared(self, read: Callable[[], np.ndarray], key: str, file: Path, steps: int) -> np.ndarray:
        """A column, if it has the shape of its space."""
        values, size = read(), _size(self.spaces[key])
        if key.startswith("observations") and len(values) != steps + 1:
            raise CanterError(f"{file}: '{key}' does not have one more row than the rewards.")
        if size not in (None, width := math.prod(values.shape[1:])):
            raise CanterError(
                f"{file}: '{key}' has {width} numbers per step, but metadata.json declares {size}"
                f"{self._hint(key)}. {DROP_COLUMN}"
            )
        return values

    def _hint(self, key: str) -> str:
        lossy = self.storage == "hdf5" and self.spaces[key].get("dtype") == "uint8"
        return " (Minari 0.5.3 saves uint8 arrays as lossy JPEG, which loses their values)" * lossy

    def check(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        if self.storage == "hdf5":
            with open_hdf5(self.root / "main_data.hdf5") as file:
                names = [name.removeprefix("episode_") for name in file]
        else:
            names = [path.name for path in self.root.iterdir()]
        total = len(self.numbers)
        if unlisted := sorted(int(name) for name in names if name.isdecimal() and int(name) >= total):
            yield f"{self.root}: metadata.json counts {total} episodes, so {some(unlisted)} are not read."

    def _read_hdf5(self, number: int) -> RawEpisode:
        with reading(path := self.root / "main_data.hdf5"):
            found = arrays_in(open_hdf5(path)[f"episode_{number}"])
            arrays = {key.replace("/_index_", "/"): array for key, array in found.items()}
            said = [text(line) for line in arrays[self.text][()]] if self.text else ""
            episode = RawEpisode(path, len(arrays["rewards"]), final=True, instruction=said)
            add_arrays(episode, arrays, encoded=self.images)
            for key in self.images.keys() & arrays.keys() if self.strict else ():
                if arrays[key].ndim < 3 and min(self.images[key][:2]) < SMALLEST_JPEG:
                    episode.withhold(
                        key, f"is too small a grid to be a picture{self._hint(key)}", camera=True
                    )
            return episode

    def _read_arrow(self, number: int) -> RawEpisode:
        paths = files_in(self.root / str(number), f"*.{self.storage}")
        if not paths:
            raise Missing(f"{self.root / str(number)} is missing.")
        with reading(paths[0]):
            files = require("pyarrow.dataset", "data").dataset(paths, format=self.storage)
            table = files.to_table(use_threads=False)
        cells = dict(cell for key in table.column_names for cell in _members(key, table[key]))
        said = cells[self.text].to_pylist() if self.text else ""
        episode = RawEpisode(paths[0], len(table) - 1, final=True, instruction=said)
        for key, column in cells.items():
            where = f"{paths[0]}: '{key}'"
            shape = self.images.get(key) or (self.strict and _float_picture_shape(self.spaces.get(key, {})))
            if shape:
                episode.cameras[key] = partial(pictures, column, where, shape)
            elif is_numeric(column.type):
                padded = not key.startswith(("observations", "infos"))
                episode.columns[key] = partial(to_numpy, column[: len(column) - padded], where)
            else:
                episode.other.append(key)
        return episode


def _members(key: str, column: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a column of nested structs, by their paths."""
    if not require("pyarrow", "data").types.is_struct(column.type):
        yield key, column
        return
    for field, member in zip(column.type, column.flatten(), strict=True):
        yield from _members(f"{key}/{field.name}", member)


def _size(space: dict[str, Any]) -> int | None:
    """How many numbers a space stores per step, if it says."""
    if space["type"] == "Discrete":
        return 1
    if "nvec" in space:
        return int(np.size(space["nvec"]))
    shape = space.get("shape", space.get("n"))
    return None if shape is None else int(np.prod(shape))


def _leaves(key: str, space: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    if depth > MAX_DEPTH:
        raise ValueError(f"its spaces nest deeper than {MAX_DEPTH} levels")
    inner = space.get("subspaces")
    if inner is None:
        yield key, space
        return
    for name, subspace in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from _leaves(f"{key}/{name}", subspace, depth + 1)


def _picture_shape(space: dict[str, Any]) -> list[int] | None:
    """The shape of a space that holds pictures, with one channel added to grey ones."""
    shape = space.get("shape", [])
    shape = [*shape, 1] if len(shape) == 2 else shape
    return shape if space.get("dtype") == "uint8" and is_camera(shape, np.uint8) else None


def _float_picture_shape(space: dict[str, Any]) -> list[int] | None:
    """Arrow flattens every Box, so only the space shows that a column of floats is a picture."""
    shape = space.get("shape", [])
    return shape if str(space.get("dtype")).startswith("float") and is_camera(shape, np.float32) else None
