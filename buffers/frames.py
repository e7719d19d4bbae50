"""Camera frames: decoded once into the cache, or an episode at a time where they do not fit."""

import os
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from canter.buffers.cache import Cache, digest, evict, load_rows, progress, size_of
from canter.buffers.dataset_config import advise
from canter.buffers.faults import Faults, blame
from canter.buffers.formats.files import Inconsistent
from canter.buffers.part import Part, Span
from canter.buffers.stats import Moments, Summary, accumulate
from canter.utils.errors import CanterError
from canter.utils.files import read_json, write_json

COMMIT_SECONDS = 5.0  # the most work that a killed job loses
STATS_EPISODES = 16
COMPARED_EPISODES = 4
T = TypeVar("T")


def decode(part: Part, span: Span, names: Sequence[str]) -> Iterator[tuple[str, int, np.ndarray]]:
    """Every (camera, step, frame) of an episode."""
    try:
        yield from _decode(part, span, names)
    except Inconsistent as error:
        raise CanterError(advise(part.prefix, error)) from error
    except CanterError as error:
        # A few other episodes show whether the fault is this one's alone.
        others = [other for other in part.spans if other is not span]
        others = others[:: -(-len(others) // COMPARED_EPISODES) or 1]
        faults = sorted([(span.number, error), *undecodable(part, others, names)], key=lambda f: f[0])
        raise CanterError(advise(part.prefix, blame(faults, len(others) + 1))) from error


def undecodable(part: Part, spans: Iterable[Span], names: Sequence[str]) -> Faults:
    faults = []
    for span in spans:
        try:
            deque(_decode(part, span, names), maxlen=0)
        except CanterError as error:
            faults.append((span.number, error))
    return faults


def _decode(part: Part, span: Span, names: Sequence[str]) -> Iterator[tuple[str, int, np.ndarray]]:
    raw = part.raw(span.number)
    for name in names:
        for step, frame in enumerate(part.shaping.cameras[name].frames(raw, part.features[name].shape)):
            yield name, step, frame


def in_threads(work: Callable[[Span], T], spans: Sequence[Span]) -> Generator[T, None, None]:
    """Yield `work(span)` for each span, in order. Decoders release the GIL, so threads run in parallel."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        yield from pool.map(work, spans)  # which cancels the rest on an error, or when it is closed


class Frames:
    """A part's cameras, decoded again each time that an episode is asked for."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.names = list(part.shaping.cameras)

    def episode(self, span: Span) -> dict[str, np.ndarray]:
        features = self.part.features
        frames = {name: np.empty((span.frames, *features[name].shape), np.uint8) for name in self.names}
        for name, step, frame in decode(self.part, span, self.names) if frames else ():
            frames[name][step] = frame
        return frames

    def stats(self) -> dict[str, Summary]:
        """Each camera's statistics per channel, from a sample of the training episodes. They are cached."""
        return self.part.entry.json(f"cameras-{digest(self.names)}", self._measure) if self.names else {}

    def _measure(self) -> dict[str, Summary]:
        spans = self.part.split("train")
        totals: dict[str, Moments] = {}
        for span in progress(spans[:: -(-len(spans) // STATS_EPISODES)], "Measuring cameras"):
            for name, frames in self.episode(span).items():
                accumulate(totals, name, Moments.of(frames[: span.steps]))
        return {name: moments.summary() for name, moments in totals.items()}


class CachedFrames(Frames):
    """One growing file per camera, so that all subsets and splits share their decoded episodes."""

    def __init__(self, part: Part, cache: Cache) -> None:
        super().__init__(part)
        places = {
            name: cache.place("frames", part.signature, camera, part.features[name], part.cfg.allow_missing)
            for name, camera in part.shaping.cameras.items()
        }
        # Episodes that only other subsets use must not push these files past the limit.
        if sum(map(size_of, places.values())) + part.frame_bytes > cache.limit:
            wanted = {str(span.number) for span in part.spans}
            for place in places.values():
                if (held := set(_read_index(place)["starts"])) - wanted and wanted - held:
                    evict(place)
        self.entries = {name: cache.hold(place) for name, place in places.items()}
        # A camera may be listed under two names; sorted, so that jobs take their locks in one order.
        owners = dict(sorted({place: name for name, place in places.items()}.items()))
        with ExitStack() as stack:
            for name in owners.values():
                stack.enter_context(self.entries[name].writing())
            _fill(part, cache, {name: place for place, name in owners.items()}, stack)
        self._firsts = np.array([span.first for span in part.spans])
        self._arrays, self._starts = {}, {}
        for name, place in places.items():
            starts = _read_index(place)["starts"]
            self._starts[name] = np.array([starts[str(span.number)] for span in part.spans])
            self._arrays[name] = load_rows(place / "frames.bin", "uint8", part.features[name].shape)

    def _positions(self, name: str, rows: np.ndarray | int) -> Any:
        """Where rows of the part lie in a camera's file."""
        episodes = np.searchsorted(self._firsts, rows, side="right") - 1
        return rows - self._firsts[episodes] + self._starts[name][episodes]

    def episode(self, span: Span) -> dict[str, np.ndarray]:
        starts = {name: self._positions(name, span.first) for name in self.names}
        return {name: self._arrays[name][start : start + span.frames] for name, start in starts.items()}

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._arrays[name].take(self._positions(name, rows), axis=0)


def _read_index(place: Path) -> dict[str, Any]:
    """Where each stored episode starts in a camera's file, and where the last one ends."""
    return read_json(place / "index.json") if (place / "index.json").exists() else {"starts": {}, "end": 0}


def _fill(part: Part, cache: Cache, places: dict[str, Path], stack: ExitStack) -> None:
    """Decode what is missing. An episode enters the index only once its frames are safely on disk.

    `stack` holds the entries' locks, so the last commit happens before they are released.
    """
    indices = {name: _read_index(place) for name, place in places.items()}
    plan: dict[int, dict[str, int]] = defaultdict(dict)  # where each episode will start in each file
    ends = {name: index["end"] for name, index in indices.items()}
    for name, span in product(places, part.spans):
        if str(span.number) not in indices[name]["starts"]:
            plan[span.number][name] = ends[name]
            ends[name] += span.frames
    if not plan:
        return
    files, needed = {}, 0
    for name, place in places.items():
        files[name] = os.open(place / "frames.bin", os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, files[name])
        os.ftruncate(files[name], ends[name] * part.features[name].size)  # other jobs see it as taken
        needed += (ends[name] - indices[name]["end"]) * part.features[name].size
    cache.trim()
    if needed > shutil.disk_usage(cache.folder).free:
        raise OSError(f"the cameras need {needed / 1e9:.1f} GB, which is more than is free")

    def write(span: Span) -> Span:
        starts = plan[span.number]
        for name, step, frame in decode(part, span, list(starts)):
            if os.pwrite(files[name], frame.tobytes(), (starts[name] + step) * frame.size) < frame.size:
                raise OSError("the disk is full")
        return span

    def commit() -> None:
        for name, place in places.items():
            os.fsync(files[name])
            write_json(place / "index.json", indices[name])

    stack.callback(commit)
    written = stack.enter_context(closing(in_threads(write, [s for s in part.spans if s.number in plan])))
    committed = time.monotonic()
    for span in progress(written, "Decoding", len(plan)):
        for name, start in plan[span.number].items():
            indices[name]["starts"][str(span.number)] = start
            indices[name]["end"] = start + span.frames
        if time.monotonic() - committed > COMMIT_SECONDS:
            commit()
            committed = time.monotonic()
