"""Diffusion Policy's replay buffer: zarr arrays that hold all episodes end to end."""

import itertools
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.base import RawEpisode, Source, check_file, files_in, reading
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
            store, prefix = zarr.storage.LocalStore(root, read_only=True), ""
        else:
            self.files = [root]
            with zipfile.ZipFile(root) as archive:
                self.stored = set(archive.namelist())
            marks = [name for name in self.stored if name.endswith((".zgroup", "zarr.json"))]
            store, prefix = _zip_store(zarr, root), min(marks, key=len, default="").rpartition("/")[0]
        group = zarr.open_group(store, path=prefix, mode="r")
        self.arrays: dict[str, Any] = {}
        self.unreadable: list[str] = []
        folder = f"{group['data'].path}/"
        for name in sorted(
            {key[len(folder) :].split("/")[0] for key in self.stored if key.startswith(folder)}
        ):
            try:
                if not name.startswith(".") and name != "zarr.json":
                    self.arrays[name] = group["data"][name]
            except ValueError as error:  # a codec that is not installed must not hide the other arrays
                self.problems.append(f"{root}: data/{name} cannot be opened and is left out: {error}")
        ends = group["meta/episode_ends"]
        self.ends = [0, *self._rows(ends, 0, ends.shape[0]).tolist()]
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
                episode.columns[key] = partial(self._column, array, start, stop)
        for camera in self.cameras:
            path = episode.videos[f"camera_{camera}"] = self.videos / str(number) / f"{camera}.mp4"
            episode.cameras[f"camera_{camera}"] = partial(self._video, path, start, stop)
        if "reward" in episode.columns:
            episode.reward = episode.columns.pop("reward")()
        return episode

    def _video(self, path: Path, start: int, stop: int) -> Any:
        import av

        times = self._column(self.arrays["timestamp"], start, stop).reshape(-1)
        with reading(path), av.open(str(path)) as container:
            fps = float(container.streams.video[0].average_rate or 0)
        return video_frames(path, fps, times - times[0])

    def _frames(self, array: Any, start: int, stop: int) -> Any:
        self._check(array, start, stop, self.ends[-1])
        return array_frames(array, start, stop)

    def _column(self, array: Any, start: int, stop: int) -> np.ndarray:
        return self._rows(array, start, stop, self.ends[-1])

    def _rows(self, array: Any, start: int, stop: int, total: int | None = None) -> np.ndarray:
        self._check(array, start, stop, total)
        with reading(self.root / array.path if self.root.is_dir() else self.root):
            return array[start:stop]

    def _check(self, array: Any, start: int, stop: int, total: int | None) -> None:
        if total not in (None, array.shape[0]):
            raise CanterError(
                f"{self.root / array.path} has {array.shape[0]} rows; the episodes need {total}."
            )
        # zarr itself reads an absent chunk as its fill value, without a word.
        size = array.shards or array.chunks
        grid = [range(-(-length // chunk)) for length, chunk in zip(array.shape, size, strict=True)]
        for index in itertools.product(range(start // size[0], -(-stop // size[0])), *grid[1:]):
            name = f"{array.path}/{array.metadata.encode_chunk_key(index)}"
            if name not in self.stored and not self.allow_missing:
                raise CanterError(
                    f"{self.root / name} is missing. If it was left out because it holds only "
                    f"{array.fill_value}, set dataset.allow_missing=true."
                )
            if name in self.stored and self.root.is_dir():
                check_file(self.root / name)


def _zip_store(zarr: Any, path: Path) -> Any:
    return zarr.storage.ZipStore(path, mode="r")
