"""Soft Actor-Critic (Haarnoja et al., 2018), by default in the form of XQC (Palenicek et al., 2025).

XQC adds batch normalisation, unit-length weights and a categorical critic on scaled rewards. Critic ensembles
and subsets follow REDQ (Chen et al., 2021) and RLPD (Ball et al., 2023). One departure from XQC: rewards are
scaled as in SimbaV2 (Lee et al., 2025), which also keeps the largest return seen within the atoms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.base import Agent, Metrics, Observation, Policy, observation_at, pure
from canter.agents.config import RLConfig
from canter.agents.networks.actions import ActionScale
from canter.agents.networks.mlp import ACTIVATIONS, MLP, NORMS, check_subset, draw_members
from canter.agents.networks.perception import Features, Preprocessor, Privileged
from canter.agents.networks.targets import Target
from canter.agents.networks.values import CategoricalValue, ScalarValue
from canter.agents.optim import Adam
from canter.agents.returns import RewardScale, n_step_return
from canter.utils.errors import CanterError
from canter.utils.options import option
from canter.utils.spec import Spec, Window

if TYPE_CHECKING:
    from tensordict import TensorDict

VALUE_LIMIT = 5.0  # scaled returns lie within ±this


@dataclass
class SACConfig(RLConfig):
    utd_ratio: float = option(2.0, "Critic updates per decision.", gt=0)
    actor_update_freq: int = option(3, "Critic updates per actor and temperature update.", ge=1)
    critic_dims: list[int] = option([512] * 4, "Hidden widths of each critic.", ge=1)
    actor_dims: list[int] = option([256] * 4, "Hidden widths of the actor.", ge=1)
    norm: str = option("bn", "Normalisation of hidden layers: layer, batch or none.", choices=NORMS)
    activation: str = option("relu", "Activation of hidden layers.", choices=tuple(ACTIVATIONS))
    project_weights: bool = option(True, "Keep every unit's incoming weights at length 1.")
    num_critics: int = option(2, "Critics in the ensemble.", ge=1)
    q_sample_size: int = option(2, "Target critics drawn for each update; their minimum counts.", ge=1)
    actor_q: str = option("min", "How the actor combines the critics.", choices=("min", "mean"))
    num_atoms: int = option(
        101, "Atoms of the categorical critic; 1 is a scalar critic on raw rewards.", ge=1
    )
    tau: float = option(0.005, "Rate at which the target critics follow.", gt=0, le=1)
    lr: float = option(3e-4, "Learning rate of critics, actor and temperature.", gt=0)
    lr_end_factor: float = option(0.1, "The learning rate falls linearly to this share of `lr`.", gt=0, le=1)
    lr_decay_updates: int = option(1_000_000, "Updates over which it falls, whatever the budget.", ge=1)
    init_temperature: float = option(0.01, "The entropy's weight at the start.", gt=0)
    target_entropy: float = option(-0.5, "The entropy that the temperature aims at, per action dimension.")
    entropy_backup: bool = option(True, "Count future entropy in the critic's target.")
    log_std_min: float = option(-10.0, "Lowest log standard deviation of the actor; the highest is 2.", lt=2)
    gripper_choices: int | None = option(
        None,
        "The last action entry takes only this many evenly spaced values, with a critic of its own.",
        ge=2,
    )
    gripper_penalty: float = option(0.02, "That critic's cost for each new order to open or close.", ge=0)

    def check(self) -> None:
        super().check()
        check_subset(self.q_sample_size, self.num_critics)
        if self.norm == "bn" and self.batch_size < 2:
            raise CanterError("agent.norm=bn needs agent.batch_size of 2 or more.")

    def build(self, spec: Spec) -> "SAC":
        from canter.agents.gripper import GripperSAC

        return (GripperSAC if self.gripper_choices else SAC)(self, spec)

    def build_policy(self, spec: Spec) -> "GaussianPolicy":
        from canter.agents.gripper import GripperPolicy

        if self.gripper_choices:
            return GripperPolicy(self, self.for_policy(spec))
        return GaussianPolicy(self, self.for_policy(spec), spec.action_dim)


class GaussianPolicy(Policy):
    def __init__(self, cfg: SACConfig, spec: Spec, action_dim: int) -> None:
        super().__init__()
        self.log_std_min = cfg.log_std_min
        self.inputs = Preprocessor(cfg, spec)
        self.input_spec, self.n_obs_steps = spec, self.inputs.history
        self.features = Features(cfg, spec, self.inputs)
        self.actor = MLP([self.features.width, *cfg.actor_dims, 2 * action_dim], cfg.norm, cfg.activation)
        self.scale, self.action_dim = ActionScale(spec), action_dim

    def gaussian(self, z: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, before the tanh."""
        mean, spread = self.actor(z, training).chunk(2, -1)
        return mean, self.log_std_min + (2 - self.log_std_min) * (2 * spread).sigmoid()

    def sample(self, z: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """An action in [-1, 1], and its log-probability."""
        mean, log_std = self.gaussian(z, training)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh²u), without cancellation
        return u.tanh(), -(0.5 * noise.square() + 0.5 * math.log(2 * math.pi) + log_std + log_slope).sum(-1)

    def act(self, z: Tensor, explore: bool) -> Tensor:
        mean, log_std = self.gaussian(z)
        return (mean + log_std.exp() * torch.randn_like(mean) if explore else mean).tanh()

    @pure
    def forward(self, observation: Observation, explore: bool = False) -> Tensor:
        return self.scale.to_robot(self.act(self.features(self.inputs(observation)), explore))[:, None]


class SAC(Agent):
    """`z` is an observation's features: its state, and what the critics' losses have taught its cameras' encoders."""

    cfg: SACConfig
    policy: GaussianPolicy

    def __init__(self, cfg: SACConfig, spec: Spec) -> None:
        super().__init__(cfg, spec)
        self.policy = policy = cfg.build_policy(spec)
        self.window = Window(tuple(spec.observations), range(cfg.nstep), (0, cfg.nstep), policy.n_obs_steps)
        self.privileged = Privileged(cfg, spec, policy.n_obs_steps)
        inputs = policy.features.width + self.privileged.size + policy.action_dim
        sizes = [inputs, *cfg.critic_dims, cfg.num_atoms]
        self.critics = MLP(sizes, cfg.norm, cfg.activation, members=cfg.num_critics)
        if cfg.project_weights:
            for network in (policy.actor, self.critics):
                network.orthogonal_()
                network.project_()
        value_networks = self.value_networks()
        self.targets = Target(value_networks, statistics=False)
        self.value = CategoricalValue(cfg.num_atoms, VALUE_LIMIT) if cfg.num_atoms > 1 else ScalarValue()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(cfg.init_temperature)))

        self.critic_optimiser = self._optimiser(list(value_networks.parameters()), period=1)
        actor_weights = [*policy.actor.parameters(), self.log_temperature]
        self.actor_optimiser = self._optimiser(actor_weights, period=cfg.actor_update_freq)
        self.reward_scale = RewardScale(cfg.gamma, VALUE_LIMIT if cfg.num_atoms > 1 else None, self.counters)

    def value_networks(self) -> nn.ModuleDict:
        """What the critics' losses train, and the targets follow."""
        if self.policy.action_dim != self.spec.action_dim:
            raise CanterError(f"agent.gripper_choices needs {type(self).__name__} to derive from GripperSAC.")
        return nn.ModuleDict({"q": self.critics, "features": self.policy.features})

    def _optimiser(self, weights: list[nn.Parameter], period: int) -> Adam:
        def decay(steps: Tensor) -> Tensor:
            progress = (steps * (period / self.cfg.lr_decay_updates)).clamp(max=1)
            return 1 - (1 - self.cfg.lr_end_factor) * progress

        return Adam(weights, self.cfg.lr, schedule=decay)

    def update(self, batch: "TensorDict") -> Metrics:
        self.counters["updates"] += 1
        metrics, z = self.update_critics(batch)
        if self.counters["updates"] % self.cfg.actor_update_freq == 0:
            metrics |= self.update_actor(batch, z)
        return metrics

    @pure
    def update_critics(self, batch: "TensorDict") -> tuple[Metrics, Tensor]:
        with self.mixed_precision():
            obs, next_obs = (self.policy.inputs(observation_at(batch, i), augment=True) for i in (0, 1))
            z = self.policy.features(obs, training=True)
            with torch.no_grad():
                next_z = self.policy.features(next_obs, training=True)
                target_next_z = self.targets.copy["features"](next_obs, training=True)
            losses = self.value_losses(batch, z, next_z, target_next_z)
        self.critic_optimiser.minimise(reduce(torch.add, losses.values()))
        if self.cfg.project_weights:
            self.critics.project_()
        self.targets.soft_update(self.cfg.tau)
        return {name: loss.detach() for name, loss in losses.items()}, z.detach()

    @pure
    def update_actor(self, batch: "TensorDict", z: Tensor) -> Metrics:
        with self.mixed_precision():
            loss, metrics = self.actor_loss(batch, z)
        self.actor_optimiser.minimise(loss)
        if self.cfg.project_weights:
            self.policy.actor.project_()
        return {name: value.detach() for name, value in metrics.items()}

    def value_losses(self, batch: "TensorDict", z: Tensor, next_z: Tensor, target_next_z: Tensor) -> Metrics:
        return {"critic_loss": self.critic_loss(batch, z, next_z, target_next_z)}

    def critic_loss(self, batch: "TensorDict", z: Tensor, next_z: Tensor, target_next_z: Tensor) -> Tensor:
        cfg, size = self.cfg, len(z)
        action = self.policy.scale.to_unit(batch["action"][:, 0])[:, : self.policy.action_dim]
        with torch.no_grad():
            next_action, next_log_prob = self.policy.sample(next_z)
        inputs = torch.cat([self.privileged(z, batch, 0), action], 1)
        target_inputs = torch.cat([self.privileged(target_next_z, batch, 1), next_action], 1)
        if cfg.norm == "bn":  # one joint batch, so that both halves share their statistics
            target_inputs = torch.cat([inputs, target_inputs])
            inputs = torch.cat([inputs, torch.cat([self.privileged(next_z, batch, 1), next_action], 1)])

        with torch.no_grad():
            reward, discount = n_step_return(batch, cfg.gamma, cfg.nstep)
            reward = self.reward_scale(reward)
            if cfg.entropy_backup:
                reward = reward - discount * self.log_temperature.exp() * next_log_prob
            members = draw_members(cfg.num_critics, cfg.q_sample_size, self.device)
            next_q = self.targets.copy["q"](target_inputs, training=True, members=members)[:, -size:]
            target = self.value.target(next_q, reward, discount)
        return self.value.loss(self.critics(inputs, training=True)[:, :size], target)

    def actor_loss(self, batch: "TensorDict", z: Tensor) -> tuple[Tensor, Metrics]:
        """The actor's loss plus the temperature's, which share no weights."""
        action, log_prob = self.policy.sample(z, training=True)
        values = self.value.mean(self.critics(torch.cat([self.privileged(z, batch, 0), action], 1)))
        q = (values.amin(0) if self.cfg.actor_q == "min" else values.mean(0)).mean()
        temperature, entropy = self.log_temperature.exp(), -log_prob.mean()
        loss = -temperature.detach() * entropy - q
        temperature_loss = temperature * (entropy.detach() - self.cfg.target_entropy * self.spec.action_dim)
        metrics = {"actor_loss": loss, "q": q, "entropy": entropy, "temperature": temperature}
        return loss + temperature_loss, metrics

    def observe_batch(self, steps: "TensorDict", episodes: int) -> None:
        super().observe_batch(steps, episodes)
        self.reward_scale.observe(steps)
        self.policy.inputs.observe(steps)
        self.privileged.observe(steps)

    def calibrate(self, sample: Callable[[Window], "TensorDict"]) -> None:
        self.reward_scale.calibrate(sample)

    def diagnose(self, batch: "TensorDict") -> dict[str, float]:
        z = self.policy.features(self.policy.inputs(observation_at(batch, 0)))
        inputs = torch.cat([self.privileged(z, batch, 0), self.policy.sample(z)[0]], 1)
        values = self.value.mean(self.critics(inputs))
        return {
            "q_spread": (values.amax(0) - values.amin(0)).mean().item(),
            "reward_scale": self.reward_scale.scale.item(),
        }
