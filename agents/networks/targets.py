"""Slowly moving copies of networks."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_RUNNING = ("mean", "variance", "running_mean", "running_var")  # of batch normalisation, canter's and torch's


class Target(nn.Module):
    """Called like its source, whose weights and batch statistics it follows by an exponential moving average.

    A target that only runs with `training=True` never reads its statistics, and may go without `statistics`.
    """

    def __init__(self, source: nn.Module, statistics: bool = True) -> None:
        super().__init__()
        self.copy: Any = copy.deepcopy(source).requires_grad_(False)
        # Plain lists, so that the source's weights are not saved a second time.
        self._own, self._source = (_followed(network, statistics) for network in (self.copy, source))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.copy(*args, **kwargs)

    @torch.no_grad()
    def soft_update(self, tau: float) -> None:
        if self._own:
            torch._foreach_lerp_(self._own, self._source, tau)


def _followed(network: nn.Module, statistics: bool) -> list[Tensor]:
    running = [buffer for name, buffer in network.named_buffers() if name.rpartition(".")[2] in _RUNNING]
    return [*network.parameters(), *(running if statistics else [])]
