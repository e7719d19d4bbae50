"""LeRobot v2.0, v2.1 and v3.0. Rows are found by their episode, since stored offsets are often wrong."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.arrow import is_numeric, pictures, to_numpy
from canter.buffers.formats.base import VALID_NAMES, RawEpisode, Source
from canter.buffers.formats.files import files_in, load_json, reading
from canter.buffers.formats.images import video_frames
from canter.utils.errors import CanterError, require

OWN_VERSION = 1  # of meta/canter.json and meta/final, which hold what LeRobot has no place for
INTERVENED = "complementary_info.is_intervention"
_NOT_OBSERVED = re.compile(
    r"action|next\.|complementary_info|annotation|(\w+_)?index$|timestamp$|reward|done|is_"
)


class LeRobot(Source):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.parquet = require("pyarrow.parquet", "data")
        self.files = [path for folder in ("meta", "data", "videos") for path in files_in(root / folder)]
        self._data_files = files_in(root / "data", "*.parquet")
        self._footer = lru_cache(8)(self.parquet.read_metadata)
        self._ranges = cache(self._find_ranges)
        self._recent: dict[Any, Any] = {}  # each column's last row groups, which episodes may share
        self.info = load_json(path := root / "meta/info.json")
        with reading(path):
            version = str(self.info["codebase_version"]).lower().removeprefix("v")
            self.format, self.packed = f"lerobot-v{version}", version[:1] == "3"
            self.fps = self.video_fps = float(self.info["fps"])
            if version[:1] not in ("2", "3") or not 0 < self.fps < np.inf or self.info.get("storage_format"):
                raise CanterError(f"{path} is not LeRobot v2 or v3 in parquet, with a positive fps.")
            self.cameras = self._cameras()
        self._read_lists()
        self._read_splits()
        if (root / "meta/canter.json").exists():
            self._read_own(root / "meta/canter.json")

    def _cameras(self) -> dict[str, str]:
        cameras = {}
        for key, feature in self.info["features"].items():
            details = feature.get("info") or feature.get("video_info") or {}
            if details.get("is_depth_map") or details.get("video.is_depth_map"):
                self.problems.append(f"{self.root}: {key} is a depth map, which is not read.")
            elif feature["dtype"].lower() in ("image", "video"):
                cameras[key] = feature["dtype"].lower()
            elif not re.fullmatch(r"(u?int|float)\d*|double|bool|string|language", feature["dtype"].lower()):
                self.problems.append(f"{self.root}: {key} has the unknown dtype '{feature['dtype']}'.")
        return cameras

    def _table(self, name: str) -> list[dict[str, Any]]:
        """The rows of meta/NAME, which is JSON lines, a parquet file or a folder of those."""
        meta = self.root / "meta"
        paths = files_in(meta / name, "*.parquet") or list(meta.glob(f"{name}.parquet"))
        if not paths and (meta / f"{name}.jsonl").exists():
            return load_json(meta / f"{name}.jsonl")
        rows = []
        for path in paths:
            with reading(path), self.parquet.ParquetFile(path) as file:
                wanted = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
                rows += file.read(wanted).to_pylist()
        return rows

    def _read_lists(self) -> None:
        with reading(self.root / "meta"):
            rows = self._table("episodes")
            self.episodes = {int(row["episode_index"]): row for row in rows}
            self.tasks = {
                int(row["task_index"]): str(row.get("__index_level_0__") or row["task"] or "")
                for row in self._table("tasks")
            }
        if not rows or len(rows) > len(self.episodes):
            raise CanterError(f"{self.root / 'meta'} lists {'an episode twice' if rows else 'no episodes'}.")
        self.numbers = sorted(self.episodes)
        listed = len(rows)
        if (total := self.info.get("total_episodes", listed)) != listed:
            self.problems.append(
                f"{self.root}: info.json counts {total} episodes; the {listed} listed are used."
            )
        if not self.packed and (extra := len(self._data_files) - len(rows)) > 0:
            self.problems.append(f"{self.root}: {extra} data file(s) are not listed in meta/episodes.jsonl.")
        filmed = [key for key, kind in self.cameras.items() if kind == "video" and self.packed]
        self._beginnings = {self._video(key, number)[:2] for key in filmed for number in self.numbers}

    def _read_splits(self) -> None:
        # Nearly every dataset claims one `train` range, often a stale one, so that alone is ignored.
        splits = self.info.get("splits") or {}
        for name, text in splits.items() if any(name in splits for name in VALID_NAMES) else ():
            low, high = map(int, text.split(":"))
            self.splits[name] = [number for number in self.numbers if low <= number < high]

    def _read_own(self, path: Path) -> None:
        own = load_json(path)
        if own["version"] != OWN_VERSION:
            raise CanterError(f"{path} has version {own['version']}, not {OWN_VERSION}. Upgrade canter.")
        self.names, self.instructions = own["observations"], own["instructions"]
        self.fps, self.env_args = own["fps"], own["env_args"]

    def _path(self, template: str, number: int, pointers: str, **fields: Any) -> Path:
        row, usual = self.episodes[number], number // int(self.info.get("chunks_size") or 1000)
        chunk = int(row.get(f"{pointers}/chunk_index", usual))
        file = int(row.get(f"{pointers}/file_index", number))
        fields |= dict.fromkeys(["episode_chunk", "chunk_index"], chunk)
        fields |= dict.fromkeys(["episode_file", "file_index"], file) | {"episode_index": number}
        field = re.compile(r"\{(\w+)(?::0(\d)d)?\}")
        name = field.sub(lambda found: str(fields[found[1]]).zfill(int(found[2] or 0)), self.info[template])
        return self.root / name.replace("\\", "/")

    def _video(self, key: str, number: int) -> tuple[Path, int, float]:
        """The camera's file, and the frame and the time at which the episode begins in it."""
        start = float(self.episodes[number].get(f"videos/{key}/from_timestamp") or 0)
        path = self._path("video_path", number, f"videos/{key}", video_key=key)
        return path, round(start * self.video_fps), start

    def _find_ranges(self, path: Path) -> dict[int, range]:
        """The rows of each episode in a file."""
        with reading(path), self.parquet.ParquetFile(path) as file:
            column = file.read(["episode_index"], use_threads=False)["episode_index"].to_numpy()
        numbers, firsts, counts = np.unique(column, return_index=True, return_counts=True)
        if np.count_nonzero(np.diff(column)) >= max(len(numbers), 1):
            raise CanterError(f"{path} interleaves the rows of different episodes.")
        return dict(zip(map(int, numbers), map(range, firsts, firsts + counts), strict=True))

    def _locate(self, number: int) -> tuple[Path, range]:
        stated = self._path("data_path", number, "data")
        if not self.packed:
            with reading(stated):
                return stated, range(self._footer(stated).num_rows)
        for path in chain([stated], self._data_files):
            with suppress(CanterError):
                if number in (ranges := self._ranges(path)):
                    return path, ranges[number]
        self._ranges(stated)  # raises if that file is the cause
        raise CanterError(f"{stated} lacks it.")

    def _cells(self, path: Path, rows: range, key: str) -> Any:
        with reading(path):
            footer = self._footer(path)
            edges = np.cumsum([0, *(footer.row_group(i).num_rows for i in range(footer.num_row_groups))])
            groups = range(np.searchsorted(edges, rows.start, "right") - 1, np.searchsorted(edges, rows.stop))
            place, column = self._recent.get(slot := (path.parts[-3], key), (None, None))
            if place != (path, groups):
                with self.parquet.ParquetFile(path, metadata=footer) as file:
                    column = file.read_row_groups(groups, [key], use_threads=False)[key]
                self._recent[slot] = (path, groups), column
            return column.slice(rows.start - edges[groups.start], len(rows))

    def _numbers(self, path: Path, rows: range, key: str) -> np.ndarray:
        return to_numpy(self._cells(path, rows, key), f"{path}: '{key}'")

    def read(self, number: int) -> RawEpisode:
        path, rows = self._locate(number)
        listed = self.episodes[number]
        if len(rows) != int(listed.get("length", len(rows))) or not rows:
            raise CanterError(f"{path} has {len(rows)} rows of it, but meta lists {listed.get('length')}.")
        episode = RawEpisode(path, len(rows))
        schema = self._footer(path).schema.to_arrow_schema()
        for field in schema:
            if is_numeric(field.type) and field.name not in self.cameras:
                episode.columns[field.name] = partial(self._numbers, path, rows, field.name)
        timestamps = episode.columns.get("timestamp")
        for key, kind in self.cameras.items():
            if key in schema.names and kind == "image":
                episode.cameras[key] = partial(self._pictures, path, rows, key)
            elif kind == "video":
                episode.videos[key] = self._video(key, number)[0]
                episode.cameras[key] = partial(self._frames, key, number, timestamps, len(rows))
            else:
                episode.problems.append(f"have no column for the camera {key}, which info.json declares")
        self._annotate(episode, listed)
        if self.names is not None:
            self._add_final(episode, number)
        return episode

    def _annotate(self, episode: RawEpisode, listed: dict[str, Any]) -> None:
        if (order := episode.flat("frame_index")) is not None and (np.diff(order) != 1).any():
            if (np.diff(order) < 1).any():
                raise CanterError(f"{episode.file}: frame_index does not rise, so the rows are out of order.")
            episode.problems.append("skip values of frame_index, so some steps may be missing")
        episode.reward = episode.flat("next.reward", "reward")
        episode.intervened = episode.flat(INTERVENED)
        if (done := episode.flat("next.terminated", "is_terminal", "next.done", "done")) is not None:
            cut = episode.flat("next.truncated")
            episode.terminated = done if cut is None else np.logical_and(done, cut == 0)
        if (success := episode.flat("next.success", "is_episode_successful")) is not None:
            episode.success = bool(success.any())
        if (indices := episode.flat("task_index")) is not None and self.tasks:
            if absent := set(indices.tolist()) - self.tasks.keys():
                raise CanterError(f"{episode.file} has task_index {min(absent)}, which meta/tasks lacks.")
            episode.instruction = [self.tasks[index] for index in indices.tolist()]
        else:
            tasks = listed.get("tasks") or ""
            episode.instruction = tasks if isinstance(tasks, str) else str(tasks[0])

    def _pictures(self, path: Path, rows: range, key: str) -> Iterator[np.ndarray]:
        return pictures(self._cells(path, rows, key), f"{path}: '{key}'", self.info["features"][key]["shape"])

    def _frames(self, key: str, number: int, timestamps: Any, steps: int) -> Iterator[np.ndarray]:
        path, first, start = self._video(key, number)
        count = np.inf
        if (end := self.episodes[number].get(f"videos/{key}/to_timestamp")) is not None:
            count = round((end - start) * self.video_fps)
            # Some writers give the time of the last frame. That is so unless another episode begins there.
            count += count == steps - 1 and not (count and (path, first + count) in self._beginnings)
        times = np.arange(steps) / self.video_fps if timestamps is None else timestamps().reshape(-1)
        return video_frames(path, times, start, count / self.video_fps)

    def _add_final(self, episode: RawEpisode, number: int) -> None:
        """The observation after the last action, and whether the episode succeeded."""
        path = self.root / "meta/final" / episode.file.relative_to(self.root / "data")
        if not path.exists():  # another tool appended this episode
            return
        rows = self._ranges(path).get(number)
        if rows is None or self._numbers(path, rows, "length")[0] != episode.steps:
            raise CanterError(f"{path} no longer matches the episodes. Delete {self.root / 'meta/final'}.")
        episode.success = self._cells(path, rows, "success")[0].as_py()
        if self._numbers(path, rows, "known")[0]:
            schema = self._footer(path).schema.to_arrow_schema()
            observed = [key for key in schema.names if key.startswith("obs")]
            after = RawEpisode(path, 1, {key: partial(self._numbers, path, rows, key) for key in observed})
            after.cameras = {key: partial(self._pictures, path, rows, key) for key in observed}
            episode.append_final(after)

    def observed(self, columns: Iterable[str]) -> list[str]:
        return sorted(key for key in columns if not _NOT_OBSERVED.match(key.lower()))
