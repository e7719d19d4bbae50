"""Batches with fixed shares from several buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from tensordict import TensorDict

from canter.buffers.windows import Buffer, Draw
from canter.utils.spec import Window


@dataclass
class Mix:
    """Each buffer fills its weight's share of every batch. An empty one leaves its share to the others."""

    buffers: Sequence[Buffer]
    weights: Sequence[float] | None = None  # None draws every step equally often

    def __len__(self) -> int:
        return sum(map(len, self.buffers))

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        lengths = [len(buffer) for buffer in self.buffers]
        if not any(lengths[1:]):  # as in every update of a run without demonstrations
            return self.buffers[0].sample(window, replace(draw, seed=(*draw.seed, 1)))
        sizes = np.array(lengths)
        weights = sizes if self.weights is None else (sizes > 0) * self.weights
        # One random shift rounds all edges, so a share below one row still gets its due on average.
        edges = np.cumsum([0, *weights]) / weights.sum() * draw.size + draw.rng().random()
        edges = np.minimum(edges.astype(int), draw.size).tolist()
        low, high, _ = draw.rows.indices(draw.size)
        parts = []
        for index, buffer in enumerate(self.buffers):
            start, stop = edges[index : index + 2]
            rows = slice(max(low, start) - start, min(high, stop) - start)
            if rows.start < rows.stop:
                part = replace(draw, seed=(*draw.seed, index + 1), size=stop - start, rows=rows)
                parts.append(buffer.sample(window, part))
        if len(parts) == 1:
            return parts[0]
        devices = {part["valid"].device for part in parts} - {torch.device("cpu")}  # of replay on a GPU
        return torch.cat([part.to(*devices) for part in parts] if devices else parts)
