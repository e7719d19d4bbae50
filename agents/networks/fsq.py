"""Finite scalar quantisation (Mentzer et al., 2023)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FSQ(nn.Module):
    """Rounds `groups` groups of len(levels) channels, each to its number of levels, into [-1, 1]."""

    half_range: Tensor
    offset: Tensor
    shift: Tensor
    half_levels: Tensor

    def __init__(self, levels: Sequence[int], groups: int) -> None:
        super().__init__()
        self.levels = list(levels)
        # One constant per latent entry: broadcasting over a last axis of two channels would not vectorise.
        count = torch.tensor(self.levels).repeat(groups)
        self.register_buffer("half_range", 1.001 * (count - 1) / 2)
        self.register_buffer("offset", 0.5 * (count % 2 == 0))
        self.register_buffer("shift", torch.atanh(self.offset / self.half_range))
        self.register_buffer("half_levels", (count // 2).float())

    def forward(self, x: Tensor) -> Tensor:
        # half_range * tanh(x + shift) - offset, through the sigmoid, which is faster on a CPU.
        squashed = torch.add(2 * self.shift, x, alpha=2).sigmoid()
        bounded = torch.addcmul(-self.half_range - self.offset, squashed, 2 * self.half_range)
        # The gradient skips the rounding, but not the tanh.
        return (bounded + (bounded.round() - bounded).detach()) / self.half_levels

    def share_in_use(self, latents: Tensor) -> float:
        """The share of its codes that a group takes in this batch, averaged over groups."""
        digits = ((latents + 1) * self.half_levels).round().unflatten(1, (-1, len(self.levels)))
        radix = digits.new_tensor([math.prod(self.levels[:index]) for index in range(len(self.levels))])
        codes = (digits * radix).sum(-1).sort(0).values
        return (1 + (codes.diff(dim=0) != 0).sum(0)).float().mean().item() / math.prod(self.levels)
