"""One dataset, checked and shaped. All but its cameras are read once, into the cache."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.cache import Cache, digest, load_rows, progress
from canter.buffers.dataset_config import PartConfig
from canter.buffers.faults import MAX_FAULTS, Differs, Faults, blame
from canter.buffers.fingerprints import checksum, exceeds_sample, sample, stamp
from canter.buffers.formats import open_source
from canter.buffers.formats.base import RawEpisode
from canter.buffers.formats.files import Inconsistent, Missing, check_file, reading, some
from canter.buffers.naming import joined_names, placeholders
from canter.buffers.selection import choose, hold_out
from canter.buffers.shaping import Shaping
from canter.buffers.stats import Moments, accumulate
from canter.utils.errors import CanterError
from canter.utils.names import shown
from canter.utils.spec import Feature

# Settings that leave the cached rows as they are.
_NOT_CACHED = ("path", "pin", "weight", "subsample_length", "fps", "names", "use_stored_names")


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
        self.source = source = open_source(cfg.path, cfg.pin)
        source.allow_missing, source.strict = cfg.allow_missing, cfg.strict
        if source.root in cache.folder.parents:
            raise CanterError(f"The cache would be inside {source.root}. Set dataset.cache_dir elsewhere.")
        train, valid = choose(cfg, source)
        self._first, example = self._example(train)
        self.shaping = Shaping(cfg, source, example, keys, spare)
        self.fps = cfg.fps or source.fps

        index = self._index(cache, lambda: self._scan(train, valid))
        cache.trim("rows")  # a job that decodes nothing must not evict the frames of one with a larger limit
        self.spans = [Span(**span) for span in index["spans"]]
        self.features = {key: Feature(tuple(shape), kind) for key, (shape, kind) in index["features"].items()}
        self.columns = self._load(index["features"])
        self.texts: list[str] = index["texts"]
        self.text_ids = np.arange(len(self.texts))  # a mix renumbers them
        self.stats = index["stats"]
        unrewarded = len(index["unrewarded"])
        self.rewarded = unrewarded == 0 if cfg.strict else unrewarded < len(self.spans)
        self.problems: list[str] = source.problems + index["problems"]
        # The episodes that lack rewards although others have them.
        self.unrewarded: list[int] = index["unrewarded"] if unrewarded < len(self.spans) else []
        if self.unrewarded:
            self.problems.append(f"{source.root}: only the episodes {some(self.unrewarded)} lack rewards.")
        if cfg.state is None and (unused := ", ".join(self.shaping.unused)):
            self.problems.append(
                f"{source.root}: not observed, unless dataset.state or .cameras names them: {unused}."
            )
        cameras = self.shaping.cameras
        self.row_bytes = sum(self.features[name].size for name in cameras)
        self.frame_bytes = self.row_bytes * sum(span.frames for span in self.spans)
        self.names: dict[str, list[str]] = {}
        self.placeholders: dict[str, list[str]] = {}
        self.orders: dict[str, list[int]] = {}  # of the vectors whose numbers a mix has moved
        self._name(index["widths"])
        # Format 1 saved only the first of these, which samples large files instead of reading them whole.
        identities = {name: camera.identity for name, camera in cameras.items()}
        self.sampled = digest(index["content"], index["spans"], self.texts, identities, self.fps)
        self.checksum: str = index["checksum"]

    def reorder(self, key: str, order: list[int]) -> None:
        """From now on, give the numbers of `key` and their statistics in this order."""
        self.orders[key] = order
        self.stats[key] = {name: [values[i] for i in order] for name, values in self.stats[key].items()}

    def split(self, name: str) -> list[Span]:
        """The episodes of `train` or `valid`."""
        return [span for span in self.spans if span.valid == (name == "valid")]

    def read(self, key: str, rows: np.ndarray) -> np.ndarray:
        values = self.columns[key].take(rows, axis=0)
        if key in self.orders:
            return values.take(self.orders[key], axis=-1)
        return self.text_ids[values] if key == "instruction" else values

    def raw(self, number: int) -> RawEpisode:
        with reading(self.source.root):
            episode = self.source.read(number)
        if not self.cfg.strict:
            episode.drop_unreadable()
        return episode

    def _example(self, numbers: list[int]) -> tuple[int, RawEpisode]:
        """The first episode that opens. The scan reports any before it."""
        absent, faults = [], []
        for number in numbers:
            try:
                return number, self.raw(number)
            except Inconsistent:
                raise
            except Missing as error:
                absent.append(error)
            except CanterError as error:
                faults.append((number, error))
                if len(faults) == MAX_FAULTS:
                    break
        if faults:
            raise blame(faults, len(faults))
        raise CanterError(f"{absent[0]} So are the files of every other chosen episode. Check dataset.path.")

    def _index(self, cache: Cache, scan: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The result of the scan, from the cache unless a file has changed since."""
        settings = [getattr(self.cfg, f.name) for f in fields(PartConfig) if f.name not in _NOT_CACHED]
        names = [*self.shaping.vectors, *self.shaping.cameras]
        key = own = stamp(self.source.files)
        while True:
            self.entry = cache.hold(cache.place("rows", key, settings, names))
            index = self.entry.json("index", scan)
            # Only a scan finds the files that episodes link to, so a change in those leads to a new entry.
            linked = stamp(map(Path, index["linked"]))
            if linked == index["linked_stamp"]:
                self.signature = digest(own, linked)
                return index
            key = digest(key, linked)

    def _name(self, widths: dict[str, int]) -> None:
        for key, columns in self.shaping.joined.items():
            if key in self.cfg.names:
                names, size = [name.strip() for name in self.cfg.names[key]], self.features[key].size
                if names and not len(names) == len(set(names) - {""}) == size:
                    raise CanterError(
                        f"{key} has {size} numbers, so dataset.names.{key} needs {size} different names, "
                        f"not {shown(names)}."
                    )
                self.names[key] = names
            elif self.cfg.use_stored_names:
                self.names[key] = joined_names(columns, self.source, widths)
                self.placeholders[key] = placeholders(columns, self.source, widths)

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
        cameras = [camera.key for camera in self.shaping.cameras.values()]
        numbers = sorted(train + valid)
        with reading(self.source.root):
            problems = list(self.source.check(numbers, cameras))
        features: dict[str, Any] = {}
        widths: dict[str, int] = {}
        spans: list[Span] = []
        faults: Faults = []
        unrewarded = []
        used: dict[Path, None] = {}  # in the order of reading, which does not depend on where they lie
        notes: Counter[str] = Counter()
        content = hashlib.sha256()
        with ExitStack() as stack:
            files = {}
            for number in progress(numbers, "Reading"):
                try:
                    raw = self.raw(number)
                    videos = [raw.videos[key] for key in cameras if key in raw.videos]
                    used |= dict.fromkeys([raw.file, *videos, *raw.linked])
                    if reason := self._unwanted(raw):
                        notes[reason] += 1
                        continue
                    problems += self._overlooked(raw)
                    with reading(raw.file):
                        rows = self._rows(raw, texts, features, spans[0].number if spans else number)
                        joined = self.shaping.joined.values()
                        widths = widths or {c.key: c.stored(raw).shape[1] for each in joined for c in each}
                except Inconsistent:
                    raise
                except CanterError as error:
                    if isinstance(error, Missing) and cfg.allow_missing:
                        notes["left out, because files are missing"] += 1
                        used |= dict.fromkeys(filter(None, [error.path]))  # in case it arrives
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
                unrewarded += [number] * (raw.reward is None)
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        if faults:
            raise blame(faults, len(faults) + len(spans))
        problems = list(dict.fromkeys(problems))
        problems += [f"{self.source.root}: {count} episode(s) {note}." for note, count in notes.items()]
        if all(span.valid for span in spans):
            raise CanterError(" ".join([f"No episode of {self.source.root} is left to train on.", *problems]))
        known = {self.source.root, *self.source.files}
        linked = [path for path in used if path not in known]
        large = []
        if cameras:  # frames are not decoded here, so the bytes of their files stand for them
            for path in self.source.files:
                content.update(sample(path))
            large = [*filter(exceeds_sample, self.source.frame_files(used)), *filter(Path.is_file, linked)]
        stats = self._split(spans, features)
        return {
            "spans": [asdict(span) for span in spans],
            "features": features,
            "widths": widths,
            "texts": list(texts),
            "stats": stats,
            "unrewarded": unrewarded,
            "problems": problems,
            "content": content.hexdigest(),
            "checksum": checksum(large),
            "linked": [str(path) for path in linked],
            "linked_stamp": stamp(linked),
        }

    def _overlooked(self, raw: RawEpisode) -> list[str]:
        """The first episode decides what is read, so what it lacks must not vanish from all the others."""
        if not (keys := ", ".join(self.shaping.overlooked(raw))):
            return []
        message = f"{self.source.root}: episode {self._first} lacks {keys}, which later ones have."
        advice = f"Add [{self._first}] to dataset.exclude, or choose dataset.state, .actions and .cameras."
        return [self.source.disagree(f"{message} {advice}")]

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
        self, raw: RawEpisode, texts: dict[str, int], features: dict[str, Any], first: int
    ) -> dict[str, np.ndarray]:
        """An episode's rows. New texts join `texts`, and episode `first` fills `features` for the rest."""
        for camera in self.shaping.cameras.values():
            try:
                if camera.key not in raw.cameras:
                    raise Missing(f"{raw.file} has no camera '{camera.key}'.")
                if camera.key in raw.unreadable:
                    raw.cameras[camera.key]()  # raises the reason
                check_file(raw.videos.get(camera.key, raw.file))
            except Missing as error:
                others = ",".join(key for key in raw.cameras if raw.videos.get(key, raw.file).exists())
                advice = f"To do without that camera, set dataset.cameras=[{others}]."
                raise Missing(f"{error} {advice}", error.path) from None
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
                raise Differs(f"{raw.file}: {key} has shape {shape}, but {features[key][0]} before.", first)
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
