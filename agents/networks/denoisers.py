"""The networks that denoise a chunk of actions, [batch, horizon, action_dim].

Both are steered by FiLM: a scale and a shift for each block. These are the sum of a part from the timestep
and a part from the observations, so sampling computes each part once and not once per step.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.networks.mlp import Linear, mish


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[..., None] * torch.logspace(0, -4, width // 2, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


class Denoiser(nn.Module):
    last: nn.Module

    def __init__(self, context: int, timestep_width: int, block_widths: Sequence[int]) -> None:
        super().__init__()
        self.timestep_width = timestep_width
        self.film_sizes = [width for width in block_widths for _ in ("scale", "shift")]
        self.timestep_mlp = nn.Sequential(
            Linear(timestep_width, 4 * timestep_width),
            nn.Mish(),
            Linear(4 * timestep_width, timestep_width),
            nn.Mish(),
        )
        self.timestep_film = Linear(timestep_width, sum(self.film_sizes))
        self.context_film = Linear(context, sum(self.film_sizes), bias=False)

    @property
    def output(self) -> Linear:
        """The layer that gives the chunk."""
        return [layer for layer in self.last.modules() if isinstance(layer, Linear)][-1]

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        return self.timestep_film(self.timestep_mlp(sinusoids(timesteps, self.timestep_width)))

    def embed_context(self, context: Tensor) -> Tensor:
        return self.context_film(mish(context))


class ResidualMLP(Denoiser):
    """Treats the chunk as one vector. The observations have two layers of their own, which run only once."""

    def __init__(self, chunk: int, context: int, timestep_width: int, widths: Sequence[int]) -> None:
        width = widths[0]
        super().__init__(width, timestep_width, [width] * len(widths))
        self.context = nn.Sequential(Linear(context, width), nn.SiLU(), Linear(width, width))
        self.first, self.last = Linear(chunk, width), Linear(width, chunk)
        self.blocks = nn.ModuleList(
            nn.Sequential(Linear(width, inner), nn.SiLU(), Linear(inner, width)) for inner in widths
        )

    def embed_context(self, context: Tensor) -> Tensor:
        return self.context_film(F.silu(self.context(context)))

    def forward(self, chunk: Tensor, film: Tensor) -> Tensor:
        x, films = self.first(chunk.flatten(1)).float(), iter(film.split(self.film_sizes, -1))
        for block in self.blocks:
            normed, scale, shift = F.layer_norm(x, x.shape[1:]), next(films), next(films)
            x = x + block(torch.addcmul(normed + shift, normed, scale))
        return self.last(x).view(chunk.shape)


def _is_one_chunk(x: Tensor) -> bool:
    """Whether this is inference for one robot on a CPU, whose time goes to overheads and memory reads."""
    return x.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_exporting() and len(x) == 1


class Conv(Linear):
    """A convolution over time of [batch, time, channels] as one matrix product.

    Chunks are short, and a CPU's convolution kernels spend most of their time on rearranging the weights.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(kernel * inputs, outputs)
        self.kernel, self.stride = kernel, stride

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        (_, time, channels), kernel = x.shape, self.kernel
        padded = torch.constant_pad_nd(x, (0, 0, kernel // 2, kernel // 2))
        if not _is_one_chunk(x):
            shifted = [padded[:, tap : tap + time : self.stride] for tap in range(kernel)]
            return super().forward(torch.cat(shifted, -1))
        # A product with so few rows would run on one thread. As a batch of partial sums it uses all of them.
        piece = channels // math.gcd(channels, 2)
        shape = kernel * channels // piece, -(-time // self.stride), piece
        taps = padded.contiguous().as_strided(shape, (piece, self.stride * channels, 1))
        return torch.bmm(taps, self.weight.view(shape[0], piece, -1)).sum(0, keepdim=True).add_(self.bias)  # type: ignore[arg-type]


class Doubling(Linear):
    """A transposed convolution with kernel 4, stride 2 and padding 1."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 4 * width, bias=False)
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        before, even, odd, after = super().forward(x).chunk(4, -1)
        pairs = [even + F.pad(after, (0, 0, 1, -1)), odd + F.pad(before, (0, 0, -1, 1))]
        return torch.stack(pairs, 2).flatten(1, 2) + self.shift


class Unit(Conv):
    """Convolution, GroupNorm and Mish."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel)
        self.gain, self.shift = nn.Parameter(torch.ones(outputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        x = super().forward(x).mT
        if _is_one_chunk(x):
            return F.mish(torch.group_norm(x.contiguous(), 8, self.gain, self.shift)).mT
        image = x.unsqueeze(-1)  # with its channels last, which needs no copy
        return mish(torch.group_norm(image, 8, self.gain, self.shift).squeeze(-1).mT)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.one, self.two = Unit(inputs, outputs, kernel), Unit(outputs, outputs, kernel)
        self.skip = nn.Identity() if inputs == outputs else Linear(inputs, outputs)

    def forward(self, x: Tensor, films: Iterator[Tensor]) -> Tensor:
        scale, shift = next(films), next(films)
        return self.two(torch.addcmul(shift, self.one(x), scale)) + self.skip(x)


class UNet(Denoiser):
    """The temporal U-Net of Chi et al. (2023)."""

    def __init__(
        self, action_dim: int, context: int, timestep_width: int, widths: Sequence[int], kernel: int
    ) -> None:
        down = list(pairwise([action_dim, *widths]))
        up = [(2 * wide, narrow) for wide, narrow in pairwise(reversed(widths))]
        stages = [*down, (widths[-1], widths[-1]), *up]
        super().__init__(context, timestep_width, [outputs for _, outputs in stages for _ in range(2)])
        self.blocks = nn.ModuleList(Block(i, b, kernel) for a, b in stages for i in (a, b))
        self.halvings = nn.ModuleList(Conv(width, width, 3, stride=2) for width in widths[:-1])
        self.doublings = nn.ModuleList(Doubling(width) for _, width in up)
        self.last = nn.Sequential(Unit(widths[0], widths[0], kernel), Linear(widths[0], action_dim))

    def forward(self, x: Tensor, film: Tensor) -> Tensor:
        films, blocks = iter(film[:, None].split(self.film_sizes, -1)), iter(self.blocks)

        def stage(x: Tensor) -> Tensor:
            x = next(blocks)(x, films)
            return next(blocks)(x, films)

        saved = [x := stage(x)]
        for halve in self.halvings:
            saved.append(x := stage(halve(x)))
        x = stage(x)
        for double in self.doublings:
            x = double(stage(torch.cat([x, saved.pop()], -1)))
        return self.last(x)
