"""Diffusion Policy's replay buffer: zarr arrays that hold all episodes end to end."""

import itertools
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from canter.buffers.formats.base import RawEpisode, Source
from canter.buffers.formats.files import Inconsistent, files_in, load_json, reading, some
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
        self._data = data = ends[0].parents[1] / "data"  # a zip may hold the whole in a folder
        self.arrays: dict[str, Any] = {}
        self.unreadable: dict[str, tuple[str, bool]] = {}  # each one's reason, and whether it is a camera
        leaves = sorted(node for node in nodes - {node.parent for node in nodes} if data in node.parents)
        described = self._read_metadata([*leaves, ends[0]])
        for node in leaves:
            key, metadata = str(node.relative_to(data)), described[node]
            try:
                self.arrays[key] = _open_array(store, node, metadata)
            except ValueError as error:  # this matters only if the array is used
                camera = is_camera(metadata.get("shape", [])[1:], np.uint8)
                self.unreadable[key] = f"cannot be decoded ({error})", camera
        array = _open_array(store, ends[0], described[ends[0]])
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

    def _read_metadata(self, nodes: Iterable[PurePosixPath]) -> dict[PurePosixPath, dict[str, Any]]:
        """Each node's .zarray or zarr.json. A zip is opened only once, since its index can be large."""
        found = {}
        with nullcontext() if self.root.is_dir() else zipfile.ZipFile(self.root) as archive:
            for node in nodes:
                name = f"{node}/.zarray" if f"{node}/.zarray" in self.stored else f"{node}/zarr.json"
                found[node] = json.loads(archive.read(name)) if archive else load_json(self.root / name)
        return found

    def check(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        chunks = (PurePosixPath(name) for name in self.stored if re.search(r"/\d[\d.]*$", name))
        folders = {chunk.parent for chunk in chunks if self._data in chunk.parents}
        arrays = {self._data / key for key in (*self.arrays, *self.unreadable)}
        if lost := sorted(folder for folder in folders if arrays.isdisjoint([folder, *folder.parents])):
            yield self.disagree(
                f"{self.root}: {some(lost)} hold chunks but no .zarray or zarr.json, so they cannot be read. "
                "Copy the dataset again, with its hidden files."
            )
        filmed = {path.parent.name for path in self.files if path.parent.parent == self.videos}
        if unlisted := sorted(filmed - set(map(str, self.numbers))):
            yield f"{self.videos}: meta/episode_ends has no episode for {some(unlisted)}, which are not read."

    def read(self, number: int) -> RawEpisode:
        start, stop = self.ends[number : number + 2]
        episode = RawEpisode(self.root, stop - start)
        for key, array in self.arrays.items():
            if is_camera(array.shape[1:], array.dtype):
                episode.cameras[key] = partial(self._frames, array, start, stop)
            elif array.dtype.kind in "biuf":
                episode.columns[key] = partial(self._rows, array, start, stop)
            else:
                episode.other.append(key)
        for camera in self.cameras:
            path = episode.videos[f"camera_{camera}"] = self.videos / str(number) / f"{camera}.mp4"
            episode.cameras[f"camera_{camera}"] = partial(self._video, path, start, stop)
        if "reward" in episode.columns:
            episode.reward = episode.columns.pop("reward")()
        for key, (reason, is_picture) in self.unreadable.items():
            episode.withhold(key, reason, is_picture)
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
            raise Inconsistent(
                f"{self.root / array.path} has {rows} rows, but meta/episode_ends counts {self.ends[-1]} "
                "steps, so its rows cannot be assigned to episodes. Write the dataset again."
            )
        self._check_chunks(array, start, stop)
        return array

    def _check_chunks(self, array: Any, start: int, stop: int) -> None:
        """zarr silently reads an absent chunk as its fill value, and Blosc reads past a cut-off one."""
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


def _open_array(store: Any, node: PurePosixPath, metadata: dict[str, Any]) -> Any:
    codecs = [
        codec["id"] for codec in [metadata.get("compressor"), *(metadata.get("filters") or [])] if codec
    ]
    if "pickle" in codecs:
        raise ValueError("it is pickled, and unpickling can run any code")
    if pictures := [codec for codec in codecs if codec.startswith("imagecodecs_")]:
        try:
            require("imagecodecs.numcodecs", "data").register_codecs(pictures, verbose=False)
        except CanterError as error:
            raise ValueError(error) from error
    return require("zarr", "data").open_array(store, path=str(node), mode="r")
