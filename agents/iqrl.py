"""iQRL (Scannell et al., 2024): TD3 on a quantised latent that learns only by predicting its own future.

Departures from the authors' code: the cosine similarity is maximised, not minimised (docs/agents.md has the
comparison); windows start anywhere and are masked beyond the episode's end, so that the critics see terminal
steps; the reward head gets the latent at which the action was taken; the critics do start orthogonal.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.base import Agent, Metrics, Observation, Policy, observation_at, pure
from canter.agents.config import RLConfig
from canter.agents.networks.actions import ActionScale
from canter.agents.networks.fsq import FSQ
from canter.agents.networks.mlp import MLP, NORMS, check_subset, draw_members
from canter.agents.networks.perception import Features, Preprocessor, Privileged
from canter.agents.networks.targets import Target
from canter.agents.optim import Adam
from canter.agents.returns import n_step_return
from canter.utils.errors import CanterError
from canter.utils.options import option
from canter.utils.spec import Spec, Window

if TYPE_CHECKING:
    from tensordict import TensorDict


@dataclass
class IQRLConfig(RLConfig):
    update_every: str = option(
        "episode", "Whether the updates follow every step or every episode.", choices=("step", "episode")
    )
    # TD3
    mlp_dims: list[int] = option([512, 512], "Hidden widths of actor, critics, dynamics and reward.", ge=1)
    lr: float = option(3e-4, "Learning rate of actor and critics.", gt=0)
    actor_update_freq: int = option(2, "Critic updates per actor update.", ge=1)
    tau: float = option(0.005, "Rate at which the target actor and critics follow.", gt=0, le=1)
    num_critics: int = option(5, "Critics in the ensemble.", ge=1)
    q_sample_size: int = option(2, "Critics drawn for the target (minimum) and the actor (mean).", ge=1)
    q_dropout: float = option(0.0, "Dropout in the critics' first layer.", ge=0, lt=1)
    policy_noise: float = option(0.2, "Standard deviation of the noise on target actions.", ge=0)
    noise_clip: float = option(0.3, "Limit of that noise.", ge=0)
    saturation_penalty: float = option(
        0.0, "Weight of the actor's squared output before its tanh, as in MR.Q (Fujimoto et al., 2025).", ge=0
    )
    # Representation
    latent_dim: int = option(512, "Groups in the latent; its width is this times len(fsq_levels).", ge=1)
    horizon: int = option(5, "Steps that the dynamics predict.", ge=1, le=1000)
    rho: float = option(0.9, "Discount of the prediction loss per step.", gt=0, le=1)
    enc_mlp_dims: list[int] = option([256], "Hidden widths of the encoder.", ge=1)
    enc_lr: float = option(1e-4, "Learning rate of encoder, dynamics and their heads.", gt=0)
    enc_tau: float = option(0.005, "Rate at which the target encoder follows.", gt=0, le=1)
    enc_update_freq: int = option(1, "Critic updates per representation update.", ge=1)
    grad_clip_norm: float | None = option(20.0, "Limit on the representation's gradient norm.", gt=0)
    use_tar_enc: bool = option(True, "Predict the target encoder's latents, not the online encoder's.")
    use_delta: bool = option(True, "The dynamics predict the change in the latent.")
    enc_norm_type: str | None = option(
        "ln", "The encoder's normalisation: layer, batch or none.", choices=NORMS
    )
    enc_dropout: float = option(0.0, "Dropout in the encoder's first layer.", ge=0, lt=1)
    use_tc_loss: bool = option(True, "Train the representation to predict future latents.")
    use_rew_loss: bool = option(False, "Train the representation to predict rewards.")
    use_cosine_similarity_dynamics: bool = option(True, "Compare latents by cosine, not by squared error.")
    use_fsq: bool = option(True, "Quantise the latent.")
    fsq_levels: list[int] = option([8, 8], "Levels of each channel in a group.", ge=2)
    use_latent_projection: bool = option(False, "Compare latents after a learned projection.")
    projection_mlp_dims: list[int] = option([256], "Hidden widths of the projection.", ge=1)
    proj_dim: int | None = option(None, "Width of the projection; null is a 16th of the latent's.", ge=1)
    # Exploration
    exploration_noise_start: float = option(1.0, "Standard deviation of the action noise at first.", ge=0)
    exploration_noise_end: float = option(0.1, "Its final value.", ge=0)
    exploration_noise_num_steps: int = option(50, "Training episodes that it takes to get there.", ge=1)

    @property
    def latent_width(self) -> int:
        return self.latent_dim * len(self.fsq_levels) if self.use_fsq else self.latent_dim

    def check(self) -> None:
        super().check()
        check_subset(self.q_sample_size, self.num_critics)
        if not (self.use_tc_loss or self.use_rew_loss):
            raise CanterError("The encoder has no loss: set agent.use_tc_loss or agent.use_rew_loss to true.")
        if not self.latent_width:
            raise CanterError("agent.fsq_levels is empty. Give levels such as [8,8], or agent.use_fsq=false.")
        if self.enc_norm_type == "bn" and self.batch_size < 2:
            raise CanterError("agent.enc_norm_type=bn needs agent.batch_size of 2 or more.")

    def build(self, spec: Spec) -> "IQRL":
        return IQRL(self, spec)

    def build_policy(self, spec: Spec) -> "LatentPolicy":
        return LatentPolicy(self, self.for_policy(spec))


class Encoder(nn.Module):
    def __init__(self, cfg: IQRLConfig, features: Features) -> None:
        super().__init__()
        self.features = features
        sizes = [features.width, *cfg.enc_mlp_dims, cfg.latent_width]
        self.mlp = MLP(sizes, cfg.enc_norm_type or "none", dropout=cfg.enc_dropout)
        self.quantise = FSQ(cfg.fsq_levels, cfg.latent_dim) if cfg.use_fsq else nn.Identity()

    def forward(self, inputs: Observation, training: bool = False) -> Tensor:
        return self.quantise(self.mlp(self.features(inputs, training), training))


class LatentPolicy(Policy):
    noise: Tensor

    def __init__(self, cfg: IQRLConfig, spec: Spec) -> None:
        super().__init__()
        self.inputs = Preprocessor(cfg, spec)
        self.input_spec, self.n_obs_steps = spec, self.inputs.history
        self.encoder = Encoder(cfg, Features(cfg, spec, self.inputs))
        self.actor = MLP([cfg.latent_width, *cfg.mlp_dims, spec.action_dim])
        self.scale = ActionScale(spec)
        self.register_buffer("noise", torch.tensor(cfg.exploration_noise_start))

    @pure
    def forward(self, observation: Observation, explore: bool = False) -> Tensor:
        action = self.actor(self.encoder(self.inputs(observation))).tanh()
        if explore:
            action = (action + self.noise * torch.randn_like(action)).clamp(-1, 1)
        return self.scale.to_robot(action)[:, None]


class IQRL(Agent):
    cfg: IQRLConfig
    policy: LatentPolicy
    uniform_warmup = False

    def __init__(self, cfg: IQRLConfig, spec: Spec) -> None:
        super().__init__(cfg, spec)
        self.policy = cfg.build_policy(spec)
        steps, observe_at = (
            range(max(cfg.horizon, cfg.nstep)),
            tuple(sorted({*range(cfg.horizon + 1), cfg.nstep})),
        )
        self.window = Window(tuple(spec.observations), steps, observe_at, self.policy.n_obs_steps)
        width, body = cfg.latent_width, [cfg.latent_width + spec.action_dim, *cfg.mlp_dims]

        self.dynamics = MLP([*body, width])
        self.reward_head = MLP([*body, 1]) if cfg.use_rew_loss else None
        self.projection: nn.Module = nn.Identity()
        if cfg.use_latent_projection:
            self.projection = MLP([width, *cfg.projection_mlp_dims, cfg.proj_dim or max(width // 16, 1)])
        encoder_and_projection = nn.Sequential(self.policy.encoder, self.projection)
        self.target_encoder = Target(encoder_and_projection) if cfg.use_tar_enc else None
        model = nn.ModuleList(filter(None, [encoder_and_projection, self.dynamics, self.reward_head]))
        self.model_optimiser = Adam(
            model.parameters(), cfg.enc_lr, weight_decay=0.01, clip_norm=cfg.grad_clip_norm
        )

        self.privileged = Privileged(cfg, spec, self.policy.n_obs_steps)
        sizes = [body[0] + self.privileged.size, *cfg.mlp_dims, 1]
        self.critics = MLP(sizes, dropout=cfg.q_dropout, members=cfg.num_critics)
        self.critics.orthogonal_()
        self.target_critics, self.target_actor = Target(self.critics), Target(self.policy.actor)
        self.critic_optimiser = Adam(self.critics.parameters(), cfg.lr)
        self.actor_optimiser = Adam(self.policy.actor.parameters(), cfg.lr)
        self.counters["training_episodes"] = 0

    def update(self, batch: "TensorDict") -> Metrics:
        cfg, metrics = self.cfg, Metrics()
        with self.mixed_precision():
            times = enumerate(self.window.observe_at)
            obs = {t: self.policy.inputs(observation_at(batch, index), augment=True) for index, t in times}
        if self.counters["updates"] % cfg.enc_update_freq == 0:
            metrics |= self.update_representation(batch, obs)
        metrics["critic_loss"], z = self.update_critics(batch, obs[0], obs[cfg.nstep])
        self.counters["updates"] += 1
        if self.counters["updates"] % cfg.actor_update_freq == 0:
            metrics["actor_loss"] = self.update_actor(batch, z)
        return metrics

    @pure
    def update_representation(self, batch: "TensorDict", obs: Mapping[int, Observation]) -> Metrics:
        with self.mixed_precision():
            loss, metrics = self.representation_loss(batch, obs)
        if (norm := self.model_optimiser.minimise(loss)) is not None:
            metrics["grad_norm"] = norm
        if self.target_encoder is not None:
            self.target_encoder.soft_update(self.cfg.enc_tau)
        return {name: value.detach() for name, value in metrics.items()}

    @pure
    def update_critics(
        self, batch: "TensorDict", obs: Observation, next_obs: Observation
    ) -> tuple[Tensor, Tensor]:
        with self.mixed_precision():
            with torch.no_grad():
                z, next_z = self.policy.encoder(obs), self.policy.encoder(next_obs)
            loss = self.critic_loss(batch, z, next_z)
        self.critic_optimiser.minimise(loss)
        self.target_critics.soft_update(self.cfg.tau)
        return loss.detach(), z

    @pure
    def update_actor(self, batch: "TensorDict", z: Tensor) -> Tensor:
        with self.mixed_precision():
            loss = self.actor_loss(batch, z)
        self.actor_optimiser.minimise(loss)
        self.target_actor.soft_update(self.cfg.tau)
        return loss.detach()

    def representation_loss(
        self, batch: "TensorDict", obs: Mapping[int, Observation]
    ) -> tuple[Tensor, Metrics]:
        """`obs[t]` is the observation t steps on."""
        cfg, encoder, horizon = self.cfg, self.policy.encoder, self.cfg.horizon
        actions = self.policy.scale.to_unit(batch["action"])
        z, inputs, predictions = encoder(obs[0], training=True), [], []
        for t in range(horizon):
            inputs.append(torch.cat([z, actions[:, t]], 1))
            output = self.dynamics(inputs[t])
            z = encoder.quantise(z + output if cfg.use_delta else output)
            predictions.append(z)

        # The errors below are [horizon, batch].
        discounts = cfg.rho ** torch.arange(horizon, device=self.device)[:, None]
        weights = discounts * batch["valid"][:, :horizon].T
        losses = {}
        if cfg.use_tc_loss:
            errors = [self._latent_error(z, obs[t + 1]) for t, z in enumerate(predictions)]
            losses["consistency_loss"] = (
                weights * ~batch["terminated"][:, :horizon].T * torch.stack(errors)
            ).mean()
        if self.reward_head is not None:
            rewards = self.reward_head(torch.cat(inputs)).view(horizon, -1)
            losses["reward_loss"] = (weights * (rewards - batch["reward"][:, :horizon].T).square()).mean()
        return torch.stack(list(losses.values())).sum(), losses

    def _latent_error(self, prediction: Tensor, observation: Observation) -> Tensor:
        with torch.no_grad():
            if self.target_encoder is None:
                target = self.projection(self.policy.encoder(observation))
            else:
                target = self.target_encoder(observation)
        prediction = self.projection(prediction)
        if self.cfg.use_cosine_similarity_dynamics:
            return -cosine(prediction, target)
        return F.mse_loss(prediction, target, reduction="none").mean(1)

    def critic_loss(self, batch: "TensorDict", z: Tensor, next_z: Tensor) -> Tensor:
        cfg, action = self.cfg, self.policy.scale.to_unit(batch["action"][:, 0])
        with torch.no_grad():
            noise = (cfg.policy_noise * torch.randn_like(action)).clamp(-cfg.noise_clip, cfg.noise_clip)
            next_action = (self.target_actor(next_z).tanh() + noise).clamp(-1, 1)
            next_state = self.privileged(next_z, batch, self.window.observe_at.index(cfg.nstep))
            members = draw_members(cfg.num_critics, cfg.q_sample_size, self.device)
            next_q = self.target_critics(torch.cat([next_state, next_action], 1), members=members).amin(0)[
                :, 0
            ]
            reward, discount = n_step_return(batch, cfg.gamma, cfg.nstep)
        q = self.critics(torch.cat([self.privileged(z, batch, 0), action], 1), training=True)[..., 0]
        return (q - (reward + discount * next_q)).square().mean()

    def actor_loss(self, batch: "TensorDict", z: Tensor) -> Tensor:
        members = draw_members(self.cfg.num_critics, self.cfg.q_sample_size, self.device)
        u = self.policy.actor(z)
        q = self.critics(torch.cat([self.privileged(z, batch, 0), u.tanh()], 1), members=members).mean()
        return self.cfg.saturation_penalty * u.square().mean() - q

    def observe_batch(self, steps: "TensorDict", episodes: int) -> None:
        """The exploration noise falls with each training episode."""
        super().observe_batch(steps, episodes)
        self.policy.inputs.observe(steps)
        self.privileged.observe(steps)
        if episodes:
            cfg = self.cfg
            self.counters["training_episodes"] += episodes
            progress = min(
                self.counters["training_episodes"] / max(cfg.exploration_noise_num_steps - 1, 1), 1
            )
            self.policy.noise.fill_(
                (1 - progress) * cfg.exploration_noise_start + progress * cfg.exploration_noise_end
            )

    def diagnose(self, batch: "TensorDict") -> dict[str, float]:
        encoder = self.policy.encoder
        z = encoder(self.policy.inputs(observation_at(batch, 0)))
        action = self.policy.actor(z).tanh()
        self.dynamics(torch.cat([z, action], 1))  # for the dormant-neuron ratio
        q = self.critics(torch.cat([self.privileged(z, batch, 0), action], 1))
        measures = {"q": q.mean().item(), "exploration_noise": self.policy.noise.item()}
        singular = torch.linalg.svdvals(z)
        for tolerance in (0.1, 0.01, 0.001):  # relative to the largest singular value
            measures[f"latent_rank_{tolerance}"] = (singular > tolerance * singular[0]).sum().item()
        if isinstance(encoder.quantise, FSQ):
            measures["codes_in_use"] = encoder.quantise.share_in_use(z)
        return measures


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """F.cosine_similarity at eps=1e-6, dividing the [batch] sums instead of both [batch, width] inputs."""
    squared_a, squared_b = (x.square().sum(1).clamp(min=1e-12) for x in (a, b))
    return (a * b).sum(1) * (squared_a * squared_b).rsqrt()
