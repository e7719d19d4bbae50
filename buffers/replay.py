"""Replay of collected experience, in a ring of rows that are numbered from the start of the run."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import TensorStorage

from canter.buffers.windows import EpisodeBuffer, EpisodeTable
from canter.utils.spec import Feature, Spec, Window


def row_features(spec: Spec) -> dict[str, Feature]:
    flag = Feature((), "bool")
    steps = {"action": Feature((spec.action_dim,)), "reward": Feature(())}
    return {**spec.observations, **steps, "terminated": flag, "intervened": flag, "is_first": flag}


def row_bytes(spec: Spec) -> int:
    return sum(feature.size * np.dtype(feature.dtype).itemsize for feature in row_features(spec).values())


class Replay(EpisodeBuffer):
    """Each observation is stored once: an episode of T steps takes T + 1 rows, the last with no action."""

    def __init__(self, spec: Spec, capacity: int, expected_rows: int = 1024) -> None:
        self.spec = spec
        self.capacity = capacity
        self.table = EpisodeTable()
        self.written = 0
        self._floor = 0  # the first row that was loaded, if the run's earliest ones were not
        self._columns: dict[str, np.ndarray] = {}
        self._allocate(min(capacity, expected_rows))

    def _allocate(self, rows: int) -> None:
        # The pages of an empty tensor cost no memory until they are written.
        tensors = {
            key: torch.empty(rows, *feature.shape, dtype=getattr(torch, feature.dtype))
            for key, feature in row_features(self.spec).items()
        }
        self.storage = TensorStorage(TensorDict(tensors, batch_size=[rows]))
        # Steps and samples go through NumPy views of the storage, which index several times faster.
        columns = {key: tensor.numpy() for key, tensor in tensors.items()}
        for key, column in self._columns.items():
            columns[key][: self.written] = column[: self.written]
        self._columns = columns

    def _reserve(self, rows: int) -> None:
        size = self.storage.max_size
        if size < min(rows, self.capacity):
            self._allocate(min(self.capacity, max(rows, 2 * size)))

    @property
    def oldest(self) -> int:
        return max(self._floor, self.written - self.capacity)

    def begin(self, observation: Mapping[str, np.ndarray]) -> None:
        """Open an episode, which closes the one before."""
        self.table.append(self.written, self.written, self.written, starts=0)
        self._append(observation, is_first=True)

    def add(
        self,
        action: np.ndarray,
        reward: float,
        next_observation: Mapping[str, np.ndarray],
        terminated: bool,
        intervened: bool = False,
    ) -> None:
        """Add a step to the open episode."""
        self._write(self.written - 1, action, reward, terminated, intervened)
        self._append(next_observation, is_first=False)
        self.table.extend_last()

    def _write(self, row: int, *values: np.ndarray | float) -> None:
        for key, value in zip(("action", "reward", "terminated", "intervened"), values, strict=True):
            self._columns[key][row % self.capacity] = value

    def _append(self, observation: Mapping[str, np.ndarray], is_first: bool) -> None:
        self._reserve(self.written + 1)
        row = self.written % self.capacity
        for key in self.spec.observations:
            self._columns[key][row] = observation[key]
        self._columns["is_first"][row] = is_first
        self._write(row, 0, 0, False, False)
        self.written += 1

    def read(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._columns[key].take(rows % self.capacity, axis=0)

    def oldest_start(self, window: Window) -> int:
        return self._first_start(reach=max(window.history - 1, -window.steps.start))

    def _first_start(self, reach: int) -> int:
        if self.oldest == 0:
            return 0
        columns = self.table.columns
        episode = np.searchsorted(columns[0], self.oldest, side="right") - 1
        first, _, stop, offset = columns[:, episode].tolist()
        # An episode that has lost its beginning keeps only the windows that do not look back into the gap.
        row = first if first == self.oldest else min(self.oldest + reach, stop)
        return offset + row - first

    def __len__(self) -> int:
        return self.table.starts - self._first_start(reach=0)

    def rows(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Copies of the stored rows start..stop - 1."""
        return {key: self.read(key, np.arange(start, stop)) for key in self._columns}

    def episodes(self) -> Iterator[dict[str, np.ndarray]]:
        """The rows of each stored episode, oldest first, the row of its final observation included."""
        for first, last in self.table.columns[:2].T.tolist():
            if last > max(first, self.oldest):
                yield self.rows(max(first, self.oldest), last + 1)

    def restore(self, start: int, rows: Mapping[str, np.ndarray]) -> None:
        """Put back what `rows` returned, in order. A piece may repeat rows of the one before it."""
        is_first = rows["is_first"]
        stop = start + len(is_first)
        self._reserve(stop)
        if start > self.written:
            self._floor = self.written = start
        known = self.written
        kept = max(start, stop - self.capacity)
        for key, column in self._columns.items():
            column[np.arange(kept, stop) % self.capacity] = rows[key][kept - start :]
        self.written = stop

        edges = [known, *(known + np.flatnonzero(is_first[known - start :])).tolist(), stop]
        if edges[1] > known:  # these rows continue an episode
            if known == self._floor:  # whose beginning was overwritten before it was saved
                self.table.append(known - 1, known - 1, known - 1, starts=0)
            self.table.extend_last(edges[1] - known)
        for first, end in pairwise(edges[1:]):
            self.table.append(first, end - 1, end - 1, starts=end - 1 - first)
