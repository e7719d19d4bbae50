"""From observations to the feature vector of an agent that learns from rewards."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.config import RLConfig
from canter.agents.networks.vision import SMALL, Vision
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec

SPATIAL_KERNELS = 8
SMALLEST_STD = 0.01  # so that a number which the demonstrations never vary is not blown up


class Inputs(nn.Module):
    """The part that never learns, and so runs once per batch: standardisation, and a frozen trunk.

    Gives `vector`, all other observations side by side, and each camera's images or feature maps.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, cfg: RLConfig, spec: Spec) -> None:
        super().__init__()
        self.cameras = [key for key, feature in spec.observations.items() if feature.is_image]
        self.vectors = [key for key in spec.observations if key not in self.cameras]
        if "instruction" in self.vectors:
            raise CanterError(
                f"agent={cfg.name} takes no language. Leave `instruction` out of agent.obs_types."
            )
        self.history = cfg.frame_stack or (1 if self.vectors else 3)
        self.trunk = Vision(cfg.vision) if self.cameras and cfg.vision.frozen else None
        self.standardises = bool(self.vectors) and set(self.vectors) <= set(spec.stats)
        if self.standardises:
            mean, std = (
                torch.tensor([x for key in self.vectors for x in spec.stats[key][name] * self.history])
                for name in ("mean", "std")
            )
            self.register_buffer("mean", mean)
            self.register_buffer("std", std.clamp(min=SMALLEST_STD))

    @torch.no_grad()
    def forward(self, observation: Mapping[str, Tensor], augment: bool = False) -> dict[str, Tensor]:
        inputs = {key: observation[key] for key in self.cameras}
        if self.trunk is not None:
            inputs = {key: self.trunk(images, augment) for key, images in inputs.items()}
        if self.vectors:
            vector = torch.cat([observation[key].flatten(1) for key in self.vectors], 1)
            inputs["vector"] = (vector - self.mean) / self.std if self.standardises else vector
        return inputs


class CameraEncoder(nn.Module):
    """A trunk unless it is frozen, then Linear, LayerNorm and tanh, as in DrQ (Kostrikov et al., 2020).

    A pretrained trunk's wide maps are first pooled by learnt spatial kernels, as in HIL-SERL (Luo et al., 2024).
    """

    def __init__(self, cfg: RLConfig, image: Feature, inputs: Inputs) -> None:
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
        if self.is_small:  # its first layer sees all frames at once, and so sees motion
            x = torch.cat(x.unbind(1), -1)
        if self.trunk is not None:
            x = self.trunk(x, training)
        if not self.is_small:
            x = F.dropout(
                torch.einsum("bcp,cpk->bck", x.flatten(1, 2).flatten(2), self.kernels), 0.1, training
            )
        return self.head(x.flatten(1)).float()


class Features(nn.Module):
    """The part that learns. From states alone it has no weights, and passes them on."""

    def __init__(self, cfg: RLConfig, spec: Spec, inputs: Inputs) -> None:
        super().__init__()
        self.keys = inputs.cameras
        self.cameras = nn.ModuleList(CameraEncoder(cfg, spec.observations[key], inputs) for key in self.keys)
        numbers = sum(spec.observations[key].size for key in inputs.vectors)
        self.width = inputs.history * numbers + len(self.keys) * cfg.camera_features

    def forward(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        if not self.keys:
            return inputs["vector"]
        parts = [camera(inputs[key], training) for key, camera in zip(self.keys, self.cameras, strict=True)]
        return torch.cat([*parts, inputs["vector"]] if "vector" in inputs else parts, 1)
