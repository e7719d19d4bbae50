"""Turn a file's columns and cameras into an agent's observations and actions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from canter.buffers.columns import Column, expand, find_key, finite
from canter.buffers.dataset_config import PartConfig
from canter.buffers.episode import STEP_KEYS
from canter.buffers.formats.base import RawEpisode, Source, short_name
from canter.buffers.formats.files import reading
from canter.buffers.formats.images import resize
from canter.utils.errors import CanterError, unknown
from canter.utils.spec import GOAL, Feature, Spec

_RESERVED = (*STEP_KEYS, "pixels", "instruction", "goal", "image", "images")


@dataclass(frozen=True)
class FrameReader:
    """Reads one camera of a file, resized and in RGB."""

    key: str
    size: tuple[int, ...] | None
    bgr: bool

    @property
    def identity(self) -> str:
        """Stands for these settings in fingerprints. Stored runs depend on its exact text."""
        return f"Camera(key={self.key!r}, size={self.size!r}, bgr={self.bgr!r})"

    def frames(self, episode: RawEpisode, shape: tuple[int, ...] | None = None) -> Iterator[np.ndarray]:
        """Exactly one frame per stored observation, or an error."""
        where = f"{episode.videos.get(self.key, episode.file)}: camera '{self.key}'"
        count, rows = 0, episode.steps + episode.final
        with reading(episode.file):
            for count, frame in enumerate(episode.cameras[self.key](), 1):
                frame = resize(frame, self.size) if self.size else frame
                if shape not in (None, frame.shape):
                    raise CanterError(
                        f"{where} is {frame.shape}, but {shape} elsewhere. Set dataset.image_size."
                    )
                if count <= rows:
                    yield frame[..., ::-1] if self.bgr else frame
        if count != rows:
            raise CanterError(f"{where} has {count} frames for {rows} observations.")


class Shaping:
    """The config's choices, resolved against one episode's keys. `spare` also reads the unused columns."""

    def __init__(
        self, cfg: PartConfig, source: Source, example: RawEpisode, keys: list[str] | None, spare: bool
    ) -> None:
        self.cfg, self.source = cfg, source
        self._choices = keys, spare
        self._offered = {*example.columns, *example.cameras}
        columns = example.columns

        def parse(texts: list[str], setting: str) -> list[Column]:
            kind = f"column of {source.root} in dataset.{setting}"
            matched = [found for text in texts for found in expand(text, columns)]
            return [Column.parse(text, columns, kind) for text in matched or texts]

        own = {name: [key] for name, key in (source.observations or {}).items() if key in columns}
        if cfg.state is not None or source.observations is None:
            own["state"] = source.default_state(columns) if cfg.state is None else cfg.state
        for name in cfg.vectors:
            if not re.fullmatch(r"[\w.-]+", name) or name.split(".")[0] in _RESERVED:
                raise CanterError(f"'{name}' cannot name an observation. Rename it in dataset.vectors.")
        self.vectors = {
            name: parse(texts, "state" if name == "state" else "vectors")
            for name, texts in {**own, **cfg.vectors}.items()
            if texts
        }
        actions = source.default_actions(columns) if cfg.actions is None else cfg.actions
        self.actions = parse(actions, "actions")
        if not self.actions:
            raise CanterError(f"{source.root} has no action. Set dataset.actions from: {', '.join(columns)}.")
        self.cameras = _cameras(cfg, source, example)

        used = {column.key for joined in [self.actions, *self.vectors.values()] for column in joined}
        # A conversion carries unused observations along, so that a later run can still ask for them.
        readable = [key for key in columns if key not in used and key not in example.unreadable]
        names = {short_name(key): key for key in source.spare(readable) if spare}
        self.spare = [name for name in names if name not in (*self.vectors, *_RESERVED, "state")]
        self.vectors |= {name: [Column(names[name])] for name in self.spare}
        used |= {names[name] for name in self.spare}
        self.unread = [key for key in columns if key not in used]
        self.unused = source.observed(self.unread)
        if cfg.cameras is None:
            self.unused += sorted(example.cameras.keys() - {camera.key for camera in self.cameras.values()})
        for name in cfg.names.keys() - {"action", *self.vectors}:
            raise unknown("vector in dataset.names", name, ["action", *self.vectors])
        offered = dict.fromkeys([*self.vectors, *self.cameras, "instruction"], Feature(()))
        kept = Spec(offered, [], []).select(without_goal(keys)).observations
        self.vectors = {name: value for name, value in self.vectors.items() if name in kept}
        self.cameras = {name: value for name, value in self.cameras.items() if name in kept}

    @property
    def joined(self) -> dict[str, list[Column]]:
        """The columns of each vector and of the action."""
        return {**self.vectors, "action": self.actions}

    @property
    def used(self) -> set[str]:
        """The file's keys that are read."""
        columns = {column.key for joined in self.joined.values() for column in joined}
        return columns | {camera.key for camera in self.cameras.values()}

    def overlooked(self, episode: RawEpisode) -> list[str]:
        """The keys that would also be read if the choices had been resolved against this episode."""
        if self._offered.issuperset([*episode.columns, *episode.cameras]):
            return []
        try:
            return sorted(Shaping(self.cfg, self.source, episode, *self._choices).used - self._offered)
        except CanterError:  # it lacks something, which reading it will report
            return []

    def rows(self, episode: RawEpisode) -> tuple[int, dict[str, np.ndarray]]:
        """The number of steps kept, and all but cameras and text. Observations may have one more row."""
        steps = episode.steps - self.cfg.drop_last
        if steps < 1:
            cut = f", and dataset.drop_last is {self.cfg.drop_last}" if self.cfg.drop_last else ""
            raise CanterError(f"{episode.file}: the episode has {episode.steps} steps{cut}.")
        read = {name: [column.read(episode) for column in joined] for name, joined in self.vectors.items()}
        stored = min([episode.steps + episode.final, *(len(v) for values in read.values() for v in values)])
        count = min(stored, steps + 1)
        rows = {name: np.hstack([value[:count] for value in values]) for name, values in read.items()}
        action = np.hstack([column.read(episode)[:steps] for column in self.actions])
        rows["action"] = finite(self._rescale(action), f"{episode.file}: the rescaled action")
        for key in STEP_KEYS[1:]:
            where, given = f"{episode.file}: {key}", getattr(episode, key)
            values = np.zeros(episode.steps) if given is None else np.ravel(given)
            if len(values) != episode.steps:
                raise CanterError(f"{where} has {len(values)} values for {episode.steps} steps.")
            values = finite(values[:steps], where)
            rows[key] = values if key == "reward" else values != 0
        if self.cfg.episode_end == "auto" and steps == episode.steps and self._timed_out(episode, rows):
            rows["terminated"][-1] = False
            episode.problems.append("run out of time rather than terminate; see dataset.episode_end")
        elif self.cfg.episode_end in ("terminated", "truncated"):
            rows["terminated"] = (np.arange(steps) == steps - 1) & (self.cfg.episode_end == "terminated")
        return count, rows

    def _timed_out(self, episode: RawEpisode, rows: dict[str, np.ndarray]) -> bool:
        """Whether the last step is flagged only because the episode stops there."""
        flags, reward = rows["terminated"], rows["reward"]
        if len(flags) < 2 or not flags[-1] or flags[-2]:
            return False
        # A sparse reward that is paid at the last step alone is the task's outcome, whenever it comes.
        outcome = np.ptp(reward[:-1]) == 0 and reward[-1] != reward[0]
        return not outcome and self.source.timed_out(episode)

    def _rescale(self, action: np.ndarray) -> np.ndarray:
        for name, apply in ("scale", np.multiply), ("offset", np.add), ("mask", np.multiply):
            values = getattr(self.cfg, f"action_{name}")
            if len(values) not in (0, action.shape[1]) and (len(values) > 1 or name == "mask"):
                raise CanterError(
                    f"dataset.action_{name} has {len(values)} numbers, but the action has {action.shape[1]}."
                )
            action = apply(action, values) if values else action
        return action


def without_goal(keys: list[str] | None) -> list[str] | None:
    return None if keys is None else [key.removeprefix(GOAL) for key in keys]


def _cameras(cfg: PartConfig, source: Source, example: RawEpisode) -> dict[str, FrameReader]:
    if cfg.image_size is not None and len(cfg.image_size) != 2:
        raise CanterError(f"dataset.image_size={cfg.image_size} is impossible: write [height,width].")
    kind = f"camera of {source.root} in dataset."
    swapped = {find_key(name, example.cameras, kind + "bgr_cameras") for name in cfg.bgr_cameras}
    known = {key: name for name, key in (source.observations or {}).items()}
    usual_ones = [key for key in sorted(example.cameras) if key in known or "depth" not in key.lower()]
    chosen = usual_ones if cfg.cameras is None else cfg.cameras
    cameras, size = {}, tuple(cfg.image_size) if cfg.image_size else None
    for text in chosen:
        written, _, renamed = text.partition(":")
        key = find_key(written, example.cameras, kind + "cameras")
        usual = known.get(key, "pixels" if len(chosen) == 1 else f"pixels.{short_name(key)}")
        name = f"pixels.{renamed}".replace("pixels.pixels", "pixels") if renamed else usual
        if name in cameras or not re.fullmatch(r"[\w.-]+", name):
            raise CanterError(f"'{name}' cannot name '{key}'. Set dataset.cameras with {key}:other_name.")
        cameras[name] = FrameReader(key, size, key in swapped)
    return cameras
