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

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """A query with a batch of one is broadcast. `mask` is [batch, keys], and false for padding."""
        projected = self.query(query).expand(key.shape[0], -1, -1), self.key(key), self.value(value)
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in projected)
        mask = None if mask is None else mask[:, None, None]
        # A GPU's fused kernels add up their gradients in any order, so that no two runs would be equal.
        with sdpa_kernel(SDPBackend.MATH) if q.is_cuda and q.requires_grad else nullcontext():
            attended = F.scaled_dot_product_attention(q, k, v, mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Self-attention, cross-attention in a decoder, and an MLP, each followed by a residual sum and LayerNorm."""

    def __init__(self, width: int, heads: int, feedforward: int, decoder: bool = False) -> None:
        super().__init__()
        self.self_attention = Attention(width, heads)
        self.cross_attention = Attention(width, heads) if decoder else None
        self.up, self.down = _xavier(width, feedforward), _xavier(feedforward, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + decoder))

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        dropout_p: float,
        mask: Tensor | None = None,
        memory: tuple[Tensor, Tensor] | None = None,
        num_outputs: int | None = None,
    ) -> Tensor:
        """`memory` is cross-attention's keys and values. Only the first `num_outputs` tokens are computed."""
        keys = x + positions
        attended = self.self_attention(keys[:, :num_outputs], keys, x, mask)
        if memory is not None and dropout_p:  # the batch shares a decoder's input, but not its dropout
            attended = attended.expand(memory[0].shape[0], -1, -1)
        x = self.norms[0](x[:, :num_outputs] + dropout(attended, dropout_p))
        if self.cross_attention is not None and memory is not None:
            x = self.norms[1](x + dropout(self.cross_attention(x + positions, *memory), dropout_p))
        return self.norms[-1](x + dropout(self.down(dropout(self.up(x).relu_(), dropout_p)), dropout_p))
