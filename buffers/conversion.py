"""Write a dataset as LeRobot v3.0, keeping what training does not read."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canter.buffers.cache import progress
from canter.buffers.dataset import Dataset
from canter.buffers.formats.arrow import is_numeric, to_numpy
from canter.buffers.formats.lerobot import ENDS, INTERVENED, REWARDS, TERMINATIONS, LeRobot
from canter.buffers.formats.lerobot_writer import UNKNOWN_FPS, Inherited, LeRobotWriter, column_name
from canter.buffers.part import Part
from canter.utils.errors import CanterError

# Columns that the writer derives again, under the names that the formats give them.
_REWRITTEN = {
    *("index", "episode_index", "frame_index", "task_index", "timestamp", "next.truncated", INTERVENED),
    *("rewards", "dones", "truncations", "is_first", "is_last", *REWARDS, *TERMINATIONS, *ENDS),
}
_REWRITTEN_METADATA = re.compile(r"(info|canter|stats|tasks|episodes|episodes_stats|final)(\.\w+)?")
_SUBTASKS = ("meta/subtasks.parquet", "meta/subtasks.jsonl")


class Conversion:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.rewards = all(part.rewarded for part in dataset.parts)  # zeros would pass for real rewards
        sources = [part.source for part in dataset.parts if isinstance(part.source, LeRobot)]
        self.inherited = self._inherit(sources) if len(sources) == len(dataset.parts) else Inherited()

    def write(self, folder: Path, task: str, video: bool) -> LeRobotWriter:
        dataset, spare = self.dataset, self.dataset.parts[0].shaping.spare
        writer = LeRobotWriter(
            folder, dataset.spec, task, video, self.rewards, dataset.env_args, spare, self.inherited
        )
        for split in "train", "valid":
            sources = [part.source for part in dataset.parts for _ in part.split(split)]
            episodes = progress(dataset.episodes(split), f"Writing {split}", len(sources))
            for episode, source in zip(episodes, sources, strict=True):
                copied = {}
                if isinstance(source, LeRobot):
                    steps = len(episode.action)
                    copied = {k: source.column(episode.number, k)[:steps] for k in self.inherited.features}
                writer.add(episode, split, copied)
        writer.commit()
        return writer

    def notes(self) -> Iterator[str]:
        """What is not written, and what is made up."""
        kept = _REWRITTEN | self.inherited.features.keys()
        for part in self.dataset.parts:
            if numbers := [key for key in part.shaping.unread if key not in kept]:
                yield f"Not written, unless {part.prefix}.vectors names them: {', '.join(numbers)}"
            others = [key for key in part.raw(part.spans[0].number).other if key not in kept]
            if others := others + self._lost_metadata(part):
                yield f"Not written from {part.source.root}: {', '.join(others)}"
        if not self.rewards and any(part.rewarded or part.unrewarded for part in self.dataset.parts):
            yield "No rewards are written, because some episodes have none."
        if self.dataset.spec.fps is None:
            yield f"The source has no frame rate, so LeRobot is told {UNKNOWN_FPS}. Set it with dataset.fps=N."

    def _lost_metadata(self, part: Part) -> list[str]:
        paths = sorted((part.source.root / "meta").glob("[!.]*")) if isinstance(part.source, LeRobot) else []
        names = [f"meta/{path.name}" for path in paths if not _REWRITTEN_METADATA.fullmatch(path.name)]
        return [name for name in names if name not in self.inherited.files]

    def _inherit(self, sources: list[LeRobot]) -> Inherited:
        """What all parts have alike. A column that indexes a table is kept only with that table."""
        parts = self.dataset.parts
        tasks = _common([_task_list(source) for source in sources])
        files = _common([_subtask_files(source) for source in sources])
        taken = _REWRITTEN | {"action", *map(column_name, self.dataset.spec.observations)}
        each = [_unread_columns(part, source) for part, source in zip(parts, sources, strict=True)]
        features = {
            key: feature
            for key, (feature, kind) in each[0].items()
            if key not in taken
            and all(other.get(key) == (feature, kind) for other in each)
            and not (tasks is None and key.startswith("annotation."))
            and not (files is None and key == "subtask_index")
        }
        robot_type = _common([source.info.get("robot_type") for source in sources])
        return Inherited(robot_type, features, parts[0].placeholders, tasks or [], files or {})


def _common(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else None


def _task_list(source: LeRobot) -> list[str] | None:
    """The tasks in order, if their indices have no gaps and their texts differ."""
    texts = [source.tasks[index] for index in range(len(source.tasks)) if index in source.tasks]
    return texts if len(set(texts)) == len(source.tasks) else None


def _subtask_files(source: LeRobot) -> dict[str, bytes]:
    return {name: (source.root / name).read_bytes() for name in _SUBTASKS if (source.root / name).exists()}


def _unread_columns(part: Part, source: LeRobot) -> dict[str, tuple[dict[str, Any], Any]]:
    """The feature and Arrow type of each column that is not read, and that every episode has alike."""
    types = source.column_types(part.spans[0].number)
    for span in part.spans[1:]:
        found = source.column_types(span.number)
        types = {key: kind for key, kind in types.items() if found.get(key) == kind}
    read = part.shaping.used | source.cameras.keys()
    features = {
        key: source.features.get(key) or _feature(source.column(part.spans[0].number, key))
        for key in types
        if key not in read
    }
    return {key: (feature, types[key]) for key, feature in features.items() if feature}


def _feature(cells: Any) -> dict[str, Any] | None:
    """Describe a column of text or numbers that info.json does not declare."""
    if str(cells.type) in ("string", "large_string"):
        return {"dtype": "string", "shape": [1], "names": None}
    try:
        rows = to_numpy(cells, "") if is_numeric(cells.type) else None
    except CanterError:
        return None
    return None if rows is None else {"dtype": rows.dtype.name, "shape": rows.shape[1:] or [1], "names": None}
