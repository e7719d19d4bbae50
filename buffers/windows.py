"""The one sampler: [batch, time] windows that never leave their episode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tensordict import TensorDict

from canter.utils.spec import GOAL, Window


@dataclass(frozen=True)
class Draw:
    """Names one batch. Sampling keeps no state, so resuming, prefetching and ranks cannot change the data."""

    seed: tuple[int, ...]
    update: int
    size: int  # of the whole batch, over all ranks
    rows: slice  # the part of it to build here
    rank: int = 0
    ranks: int = 1

    def rng(self) -> np.random.Generator:
        return np.random.default_rng((*self.seed, self.update))


class Buffer(Protocol):
    def __len__(self) -> int:
        """The number of steps at which a window can start."""

    def sample(self, window: Window, draw: Draw) -> TensorDict: ...


class Rows(NamedTuple):
    """Where a batch of windows lies among a buffer's rows."""

    frames: np.ndarray  # [batch, len(observe_at), history]
    steps: np.ndarray  # [batch, len(steps)]
    valid: np.ndarray  # the same
    last: Callable[[], np.ndarray]  # [batch, 1, 1]: each episode's final observation, asked only for goals


def assemble(
    window: Window, rows: Rows, read: Callable[[str, np.ndarray], Any], stored: Container[str] = ()
) -> TensorDict:
    """`read` gives new arrays or tensors. A goal that is not `stored` is what its key shows at the episode's end."""
    observation = {}
    for key in window.keys:
        if key.startswith(GOAL) and key not in stored:
            goal = torch.as_tensor(read(key.removeprefix(GOAL), rows.last()))
            observation[key] = goal.expand(*rows.frames.shape, *goal.shape[3:])
        else:
            observation[key] = torch.as_tensor(read(key, rows.frames))
    steps = {key: torch.as_tensor(read(key, rows.steps)) for key in ("action", "reward", "terminated")}
    valid = torch.from_numpy(rows.valid).to(steps["action"].device, non_blocking=True)
    return TensorDict({"observation": observation, "valid": valid, **steps}, batch_size=[len(valid)])


class EpisodeTable:
    """Where each episode lies among a buffer's rows. Row t holds an observation and the action taken at it.

    Episode e has its observations in rows first[e]..last[e] and its actions in rows first[e]..stop[e] - 1.
    So stop = last where the final observation is stored, and stop = last + 1 where it is not.
    The steps at which a window can start are numbered without gaps; episode e has those from offset[e] on.
    """

    def __init__(self) -> None:
        self._table = np.zeros((4, 64), np.int64)
        self.count = 0
        self.starts = 0

    def append(self, first: int, last: int, stop: int, starts: int) -> None:
        """Add an episode in whose first `starts` rows a window can start."""
        if self.count == self._table.shape[1]:
            self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
        self._table[:, self.count] = first, last, stop, self.starts
        self.count += 1
        self.starts += starts

    @property
    def columns(self) -> np.ndarray:
        """first, last, stop and offset, as [4, episodes]."""
        return self._table[:, : self.count]


class EpisodeBuffer(ABC):
    """A buffer that keeps each episode in neighbouring rows, as a dataset does."""

    table: EpisodeTable

    @abstractmethod
    def read(self, key: str, rows: np.ndarray) -> np.ndarray:
        """A new [*rows.shape, ...] array of `action`, `reward`, `terminated` or an observation key."""

    def __len__(self) -> int:
        return self.table.starts

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        starts = draw.rng().integers(self.table.starts, size=draw.size)
        return self.windows(window, starts[draw.rows])

    def windows(self, window: Window, starts: np.ndarray) -> TensorDict:
        """The windows at the given step numbers."""
        columns = self.table.columns
        episode = np.searchsorted(columns[3], starts, side="right") - 1
        first, last, stop, offset = columns[:, episode, None]
        anchor = first + starts[:, None] - offset

        wanted = anchor + np.array(window.steps)
        steps = np.maximum(np.minimum(wanted, stop - 1), first)
        # Clamp the newest frame first, so that a history at the episode's end is still a real one.
        newest = np.minimum(anchor + np.array(window.observe_at), last)
        frames = np.maximum(newest[..., None] + np.arange(1 - window.history, 1), first[..., None])

        rows = Rows(frames, steps, wanted == steps, lambda: last[..., None])
        return assemble(window, rows, self.read)
