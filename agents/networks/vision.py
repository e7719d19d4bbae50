"""From camera images to feature maps. Images are uint8 [batch, height, width, channels] throughout."""

import json
import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.agents.networks.noise import per_row
from canter.agents.networks.pretrained import Pretrained, hub
from canter.utils.errors import CanterError
from canter.utils.options import Config, option
from canter.utils.spec import Spec

log = logging.getLogger(__name__)

SMALL = "small"
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "bgr": False}


@dataclass
class VisionConfig(Config):
    trunk: str = option(SMALL, "`small`, or a Hugging Face model or its folder, such as microsoft/resnet-18.")
    widths: list[int] = option(
        [32, 64, 64], "The small trunk's channels. Each increase halves the resolution.", ge=1
    )
    pretrained: bool = option(True, "false takes only a model's architecture, with GroupNorm for BatchNorm.")
    frozen: bool = option(False, "Keep a pretrained trunk's weights as they are.")
    crop: float = option(
        0.9, "The share of each side that is kept: a random crop in training, else the centre.", gt=0, le=1
    )
    shift: int = option(0, "Move training images by up to this many pixels, repeating the edge.", ge=0)
    colour: float = option(0.0, "Vary brightness, contrast and saturation by up to this share.", ge=0, le=1)
    architecture: str | None = option(
        None, "The model's config and normalisation as JSON; filled in by canter."
    )

    @property
    def is_pretrained(self) -> bool:
        return self.trunk != SMALL and self.pretrained

    def check(self) -> None:
        if self.frozen and not self.is_pretrained:
            raise CanterError("agent.vision.frozen=true would keep random weights. Set agent.vision.trunk.")
        if not self.widths:
            raise CanterError("agent.vision.widths needs at least one width.")

    def adopt(self, spec: Spec) -> None:
        if self.trunk != SMALL and any(feature.is_image for feature in spec.observations.values()):
            self.architecture = self.model_config()

    def model_config(self) -> str:
        """The architecture of a hub's model. A run stores it, so that loading the run needs no hub."""
        if self.architecture is not None:
            return self.architecture
        with hub("agent.vision.trunk", self.trunk) as transformers:
            published = transformers.AutoConfig.from_pretrained(self.trunk).to_dict()
            if self.pretrained:
                published["pixel_normalisation"] = _published_normalisation(transformers, self.trunk)
        return json.dumps({k: v for k, v in published.items() if "label" not in k})


def _published_normalisation(transformers: Any, model: str) -> dict[str, Any]:
    """What the model's image processor does to colours. It is measured, since each has settings of its own."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(model)
    except OSError:
        if transformers.utils.has_file(model, "preprocessor_config.json"):
            raise
        log.warning(f"{model} has no preprocessor_config.json, so its images get ImageNet's normalisation.")
        return IMAGENET
    images = [np.full((64, 64, 3), colour, np.uint8) for colour in (0, 255, (255, 0, 0))]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"].double()
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    mean, std = (x.round(decimals=6).tolist() for x in (black / (black - white), 1 / (white - black)))
    return {"mean": mean, "std": std, "bgr": bool(red[-1] > (black[-1] + white[-1]) / 2)}


def random_crop(images: Tensor, height: int, width: int, shift: int = 0) -> Tensor:
    """A window from anywhere in each image, which may reach `shift` pixels past the edges.

    `images` is [batch, ..., height, width, channels]; those of one row of the batch share their window.
    """
    batch, *frames, rows, columns, channels = images.shape

    def window(size: int, kept: int) -> Tensor:
        start = per_row(
            torch.randint, batch, 1, low=-shift, high=size - kept + shift + 1, device=images.device
        )
        return (start + torch.arange(kept, device=images.device)).clamp(0, size - 1)

    y, x = window(rows, height), window(columns, width)
    # Whole lines first, then bytes within lines: several times faster than one index per pixel.
    lines = images.reshape(-1, columns * channels)
    firsts = torch.arange(0, len(lines), rows, device=images.device).view(batch, -1, 1)
    lines = lines.index_select(0, (firsts + y[:, None]).flatten()).view(batch, -1, columns * channels)
    within = (x[..., None] * channels + torch.arange(channels, device=images.device)).view(batch, 1, -1)
    return lines.gather(2, within.expand(-1, lines.shape[1], -1)).view(
        batch, *frames, height, width, channels
    )


def centre_crop(images: Tensor, height: int, width: int) -> Tensor:
    top, left = (images.shape[-3] - height) // 2, (images.shape[-2] - width) // 2
    return images[..., top : top + height, left : left + width, :]


def jitter_colour(images: Tensor, strength: float) -> Tensor:
    """Floats from 0 to 255. The images of one row of the batch change alike."""
    factors = 1 + strength * (2 * per_row(torch.rand, len(images), 3, device=images.device) - 1)
    brightness, contrast, saturation = factors.T.reshape(3, -1, *[1] * (images.dim() - 1))
    images = images * brightness
    grey = images.mean(-1, keepdim=True)
    images = grey.lerp(images, saturation)
    return grey.mean((-3, -2), keepdim=True).lerp(images, contrast).clamp(0, 255)


def _group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(channels // 16 if channels % 16 == 0 else 1, channels)


class SmallTrunk(nn.Sequential):
    """Patches of 4x4 pixels, then 3x3 convolutions. GroupNorm keeps the rows of a batch independent."""

    def __init__(self, channels: int, widths: list[int]) -> None:
        convolutions = [nn.Conv2d(channels, widths[0], 4, stride=4)]
        convolutions += [nn.Conv2d(a, b, 3, stride=1 + (b > a), padding=1) for a, b in pairwise(widths)]
        super().__init__(
            *(
                part
                for conv in convolutions
                for part in (conv, _group_norm(conv.out_channels), nn.ReLU(inplace=True))
            )
        )
        self.normalisation: dict[str, Any] = {"mean": [0.5], "std": [0.25], "bgr": False}


class HubTrunk(Pretrained):
    """A convolutional network's last map, or a vision transformer's patches. BatchNorm keeps its statistics."""

    def __init__(self, cfg: VisionConfig) -> None:
        super().__init__()
        self.cfg = cfg
        settings = json.loads(cfg.model_config())
        self.normalisation = settings.pop("pixel_normalisation", IMAGENET)  # format 1 always took ImageNet's
        with hub("agent.vision.trunk", cfg.trunk) as transformers:
            config = transformers.AutoConfig.for_model(**settings)
        self.model = transformers.AutoModel.from_config(config, dtype=torch.float32)
        if self.model.main_input_name != "pixel_values":
            raise CanterError(f"agent.vision.trunk={cfg.trunk} is not an image model.")
        if not cfg.pretrained:
            for name, module in list(self.model.named_modules()):
                if isinstance(module, nn.BatchNorm2d):
                    self.model.set_submodule(name, _group_norm(module.num_features))
        self.model.eval().requires_grad_(not cfg.frozen)

    def fetch(self, resumed: bool) -> None:
        if self.cfg.pretrained and not resumed:
            with hub("agent.vision.trunk", self.cfg.trunk) as transformers:
                self.model.load_state_dict(
                    transformers.AutoModel.from_pretrained(self.cfg.trunk).state_dict()
                )

    def train(self, mode: bool = True) -> "HubTrunk":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        any_size = {"interpolate_pos_encoding": True} if self.model.config.model_type == "vit" else {}
        features = self.model(images, **any_size).last_hidden_state
        if features.dim() == 4:
            return features
        rows, columns = (side // self.model.config.patch_size for side in images.shape[2:])
        return features[:, -rows * columns :].mT.unflatten(2, (rows, columns))  # after the summary tokens


class Vision(nn.Module):
    """Augmentation, normalisation and a trunk, of which only the small one takes more than 3 `channels`."""

    mean: Tensor
    scale: Tensor

    def __init__(self, cfg: VisionConfig, channels: int = 3) -> None:
        super().__init__()
        self.cfg = cfg
        if cfg.trunk != SMALL and channels not in (1, 3):
            raise CanterError(f"agent.vision.trunk={cfg.trunk} takes RGB images, not {channels} channels.")
        self.trunk = SmallTrunk(channels, cfg.widths) if cfg.trunk == SMALL else HubTrunk(cfg)
        colours = self.trunk.normalisation
        self.bgr = colours["bgr"]
        self.register_buffer("mean", 255 * torch.tensor(colours["mean"]))
        self.register_buffer("scale", 1 / (255 * torch.tensor(colours["std"])))
        self.trunk.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def view(self, images: Tensor, augment: bool) -> Tensor:
        """The images as the trunk gets them, still from 0 to 255."""
        cfg = self.cfg
        height, width = (round(side * cfg.crop) for side in images.shape[-3:-1])
        if augment and (cfg.crop < 1 or cfg.shift):
            images = random_crop(images, height, width, cfg.shift)
        else:
            images = centre_crop(images, height, width)
        return jitter_colour(images, cfg.colour) if augment and cfg.colour else images

    def forward(self, images: Tensor, augment: bool = False) -> Tensor:
        """From [batch, ..., height, width, channels] to maps of [batch, ..., features, rows, columns]."""
        return self.encode(self.view(images, augment))

    def encode(self, images: Tensor) -> Tensor:
        """The feature maps of what `view` gives."""
        if images.shape[-1] == 1:  # a grey image, for a trunk that may take three channels
            images = images.expand(*images.shape[:-1], len(self.mean))
        if self.bgr:
            images = images.flip(-1)
        scaled = images.flatten(0, -4).to(torch.float32, copy=True).sub_(self.mean).mul_(self.scale)
        return self.trunk(scaled.permute(0, 3, 1, 2)).unflatten(0, images.shape[:-3])

    @torch.no_grad()
    def map_shape(self, image: tuple[int, ...]) -> torch.Size:
        """[features, rows, columns] for images of the shape `image`."""
        try:
            return self(torch.zeros(1, *image, dtype=torch.uint8, device=self.mean.device)).shape[1:]
        except (RuntimeError, ValueError) as error:
            raise CanterError(
                f"agent.vision.trunk={self.cfg.trunk} with agent.vision.crop={self.cfg.crop} cannot take images "
                f"of {list(image)}: {error}"
            ) from error


class SpatialSoftmax(nn.Module):
    """The expected row and column in the map of each of `count` learnt features (Finn et al., 2016)."""

    grid: Tensor

    def __init__(self, shape: torch.Size, count: int) -> None:
        super().__init__()
        features, rows, columns = shape
        self.heat = nn.Linear(features, count)
        self.register_buffer(
            "grid", torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in (rows, columns)))
        )

    def forward(self, maps: Tensor) -> Tensor:
        heat = self.heat(maps.flatten(-2).mT).mT
        with torch.autocast(maps.device.type, enabled=False):  # bf16 would round positions to a pixel or so
            return (F.softmax(heat.float(), -1) @ self.grid).flatten(-2)
