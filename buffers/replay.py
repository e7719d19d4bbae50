"""Replay of collected experience: a stream of episodes for each environment or actor, in one ring of rows.

A row holds an observation, and the action, reward and flags of the step that led to it. So each observation is
stored once, an episode of T steps takes T + 1 rows, and a row never changes. Rows are numbered from the start of
the run in the order in which they arrive, and each is linked to its neighbours in its episode. Streams therefore
share the memory, and none waits for another.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import TensorStorage

from canter.buffers.episode import STEP_KEYS
from canter.buffers.windows import Draw, Rows, assemble
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec, Window

# On the host, wherever the rows are. `back` and `forward` are the distances to a row's neighbours, or 0 for none.
# `step_rows` is a ring of its own: the row that each step led to.
_INDEX = {"stream": np.int32, "back": np.int32, "forward": np.int32, "step_rows": np.int64}
MAX_DISTANCE = np.iinfo(np.int32).max
MAX_REDRAWS = 1000


def row_features(spec: Spec) -> dict[str, Feature]:
    steps = {"action": Feature((spec.action_dim,)), "reward": Feature(())}
    return {
        **spec.observations,
        **steps,
        "terminated": Feature((), "bool"),
        "intervened": Feature((), "bool"),
    }


def row_bytes(spec: Spec) -> int:
    data = sum(feature.size * np.dtype(feature.dtype).itemsize for feature in row_features(spec).values())
    return data + sum(np.dtype(kind).itemsize for kind in _INDEX.values())


class Replay:
    def __init__(
        self, spec: Spec, capacity: int, expected_rows: int = 1024, device: str = "cpu", recency: float = 0
    ) -> None:
        self.spec, self.capacity, self.device, self.recency = spec, capacity, torch.device(device), recency
        self.written = 0
        self._floor = 0  # the first row that was loaded, if the run's earliest ones were not
        self._steps = range(0)  # the numbers of the steps whose rows are stored
        self._links = 0  # those of them whose row before is stored too
        self._newest = np.full(1, -1)  # each stream's newest row
        self._columns: dict[str, Any] = {}
        self._index: dict[str, np.ndarray] = {}
        self._allocate(min(capacity, expected_rows))

    def _allocate(self, rows: int) -> None:
        # On the CPU, the pages of an empty tensor cost no memory until they are written.
        tensors = {
            key: torch.empty(rows, *feature.shape, dtype=getattr(torch, feature.dtype), device=self.device)
            for key, feature in row_features(self.spec).items()
        }
        self.storage = TensorStorage(TensorDict(tensors, batch_size=[rows]))
        columns = {key: self._native(tensor) for key, tensor in tensors.items()}
        index = {key: np.empty(rows, kind) for key, kind in _INDEX.items()}
        for new, old in (columns, self._columns), (index, self._index):
            for key, column in old.items():
                new[key][: self.written] = column[: self.written]
        self._columns, self._index = columns, index

    def _native(self, values: Any) -> Any:
        """On the CPU, rows are written and read through NumPy views, which index several times faster."""
        if self.device.type != "cpu":
            return torch.as_tensor(values).to(self.device, non_blocking=True)
        return values if isinstance(values, np.ndarray) else values.numpy(force=True)

    @property
    def oldest(self) -> int:
        return max(self._floor, self.written - self.capacity)

    def __len__(self) -> int:
        return self._links

    def add(self, steps: TensorDict) -> None:
        """Store steps as `envs.rollout` lays them out."""
        count, most = len(steps), self.capacity // 4
        if count > most:  # or they might overwrite one another
            for start in range(0, count, most):
                self.add(steps[start : start + most])
            return
        streams, after = steps["stream"].numpy(), steps["next"]
        self._make_room_for(streams)
        previous = self._newest[streams]
        begins = steps["is_init"].numpy()[:, 0]
        orphaned = previous < max(self.written + 2 * count - min(self.capacity, MAX_DISTANCE), self._floor)
        is_one_stream = count > 1 and streams[0] == streams[-1]
        if is_one_stream:
            orphaned[1:] = False
        if len(firsts := (begins | orphaned).nonzero()[0]):
            previous[firsts] = self.written + np.arange(len(firsts))
            rows = {key: steps[key][torch.from_numpy(firsts)] for key in self.spec.observations}
            self._append(rows, streams[firsts], np.zeros(len(firsts), np.int64))
        back = np.arange(self.written, self.written + count) - previous
        if is_one_stream:
            back[1:][~begins[1:]] = 1
        rows = {key: after[key] for key in self.spec.observations}
        rows |= {"reward": after["reward"].view(-1), "terminated": after["terminated"].view(-1)}
        self._append(rows | {"action": steps["action"], "intervened": after["intervened"]}, streams, back)

    def _make_room_for(self, streams: np.ndarray) -> None:
        if (missing := streams.max() + 1 - len(self._newest)) > 0:
            self._newest = np.pad(self._newest, (0, missing), constant_values=-1)

    def _append(self, rows: Mapping[str, Any], streams: np.ndarray, back: np.ndarray) -> None:
        """Columns that `rows` lacks are zero."""
        start, stop, capacity = self.written, self.written + len(streams), self.capacity
        if self.storage.max_size < min(stop, capacity):
            self._allocate(min(capacity, max(stop, 2 * self.storage.max_size)))
        index, first_step = self._index, self._steps.start
        if stop - capacity > self.oldest:
            lost = self._slots(self.oldest, stop - capacity)
            first_step += int(np.count_nonzero(index["back"][lost]))
            self._links -= int(np.count_nonzero(index["forward"][lost]))
        slots, numbers = self._slots(start, stop), np.arange(start, stop)
        for key, column in self._columns.items():
            column[slots] = self._native(rows[key]) if key in rows else 0
        index["stream"][slots], index["back"][slots], index["forward"][slots] = streams, back, 0
        self.written, self._newest[streams] = stop, numbers

        step_rows = numbers[back > 0]
        self._steps = range(first_step, self._steps.stop + len(step_rows))
        index["step_rows"][self._slots(self._steps.stop - len(step_rows), self._steps.stop)] = step_rows
        linked = (back > 0) & (numbers - back >= self.oldest)
        index["forward"][(numbers - back)[linked] % capacity] = back[linked]
        self._links += int(np.count_nonzero(linked))

    def _slots(self, start: int, stop: int) -> Any:
        """Where the rows start..stop - 1 lie in the ring."""
        first = start % self.capacity
        fits = first + stop - start <= self.capacity
        return slice(first, first + stop - start) if fits else np.arange(start, stop) % self.capacity

    def _wrapped(self, rows: np.ndarray) -> np.ndarray:
        return rows % self.capacity if self.written > self.capacity else rows

    def _look_up(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._index[key].take(self._wrapped(rows))

    def read(self, key: str, rows: np.ndarray) -> Any:
        column = self._columns[key]
        return (
            column.take(self._wrapped(rows), axis=0)
            if self.device.type == "cpu"
            else column[self._native(self._wrapped(rows))]
        )

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        rng, steps = draw.rng(), np.empty(draw.size, np.int64)
        wanted: Any = slice(None)
        for _ in range(MAX_REDRAWS):
            steps[wanted] = self._draw(rng, len(steps[wanted]))
            if not self.oldest or not len(wanted := (~self._is_whole(window, steps)).nonzero()[0]):
                return self.windows(window, steps[draw.rows])
        raise CanterError(f"buffer_size={self.capacity} is too small to hold this agent's windows. Raise it.")

    def _draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        count = len(self._steps)
        if not self.recency:
            return rng.integers(count, size=size)
        return np.minimum(count * rng.power(1 + self.recency, size), count - 1).astype(np.int64)

    def _is_whole(self, window: Window, steps: np.ndarray) -> np.ndarray:
        """Whether the window at each step looks back only at rows that are still stored."""
        rows = self._look_up("step_rows", self._steps.start + steps)
        whole = np.ones(len(rows), bool)
        for _ in range(_reach(window) + 1):
            rows = rows - self._look_up("back", rows) * whole
            whole = rows >= self.oldest
        return whole

    def windows(self, window: Window, steps: np.ndarray) -> TensorDict:
        """The windows at these steps, which are counted from the oldest."""
        now, ahead = _reach(window), max(*window.observe_at, window.steps.stop, 1)
        # The rows from `now` steps back to `ahead` steps on. At either end of an episode, the chain stands still.
        chain = np.empty((now + ahead + 1, len(steps)), np.int64)
        chain[now + 1] = self._look_up("step_rows", self._steps.start + steps)
        for place in reversed(range(now + 1)):
            chain[place] = chain[place + 1] - self._look_up("back", chain[place + 1])
        for place in range(now + 1, now + ahead):
            chain[place + 1] = chain[place] + self._look_up("forward", chain[place])

        places = now + np.array(window.steps)
        led_to = chain[places + 1]
        valid = led_to != chain[places]
        if window.steps.start < 0:  # an episode's first row has no action
            led_to = np.maximum(led_to, chain[0] + self._look_up("forward", chain[0]))
        newest = now + np.array(window.observe_at)
        if window.history == 1:
            frames = chain[newest].T[..., None]
        else:  # clamp the newest frame first, so that a history at the episode's end is still a real one
            end = now + (chain[now + 1 :] != chain[now:-1]).sum(0)
            history = np.minimum(newest, end[:, None])[..., None] + np.arange(1 - window.history, 1)
            frames = chain[history, np.arange(len(steps))[:, None, None]]
        rows = Rows(frames, led_to.T, valid.T.copy(), lambda: self._last_rows(chain[-1])[:, None, None])
        return assemble(window, rows, self.read, self._columns)

    def _last_rows(self, rows: np.ndarray) -> np.ndarray:
        while (forward := self._look_up("forward", rows)).any():
            rows = rows + forward
        return rows

    def newest_observation(self, count: int) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        """Of the first `count` streams, and whether each is still stored."""
        self._make_room_for(np.array(count - 1))
        rows = self._newest[:count]
        seen = {key: torch.as_tensor(self.read(key, rows.clip(min=0))) for key in self.spec.observations}
        return seen, rows >= self.oldest

    def _on_host(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {key: torch.as_tensor(self.read(key, rows)).numpy(force=True) for key in self._columns}

    def rows(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Copies of the stored rows start..stop - 1."""
        rows = np.arange(start, stop)
        return self._on_host(rows) | {key: self._look_up(key, rows) for key in ("stream", "back")}

    def restore(self, start: int, rows: Mapping[str, np.ndarray]) -> None:
        """Put back what `rows` returned, in order."""
        if start > self.written:
            self._allocate(min(self.capacity, max(start, self.storage.max_size)))
            self._floor = self.written = start
        self._make_room_for(rows["stream"])
        for first in range(0, len(rows["back"]), self.capacity):
            part = {key: column[first : first + self.capacity] for key, column in rows.items()}
            self._append(part, part["stream"], part["back"])

    def episodes(self) -> Iterator[dict[str, np.ndarray]]:
        """Each stored episode, oldest first. Row t has an observation and the step taken from it; the last has none."""
        rows = np.arange(self.oldest, self.written)
        back, forward = self._look_up("back", rows), self._look_up("forward", rows)
        for row in rows[((back == 0) | (rows - back < self.oldest)) & (forward > 0)].tolist():
            chain = [row]
            while distance := int(forward[chain[-1] - self.oldest]):
                chain.append(chain[-1] + distance)
            episode = self._on_host(np.array(chain))
            yield episode | {
                key: np.concatenate([episode[key][1:], np.zeros_like(episode[key][:1])]) for key in STEP_KEYS
            }


def _reach(window: Window) -> int:
    """How many steps a window looks back."""
    return max(window.history - 1 - min(*window.observe_at, 0), -window.steps.start, 0)
