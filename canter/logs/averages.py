"""Means of update metrics, read from the device once per row and not once per update."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from canter.training.ranks import Ranks
from canter.utils.errors import CanterError


class Averages:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.totals: dict[str, list[float]] = {}  # name: [sum, count]; a checkpoint holds these
        self._pending: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(self, metrics: dict[str, Tensor]) -> None:
        for name, value in metrics.items():
            self._pending[name].append(value)

    def fetch(self, update: int) -> None:
        """Fetch what is pending, and stop the run if any of it is not finite."""
        for name, values in self._pending.items():
            total = self.ranks.mean(torch.stack(values).cpu().double().sum()).item()
            if not math.isfinite(total):
                raise CanterError(
                    f"train/{name} became {total} by update {update}, so training has diverged. The last good "
                    "checkpoint is kept. Try a lower learning rate, or precision=fp32."
                )
            before, count = self.totals.get(name, (0.0, 0))
            self.totals[name] = [before + total, count + len(values)]
        self._pending.clear()

    def take(self, update: int) -> dict[str, float]:
        """The means since the last call."""
        self.fetch(update)
        totals, self.totals = self.totals, {}
        return {f"train/{name}": total / count for name, (total, count) in totals.items()}
