"""A dataset is a buffer that is already full."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from canter.buffers.cache import Cache, digest
from canter.buffers.dataset_config import DatasetConfig
from canter.buffers.episode import STEP_KEYS, Episode
from canter.buffers.frames import CachedFrames, Frames, row_bytes
from canter.buffers.mix import Mix
from canter.buffers.part import Part
from canter.buffers.shaping import without_goal
from canter.buffers.stats import Moments
from canter.buffers.stored import StoredBuffer, StreamBuffer
from canter.buffers.windows import Buffer
from canter.utils.errors import CanterError, unknown
from canter.utils.options import check_options
from canter.utils.spec import Spec

FEW_EPISODES = 16  # a stream's batches come from too few scenes below this
log = logging.getLogger(__name__)


def open_dataset(
    cfg: DatasetConfig, window_needs_next: bool = False, keys: list[str] | None = None
) -> "Dataset":
    """Check, shape and cache the data for training. `keys` keeps only those observations."""
    dataset = Dataset(cfg, window_needs_next, keys)
    for part in dataset.parts:
        if not dataset.spec.observations.keys() - {"instruction"}:
            columns = ", ".join(part.raw(part.spans[0].number).columns)
            raise CanterError(f"{part.source.root} gives no observation. Set dataset.state from: {columns}.")
        if window_needs_next and not part.rewarded:
            raise CanterError(
                f"{part.source.root} has no rewards, which this agent needs. Check dataset.path."
            )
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
        if not cfg.given:
            raise CanterError("There is no dataset. Set dataset.path.")
        self.cfg = cfg
        cache = Cache(cfg.cache_dir, cfg.cache_gb)
        check_options(cfg, "dataset.")
        self.parts = []
        for prefix, part_cfg in cfg.parts.items():
            with _settings_under(prefix):
                check_options(part_cfg, "dataset.")
                self.parts.append(Part(part_cfg, cache, keys, spare))
        self._check_alike()
        self.problems = [problem for part in self.parts for problem in _problems(part)]

        self.frames: list[Frames] = []
        room = cache.limit if cached else 0
        for prefix, part in zip(cfg.parts, self.parts, strict=True):
            needed = row_bytes(part) * sum(span.frames for span in part.spans)
            with _settings_under(prefix):
                self.frames.append(CachedFrames(part, cache) if needed <= room else Frames(part))
            if needed <= room:
                room -= needed
            elif cached:
                log.info(
                    "Streaming %s: its cameras take %.1f GB, more than fits", part.source.root, needed / 1e9
                )
        self.spec = self._spec().select(without_goal(keys))
        order = {text: index for index, text in enumerate(self.spec.instructions)}
        self._text_ids = [np.array([order.get(text, 0) for text in part.texts]) for part in self.parts]

        train = self._buffer(False, needs_next, cached)
        self.train: Buffer = Mix([], []) if train is None else train
        self.valid = self._buffer(True, needs_next, False)
        self.env_args: dict[str, Any] | None = self.parts[0].source.env_args
        self.fingerprint = digest([(p.fingerprint, p.cfg.weight, p.cfg.subsample_length) for p in self.parts])

    def episodes(self, split: str = "train") -> Iterator[Episode]:
        """The episodes of `train` or `valid`, in the order of the parts and their files."""
        if split not in ("train", "valid"):
            raise unknown("split", split, ["train", "valid"])
        for part, frames, text_ids in zip(self.parts, self.frames, self._text_ids, strict=True):
            for span in part.spans:
                if span.valid == (split == "valid"):
                    rows = {key: column[span.first :] for key, column in part.columns.items()}
                    said = rows["instruction"][: span.rows]
                    rows |= frames.episode(span) | {"instruction": text_ids[said]}
                    observations = {key: np.array(rows[key][: span.rows]) for key in self.spec.observations}
                    action, reward, terminated, intervened = (
                        rows[key][: span.steps].copy() for key in STEP_KEYS
                    )
                    task = part.texts[said[0]]
                    yield Episode(
                        observations, action, reward, terminated, intervened, span.success, task, span.number
                    )

    def _check_alike(self) -> None:
        (_, first), *others = zip(self.cfg.parts, self.parts, strict=True)
        for prefix, part in others:
            for key in sorted(first.features.keys() | part.features.keys()):
                ours, theirs = (
                    p.features[key].shape if key in p.features else "absent" for p in (part, first)
                )
                if ours != theirs:
                    raise CanterError(
                        f"'{key}' is {ours} in {part.source.root}, but {theirs} in {first.source.root}. Make "
                        f"them alike with the state, cameras, image_size and actions of {prefix}."
                    )

    def _spec(self) -> Spec:
        first = self.parts[0]
        names = [*first.shaping.vectors, *first.shaping.cameras]
        # A task's name in one of our own recordings is an instruction only if the policy was given it.
        spoken = [
            p for p in self.parts if any(p.texts) and "instruction" in (p.source.names or ["instruction"])
        ]
        instructions = (
            list(dict.fromkeys(text for part in self.parts for text in part.texts)) if spoken else []
        )
        moments = []
        for part, frames in zip(self.parts, self.frames, strict=True):
            summaries = part.stats | (frames.stats() if frames.names else {})
            moments.append(
                {key: Moments.from_summary(value, part.cfg.weight) for key, value in summaries.items()}
            )
            if blank := [name for name in frames.names if summaries[name]["min"] == summaries[name]["max"]]:
                self.problems.append(
                    f"{part.source.root}: one flat colour in {', '.join(blank)}. See dataset.cameras."
                )
        stats = {key: reduce(Moments.__add__, (m[key] for m in moments)).summary() for key in moments[0]}
        rates = [part.fps for part in self.parts if part.fps]
        if len(set(rates)) > 1:
            self.problems.append(
                f"The mixed datasets run at {rates} steps per second; the first rate is used."
            )
        low, high = np.array(stats["action"]["min"]), np.array(stats["action"]["max"])
        margin = (low == high) * 1e-4 * np.maximum(abs(low), 1)  # agents divide by the range
        observations = {name: first.features[name] for name in names + ["instruction"] * bool(spoken)}
        fps = rates[0] if rates else None
        return Spec(observations, (low - margin).tolist(), (high + margin).tolist(), stats, instructions, fps)

    def _buffer(self, valid: bool, needs_next: bool, warn: bool) -> Buffer | None:
        buffers, weights = [], []
        streams = sum(not isinstance(frames, CachedFrames) for frames in self.frames)
        for part, frames, text_ids in zip(self.parts, self.frames, self._text_ids, strict=True):
            spans = [span for span in part.spans if span.valid == valid]
            if isinstance(frames, CachedFrames):
                buffer = StoredBuffer(frames, spans, text_ids, needs_next)
            else:
                rows = int(self.cfg.stream_gb * 1e9 / streams / row_bytes(part))
                share = part.cfg.weight / sum(other.cfg.weight for other in self.parts)
                pace = max(round(self.cfg.stream_steps * share), 1)
                buffer = StreamBuffer(frames, spans, text_ids, needs_next, rows, pace)
                if warn and rows < sum(span.frames for span in spans[:FEW_EPISODES]):
                    self.problems.append(
                        f"{part.source.root} streams through fewer than {FEW_EPISODES} episodes at a time. "
                        "Set dataset.image_size, or raise dataset.stream_gb or dataset.cache_gb."
                    )
            if len(buffer):
                buffers.append(buffer)
                weights.append(part.cfg.weight)
        return Mix(buffers, weights) if len(buffers) > 1 else next(iter(buffers), None)


def _problems(part: Part) -> list[str]:
    if part.cfg.state is not None or not part.shaping.unused:
        return part.problems
    unused = ", ".join(part.shaping.unused)
    return [
        *part.problems,
        f"{part.source.root}: not observed, unless dataset.state or .cameras names them: {unused}.",
    ]


@contextmanager
def _settings_under(prefix: str) -> Iterator[None]:
    """Readers advise on `dataset.x`; for a part of a mix, that setting is `dataset.mix.NAME.x`."""
    try:
        yield
    except CanterError as error:
        if prefix == "dataset":
            raise
        raise CanterError(
            re.sub(r"(?<= )dataset\.(?!cache_|stream_)", f"{prefix}.", f" {error}")[1:]
        ) from error
