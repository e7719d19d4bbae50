"""Write LeRobot v3.0. After each `commit` the folder is a complete dataset."""

import io
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.episode import Episode
from canter.buffers.formats.arrow import is_numeric, to_numpy
from canter.buffers.formats.lerobot import INTERVENED, OWN_VERSION
from canter.buffers.stats import Moments, accumulate
from canter.utils.errors import CanterError, require
from canter.utils.files import write_atomic, write_json
from canter.utils.spec import GOAL, Spec

FILE_MB = 100
FILES_PER_CHUNK = 1000
UNKNOWN_FPS = 10  # LeRobot needs a rate even where the source has none
PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"


def column_name(key: str) -> str:
    if key == "pixels":
        return "observation.image"
    return "observation." + (key.replace("pixels", "images", 1) if key.startswith("pixels.") else key)


@dataclass(frozen=True)
class Inherited:
    """What a converted dataset takes over unchanged from a LeRobot source."""

    robot_type: str | None = None
    features: dict[str, Any] = field(default_factory=dict)  # of the columns that `add` is given as `copied`
    placeholders: dict[str, list[str]] = field(default_factory=dict)  # for vectors without names in the spec
    tasks: list[str] = field(default_factory=list)  # in their order, since copied columns may index them
    files: dict[str, bytes] = field(default_factory=dict)  # by their paths in the dataset


class LeRobotWriter:
    """Cameras are lossless PNG, or H.264 with `video`. Keys in `spare` are stored, but not observed."""

    def __init__(
        self,
        out: Path,
        spec: Spec,
        task: str,
        video: bool = False,
        rewards: bool = True,
        env_args: dict[str, Any] | None = None,
        spare: Collection[str] = (),
        inherited: Inherited | None = None,
    ) -> None:
        self.arrow, self.parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
        check_empty(out)
        self.out, self.spec, self.task, self.rewards = out, spec, task, rewards
        self.fps = max(round(spec.fps or UNKNOWN_FPS), 1)
        self.inherited = inherited or Inherited()
        self.columns = {key: column_name(key) for key in spec.observations if not key.startswith(GOAL)}
        observed = {key: name for key, name in self.columns.items() if key not in spare}
        vectors = self.columns | {"action": "action"}
        names = self.inherited.placeholders | {key: listed for key, listed in spec.names.items() if listed}
        self.names = {column: list(names[key]) for key, column in vectors.items() if names.get(key)}
        self.own = {"version": OWN_VERSION, "observations": observed, "instructions": spec.instructions}
        self.own |= {"fps": spec.fps, "env_args": env_args}
        self.own["named"] = [column for key, column in vectors.items() if spec.names.get(key)]
        self.columns.pop("instruction", None)  # LeRobot keeps it as task_index
        self.cameras = [name for key, name in self.columns.items() if spec.observations[key].is_image]
        self.videos = self.cameras if video else []
        for key, name in self.columns.items():
            shape = spec.observations[key].shape
            if name in self.cameras and (shape[2] != 3 or (video and (shape[0] % 2 or shape[1] % 2))):
                raise CanterError(f"{key} is {shape}: cameras need 3 channels, and for video even sides.")
        texts = dict.fromkeys([*self.inherited.tasks, *spec.instructions])
        self.tasks = {text: index for index, text in enumerate(texts)}
        self.splits: dict[str, list[int]] = {}
        self.episodes = self.frames = self.files = 0
        self._features: dict[str, Any] = {}
        self._totals: dict[str, Moments] = {}
        self._listed: list[dict[str, Any]] = []  # the episodes since the last commit
        self._tables: dict[str, Any] = {}  # their open files, by folder
        self._encoders: dict[str, Any] = {}
        self._contents: dict[str, io.BytesIO] = defaultdict(io.BytesIO)  # and what those hold so far

    def add(self, episode: Episode, split: str = "train", copied: Mapping[str, Any] | None = None) -> None:
        """Append an episode, with any `copied` Arrow columns. All those of one split must come together."""
        steps, copied = len(episode.action), dict(copied or {})
        observed = {name: episode.observations[key] for key, name in self.columns.items()}
        observed = {
            name: rows if name in self.cameras else rows.reshape(len(rows), -1).astype(np.float32)
            for name, rows in observed.items()
        }
        if "instruction" in episode.observations:
            said = [self.spec.instructions[index] for index in episode.observations["instruction"][:steps]]
        else:
            said = [episode.task or self.task] * steps
        position = np.arange(steps)
        cut = (position == steps - 1) & ~episode.terminated
        columns = {name: rows[:steps] for name, rows in observed.items()} | {
            "action": episode.action.astype(np.float32),
            **({"next.reward": episode.reward.astype(np.float32)} if self.rewards else {}),
            "next.done": episode.terminated | cut,
            "next.truncated": cut,
            INTERVENED: episode.intervened,
            "timestamp": (position / self.fps).astype(np.float32),
            "frame_index": position,
            "episode_index": np.full(steps, self.episodes),
            "index": self.frames + position,
            "task_index": np.array([self.tasks.setdefault(text, len(self.tasks)) for text in said]),
        }
        self._features = {name: self._feature(name, rows) for name, rows in columns.items()}
        stored = {name: self._cells(rows) for name, rows in columns.items() if name not in self.videos}
        self._append("data", stored | copied)
        for name, cells in copied.items():
            with suppress(CanterError):  # text, ragged rows, empty cells and NaN have no statistics
                rows = to_numpy(cells, name) if is_numeric(cells.type) else np.empty(0)
                size = steps * np.prod(self.inherited.features[name].get("shape") or 1)
                if rows.size == size and np.isfinite(rows).all():
                    columns[name] = rows.astype(np.float64)
        known = all(len(rows) > steps for rows in observed.values())
        final = {"episode_index": [self.episodes], "length": [steps], "known": [known]}
        final |= {"success": self.arrow.array([episode.success], self.arrow.bool_())}
        self._append("meta/final", final | {name: self._cells(rows[-1:]) for name, rows in observed.items()})
        self._list(columns, list(dict.fromkeys(said)))
        self.splits.setdefault(split, []).append(self.episodes)
        self.episodes += 1
        self.frames += steps
        if max(content.tell() for content in self._contents.values()) > FILE_MB * 2**20:
            self.commit()

    def _feature(self, name: str, rows: np.ndarray) -> dict[str, Any]:
        if name not in self.cameras:
            return {"dtype": rows.dtype.name, "shape": rows.shape[1:] or [1], "names": self.names.get(name)}
        feature = {"dtype": "image", "shape": rows.shape[1:], "names": ["height", "width", "channels"]}
        details = dict(zip(("height", "width", "channels"), rows.shape[1:], strict=True))
        details |= {"fps": self.fps, "codec": "h264", "pix_fmt": "yuv420p", "is_depth_map": False}
        video = {"dtype": "video", "info": {f"video.{key}": value for key, value in details.items()}}
        return feature | video if name in self.videos else feature

    def _cells(self, rows: np.ndarray) -> Any:
        arrow = self.arrow
        if rows.ndim == 4:
            kind = arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
            return arrow.array([{"bytes": _png(frame)} for frame in rows], kind)
        flat = arrow.array(rows.reshape(-1))
        return flat if rows[0].size == 1 else arrow.FixedSizeListArray.from_arrays(flat, rows[0].size)

    def _append(self, folder: str, columns: dict[str, Any]) -> None:
        """One row group per episode, so that a reader never decodes more than it wants."""
        table = self.arrow.table(columns)
        if folder not in self._tables:
            self._tables[folder] = self.parquet.ParquetWriter(self._contents[folder], table.schema)
        self._tables[folder].write_table(table, row_group_size=len(table))

    def _list(self, columns: dict[str, np.ndarray], tasks: list[str]) -> None:
        steps = len(columns["action"])
        row: dict[str, Any] = {"episode_index": self.episodes, "tasks": tasks, "length": steps}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + steps}
        chunk, file = divmod(self.files, FILES_PER_CHUNK)
        for folder in "data", "meta/episodes", *(f"videos/{name}" for name in self.videos):
            row |= {f"{folder}/chunk_index": chunk, f"{folder}/file_index": file}
        start = sum(listed["length"] for listed in self._listed)
        for name in self.videos:
            self._encode(f"videos/{name}", columns[name], start)
            row[f"videos/{name}/from_timestamp"] = start / self.fps
            row[f"videos/{name}/to_timestamp"] = (start + steps) / self.fps
        for name, rows in columns.items():
            accumulate(self._totals, name, moments := Moments.of(rows))
            row |= {f"stats/{name}/{key}": value for key, value in self._stats(name, moments).items()}
        self._listed.append(row)

    def _stats(self, name: str, moments: Moments) -> dict[str, Any]:
        shape = (3, 1, 1) if name in self.cameras else (-1,)
        stats = {key: np.reshape(values, shape).tolist() for key, values in moments.summary().items()}
        return stats | {"count": [moments.weight]}

    def _encode(self, folder: str, frames: np.ndarray, start: int) -> None:
        import av

        if folder not in self._encoders:
            container = self._encoders[folder] = av.open(self._contents[folder], "w", format="mp4")
            # Frequent keyframes keep LeRobot's random access fast.
            stream = container.add_stream("libx264", self.fps, {"crf": "18", "g": "2", "preset": "veryfast"})
            stream.height, stream.width = frames.shape[1:3]
        container = self._encoders[folder]
        for position, pixels in enumerate(frames, start):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = position, Fraction(1, self.fps)
            container.mux(container.streams[0].encode(frame))

    def commit(self) -> None:
        """Finish the open files, then list their episodes."""
        if not self._listed:
            return
        import pandas

        for container in self._encoders.values():
            container.mux(container.streams[0].encode())
        for folder, file in (self._encoders | self._tables).items():
            file.close()
            self._publish(folder)
        # LeRobot finds a task's text in the pandas index, which only pandas' own metadata restores.
        tasks = pandas.DataFrame({"task_index": self.tasks.values(), "task": list(self.tasks)})
        write_atomic(self.out / "meta/tasks.parquet", tasks.set_index("task").to_parquet())
        write_json(self.out / "meta/stats.json", {k: self._stats(k, m) for k, m in self._totals.items()})
        write_json(self.out / "meta/canter.json", self.own)
        for name, data in self.inherited.files.items():
            write_atomic(self.out / name, data)
        self.parquet.write_table(self.arrow.Table.from_pylist(self._listed), self._contents["meta/episodes"])
        self._publish("meta/episodes")
        write_json(self.out / "meta/info.json", self._info())
        self._listed, self._tables, self._encoders = [], {}, {}
        self.files += 1

    def _publish(self, folder: str) -> None:
        chunk, file = divmod(self.files, FILES_PER_CHUNK)
        path = self.out / folder / PLACE.format(chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        suffix = ".mp4" if folder in self._encoders else ".parquet"
        write_atomic(path.with_suffix(suffix), self._contents.pop(folder).getvalue())

    def _info(self) -> dict[str, Any]:
        return {
            "codebase_version": "v3.0",
            "robot_type": self.inherited.robot_type,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self.tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": FILE_MB,
            "video_files_size_in_mb": FILE_MB,
            "fps": self.fps,
            "splits": {name: f"{numbers[0]}:{numbers[-1] + 1}" for name, numbers in self.splits.items()},
            "data_path": f"data/{PLACE}.parquet",
            "video_path": f"videos/{{video_key}}/{PLACE}.mp4" if self.videos else None,
            "features": self._features | self.inherited.features,
        }


def check_empty(out: Path) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise CanterError(
            f"{out} already exists and is not an empty folder. Choose another place to write to."
        )


def _png(frame: np.ndarray) -> bytes:
    require("PIL.Image", "data").fromarray(frame).save(data := io.BytesIO(), "PNG", compress_level=1)
    return data.getvalue()
