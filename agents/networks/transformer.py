"""The transformer of DETR (Carion et al., 2020): positions are added to queries and keys, never to values."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from canter.agents.networks.denoisers import sinusoids
from canter.agents.networks.mlp import Linear
from canter.agents.networks.noise import dropout


def _xavier(inputs: int, outputs: int) -> Linear:
    layer = Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    return layer


def grid_positions(rows: int, columns: int, width: int) -> Tensor:
    """[rows * columns, width]: half of the channels tell the row, and half the column."""
    cells = torch.cartesian_prod(*(2 * math.pi * torch.arange(1, n + 1) / n for n in (rows, columns)))
    return sinusoids(cells, width // 2).flatten(1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (_xavier(width, width) for _ in range(4))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
        """A query with a batch of one is asked of every row. `visible` is [batch, keys]."""
        projected = self.query(query).expand(key.shape[0], -1, -1), self.key(key), self.value(value)
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in projected)
        mask = None if visible is None else visible[:, None, None]
        # A GPU's fused kernels add up their gradients in any order, so that no two runs would be equal.
        with sdpa_kernel(SDPBackend.MATH) if q.is_cuda and q.requires_grad else nullcontext():
            attended = F.scaled_dot_product_attention(q, k, v, mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Self-attention, attention to a memory if it is a decoder's, and an MLP. Each sum is then normalised."""

    def __init__(self, width: int, heads: int, inner: int, decoder: bool = False) -> None:
        super().__init__()
        self.attend = Attention(width, heads)
        self.recall = Attention(width, heads) if decoder else None
        self.up, self.down = _xavier(width, inner), _xavier(inner, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + decoder))

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        rate: float,
        visible: Tensor | None = None,
        memory: tuple[Tensor, Tensor] | None = None,
        wanted: int | None = None,
    ) -> Tensor:
        """`rate` is dropout's, `memory` is keys and values, and only the first `wanted` tokens are returned."""
        placed = x + positions
        change = self.attend(placed[:, :wanted], placed, x, visible)
        if memory is not None and rate:  # a decoder starts from one row for the whole batch
            change = change.expand(memory[0].shape[0], -1, -1)
        x = self.norms[0](x[:, :wanted] + dropout(change, rate))
        if self.recall is not None and memory is not None:
            x = self.norms[1](x + dropout(self.recall(x + positions, *memory), rate))
        return self.norms[-1](x + dropout(self.down(dropout(self.up(x).relu_(), rate)), rate))
