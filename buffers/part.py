"""One dataset, checked and shaped. All but its cameras are read once, into the cache."""

import hashlib
import os
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.cache import Cache, digest, load_rows, progress
from canter.buffers.dataset_config import PartConfig
from canter.buffers.formats import open_source
from canter.buffers.formats.base import RawEpisode
from canter.buffers.formats.files import Missing, check_file, reading
from canter.buffers.selection import choose, hold_out
from canter.buffers.shaping import Shaping
from canter.buffers.stats import Moments, accumulate
from canter.utils.errors import CanterError
from canter.utils.spec import Feature

MAX_FAULTS = 20  # bad episodes listed before the scan gives up


@dataclass(slots=True)
class Span:
    """Where an episode lies among a part's rows. Its fields are part of the fingerprint."""

    number: int
    first: int
    steps: int
    rows: int  # steps, plus one if the final observation is known
    frames: int  # per camera in the file, before any are cut
    success: bool | None
    valid: bool


class Part:
    def __init__(
        self, cfg: PartConfig, prefix: str, cache: Cache, keys: list[str] | None, spare: bool
    ) -> None:
        if cfg.path is None:
            raise CanterError("There is no dataset. Set dataset.path.")
        self.cfg, self.prefix = cfg, prefix
        self.source = source = open_source(cfg.path)
        source.allow_missing = cfg.allow_missing
        if source.root in cache.folder.parents:
            raise CanterError(f"The cache would be inside {source.root}. Set dataset.cache_dir elsewhere.")
        train, valid = choose(cfg, source)
        self.shaping = Shaping(cfg, source, self._example(train), keys, spare)
        self.fps = cfg.fps or source.fps

        stamps = ((str(path), path.stat()) for path in source.files)
        self.signature = digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stamps])
        ignored = ("path", "weight", "subsample_length", "fps")
        settings = [getattr(cfg, field.name) for field in fields(PartConfig) if field.name not in ignored]
        names = [*self.shaping.vectors, *self.shaping.cameras]
        self.entry = cache.hold(cache.place("rows", self.signature, settings, names))
        index = self.entry.json("index", lambda: self._scan(train, valid))
        cache.trim("rows")  # a job that decodes nothing must not evict the frames of one with a larger limit
        self.spans = [Span(**span) for span in index["spans"]]
        self.features = {key: Feature(tuple(shape), kind) for key, (shape, kind) in index["features"].items()}
        self.columns = self._load(index["features"])
        self.texts: list[str] = index["texts"]
        self.text_ids = np.arange(len(self.texts))  # a mix renumbers them
        self.stats = index["stats"]
        self.rewarded: bool = index["rewarded"]
        self.problems: list[str] = source.problems + index["problems"]
        if cfg.state is None and (unused := ", ".join(self.shaping.unused)):
            self.problems.append(
                f"{source.root}: not observed, unless dataset.state or .cameras names them: {unused}."
            )
        cameras = self.shaping.cameras
        self.row_bytes = sum(self.features[name].size for name in cameras)
        self.frame_bytes = self.row_bytes * sum(span.frames for span in self.spans)
        self.fingerprint = digest(index["content"], index["spans"], self.texts, cameras, self.fps)

    def split(self, name: str) -> list[Span]:
        """The episodes of `train` or `valid`."""
        return [span for span in self.spans if span.valid == (name == "valid")]

    def read(self, key: str, rows: np.ndarray) -> np.ndarray:
        values = self.columns[key].take(rows, axis=0)
        return self.text_ids[values] if key == "instruction" else values

    def raw(self, number: int) -> RawEpisode:
        with reading(self.source.root):
            return self.source.read(number)

    def _example(self, numbers: list[int]) -> RawEpisode:
        absent = []
        for number in numbers:
            try:
                return self.raw(number)
            except Missing as error:
                absent.append(error)
            except CanterError as error:
                raise blame([(number, error)]) from error
        raise CanterError(f"{absent[0]} So are the files of every other chosen episode. Check dataset.path.")

    def _load(self, features: dict[str, Any]) -> dict[str, np.ndarray]:
        return {
            key: load_rows(self.entry.folder / f"{position}.bin", dtype, shape)
            for position, (key, (shape, dtype)) in enumerate(features.items())
            if key not in self.shaping.cameras
        }

    def _scan(self, train: list[int], valid: list[int]) -> dict[str, Any]:
        """Read every chosen episode once: check it, and append its rows to one file per key."""
        cfg, held_out = self.cfg, set(valid)
        texts = {text: index for index, text in enumerate(self.source.instructions)}
        features: dict[str, Any] = {}
        spans: list[Span] = []
        faults: list[tuple[int, CanterError]] = []
        notes: Counter[str] = Counter()
        content, rewarded = hashlib.sha256(), False
        with ExitStack() as stack:
            files = {}
            for number in progress(sorted(train + valid), "Reading"):
                try:
                    raw = self.raw(number)
                    if reason := self._unwanted(raw):
                        notes[reason] += 1
                        continue
                    with reading(raw.file):
                        rows = self._rows(raw, texts, features)
                except CanterError as error:
                    if isinstance(error, Missing) and cfg.allow_missing:
                        notes["left out, because files are missing"] += 1
                        continue
                    faults.append((number, error))
                    if len(faults) == MAX_FAULTS:
                        break
                    continue
                steps, count = len(rows["action"]), len(rows["instruction"])
                for position, (key, values) in enumerate(rows.items()):
                    if key not in files:
                        files[key] = stack.enter_context((self.entry.folder / f"{position}.bin").open("wb"))
                    data = values.tobytes() + bytes(values[0].nbytes * (count - len(values)))
                    files[key].write(data)
                    content.update(key.encode() + data)
                first = spans[-1].first + spans[-1].rows if spans else 0
                frames = raw.steps + raw.final
                spans.append(Span(number, first, steps, count, frames, raw.success, number in held_out))
                notes.update(raw.problems)
                rewarded |= raw.reward is not None
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        if faults:
            raise blame(faults)
        problems = [f"{self.source.root}: {count} episode(s) {note}." for note, count in notes.items()]
        if all(span.valid for span in spans):
            raise CanterError(" ".join([f"No episode of {self.source.root} is left to train on.", *problems]))
        if self.shaping.cameras:  # their frames are not read here, so samples of the files stand for them
            for path in self.source.files:
                content.update(_samples(path))
        stats = self._split(spans, features)
        return {
            "spans": [asdict(span) for span in spans],
            "features": features,
            "texts": list(texts),
            "stats": stats,
            "rewarded": rewarded,
            "problems": problems,
            "content": content.hexdigest(),
        }

    def _unwanted(self, raw: RawEpisode) -> str | None:
        if self.cfg.only_successful and raw.success is None:
            raise CanterError(
                f"{raw.file} does not say whether it succeeded. Set dataset.only_successful=false."
            )
        if self.cfg.only_successful and not raw.success:
            return "left out by dataset.only_successful"
        if self.cfg.only_labelled and not "".join(raw.instruction).strip():
            return "left out by dataset.only_labelled"
        return None

    def _rows(
        self, raw: RawEpisode, texts: dict[str, int], features: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        """An episode's rows. New texts join `texts`, and the first episode fills `features` for the rest."""
        for camera in self.shaping.cameras.values():
            try:
                if camera.key not in raw.cameras:
                    raise Missing(f"{raw.file} has no camera '{camera.key}'.")
                check_file(raw.videos.get(camera.key, raw.file))
            except Missing as error:
                others = ",".join(key for key in raw.cameras if raw.videos.get(key, raw.file).exists())
                raise Missing(f"{error} To do without that camera, set dataset.cameras=[{others}].") from None
        count, rows = self.shaping.rows(raw)
        said = [raw.instruction] * raw.steps if isinstance(raw.instruction, str) else list(raw.instruction)
        if len(said) not in (raw.steps, raw.steps + raw.final):
            raise CanterError(f"{raw.file} has {len(said)} instructions for {raw.steps} steps.")
        said = [*said, said[-1]][:count]  # the last one also holds for the final observation
        rows["instruction"] = np.array([texts.setdefault(text, len(texts)) for text in said])
        found = {key: (values.shape[1:], values.dtype.name) for key, values in rows.items()}
        if not features:
            shapes = {name: next(camera.frames(raw)).shape for name, camera in self.shaping.cameras.items()}
            features.update(found | {name: (shape, "uint8") for name, shape in shapes.items()})
        for key, (shape, _) in found.items():
            if shape != features[key][0]:
                raise CanterError(f"{raw.file}: {key} has shape {shape}, but {features[key][0]} before.")
        return rows

    def _split(self, spans: list[Span], features: dict[str, Any]) -> dict[str, Any]:
        """Hold episodes out, and return the statistics of the steps of the others."""
        held_out = hold_out(self.cfg, [span.number for span in spans if not span.valid])
        columns = self._load(features)
        totals: dict[str, Moments] = {}
        for span in spans:
            span.valid |= span.number in held_out
            for key in [] if span.valid else ["action", *self.shaping.vectors]:
                accumulate(totals, key, Moments.of(columns[key][span.first : span.first + span.steps]))
        return {key: moments.summary() for key, moments in totals.items()}


def advise(prefix: str, message: object) -> str:
    """Messages name `dataset.x`; for a part of a mix, that setting is `dataset.mix.NAME.x`."""
    return re.sub(r"(?<![^ ])dataset\.(?!cache_|stream_)(?=\w)", f"{prefix}.", str(message))


def blame(faults: list[tuple[int, CanterError]]) -> CanterError:
    """One message for bad episodes, with the setting that leaves them out."""
    absent = all(isinstance(error, Missing) for _, error in faults)
    lines = [f"Episode {number}: {error}" for number, error in faults[: 1 if absent else 3]]
    numbers = ",".join(str(number) for number, _ in faults)
    if absent:
        advice = "To use only the complete episodes, set dataset.allow_missing=true or dataset.episodes."
    elif len(faults) < MAX_FAULTS:
        advice = f"To leave the {len(faults)} affected episode(s) out, add [{numbers}] to dataset.exclude."
    else:
        advice = f"The check stopped after these bad episodes. Add [{numbers}] to dataset.exclude."
    return CanterError("\n".join([*lines, advice]))


def _samples(path: Path, count: int = 16, size: int = 2**13) -> bytes:
    """A file's length and evenly spaced blocks of it: all of a small file, and a sample of a large one."""
    length = path.stat().st_size
    starts = np.unique(np.linspace(0, max(length - size, 0), count).astype(int))
    with path.open("rb") as file:
        return str(length).encode() + b"".join(os.pread(file.fileno(), size, start) for start in starts)
