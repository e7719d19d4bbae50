"""The one sampler: [batch, time] windows that never leave their episode."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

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

    def extend_last(self, steps: int = 1) -> None:
        """The newest episode has gained steps."""
        self._table[1:3, self.count - 1] += steps
        self.starts += steps

    @property
    def columns(self) -> np.ndarray:
        """first, last, stop and offset, as [4, episodes]."""
        return self._table[:, : self.count]


class EpisodeBuffer(ABC):
    """A buffer that knows where its episodes lie and how to read rows. The windows are built here."""

    table: EpisodeTable

    @abstractmethod
    def read(self, key: str, rows: np.ndarray) -> np.ndarray:
        """A new [*rows.shape, ...] array of `action`, `reward`, `terminated` or an observation key."""

    def oldest_start(self, window: Window) -> int:
        """The number of the first step whose window is still stored."""
        return 0

    def __len__(self) -> int:
        return self.table.starts

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        starts = draw.rng().integers(self.oldest_start(window), self.table.starts, draw.size)
        return self.windows(window, starts[draw.rows])

    def windows(self, window: Window, starts: np.ndarray) -> TensorDict:
        """The windows at the given step numbers."""
        columns = self.table.columns
        episode = np.searchsorted(columns[3], starts, side="right") - 1
        first, last, stop, offset = columns[:, episode, None]
        anchor = first + starts[:, None] - offset

        wanted = anchor + np.array(window.steps)
        rows = np.maximum(np.minimum(wanted, stop - 1), first)
        # Clamp the newest frame first, so that a history at the episode's end is still a real one.
        newest = np.minimum(anchor + np.array(window.observe_at), last)
        frames = np.maximum(newest[..., None] + np.arange(1 - window.history, 1), first[..., None])

        observation = {}
        for key in window.keys:
            if key.startswith(GOAL):
                goal = torch.from_numpy(self.read(key.removeprefix(GOAL), last[..., None]))
                observation[key] = goal.expand(*frames.shape, *goal.shape[3:])
            else:
                observation[key] = torch.from_numpy(self.read(key, frames))
        steps = {key: torch.from_numpy(self.read(key, rows)) for key in ("action", "reward", "terminated")}
        valid = torch.from_numpy(wanted == rows)
        return TensorDict({"observation": observation, "valid": valid, **steps}, batch_size=[len(starts)])
