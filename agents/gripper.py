"""HIL-SERL's gripper (Luo et al., 2024): a few discrete commands, learnt by double DQN beside SAC."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.base import Metrics
from canter.agents.networks.mlp import MLP
from canter.agents.returns import n_step_return
from canter.agents.sac import SAC, GaussianPolicy, SACConfig
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from tensordict import TensorDict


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


class GripperPolicy(GaussianPolicy):
    """The last action entry is the gripper's best command. The actor makes the others."""

    def __init__(self, cfg: SACConfig, spec: Spec) -> None:
        super().__init__(cfg, spec, spec.action_dim - 1)
        assert cfg.gripper_choices is not None
        self.gripper = GripperCritic(
            [self.features.width, *cfg.actor_dims], cfg.gripper_choices, cfg.activation
        )

    def act(self, z: Tensor, explore: bool) -> Tensor:
        return torch.cat([super().act(z, explore), self.gripper.greedy(z)], 1)


class GripperSAC(SAC):
    policy: GripperPolicy

    def __init__(self, cfg: SACConfig, spec: Spec) -> None:
        super().__init__(cfg, spec)
        self.window = replace(
            self.window, steps=range(-1, cfg.nstep)
        )  # a toggle is relative to the step before

    def value_networks(self) -> nn.ModuleDict:
        return nn.ModuleDict(
            {"q": self.critics, "features": self.policy.features, "gripper": self.policy.gripper}
        )

    def random_actions(self, count: int) -> Tensor:
        actions, choices = super().random_actions(count), len(self.policy.gripper.commands)
        commands = torch.linspace(self.spec.action_low[-1], self.spec.action_high[-1], choices)
        actions[:, -1] = commands[torch.randint(choices, (count,))]
        return actions

    def value_losses(self, batch: "TensorDict", z: Tensor, next_z: Tensor, target_next_z: Tensor) -> Metrics:
        previous = batch["action"][:, 0]
        batch = batch.copy().update(
            {key: batch[key][:, 1:] for key in ("action", "reward", "terminated", "valid")}
        )
        losses = super().value_losses(batch, z, next_z, target_next_z)
        return losses | {"gripper_loss": self.gripper_loss(batch, previous, z, next_z, target_next_z)}

    def gripper_loss(
        self, batch: "TensorDict", previous: Tensor, z: Tensor, next_z: Tensor, target_next_z: Tensor
    ) -> Tensor:
        gripper, to_unit = self.policy.gripper, self.policy.scale.to_unit
        before, command = to_unit(previous)[:, -1], to_unit(batch["action"][:, 0])[:, -1]
        with torch.no_grad():
            reward, discount = n_step_return(batch, self.cfg.gamma, self.cfg.nstep)
            reward = reward - self.cfg.gripper_penalty * gripper.toggles(before, command)
            best = gripper(next_z).argmax(1, keepdim=True)
            target = reward + discount * self.targets.copy["gripper"](target_next_z).gather(1, best)[:, 0]
        return F.mse_loss(gripper(z).gather(1, gripper.choice(command)[:, None])[:, 0], target)
