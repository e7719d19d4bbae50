"""LeRobot v2.0, v2.1 and v3.0. Rows are found by their episode, since stored offsets are often wrong."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.arrow import is_numeric, pictures, to_numpy
from canter.buffers.formats.base import VALID_NAMES, RawEpisode, Source, shared_maximum
from canter.buffers.formats.files import files_in, load_json, reading, some
from canter.buffers.formats.images import video_frames, video_seconds
from canter.buffers.formats.lerobot_names import listed_names
from canter.utils.errors import CanterError, require

OWN_VERSION = 1  # of meta/canter.json and meta/final, which hold what LeRobot has no place for
INTERVENED = "complementary_info.is_intervention"
# The columns that may hold each signal, in order of preference.
REWARDS = ("next.reward", "reward")
TERMINATIONS = ("next.terminated", "is_terminal")
ENDS = ("next.done", "done")
_NOT_OBSERVED = re.compile(
    r"action|next\.|complementary_info|annotation|(\w+_)?index$|timestamp$|reward|done|is_"
)
_TEXT = ("string", "language")
_NUMBER = re.compile(r"(u?int|float)\d*|double|bool", re.IGNORECASE)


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
            self.features: dict[str, Any] = self.info["features"]
            self.cameras = self._cameras()
            self.numeric = [key for key, each in self.features.items() if _NUMBER.fullmatch(each["dtype"])]
            self.column_names = {key: listed_names(self.features[key].get("names")) for key in self.numeric}
        self._read_lists()
        self._read_splits()
        if (root / "meta/canter.json").exists():
            self._read_own(root / "meta/canter.json")

    def _cameras(self) -> dict[str, str]:
        cameras = {}
        for key, feature in self.features.items():
            details = feature.get("info") or feature.get("video_info") or {}
            if details.get("is_depth_map") or details.get("video.is_depth_map"):
                self.problems.append(f"{self.root}: {key} is a depth map, which is not read.")
            elif feature["dtype"].lower() in ("image", "video"):
                cameras[key] = feature["dtype"].lower()
            elif not _NUMBER.fullmatch(feature["dtype"]) and feature["dtype"].lower() not in _TEXT:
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
        self.observations, self.instructions = own["observations"], own["instructions"]
        self.named = own.get("named", ())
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

    def check(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        yield from self._check_rows()
        yield from self._check_videos(numbers, cameras)
        with suppress(CanterError):  # a bad episode is reported when it is read
            yield from self._check_features(self.read(numbers[0]))

    def _check_rows(self) -> Iterator[str]:
        """Look for episodes and data files that the list of episodes leaves out."""
        stated = {self._path("data_path", number, "data") for number in self.numbers}
        unlisted: dict[Path, set[int]] = {}
        for path in self._data_files:
            if self.packed or path not in stated:
                try:
                    unlisted[path] = self._ranges(path).keys() - self.episodes.keys()
                except CanterError:
                    unlisted[path] = set()
                    if path not in stated:
                        yield f"{path} is not listed in meta/episodes and cannot be read."
        if numbers := sorted(set().union(*unlisted.values())):
            files = some([path.name for path, held in unlisted.items() if held])
            message = f"{self.root}: meta/episodes does not list the episodes {some(numbers)} in {files}."
            # If info.json counts them, part of the list is lost. Otherwise a recording was interrupted.
            counted = int(self.info.get("total_episodes") or 0) > max(len(self.numbers), numbers[0])
            yield (
                self.disagree(message)
                if counted and not self.allow_missing
                else f"{message} They are not read."
            )

    def _check_videos(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        ends: dict[Path, float] = defaultdict(float)
        episodes: dict[Path, list[int]] = defaultdict(list)
        filmed = [key for key, kind in self.cameras.items() if kind == "video"]
        for key, number in product(filmed, self.numbers):
            path = self._video(key, number)[0]
            ends[path] = max(ends[path], float(self.episodes[number].get(f"videos/{key}/to_timestamp") or 0))
            episodes[path].append(number)
        for path in sorted({self._video(key, n)[0] for key in filmed if key in cameras for n in numbers}):
            seconds = math.inf
            with suppress(CanterError):  # a bad file is reported when it is read
                seconds = video_seconds(path) if len(episodes[path]) > 1 else seconds
            if seconds < ends[path]:
                yield self.disagree(
                    f"{path} is shorter than the {ends[path]:.3f} s that meta/episodes lists for it, so any "
                    f"of the episodes {some(episodes[path])} may be paired with another's frames."
                )
        depth = self.features.keys() - self.cameras.keys()  # reported already, if they have videos
        videos = (path for path in self.files if path.suffix == ".mp4" and path not in ends)
        if unlisted := [path.relative_to(self.root) for path in videos if depth.isdisjoint(path.parts)]:
            yield f"{self.root}: the metadata do not list {some(unlisted)}, which are not read."

    def _check_features(self, episode: RawEpisode) -> Iterator[str]:
        """Parquet knows its own shapes, so where info.json disagrees, the data is used."""
        for key in self.observed(self.numeric) + self.default_actions(self.numeric):
            if key not in episode.columns or key in episode.unreadable:
                continue
            width, names = episode.columns[key]()[0].size, self.column_names[key]
            shape = np.ravel(self.features[key].get("shape") or width)
            if shape.dtype.kind in "iuf" and shape.prod() != width:
                yield f"{self.root}: {key} has {width} numbers, but info.json declares {shape.tolist()}."
            if len(names) not in (0, 1, len(shape), width):  # a single name, or one per axis, is usual
                yield (
                    f"{self.root}: {key} has {width} numbers but {len(names)} names, so it is matched by "
                    "position. To name them, set dataset.names."
                )
        if undeclared := [key for key in episode.other if key not in self.features]:
            yield f"{self.root}: info.json does not declare {some(undeclared)}, which are not read."

    def timed_out(self, episode: RawEpisode) -> bool:
        """`next.done` alone is set at a time limit too."""
        told_apart = any(key in episode.columns for key in (*TERMINATIONS, "next.truncated"))
        return not told_apart and episode.steps == self._longest

    @cached_property
    def _longest(self) -> int | None:
        return shared_maximum(int(row.get("length") or 0) for row in self.episodes.values())

    def frame_files(self, used: Collection[Path]) -> list[Path]:
        return [path for path in self.files if path in used or path.is_relative_to(self.root / "meta")]

    def column_types(self, number: int) -> dict[str, Any]:
        """The Arrow type of each column of an episode."""
        schema = self._footer(self._locate(number)[0]).schema.to_arrow_schema()
        return {field.name: field.type for field in schema}

    def column(self, number: int, key: str) -> Any:
        """An episode's cells as they are stored."""
        return self._cells(*self._locate(number), key)

    def read(self, number: int) -> RawEpisode:
        path, rows = self._locate(number)
        listed = self.episodes[number]
        if len(rows) != int(listed.get("length", len(rows))) or not rows:
            raise CanterError(f"{path} has {len(rows)} rows of it, but meta lists {listed.get('length')}.")
        episode = RawEpisode(path, len(rows))
        types = self.column_types(number)
        for key in (key for key in types if key not in self.cameras):
            if is_numeric(types[key]):
                episode.columns[key] = partial(self._numbers, path, rows, key)
            else:
                episode.other.append(key)
        timestamps = episode.columns.get("timestamp")
        for key, kind in self.cameras.items():
            if key in types and kind == "image":
                episode.cameras[key] = partial(self._pictures, path, rows, key)
            elif kind == "video":
                episode.videos[key] = self._video(key, number)[0]
                episode.cameras[key] = partial(self._frames, key, number, timestamps, len(rows))
            else:
                episode.withhold(key, "is absent, though info.json declares it", camera=True)
        self._annotate(episode, listed)
        if self.observations is not None:
            self._add_final(episode, number)
        for key in self.observed(self.numeric) + self.default_actions(self.numeric):
            if key not in episode.columns:
                stored = "is not stored as numbers" if key in types else "is absent"
                episode.withhold(key, f"{stored}, though info.json declares it")
        return episode

    def _annotate(self, episode: RawEpisode, listed: dict[str, Any]) -> None:
        if (order := episode.flat("frame_index")) is not None and (np.diff(order) != 1).any():
            if (np.diff(order) < 1).any():
                raise CanterError(f"{episode.file}: frame_index does not rise, so the rows are out of order.")
            episode.problems.append("skip values of frame_index, so some steps may be missing")
        episode.reward = episode.flat(*REWARDS)
        episode.intervened = episode.flat(INTERVENED)
        if (done := episode.flat(*TERMINATIONS, *ENDS)) is not None:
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
        return pictures(self._cells(path, rows, key), f"{path}: '{key}'", self.features[key]["shape"])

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

    def spare(self, columns: Iterable[str]) -> list[str]:
        """Only those with a final observation. A conversion copies the other columns unchanged."""
        own = self.observations is not None
        return [key for key in columns if own and re.fullmatch(r"observation\.\w+", key)]

    def observed(self, columns: Iterable[str]) -> list[str]:
        return sorted(key for key in columns if not _NOT_OBSERVED.match(key.lower()))
