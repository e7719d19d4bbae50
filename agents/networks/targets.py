"""Slowly moving copies of networks."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class Target(nn.Module):
    """Called like its source, whose weights it follows by an exponential moving average."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.copy: Any = copy.deepcopy(source).requires_grad_(False)
        # Plain lists, so that the source's weights are not saved a second time.
        self._own: list[Tensor] = list(self.copy.parameters())
        self._source: list[Tensor] = list(source.parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.copy(*args, **kwargs)

    @torch.no_grad()
    def soft_update(self, tau: float) -> None:
        if self._own:
            torch._foreach_lerp_(self._own, self._source, tau)
