"""Two ways for a critic to express a value: one number, or a distribution over fixed atoms."""

import torch
from torch import Tensor, nn


class ScalarValue(nn.Module):
    """Outputs are [critics, batch, 1], and learn by squared error."""

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def target(self, next_outputs: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """reward + discount * the lowest critic's value."""
        return reward + discount * self.mean(next_outputs).amin(0)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (self.mean(outputs) - target).square().mean(1).sum()


class CategoricalValue(nn.Module):
    """Outputs are [critics, batch, atoms] logits, and learn by cross-entropy (Bellemare et al., 2017)."""

    atoms: Tensor

    def __init__(self, count: int, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("atoms", torch.linspace(-limit, limit, count))

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.atoms).sum(-1)

    def target(self, next_outputs: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """The distribution of the critic with the lowest mean, moved and split between neighbouring atoms."""
        masses = next_outputs.softmax(-1)
        lowest = (masses * self.atoms).sum(-1, keepdim=True).argmin(0, keepdim=True)
        mass = masses.gather(0, lowest.expand(1, *masses.shape[1:]))[0]
        top = len(self.atoms) - 1
        moved = reward[:, None] + discount[:, None] * self.atoms
        position = ((moved + self.limit) * (top / (2 * self.limit))).clamp(0, top)
        if mass.is_cuda:  # where a scatter adds in any order, so that no two runs would be equal
            nearness = 1 - (position[..., None] - torch.arange(top + 1, device=mass.device)).abs()
            return (mass[..., None] * nearness.clamp(min=0)).sum(1)
        below = position.long().clamp(0, top - 1)  # in range even for NaN, which then shows in the loss
        upper = mass * (position - below)
        return torch.zeros_like(mass).scatter_add_(1, below, mass - upper).scatter_add_(1, below + 1, upper)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return -(target * outputs.log_softmax(-1)).sum(-1).mean(1).sum()
