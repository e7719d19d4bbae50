"""A dataset's episodes as buffers for the one sampler."""

import itertools
import threading

import numpy as np
from tensordict import TensorDict

from canter.buffers.frames import CachedFrames, Frames, in_threads
from canter.buffers.windows import Draw, EpisodeBuffer, EpisodeTable
from canter.utils.spec import Window


class StoredBuffer(EpisodeBuffer):
    """A buffer whose rows are all in memory or in the cache."""

    def __init__(self, frames: Frames, split: str, needs_next: bool) -> None:
        self.frames, self.part, self.spans = frames, frames.part, frames.part.split(split)
        self.table = EpisodeTable()
        for span in self.spans:
            ended = span.rows > span.steps or self.part.columns["terminated"][span.first + span.steps - 1]
            steps = span.steps - (needs_next and not ended)
            self.table.append(span.first, span.first + span.rows - 1, span.first + steps, starts=steps)
        self.counts = self.table.columns[2] - self.table.columns[0]
        self.weights = np.minimum(self.counts, frames.part.cfg.subsample_length or self.counts)
        self._usable = np.flatnonzero(self.counts)
        self._edges = np.cumsum(self.weights[self._usable])

    def read(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self.part.read(key, rows) if key in self.part.columns else self._read_camera(key, rows)

    def _read_camera(self, key: str, rows: np.ndarray) -> np.ndarray:
        assert isinstance(self.frames, CachedFrames)
        return self.frames.read(key, rows)

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        return self._draw(window, draw, self._usable, self._edges)

    def _draw(self, window: Window, draw: Draw, among: np.ndarray, edges: np.ndarray) -> TensorDict:
        """Choose among episodes by their cumulative weights, then a step of each."""
        rng = draw.rng()
        episodes = among[np.searchsorted(edges, rng.integers(edges[-1], size=draw.size), side="right")]
        starts = self.table.columns[3, episodes] + rng.integers(self.counts[episodes])
        return self.windows(window, starts[draw.rows])


class StreamBuffer(StoredBuffer):
    """Draws among a pool of decoded episodes that slides along a shuffled order.

    Each epoch lays the episodes end to end in a new order and gives every rank one stretch of that line.
    The pool holds the episodes that begin in the `pool_rows` after `update * pace`, so it is a function of
    the draw, and every episode stays in it equally long.
    """

    def __init__(self, frames: Frames, split: str, needs_next: bool, pool_rows: int, pace: int) -> None:
        super().__init__(frames, split, needs_next)
        self.pool_rows, self.pace = max(pool_rows, 1), pace
        self.pool: dict[int, dict[str, np.ndarray]] = {}
        self._lengths = np.array([span.frames for span in self.spans])
        self._orders: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._lock = threading.Lock()

    def pool_at(self, draw: Draw) -> np.ndarray:
        total = int(self._lengths[self._usable].sum())
        # With too few episodes to share out, every rank draws from all.
        rank, ranks = (draw.rank, draw.ranks) if total // draw.ranks >= self._lengths.max() else (0, 1)
        stretch = total // ranks
        low = draw.update * self.pace
        high = low + min(self.pool_rows, stretch)
        chosen: list[int] = []
        orders = {}
        for epoch in itertools.count(low // stretch):
            key = (*draw.seed, epoch, rank, ranks)
            if key not in self._orders:
                order = np.random.default_rng((*draw.seed, epoch, 1)).permutation(self._usable)
                lengths = self._lengths[order]
                begins = np.minimum(np.cumsum(lengths) - lengths, stretch * ranks - 1)
                mine = begins // stretch == rank
                self._orders[key] = order[mine], epoch * stretch + begins[mine] % stretch
            order, times = orders[key] = self._orders[key]
            start, stop = np.searchsorted(times, [low, high])
            chosen += order[start : max(stop, start + (not chosen))].tolist()
            if chosen and high <= (epoch + 1) * stretch:
                break
        self._orders = orders
        return np.unique(chosen)

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        with self._lock:
            among = self.pool_at(draw)
            self.pool = {index: self.pool[index] for index in among.tolist() if index in self.pool}
            return self._draw(window, draw, among, np.cumsum(self.weights[among]))

    def _read_camera(self, key: str, rows: np.ndarray) -> np.ndarray:
        firsts = self.table.columns[0]
        episodes = (np.searchsorted(firsts, rows.ravel(), side="right") - 1).tolist()
        if new := sorted(set(episodes) - self.pool.keys()):
            decoded = in_threads(self.frames.episode, [self.spans[index] for index in new])
            self.pool.update(zip(new, decoded, strict=True))
        frames = [self.pool[i][key][row - firsts[i]] for i, row in zip(episodes, rows.flat, strict=True)]
        return np.stack(frames).reshape(*rows.shape, *frames[0].shape)
