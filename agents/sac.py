"""Soft Actor-Critic (Haarnoja et al., 2018), by default in the form of XQC (Palenicek et al., 2025).

XQC adds batch normalisation, unit-length weights and a categorical critic on scaled rewards. Critic ensembles
and subsets follow REDQ (Chen et al., 2021) and RLPD (Ball et al., 2023). One departure from XQC: rewards are
scaled as in SimbaV2 (Lee et al., 2025), which also keeps the largest return seen within the atoms.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.base import Agent, Batch, Metrics, Policy
from canter.agents.common.gripper import GripperCritic
from canter.agents.config import RLConfig
from canter.agents.networks.actions import ActionScale
from canter.agents.networks.mlp import ACTIVATIONS, MLP, NORMS, check_subset, draw_members
from canter.agents.networks.perception import Features, Inputs
from canter.agents.networks.targets import Target
from canter.agents.networks.values import CategoricalValue, ScalarValue
from canter.agents.optim import Adam
from canter.agents.returns import RewardScale, n_step_return
from canter.utils.errors import CanterError
from canter.utils.options import option
from canter.utils.spec import Spec, Window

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
        return SAC(self, spec)


class GaussianPolicy(Policy):
    recordable = True

    def __init__(self, cfg: SACConfig, spec: Spec) -> None:
        super().__init__()
        self.log_std_min = cfg.log_std_min
        self.inputs = Inputs(cfg, spec)
        self.features = Features(cfg, spec, self.inputs)
        self.continuous = spec.action_dim - bool(cfg.gripper_choices)
        self.actor = MLP(
            [self.features.width, *cfg.actor_dims, 2 * self.continuous], cfg.norm, cfg.activation
        )
        self.gripper = None
        if cfg.gripper_choices:
            self.gripper = GripperCritic(
                [self.features.width, *cfg.actor_dims], cfg.gripper_choices, cfg.activation
            )
        self.scale = ActionScale(spec)

    def _gaussian(self, features: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        mean, spread = self.actor(features, training).chunk(2, -1)
        return mean, self.log_std_min + (2 - self.log_std_min) * (2 * spread).sigmoid()

    def sample(self, features: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """An action in [-1, 1], and its log-probability."""
        mean, log_std = self._gaussian(features, training)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh²u), without cancellation
        return u.tanh(), -(0.5 * noise.square() + 0.5 * math.log(2 * math.pi) + log_std + log_slope).sum(-1)

    def forward(self, observation: Mapping[str, Tensor], explore: bool = False) -> Tensor:
        features = self.features(self.inputs(observation))
        u, log_std = self._gaussian(features)
        action = (u + log_std.exp() * torch.randn_like(u) if explore else u).tanh()
        if self.gripper is not None:
            action = torch.cat([action, self.gripper.greedy(features)], 1)
        return self.scale.to_robot(action)[:, None]


class SAC(Agent):
    cfg: SACConfig
    policy: GaussianPolicy

    def __init__(self, cfg: SACConfig, spec: Spec) -> None:
        super().__init__(cfg, spec)
        self.policy = policy = GaussianPolicy(cfg, spec)
        steps = range(-1 if cfg.gripper_choices else 0, cfg.nstep)  # a toggle is relative to the step before
        self.window = Window(tuple(spec.observations), steps, (0, cfg.nstep), policy.inputs.history)
        sizes = [policy.features.width + policy.continuous, *cfg.critic_dims, cfg.num_atoms]
        self.critics = MLP(sizes, cfg.norm, cfg.activation, members=cfg.num_critics)
        if cfg.project_weights:
            for network in (self.policy.actor, self.critics):
                network.orthogonal_()
                network.project_()
        # The critics' losses alone train the cameras' features.
        critics = nn.ModuleDict({"q": self.critics, "features": policy.features, "gripper": policy.gripper})  # type: ignore[dict-item]
        self.targets = Target(critics)
        self.value = CategoricalValue(cfg.num_atoms, VALUE_LIMIT) if cfg.num_atoms > 1 else ScalarValue()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(cfg.init_temperature)))

        self.critic_optimiser = self._optimiser(list(critics.parameters()), period=1)
        actor_weights = [*self.policy.actor.parameters(), self.log_temperature]
        self.actor_optimiser = self._optimiser(actor_weights, period=cfg.actor_update_freq)

        self.reward_scale = RewardScale(cfg.gamma, VALUE_LIMIT if cfg.num_atoms > 1 else None, self.counters)

    def _optimiser(self, weights: list[nn.Parameter], period: int) -> Adam:
        def decay(steps: Tensor) -> Tensor:
            progress = (steps * (period / self.cfg.lr_decay_updates)).clamp(max=1)
            return 1 - (1 - self.cfg.lr_end_factor) * progress

        return Adam(weights, self.cfg.lr, schedule=decay)

    def random_action(self) -> Tensor:
        action = super().random_action()
        if choices := self.cfg.gripper_choices:
            commands = torch.linspace(self.spec.action_low[-1], self.spec.action_high[-1], choices)
            action[-1] = commands[torch.randint(choices, ())]
        return action

    def observe(self, reward: float, done: bool, warmup: bool) -> None:
        self.reward_scale.observe(reward, done)

    def calibrate(self, sample: Callable[[Window], Batch]) -> None:
        self.reward_scale.calibrate(sample)

    def schedule(self, updates: int) -> dict[str, bool]:
        return {"actor_is_due": (updates + 1) % self.cfg.actor_update_freq == 0}

    def learn(self, batch: Batch, **schedule: bool) -> Metrics:
        policy, previous, batch = self.policy, batch.action[:, 0], batch.from_step(-self.window.steps.start)
        with self.mixed_precision():
            inputs, next_inputs = (
                policy.inputs(batch.observation_at(index), augment=True) for index in (0, 1)
            )
            now = policy.features(inputs, training=True)
            with torch.no_grad():
                later = policy.features(next_inputs, True), self.targets.copy["features"](next_inputs, True)
            metrics = {"critic_loss": self.critic_loss(batch, now, *later)}
            if policy.gripper is not None:
                metrics["gripper_loss"] = self.gripper_loss(policy.gripper, batch, previous, now, *later)
        self.critic_optimiser.minimise(reduce(torch.add, metrics.values()))
        if self.cfg.project_weights:
            self.critics.project_()
        self.targets.soft_update(self.cfg.tau)

        if schedule["actor_is_due"]:
            with self.mixed_precision():
                loss, actor_metrics = self.actor_loss(now.detach())
            self.actor_optimiser.minimise(loss)
            if self.cfg.project_weights:
                self.policy.actor.project_()
            metrics |= actor_metrics
        return metrics

    def critic_loss(self, batch: Batch, now: Tensor, later: Tensor, target_later: Tensor) -> Tensor:
        cfg, size = self.cfg, len(now)
        action = self.policy.scale.to_unit(batch.action[:, 0])[:, : self.policy.continuous]
        with torch.no_grad():
            next_action, log_prob = self.policy.sample(later)
        inputs, target_inputs = torch.cat([now, action], 1), torch.cat([target_later, next_action], 1)
        if cfg.norm == "bn":  # one joint batch, so that both halves share their statistics
            target_inputs = torch.cat([inputs, target_inputs])
            inputs = torch.cat([inputs, torch.cat([later, next_action], 1)])

        with torch.no_grad():
            reward, discount = n_step_return(batch, cfg.gamma, cfg.nstep)
            reward = self.reward_scale(reward)
            if cfg.entropy_backup:
                reward = reward - discount * self.log_temperature.exp() * log_prob
            members = draw_members(cfg.num_critics, cfg.q_sample_size, self.device)
            next_outputs = self.targets.copy["q"](target_inputs, True, members)[:, -size:]
            target = self.value.target(next_outputs, reward, discount)
        return self.value.loss(self.critics(inputs, True)[:, :size], target)

    def gripper_loss(
        self,
        gripper: GripperCritic,
        batch: Batch,
        previous: Tensor,
        now: Tensor,
        later: Tensor,
        target_later: Tensor,
    ) -> Tensor:
        before, command = (
            self.policy.scale.to_unit(action)[:, -1] for action in (previous, batch.action[:, 0])
        )
        with torch.no_grad():
            reward, discount = n_step_return(batch, self.cfg.gamma, self.cfg.nstep)
            next_value = self.targets.copy["gripper"](target_later).gather(
                1, gripper(later).argmax(1, keepdim=True)
            )
            target = (
                reward
                - self.cfg.gripper_penalty * gripper.toggles(before, command)
                + discount * next_value[:, 0]
            )
        return F.mse_loss(gripper(now).gather(1, gripper.choice(command)[:, None])[:, 0], target)

    def actor_loss(self, now: Tensor) -> tuple[Tensor, Metrics]:
        """The actor's loss plus the temperature's, which share no weights."""
        action, log_prob = self.policy.sample(now, training=True)
        values = self.value.mean(self.critics(torch.cat([now, action], 1)))
        q = (values.amin(0) if self.cfg.actor_q == "min" else values.mean(0)).mean()
        temperature, entropy = self.log_temperature.exp(), -log_prob.mean()
        loss = -temperature.detach() * entropy - q
        temperature_loss = temperature * (entropy.detach() - self.cfg.target_entropy * self.spec.action_dim)
        return loss + temperature_loss, {
            "actor_loss": loss,
            "q": q,
            "entropy": entropy,
            "temperature": temperature,
        }

    def diagnose(self, batch: Batch) -> dict[str, float]:
        now = self.policy.features(self.policy.inputs(batch.observation_at(0)))
        values = self.value.mean(self.critics(torch.cat([now, self.policy.sample(now)[0]], 1)))
        return {
            "q_spread": (values.amax(0) - values.amin(0)).mean().item(),
            "reward_scale": self.reward_scale.scale.item(),
        }
