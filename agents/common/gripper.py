"""HIL-SERL's gripper (Luo et al., 2024): a few discrete commands, learnt by double DQN beside SAC."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.agents.networks.mlp import MLP


class GripperCritic(nn.Module):
    """One value for each command. The commands are evenly spaced in [-1, 1]; of an odd number, 0 means stay."""

    commands: Tensor

    def __init__(self, sizes: Sequence[int], choices: int, activation: str) -> None:
        super().__init__()
        self.values = MLP([*sizes, choices], "ln", activation)
        self.register_buffer("commands", torch.linspace(-1, 1, choices))

    def forward(self, features: Tensor) -> Tensor:
        return self.values(features)

    def greedy(self, features: Tensor) -> Tensor:
        """The best command, as [batch, 1]."""
        return self.commands[self(features).argmax(1, keepdim=True)]

    def choice(self, command: Tensor) -> Tensor:
        """The index of the nearest command."""
        return (command[..., None] - self.commands).abs().argmin(-1)

    def toggles(self, previous: Tensor, command: Tensor) -> Tensor:
        """Whether `command` is a new order to open or close."""
        chosen = self.choice(command)
        return (chosen != self.choice(previous)) & (2 * chosen != len(self.commands) - 1)
