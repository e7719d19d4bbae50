"""Diffusion Policy's replay buffer: zarr arrays that hold all episodes end to end."""

import itertools
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from canter.buffers.formats.base import RawEpisode, Source
from canter.buffers.formats.files import files_in, reading
from canter.buffers.formats.images import array_frames, is_camera, video_frames
from canter.utils.errors import CanterError, require


class DiffusionZarr(Source):
    format = "zarr"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        zarr = require("zarr", "data")
        if root.is_dir():
            self.files = files_in(root)
            self.stored = {path.relative_to(root).as_posix() for path in self.files}
            store = zarr.storage.LocalStore(root, read_only=True)
        else:
            self.files = [root]
            with zipfile.ZipFile(root) as archive:
                self.stored = set(archive.namelist())
            store = zarr.storage.ZipStore(root, mode="r")
        nodes = {p.parent for p in map(PurePosixPath, self.stored) if p.name in (".zarray", "zarr.json")}
        ends = [node for node in nodes if node.match("meta/episode_ends")]
        if len(ends) != 1:
            raise CanterError(f"{root} does not hold one meta/episode_ends array. Check dataset.path.")
        data = ends[0].parents[1] / "data"  # a zip may hold the whole in a folder
        self.arrays: dict[str, Any] = {}
        for node in sorted(node for node in nodes - {node.parent for node in nodes} if data in node.parents):
            try:
                self.arrays[str(node.relative_to(data))] = zarr.open_array(store, path=str(node), mode="r")
            except ValueError as error:  # a codec that is not installed must not hide the other arrays
                self.problems.append(f"{root / node} cannot be opened and is left out: {error}")
        array = zarr.open_array(store, path=str(ends[0]), mode="r")
        self._check_chunks(array, 0, array.shape[0])
        self.ends = [0, *array[:].tolist()]
        self.numbers = list(range(len(self.ends) - 1))
        if min(np.diff(self.ends), default=0) < 0:
            raise CanterError(f"{root}: meta/episode_ends must rise. Write the dataset again.")
        # Recordings of a real robot keep videos/<episode>/<camera>.mp4 beside the arrays.
        self.videos = root.with_name("videos")
        recorded = files_in(self.videos, "*.mp4") if root.name == "replay_buffer.zarr" else []
        self.cameras = sorted({path.stem for path in recorded})
        self.files += recorded

    def read(self, number: int) -> RawEpisode:
        start, stop = self.ends[number : number + 2]
        episode = RawEpisode(self.root, stop - start)
        for key, array in self.arrays.items():
            if is_camera(array.shape[1:], array.dtype):
                episode.cameras[key] = partial(self._frames, array, start, stop)
            elif array.dtype.kind in "biuf":
                episode.columns[key] = partial(self._rows, array, start, stop)
        for camera in self.cameras:
            path = episode.videos[f"camera_{camera}"] = self.videos / str(number) / f"{camera}.mp4"
            episode.cameras[f"camera_{camera}"] = partial(self._video, path, start, stop)
        if "reward" in episode.columns:
            episode.reward = episode.columns.pop("reward")()
        return episode

    def _video(self, path: Path, start: int, stop: int) -> Iterator[np.ndarray]:
        times = self._rows(self.arrays["timestamp"], start, stop).reshape(-1)
        return video_frames(path, times - times[0])

    def _frames(self, array: Any, start: int, stop: int) -> Iterator[np.ndarray]:
        return array_frames(self._checked(array, start, stop), start, stop)

    def _rows(self, array: Any, start: int, stop: int) -> np.ndarray:
        return self._checked(array, start, stop)[start:stop]

    def _checked(self, array: Any, start: int, stop: int) -> Any:
        if (rows := array.shape[0]) != self.ends[-1]:
            raise CanterError(f"{self.root / array.path} has {rows} rows for {self.ends[-1]} steps.")
        self._check_chunks(array, start, stop)
        return array

    def _check_chunks(self, array: Any, start: int, stop: int) -> None:
        """Without a word, zarr reads an absent chunk as its fill value and Blosc reads past a cut-off one."""
        size = array.shards or array.chunks
        blosc = "Blosc" in repr(array.compressors) and not array.shards
        grid = [range(-(-length // chunk)) for length, chunk in zip(array.shape, size, strict=True)]
        for index in itertools.product(range(start // size[0], -(-stop // size[0])), *grid[1:]):
            name = f"{array.path}/{array.metadata.encode_chunk_key(index)}"
            path = self.root / name
            if name not in self.stored and not self.allow_missing:
                raise CanterError(
                    f"{path} is missing. If it was left out because it holds only {array.fill_value}, "
                    "set dataset.allow_missing=true."
                )
            if blosc and path.is_file():
                with reading(path), path.open("rb") as file:
                    if int.from_bytes(file.read(16)[12:], "little") != path.stat().st_size:
                        raise ValueError("it is not as long as its header says")
