"""Means of update metrics, read from a GPU once per row and not once per update."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from canter.training.ranks import Ranks
from canter.utils.errors import CanterError


class Averages:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.totals: dict[str, list[float]] = {}  # name: [sum, count]; a checkpoint holds these
        self._pending: defaultdict[str, list[Any]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Any] | None) -> None:
        for name, value in () if metrics is None else metrics.items():
            try:
                self._pending[name].append(_number(value))
            except (RuntimeError, TypeError, ValueError):
                raise CanterError(f"The agent's metric {name!r} is {value!r:.60}, not one number.") from None

    def fetch(self, update: int) -> None:
        """Read what is pending, and stop the run if any of it is not finite."""
        pending = {name: _floats(values) for name, values in self._pending.items()}
        self._pending.clear()
        for part in self._of_all_ranks(pending):  # a branch may leave a metric out on some ranks
            for name, values in part.items():
                total, count = self.totals.get(name, (0.0, 0))
                total = reduce(
                    add, values, total
                )  # in order, so that a checkpoint in between changes no digit
                if not math.isfinite(total):
                    raise CanterError(
                        f"train/{name} became {total} by update {update}, so training has diverged. The last good "
                        "checkpoint is kept. Try a lower learning rate, or precision=fp32."
                    )
                self.totals[name] = [total, count + len(values)]

    def _of_all_ranks(self, pending: dict[str, Any]) -> list[dict[str, Any]]:
        if self.ranks.count == 1:
            return [pending]
        text = json.dumps(pending).encode()
        (size,) = self.ranks.highest(len(text))
        slots = [
            text.ljust(size) if rank == self.ranks.rank else bytes(size) for rank in range(self.ranks.count)
        ]
        joined = bytes(self.ranks.highest(*b"".join(slots)))
        return [json.loads(joined[start : start + size]) for start in range(0, len(joined), size)]

    def take(self, update: int) -> dict[str, float]:
        """The means since the last call."""
        self.fetch(update)
        totals, self.totals = self.totals, {}
        return {f"train/{name}": total / count for name, (total, count) in totals.items()}


def _number(value: Any) -> float | Tensor:
    """On a GPU, a copy that stays there: the agent may write into its own tensor before that is read."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.item() if value.is_cpu else value.detach().reshape(()).to(torch.float32, copy=True)


def _floats(values: list[Any]) -> list[float]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    fetched = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(fetched) if isinstance(value, Tensor) else value for value in values]
