"""Camera frames: decoded once into the cache, or an episode at a time where they do not fit."""

import os
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import numpy as np

from canter.buffers.cache import Cache, digest, evict, load_rows, progress, size_of
from canter.buffers.part import Part, Span, blame
from canter.buffers.stats import Moments, Summary, accumulate
from canter.utils.errors import CanterError
from canter.utils.files import read_json, write_json

COMMIT_SECONDS = 5.0  # the most work that a killed job loses
STATS_EPISODES = 16
T = TypeVar("T")


def row_bytes(part: Part) -> int:
    return sum(part.features[name].size for name in part.shaping.cameras)


def decode(part: Part, span: Span, names: Sequence[str]) -> Iterator[tuple[str, int, np.ndarray]]:
    """Every (camera, step, frame) of an episode."""
    try:
        raw = part.raw(span.number)
        for name in names:
            for step, frame in enumerate(part.shaping.cameras[name].frames(raw, part.features[name].shape)):
                yield name, step, frame
    except CanterError as error:
        raise blame([(span.number, error)]) from error


def in_threads(work: Callable[[Span], T], spans: Sequence[Span]) -> Generator[T, None, None]:
    """The results in order. Decoders release the GIL, so threads use every core."""
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        yield from pool.map(work, spans)
    finally:
        pool.shutdown(cancel_futures=True)


class Frames:
    """Decodes whenever it is asked."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.names = list(part.shaping.cameras)

    def episode(self, span: Span) -> dict[str, np.ndarray]:
        frames = {
            name: np.empty((span.frames, *self.part.features[name].shape), np.uint8) for name in self.names
        }
        for name, step, frame in decode(self.part, span, self.names) if frames else ():
            frames[name][step] = frame
        return frames

    def stats(self) -> dict[str, Summary]:
        """Per channel, from training episodes spread over the dataset. Kept beside the part's rows."""
        path = self.part.entry.folder / f"cameras-{digest(self.names)}.json"
        with self.part.entry.writing():
            if not path.exists():
                spans = [span for span in self.part.spans if not span.valid]
                totals: dict[str, Moments] = {}
                for span in progress(spans[:: -(-len(spans) // STATS_EPISODES)], "Measuring cameras"):
                    for name, frames in self.episode(span).items():
                        accumulate(totals, name, Moments.of(frames[: span.steps]))
                write_json(path, {name: moments.summary() for name, moments in totals.items()})
        return read_json(path)


class CachedFrames(Frames):
    """One growing file per camera, so that all subsets and splits share their decoded episodes."""

    def __init__(self, part: Part, cache: Cache) -> None:
        super().__init__(part)
        places = {
            name: cache.place("frames", part.signature, camera, part.features[name], part.cfg.allow_missing)
            for name, camera in part.shaping.cameras.items()
        }
        wanted = sum(span.frames for span in part.spans) * row_bytes(part)
        # Episodes that only other subsets use must not push these files past the limit.
        if sum(map(size_of, places.values())) + wanted > cache.limit:
            for place in places.values():
                if (place / "index.json").exists() and self._mixes_subsets(read_json(place / "index.json")):
                    evict(place)
        self.entries = {name: cache.hold(place) for name, place in places.items()}
        # A camera may be listed under two names; sorted, so that jobs take their locks in one order.
        owners = dict(sorted({place: name for name, place in places.items()}.items()))
        with ExitStack() as stack:
            for name in owners.values():
                stack.enter_context(self.entries[name].writing())
            indices = self._fill(cache, list(owners.values()))
        self.starts = {name: indices[owners[place]]["starts"] for name, place in places.items()}
        self.arrays = {
            name: load_rows(place / "frames.bin", "uint8", part.features[name].shape)
            for name, place in places.items()
        }
        self._firsts = np.array([span.first for span in part.spans])
        self._shifts = {
            name: np.array([starts[str(span.number)] for span in part.spans]) - self._firsts
            for name, starts in self.starts.items()
        }

    def _mixes_subsets(self, index: dict[str, Any]) -> bool:
        held, wanted = set(index["starts"]), {str(span.number) for span in self.part.spans}
        return bool(held - wanted and wanted - held)

    def _fill(self, cache: Cache, names: list[str]) -> dict[str, Any]:
        """Decode what is missing. An episode enters the index only once its frames are safely on disk."""
        part, planned, ends = self.part, {}, {}
        indices: dict[str, Any] = {}
        for name in names:
            path = self.entries[name].folder / "index.json"
            indices[name] = read_json(path) if path.exists() else {"starts": {}, "end": 0}
            ends[name] = indices[name]["end"]
            for span in part.spans:
                if str(span.number) not in indices[name]["starts"]:
                    planned[name, span.number] = ends[name]
                    ends[name] += span.frames
        todo = [span for span in part.spans if any((name, span.number) in planned for name in names)]
        if not todo:
            return indices
        with ExitStack() as stack:
            files = {}
            for name in names:
                (path := self.entries[name].folder / "frames.bin").touch()
                files[name] = stack.enter_context(path.open("r+b")).fileno()
                os.ftruncate(files[name], ends[name] * part.features[name].size)  # other jobs see it as taken
            cache.trim()
            needed = sum((ends[name] - indices[name]["end"]) * part.features[name].size for name in names)
            if needed > shutil.disk_usage(cache.folder).free:
                raise OSError(f"the cameras need {needed / 1e9:.1f} GB, which is more than is free")

            def write(span: Span) -> Span:
                missing = [name for name in names if (name, span.number) in planned]
                for name, step, frame in decode(part, span, missing):
                    offset = (planned[name, span.number] + step) * frame.size
                    if os.pwrite(files[name], frame.tobytes(), offset) < frame.size:
                        raise OSError("the disk is full")
                return span

            def commit() -> None:
                for name in names:
                    os.fsync(files[name])
                    write_json(self.entries[name].folder / "index.json", indices[name])

            stack.callback(commit)
            committed = time.monotonic()
            for span in progress(
                stack.enter_context(closing(in_threads(write, todo))), "Decoding", len(todo)
            ):
                for name in names:
                    if (start := planned.get((name, span.number))) is not None:
                        indices[name]["starts"][str(span.number)] = start
                        indices[name]["end"] = start + span.frames
                if time.monotonic() - committed > COMMIT_SECONDS:
                    commit()
                    committed = time.monotonic()
        return indices

    def episode(self, span: Span) -> dict[str, np.ndarray]:
        number = str(span.number)
        return {
            name: array[self.starts[name][number] :][: span.frames] for name, array in self.arrays.items()
        }

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        episodes = np.searchsorted(self._firsts, rows, side="right") - 1
        return self.arrays[name].take(rows + self._shifts[name][episodes], axis=0)
