"""What the agents that imitate chunks of actions share: their inputs, their optimiser and weight averaging."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from canter.agents.base import Agent, Metrics, Policy, observation_at, pure
from canter.agents.config import AgentConfig
from canter.agents.networks.coordinates import GOAL_STATE, Coordinates, Observation
from canter.agents.networks.noise import normal_like, per_row
from canter.agents.networks.pretrained import Instructions, Pretrained, hub
from canter.agents.networks.vision import HubTrunk, Vision, VisionConfig
from canter.agents.optim import Adam, step_together
from canter.utils.errors import CanterError
from canter.utils.options import option
from canter.utils.spec import GOAL, Spec, Window

if TYPE_CHECKING:
    from tensordict import TensorDict

# Parts of the keys under which format 1 stored weights, and what they are today.
FORMAT_1_NAMES = {
    "denoiser.level.": "denoiser.timestep_mlp.",
    "denoiser.level_film.": "denoiser.timestep_film.",
    ".attend.": ".self_attention.",
    ".recall.": ".cross_attention.",
}


@dataclass
class ImitationConfig(AgentConfig):
    obs_types: list[str] | None = option(
        None, "The observations that the agent sees; null means all. `goal.<name>` is an episode's last."
    )
    history: int = option(2, "Observations that the policy sees, the newest included.", ge=1, le=64)
    horizon: int = option(16, "Actions in each predicted chunk.", ge=1, le=1024)
    n_action_steps: int = option(8, "Actions that are executed before the next chunk is predicted.", ge=1)

    relative_to: list[int] = option(
        [], "For each action number, the column of `state` that it is predicted relative to, or -1.", ge=-1
    )
    object_pose: list[int] = option(
        [], "The columns of an object's x, y and angle in `state`: the policy works in its frame.", ge=0
    )
    mirror: bool = option(False, "That object is symmetric about its y axis: learn both sides as one.")
    goal_steps: list[int] = option(
        [], "Also learn to reach what was seen this many steps later, as if the episode ended there.", ge=1
    )
    goal_share: float = option(0.5, "The share of windows that get such a nearer goal.", gt=0, le=1)
    default_goal: list[float] = option([], "The `goal.state` of a deployed policy that is given none.")
    state_noise: float = option(0.0, "Deviation of the noise on normalised vectors in training.", ge=0)
    vision: VisionConfig = option(VisionConfig(), "The image encoder.")
    share_trunk: bool = option(True, "One trunk for all cameras, rather than one each.")
    text_encoder: str = option("distilbert/distilbert-base-uncased", "A Hugging Face model or its folder.")
    text_width: int | None = option(None, "The size of its vectors; filled in by canter.", ge=1)

    lr: float = option(1e-3, "AdamW's peak learning rate.", gt=0)
    trunk_lr: float = option(1e-5, "The peak learning rate of a pretrained trunk.", gt=0)
    betas: list[float] = option([0.9, 0.99], "AdamW's decay rates.", ge=0, lt=1)
    weight_decay: float = option(0.01, "AdamW's weight decay.", ge=0)
    warmup_steps: int = option(200, "Updates over which the rate rises from zero.", ge=0)
    lr_schedule: str = option(
        "cosine", "How the rate falls after the warm-up.", choices=("cosine", "linear", "constant")
    )
    decay_steps: int | None = option(
        None, "The update at which the rate is zero; null is `offline_steps`.", ge=1
    )
    grad_clip_norm: float = option(10.0, "Limit on the norm of the whole gradient.", gt=0)
    accumulate: int = option(1, "Parts into which each process splits its batch, to save memory.", ge=1)
    ema_decay: float = option(
        0.999, "The largest decay of the moving average of weights that acts; 0 is none.", ge=0, lt=1
    )

    def check(self) -> None:
        self.vision.check()
        goals = {name.removeprefix(GOAL) for name in self.obs_types or () if name.startswith(GOAL)}
        if self.goal_steps and not (goals and goals <= set(self.obs_types or ())):
            raise CanterError(
                "agent.goal_steps needs goals and what they are of, such as agent.obs_types=[state,goal.state]."
            )
        if len(self.betas) != 2:
            raise CanterError(f"agent.betas={self.betas} is impossible: it must be two numbers.")
        if self.first_step + self.horizon < self.n_action_steps:
            raise CanterError(
                f"agent.n_action_steps={self.n_action_steps} is more than the {self.first_step + self.horizon} "
                f"actions that agent.horizon={self.horizon} predicts from the present on."
            )

    @property
    def first_step(self) -> int:
        """The time of a chunk's first action; the newest observation's is 0."""
        return 0

    def build_policy(self, spec: Spec) -> "ChunkPolicy":
        raise NotImplementedError

    def build(self, spec: Spec) -> Agent:
        return Imitator(self, spec)

    def adopt(self, spec: Spec) -> None:
        self.vision.adopt(seen := self.observed(spec))
        if "instruction" in seen.observations:
            self.text_width = self.instruction_width()

    def instruction_width(self) -> int:
        if self.text_width is not None:
            return self.text_width
        with hub("agent.text_encoder", self.text_encoder) as transformers:
            return transformers.AutoConfig.from_pretrained(self.text_encoder).hidden_size

    def observed(self, spec: Spec) -> Spec:
        """`spec` with the goals that are asked for, and without an instruction that never varies."""
        features = dict(spec.observations)
        if self.obs_types is None:
            if len(spec.instructions) < 2:
                features.pop("instruction", None)
        else:
            features |= {
                GOAL + k: v for k, v in features.items() if k != "instruction" and not k.startswith(GOAL)
            }
        return replace(spec, observations=features).select(self.obs_types)


class ObservationEncoder(nn.Module):
    """Turns raw observations into normalised vectors and feature maps, each [batch, steps, ...]."""

    def __init__(self, cfg: ImitationConfig, spec: Spec, by_range: bool) -> None:
        super().__init__()
        self.state_noise, self.history = cfg.state_noise, cfg.history
        self.coordinates = Coordinates(
            spec, cfg.history, cfg.horizon, by_range, cfg.relative_to, cfg.object_pose, cfg.mirror
        )
        self.sizes = dict(self.coordinates.sizes)
        self.instructions = None
        if "instruction" in spec.observations:
            self.sizes["instruction"] = width = cfg.instruction_width()
            self.instructions = Instructions(cfg.text_encoder, width, spec.instructions)

        images = {key: feature.shape for key, feature in spec.observations.items() if feature.is_image}
        # A goal image goes through its camera's trunk.
        owners = {key: ("" if cfg.share_trunk else key.removeprefix(GOAL), images[key][2]) for key in images}
        distinct = list(dict.fromkeys(owners.values()))
        self.trunks = nn.ModuleList(Vision(cfg.vision, channels) for _, channels in distinct)
        self._trunk_of = {key: distinct.index(owner) for key, owner in owners.items()}
        self.map_shapes = {key: self.trunk(key).map_shape(shape) for key, shape in images.items()}

    def trunk(self, key: str) -> Any:
        return self.trunks[self._trunk_of[key]]

    def steps(self, key: str) -> int:
        """How much of its history an input keeps. Goals and instructions do not change over it."""
        return 1 if key == "instruction" or key.startswith(GOAL) else self.history

    def forward(self, observation: Observation, augment: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        observation = {key: value[:, -self.steps(key) :] for key, value in observation.items()}
        vectors = self.coordinates.vectors(observation)
        if augment and self.state_noise:
            vectors = {key: value + self.state_noise * normal_like(value) for key, value in vectors.items()}
        if self.instructions is not None:
            vectors["instruction"] = self.instructions(observation["instruction"])
        return vectors, {key: self.trunk(key)(observation[key], augment) for key in self.map_shapes}


class ChunkPolicy(Policy):
    """Predicts `horizon` normalised actions, and returns those to execute in the robot's units."""

    default_goal: Tensor

    def __init__(self, cfg: ImitationConfig, spec: Spec, by_range: bool) -> None:
        super().__init__()
        self.cfg: Any = cfg
        self.input_spec, self.n_obs_steps = spec, cfg.history
        self.inputs = ObservationEncoder(cfg, spec, by_range)
        goal = spec.observations.get(GOAL_STATE)
        if cfg.default_goal and (goal is None or goal.size != len(cfg.default_goal)):
            raise CanterError(
                "agent.default_goal needs goal.state in agent.obs_types, and the size of `state`."
            )
        self.optional = (GOAL_STATE,) if cfg.default_goal else ()
        self.register_buffer("default_goal", torch.tensor(cfg.default_goal), persistent=False)

    @abstractmethod
    def loss(self, observation: Observation, action: Tensor, weight: Tensor, augment: bool) -> Metrics:
        """`loss` and its terms. `action` is normalised; `weight` is zero for padding and has the mean 1."""

    @abstractmethod
    def predict(self, observation: Observation) -> Tensor:
        """A normalised chunk, [batch, horizon, action_dim]."""

    def forward(self, observation: Observation, explore: bool = False) -> Tensor:
        if self.optional and GOAL_STATE not in observation:
            rows = next(iter(observation.values())).shape[0]
            observation = {**observation, GOAL_STATE: self.default_goal.expand(rows, 1, -1)}
        chunk = self.inputs.coordinates.to_robot(self.predict(observation).float(), observation)
        ahead = chunk[:, -self.cfg.first_step :]
        return ahead if self.ensemble_decay is not None else ahead[:, : self.cfg.n_action_steps]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for key, (old, new) in product(self.state_dict(prefix=prefix), FORMAT_1_NAMES.items()):
            if key not in state and (stored := key.replace(new, old)) in state:
                state[key] = state.pop(stored)
        super()._load_from_state_dict(state, prefix, *rest)


class Imitator(Agent):
    """Trains a `ChunkPolicy`. With weight averaging, `trained` learns and `policy` follows it."""

    policy: ChunkPolicy
    goal_indices: Tensor
    validates, gains_from_compiling = True, False

    def __init__(self, cfg: ImitationConfig, spec: Spec) -> None:
        super().__init__(cfg, cfg.observed(spec))
        steps = range(cfg.first_step, cfg.first_step + cfg.horizon)
        self.window = Window(tuple(self.spec.observations), steps, (0, *cfg.goal_steps), cfg.history)
        # For each nearer goal, the index in the chunk of the action that reaches it.
        indices = torch.tensor([step - 1 - cfg.first_step for step in cfg.goal_steps], dtype=torch.int64)
        self.register_buffer("goal_indices", indices, persistent=False)
        self.policy = cfg.build_policy(self.spec)
        # Frozen pretrained modules are shared with the averaged policy, not copied.
        fixed = {
            id(module): module
            for module in self.policy.modules()
            if isinstance(module, Pretrained) and not any(w.requires_grad for w in module.parameters())
        }
        self.trained = copy.deepcopy(self.policy, fixed) if cfg.ema_decay else None
        learner = self.trained or self.policy
        self._averaged = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self._learnt = [weight for weight in learner.parameters() if weight.requires_grad]
        if self.trained is not None:
            self.policy.requires_grad_(False)

        trunks = [
            module for module in learner.modules() if isinstance(module, HubTrunk) and cfg.vision.pretrained
        ]
        pretrained = {weight for trunk in trunks for weight in trunk.parameters()}
        groups = [(cfg.lr, [w for w in self._learnt if w not in pretrained])]
        groups += [(cfg.trunk_lr, [w for w in self._learnt if w in pretrained])]
        betas = cfg.betas[0], cfg.betas[1]
        self.optimisers: Any = nn.ModuleList(
            Adam(weights, lr, betas, weight_decay=cfg.weight_decay, schedule=self._lr_factor)
            for lr, weights in groups
            if weights
        )

    def _lr_factor(self, steps: Tensor) -> Tensor:
        cfg = self.cfg
        total = cfg.decay_steps or self.planned_updates
        warmup = min(cfg.warmup_steps, total // 2) if total else cfg.warmup_steps
        rising = ((steps + 1) / (warmup + 1)).clamp(max=1)
        if cfg.lr_schedule == "constant" or not total:
            return rising
        spent = ((steps - warmup) / (total - warmup)).clamp(0, 1)
        return rising * (1 - spent if cfg.lr_schedule == "linear" else (1 + (math.pi * spent).cos()) / 2)

    def calibrate(self, sample: Callable[[Window], "TensorDict"]) -> None:
        if self.cfg.relative_to:
            keys = tuple(key for key in self.window.keys if key.removeprefix(GOAL) == "state")
            batch = sample(replace(self.window, keys=keys, observe_at=(0,)))
            for network in filter(None, (self.policy, self.trained)):
                network.inputs.coordinates.calibrate(observation_at(batch, 0), batch["action"])

    def adopt_policy(self) -> None:
        if self.trained is not None:
            self.trained.load_state_dict(self.policy.state_dict())

    def _with_nearer_goals(self, batch: "TensorDict") -> "TensorDict":
        """Hindsight relabelling. Past its new goal a window is padded, as it would be past an episode's end."""
        cfg, rows = self.cfg, torch.arange(len(batch["valid"]), device=self.device)
        nearer = per_row(torch.rand, len(rows), 1, device=self.device) < cfg.goal_share
        chosen = per_row(torch.randint, len(rows), high=len(cfg.goal_steps), device=self.device)
        observation = {key: value[:, :1] for key, value in batch["observation"].items()}
        for key in (key for key in observation if key.startswith(GOAL)):
            later = batch["observation", key.removeprefix(GOAL)][rows, 1 + chosen, -1][:, None, None]
            observation[key] = later.where(nearer.view(-1, *[1] * (later.dim() - 1)), observation[key])
        indices = torch.arange(cfg.horizon, device=self.device)
        last = (self.goal_indices[chosen, None]).where(nearer, cfg.horizon)
        action = batch["action"][rows[:, None], indices.minimum(last)]
        valid = batch["valid"] & (indices <= last)
        return batch.copy().update({"observation": observation, "action": action, "valid": valid})

    def losses(
        self, network: ChunkPolicy, batch: "TensorDict", valid_share: Tensor, augment: bool
    ) -> Metrics:
        """`valid_share` is the share of the whole batch's actions that are not padding."""
        observation = observation_at(batch, 0)
        action = network.inputs.coordinates.to_unit(batch["action"], observation)
        with self.mixed_precision():
            return network.loss(observation, action, batch["valid"] / valid_share.clamp(min=1e-9), augment)

    def validation_losses(self, batch: "TensorDict") -> Metrics:
        return self.losses(self.policy, batch, batch["valid"].float().mean(), augment=False)

    def preview(self, batch: "TensorDict") -> dict[str, Tensor]:
        inputs, observation = self.policy.inputs, observation_at(batch, 0)
        images = {
            key: inputs.trunk(key).view(observation[key][:, -1], augment=True) for key in inputs.map_shapes
        }
        numbers = inputs.coordinates.vectors(observation)
        numbers["action chunk"] = inputs.coordinates.to_unit(batch["action"], observation)
        panels = {key: torch.cat(frames.unbind(), 1).byte() for key, frames in images.items()}
        return panels | {f"{key}, normalised": value.flatten(1) for key, value in numbers.items()}

    def update(self, batch: "TensorDict") -> Metrics:
        self.counters["updates"] += 1
        return self.gradient_step(batch)

    @pure
    def gradient_step(self, batch: "TensorDict") -> Metrics:
        if self.cfg.goal_steps:
            batch = self._with_nearer_goals(batch)
        parts, valid_share = self.cfg.accumulate, batch["valid"].float().mean()
        if dist.is_initialized():
            dist.all_reduce(valid_share.div_(dist.get_world_size()))
        weights = [weight for optimiser in self.optimisers for weight in optimiser.weights]
        metrics: Metrics = {}
        gradients: list[Tensor] = []
        for index in range(parts):
            # Every n-th row, so that a part has the same rows however many processes share the batch.
            part = batch[index::parts]
            losses = self.losses(self.trained or self.policy, part, valid_share, augment=True)
            found = torch.autograd.grad(losses["loss"] / parts, weights, materialize_grads=True)
            gradients = list(torch._foreach_add(gradients, found) if gradients else found)
            metrics = {name: metrics.get(name, 0) + value.detach() / parts for name, value in losses.items()}

        metrics["lr"] = self.optimisers[0].rate()
        metrics["grad_norm"] = step_together(self.optimisers, gradients, self.cfg.grad_clip_norm)
        if self.trained is not None:
            self._average()
        return metrics

    @torch.no_grad()
    def _average(self) -> None:
        # Early on the average forgets quickly, so that the initial weights leave no trace.
        share = (self.optimisers[0].steps.float() ** -0.75).clamp(min=1 - self.cfg.ema_decay)
        for averaged, learnt in zip(self._averaged, self._learnt, strict=True):
            averaged.lerp_(learnt, share)
