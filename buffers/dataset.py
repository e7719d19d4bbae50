"""One or more datasets, opened as buffers for training and validation."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.buffers.cache import Cache, digest
from canter.buffers.dataset_config import DatasetConfig, advise
from canter.buffers.episode import STEP_KEYS, Episode
from canter.buffers.formats.files import some
from canter.buffers.frames import CachedFrames, Frames
from canter.buffers.mix import Mix
from canter.buffers.part import Part
from canter.buffers.shaping import without_goal
from canter.buffers.stats import Moments, accumulate
from canter.buffers.stored import StoredBuffer, StreamBuffer
from canter.buffers.windows import Buffer
from canter.utils.errors import CanterError
from canter.utils.names import order
from canter.utils.options import check_options
from canter.utils.spec import Spec

RATE_TOLERANCE = 1.05  # 29.97 is 30
FEW_EPISODES = 16  # a stream's batches come from too few scenes below this
log = logging.getLogger(__name__)


def open_dataset(
    cfg: DatasetConfig, window_needs_next: bool = False, keys: list[str] | None = None
) -> "Dataset":
    """Check, shape and cache the data for training. `keys` keeps only those observations."""
    dataset = Dataset(cfg, window_needs_next, keys)
    for part in dataset.parts:
        root, setting = part.source.root, part.prefix
        if not dataset.spec.observations.keys() - {"instruction"}:
            columns = ", ".join(part.raw(part.spans[0].number).columns)
            raise CanterError(f"{root} gives no observation. Set {setting}.state from: {columns}.")
        if window_needs_next and not part.rewarded and part.unrewarded:
            raise CanterError(
                f"{root} has no rewards for the episodes {some(part.unrewarded)}, and this agent needs them. "
                f"Add those to {setting}.exclude, or set {setting}.strict=false to count them as zero."
            )
        if window_needs_next and not part.rewarded:
            raise CanterError(f"{root} has no rewards, which this agent needs. Check {setting}.path.")
    if not len(dataset.train):
        raise CanterError(
            "No step of the dataset has a successor. Check dataset.path and dataset.episode_end."
        )
    for problem in dataset.problems:
        log.warning(problem)
    return dataset


class Dataset:
    """One or more parts with the same features. With `cached` false, no frame is written to the cache."""

    def __init__(
        self,
        cfg: DatasetConfig,
        needs_next: bool = False,
        keys: list[str] | None = None,
        cached: bool = True,
        spare: bool = False,
    ) -> None:
        check_options(cfg, "dataset.")
        self.cfg, self.needs_next = cfg, needs_next
        cache = Cache(cfg.cache_dir, cfg.cache_gb)
        self.parts: list[Part] = []
        for prefix, part_cfg in cfg.parts.items():
            try:
                self.parts.append(Part(part_cfg, prefix, cache, keys, spare))
            except CanterError as error:
                raise CanterError(advise(prefix, error)) from error
        self._names = {
            key: names for key in self.parts[0].shaping.joined if (names := _align(self.parts, key))
        }
        for part in self.parts:
            _check_alike(part, self.parts[0])

        self.frames: list[Frames] = []
        room = cache.limit if cached else 0
        for part in self.parts:
            fits = part.frame_bytes <= room
            self.frames.append(CachedFrames(part, cache) if fits else Frames(part))
            room -= part.frame_bytes if fits else 0
        rates = [part.fps for part in self.parts if part.fps]
        self.spec = self._spec(rates[0] if rates else None).select(without_goal(keys))
        ids = {text: index for index, text in enumerate(self.spec.instructions)}
        for part in self.parts:
            part.text_ids = np.array([ids.get(text, 0) for text in part.texts])

        self.train: Buffer = self._buffer("train", report=cached) or Mix([], [])
        self.valid = self._buffer("valid")
        self.env_args: dict[str, Any] | None = self.parts[0].source.env_args
        self._format_1 = digest([(p.sampled, p.cfg.weight, p.cfg.subsample_length) for p in self.parts])
        rest = [self._names, *(part.checksum for part in self.parts), *(part.orders for part in self.parts)]
        self.fingerprint = digest(self._format_1, rest) if any(rest) else self._format_1
        self.problems = [advise(part.prefix, problem) for part in self.parts for problem in part.problems]
        if rates and max(rates) > RATE_TOLERANCE * min(rates):
            problem = (
                f"The mixed datasets run at {rates} steps per second, so one chunk would mean several speeds."
            )
            if cfg.strict:
                raise CanterError(f"{problem} To mix them all the same, give each part the same `fps`.")
            self.problems.append(problem)

    def matches(self, saved: str) -> bool:
        """Whether this is the data that a run with that fingerprint trained on, in the same order."""
        reordered = any(part.orders for part in self.parts)  # format 1 pooled a mix by position
        return saved == self.fingerprint or (saved == self._format_1 and not reordered)

    def count(self, split: str) -> int:
        return sum(len(part.split(split)) for part in self.parts)

    def episodes(self, split: str = "train") -> Iterator[Episode]:
        """The episodes of `train` or `valid`, in the order of the parts and their files."""
        for part, frames in zip(self.parts, self.frames, strict=True):
            for span in part.split(split):
                rows = {key: part.read(key, span.first + np.arange(span.rows)) for key in part.columns}
                rows |= {name: np.array(whole[: span.rows]) for name, whole in frames.episode(span).items()}
                observations = {key: rows[key] for key in self.spec.observations}
                steps = {key: rows[key][: span.steps] for key in STEP_KEYS}
                task = part.texts[part.columns["instruction"][span.first]]
                yield Episode(observations, **steps, success=span.success, task=task, number=span.number)

    def _spec(self, fps: float | None) -> Spec:
        first = self.parts[0]
        # A task's name in one of our own recordings is an instruction only if the policy was given it.
        told = [part for part in self.parts if "instruction" in (part.source.observations or ["instruction"])]
        spoken = any(any(part.texts) for part in told)
        instructions = list(dict.fromkeys(text for part in self.parts for text in part.texts if spoken))
        names = [*first.shaping.vectors, *first.shaping.cameras, *["instruction"] * spoken]
        totals: dict[str, Moments] = {}
        for part, frames in zip(self.parts, self.frames, strict=True):
            cameras = frames.stats()
            for key, summary in (part.stats | cameras).items():
                accumulate(totals, key, Moments.from_summary(summary, part.cfg.weight))
            if blank := ", ".join(name for name, seen in cameras.items() if seen["min"] == seen["max"]):
                part.problems.append(f"{part.source.root}: one flat colour in {blank}. See dataset.cameras.")
        low, high = totals["action"].low, totals["action"].high
        margin = (low == high) * 1e-4 * np.maximum(abs(low), 1)  # agents divide by the range
        observations = {name: first.features[name] for name in names}
        stats = {key: moments.summary() for key, moments in totals.items()}
        bounds = (low - margin).tolist(), (high + margin).tolist()
        return Spec(observations, *bounds, stats, instructions, fps, self._names)

    def _buffer(self, split: str, report: bool = False) -> Buffer | None:
        every = (
            StoredBuffer(frames, split, self.needs_next)
            if isinstance(frames, CachedFrames)
            else self._stream(frames, split, report)
            for frames in self.frames
        )
        buffers = [buffer for buffer in every if len(buffer)]
        weights = [buffer.part.cfg.weight for buffer in buffers]
        return Mix(buffers, weights) if len(buffers) > 1 else next(iter(buffers), None)

    def _stream(self, frames: Frames, split: str, report: bool) -> StreamBuffer:
        """Streams share the memory equally, and the new steps by weight."""
        part, root = frames.part, frames.part.source.root
        streams = sum(not isinstance(other, CachedFrames) for other in self.frames)
        rows = int(self.cfg.stream_gb * 1e9 / streams / part.row_bytes)
        share = part.cfg.weight / sum(other.cfg.weight for other in self.parts)
        pace = max(round(self.cfg.stream_steps * share), 1)
        if report:
            log.info("Streaming %s: its cameras take %.1f GB, more than fits", root, part.frame_bytes / 1e9)
        if report and rows < sum(span.frames for span in part.split(split)[:FEW_EPISODES]):
            part.problems.append(
                f"{root} streams through fewer than {FEW_EPISODES} episodes at a time. "
                "Set dataset.image_size, or raise dataset.stream_gb or dataset.cache_gb."
            )
        return StreamBuffer(frames, split, self.needs_next, rows, pace)


def _align(parts: list[Part], key: str) -> list[str]:
    """Put every part's numbers in the order of the first part that names them, and return those names."""
    real = [sorted(part.names[key]) for part in parts if part.names.get(key)]
    named = []
    for part in parts:
        # Placeholders count where another part has the same ones in an order of its own.
        stored = part.placeholders.get(key, [])
        if names := part.names.get(key) or (stored if sorted(stored) in real else []):
            named.append((part, names))
    if not named:
        return []
    first, wanted = named[0]
    for part, names in named[1:]:
        sides = f"{key} in {first.source.root}", f"{key} in {part.source.root}"
        setting = f"+{part.prefix}.names.{key}"
        advice = f"Rename the second's numbers with {setting}=[...], or match by position with {setting}=[]."
        if places := order(wanted, names, sides, advice):
            part.reorder(key, places)
    return wanted


def _check_alike(part: Part, first: Part) -> None:
    for key in sorted(first.features.keys() | part.features.keys()):
        ours, theirs = (p.features[key].shape if key in p.features else "absent" for p in (part, first))
        if ours != theirs:
            raise CanterError(
                f"'{key}' is {ours} in {part.source.root}, but {theirs} in {first.source.root}. Make "
                f"them alike with the state, cameras, image_size and actions of {part.prefix}."
            )
