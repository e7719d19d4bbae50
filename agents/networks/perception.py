"""From observations to the feature vector of an agent that learns from rewards."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.base import observation_at
from canter.agents.config import RLConfig
from canter.agents.networks.vision import SMALL, Vision
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec

if TYPE_CHECKING:
    from tensordict import TensorDict

SPATIAL_KERNELS = 8
SMALLEST_STD = 0.01  # so that a number which the demonstrations never vary is not blown up


class Standardiser(nn.Module):
    """Joins vector observations, and standardises them by a dataset's statistics or by running ones."""

    mean: Tensor
    std: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, cfg: RLConfig, spec: Spec, keys: Sequence[str], history: int) -> None:
        super().__init__()
        self.vectors, self.history = list(keys), history
        self.size = history * sum(spec.observations[key].size for key in keys)
        has_stats = bool(keys) and set(keys) <= set(spec.stats)
        self.is_running = bool(keys) and cfg.normalize_observations and not has_stats
        self.standardises = has_stats or self.is_running
        if has_stats:
            mean, std = (
                torch.tensor([x for key in keys for x in spec.stats[key][name] * history])
                for name in ("mean", "std")
            )
            self.register_buffer("mean", mean)
            self.register_buffer("std", std.clamp(min=SMALLEST_STD))
        elif self.is_running:  # as if one observation had been seen, of a unit normal
            for name, value in ("mean", 0.0), ("std", 1.0), ("variance", 1.0):
                self.register_buffer(name, torch.full((self.size,), value))
            self.register_buffer("count", torch.ones((), dtype=torch.int64))

    def vector(self, observation: Mapping[str, Tensor]) -> Tensor:
        vector = torch.cat([observation[key].flatten(1) for key in self.vectors], 1)
        return (vector - self.mean) / self.std if self.standardises else vector

    def observe(self, observation: Mapping[str, Tensor]) -> None:
        """Merge new observations, each [batch, *shape], into the running statistics (Chan et al., 1979)."""
        if not self.is_running:
            return
        rows = torch.cat([observation[key].flatten(1).repeat(1, self.history) for key in self.vectors], 1)
        variance, mean = torch.var_mean(rows.to(self.mean.device), 0, correction=0)
        share, gap = len(rows) / self.count.add_(len(rows)), mean - self.mean
        self.variance.lerp_(variance + (1 - share) * gap.square(), share)
        self.mean.lerp_(mean, share)
        self.std.copy_(self.variance.sqrt().clamp(min=SMALLEST_STD))


class Preprocessor(Standardiser):
    """The part that no gradient reaches, and so runs once per batch: standardisation, and a frozen trunk.

    Gives `vector`, all other observations side by side, and each camera's images or feature maps.
    """

    def __init__(self, cfg: RLConfig, spec: Spec) -> None:
        cameras = [key for key, feature in spec.observations.items() if feature.is_image]
        vectors = [key for key in spec.observations if key not in cameras]
        if "instruction" in vectors:
            raise CanterError(
                f"agent={cfg.name} takes no language. Leave `instruction` out of agent.obs_types."
            )
        super().__init__(cfg, spec, vectors, cfg.frame_stack or (1 if vectors else 3))
        self.cameras = cameras
        self.trunk = Vision(cfg.vision) if cameras and cfg.vision.frozen else None

    @torch.no_grad()
    def forward(self, observation: Mapping[str, Tensor], augment: bool = False) -> dict[str, Tensor]:
        inputs = {key: observation[key] for key in self.cameras}
        if self.trunk is not None:
            inputs = {key: self.trunk(images, augment) for key, images in inputs.items()}
        if self.vectors:
            inputs["vector"] = self.vector(observation)
        return inputs


class Privileged(Standardiser):
    """What only the critics see, as in asymmetric actor-critic (Pinto et al., 2018). Usually nothing."""

    def __init__(self, cfg: RLConfig, spec: Spec, history: int) -> None:
        keys = [key for key in spec.observations if key not in cfg.for_policy(spec).observations]
        if any(key == "instruction" or spec.observations[key].is_image for key in keys):
            raise CanterError(f"agent.critic_obs_types={cfg.critic_obs_types} may name only vectors.")
        super().__init__(cfg, spec, keys, history)

    def forward(self, features: Tensor, batch: "TensorDict", index: int) -> Tensor:
        """The policy's `features` at `Window.observe_at[index]`, followed by what it does not see there."""
        if not self.vectors:
            return features
        return torch.cat([features, self.vector(observation_at(batch, index))], 1)


class CameraEncoder(nn.Module):
    """A trunk unless it is frozen, then Linear, LayerNorm and tanh, as in DrQ (Kostrikov et al., 2020).

    A pretrained trunk's wide maps are first pooled by learnt spatial kernels, as in HIL-SERL (Luo et al., 2024).
    """

    def __init__(self, cfg: RLConfig, image: Feature, inputs: Preprocessor) -> None:
        super().__init__()
        self.is_small = cfg.vision.trunk == SMALL
        channels = image.shape[2] * (inputs.history if self.is_small else 1)
        self.trunk = Vision(cfg.vision, channels) if inputs.trunk is None else None
        vision = self.trunk or inputs.trunk
        assert vision is not None
        maps, rows, columns = vision.map_shape((*image.shape[:2], channels))
        width = maps * rows * columns
        if not self.is_small:
            cells = rows * columns
            self.kernels = nn.Parameter(
                torch.randn(inputs.history * maps, cells, SPATIAL_KERNELS) * cells**-0.5
            )
            width = inputs.history * maps * SPATIAL_KERNELS
        self.head = nn.Sequential(
            nn.Linear(width, cfg.camera_features), nn.LayerNorm(cfg.camera_features), nn.Tanh()
        )

    def forward(self, x: Tensor, training: bool) -> Tensor:
        if self.trunk is not None:
            x = self.trunk.view(x, augment=training)
            # The small trunk's first layer sees all frames at once, and so sees motion.
            x = self.trunk.encode(torch.cat(x.unbind(1), -1) if self.is_small else x)
        if not self.is_small:
            x = F.dropout(
                torch.einsum("bcp,cpk->bck", x.flatten(1, 2).flatten(2), self.kernels), 0.1, training
            )
        return self.head(x.flatten(1)).float()


class Features(nn.Module):
    """The part that learns. From states alone it has no weights, and passes them on."""

    def __init__(self, cfg: RLConfig, spec: Spec, inputs: Preprocessor) -> None:
        super().__init__()
        self.keys = inputs.cameras
        self.cameras = nn.ModuleList(CameraEncoder(cfg, spec.observations[key], inputs) for key in self.keys)
        self.width = inputs.size + len(self.keys) * cfg.camera_features

    def forward(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        if not self.keys:
            return inputs["vector"]
        parts = [camera(inputs[key], training) for key, camera in zip(self.keys, self.cameras, strict=True)]
        return torch.cat([*parts, inputs["vector"]] if "vector" in inputs else parts, 1)
