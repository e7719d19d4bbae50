"""The batches of a stretch of updates, prepared ahead. Each depends only on its update's number."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset

from canter.buffers.windows import Buffer, Draw
from canter.training.ranks import Ranks
from canter.utils.signals import SIGNALS
from canter.utils.spec import Window

FEW_UPDATES = 32  # for which a thread costs more than it saves
OVERVIEW = 16_384  # windows


def _leave_signals_to_the_parent(worker: int) -> None:
    """Slurm and terminals signal every process. A worker that died of it would fail the run before it saved."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@dataclass
class Batches(Dataset):
    buffer: Buffer
    window: Window
    size: int
    seed: int
    ranks: Ranks

    def __getitem__(self, update: int) -> TensorDict:
        rank, count = self.ranks.rank, self.ranks.count
        rows = slice(rank * self.size // count, (rank + 1) * self.size // count)
        return self.buffer.sample(self.window, Draw((self.seed,), update, self.size, rows, rank, count))

    def overview(self, device: torch.device) -> Callable[[Window], TensorDict]:
        """Draws many windows, the same on every rank."""
        draw = Draw((self.seed,), 0, OVERVIEW, slice(0, OVERVIEW))
        return lambda window: self.buffer.sample(window, draw).to(device)

    def stream(self, updates: range, prefetch: int, workers: int) -> Generator[TensorDict, None, None]:
        """The buffer must not change until the stream is closed."""
        if len(updates) <= FEW_UPDATES or not (prefetch or workers):
            yield from (self[update] for update in updates)
        elif workers:
            yield from DataLoader(
                self,
                batch_size=None,
                sampler=updates,
                num_workers=workers,
                collate_fn=lambda batch: batch,
                worker_init_fn=_leave_signals_to_the_parent,
                prefetch_factor=max(prefetch, 1),
                multiprocessing_context=multiprocessing.get_context("fork"),  # shares the data
                generator=torch.Generator(),  # or it would draw from the agent's random state
            )
        else:
            with ThreadPoolExecutor(1) as thread:
                ahead = deque(thread.submit(self.__getitem__, update) for update in updates[:prefetch])
                for update in updates:
                    if update + prefetch in updates:
                        ahead.append(thread.submit(self.__getitem__, update + prefetch))
                    yield ahead.popleft().result()
