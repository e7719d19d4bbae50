"""Minari, in HDF5, Arrow or parquet. Observations have one more row than actions."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.arrow import is_numeric, pictures, to_numpy
from canter.buffers.formats.base import (
    MAX_DEPTH,
    MAX_EPISODES,
    Missing,
    RawEpisode,
    Source,
    files_in,
    load_json,
    reading,
)
from canter.buffers.formats.hdf5 import add_arrays, arrays_in, open_hdf5, text
from canter.buffers.formats.images import is_camera
from canter.utils.errors import CanterError, require, unknown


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
            self.spaces = {
                key: space
                for name in ("observation", "action")
                for key, space in _leaves(f"{name}s", json.loads(metadata[f"{name}_space"]))
            }
        self.images = [key for key, space in self.spaces.items() if _is_image(space)]
        self.texts = [key for key, space in self.spaces.items() if space["type"] == "Text"]

    def read(self, number: int) -> RawEpisode:
        episode, said = self._read_hdf5(number) if self.storage == "hdf5" else self._read_arrow(number)
        episode.reward, episode.terminated = (
            episode.columns.pop(key)() for key in ("rewards", "terminations")
        )
        if said is not None:
            episode.instruction = said
        for key in {"infos/success", "infos/is_success"} & episode.columns.keys():
            episode.success = bool(episode.columns[key]().any())
        for key in self.default_state(episode.columns):
            if len(episode.columns[key]()) != episode.steps + 1:
                raise CanterError(f"{episode.file}: '{key}' does not have one more row than the rewards.")
        return episode

    def _read_hdf5(self, number: int) -> tuple[RawEpisode, list[str] | None]:
        path = self.root / "main_data.hdf5"
        with reading(path):
            found = arrays_in(open_hdf5(path)[f"episode_{number}"])
            arrays = {key.replace("/_index_", "/"): array for key, array in found.items()}
            episode = RawEpisode(path, len(arrays["rewards"]), final=True)
            add_arrays(episode, arrays, encoded=self.images)
            return episode, [text(line) for line in arrays[self.texts[0]][()]] if self.texts else None

    def _read_arrow(self, number: int) -> tuple[RawEpisode, list[str] | None]:
        paths = files_in(self.root / str(number), f"*.{self.storage}")
        if not paths:
            raise Missing(f"{self.root / str(number)} is missing.")
        with reading(paths[0]):
            table = (
                require("pyarrow.dataset", "data")
                .dataset(paths, format=self.storage)
                .to_table(use_threads=False)
            )
        while (flat := table.flatten()).column_names != table.column_names:
            table = flat
        cells = {key.replace(".", "/"): table[key] for key in table.column_names}
        episode = RawEpisode(paths[0], len(table) - 1, final=True)
        for key, column in cells.items():
            where = f"{paths[0]}: '{key}'"
            if key in self.images:
                episode.cameras[key] = partial(pictures, column, where, _picture_shape(self.spaces[key]))
            elif is_numeric(column.type):
                padded = not key.startswith(("observations", "infos"))
                episode.columns[key] = partial(to_numpy, column[: len(column) - padded], where)
        return episode, cells[self.texts[0]].to_pylist() if self.texts else None

    def default_state(self, columns: Iterable[str]) -> list[str]:
        """All that the environment shows its policy, in the order in which Gymnasium flattens it."""
        return [key for key in self.spaces if key.startswith("observations") and key in columns]

    def default_actions(self, columns: Iterable[str]) -> list[str]:
        return [key for key in self.spaces if key.startswith("actions") and key in columns]


def _leaves(key: str, space: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    if depth > MAX_DEPTH:
        raise ValueError(f"its spaces nest deeper than {MAX_DEPTH} levels")
    inner = space.get("subspaces")
    if inner is None:
        yield key, space
        return
    for name, subspace in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from _leaves(f"{key}/{name}", subspace, depth + 1)


def _picture_shape(space: dict[str, Any]) -> list[int]:
    return [*space["shape"], 1][:3]


def _is_image(space: dict[str, Any]) -> bool:
    shape = space.get("shape", [])
    return (
        space.get("dtype") == "uint8" and len(shape) in (2, 3) and is_camera(_picture_shape(space), np.uint8)
    )
