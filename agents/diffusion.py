"""Diffusion Policy (Chi et al., 2023): a chunk of actions is denoised, given the newest observations.

The defaults differ from the paper, whose settings are recipes: a residual MLP predicts the clean chunk, and DDIM
samples in ten steps. Several noise draws per encoder pass are DROID's (Khazatsky et al., 2024), here each at a
timestep of its own.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from canter.agents.base import Metrics, pure
from canter.agents.config import MAX_BATCH
from canter.agents.imitation import ChunkPolicy, ImitationConfig
from canter.agents.networks.coordinates import Observation
from canter.agents.networks.denoisers import Denoiser, ResidualMLP, UNet
from canter.agents.networks.noise import per_row
from canter.agents.networks.sampling import PREDICTIONS, NoiseSchedule
from canter.agents.networks.vision import SpatialSoftmax
from canter.utils.errors import CanterError
from canter.utils.options import option
from canter.utils.spec import Spec


@dataclass
class DiffusionConfig(ImitationConfig):
    batch_size: int = option(128, "Windows per update, over all processes.", ge=1, le=MAX_BATCH)
    denoiser: str = option("mlp", "A residual MLP, or the paper's temporal U-Net.", choices=("mlp", "unet"))
    widths: list[int] = option(
        [256, 256, 256], "The widths of the MLP's blocks, or of the U-Net's levels.", ge=1
    )
    kernel_size: int = option(5, "The kernel size of the U-Net's convolutions.", choices=(1, 3, 5, 7, 9))
    level_width: int = option(64, "The size of the diffusion timestep's embedding.", ge=4)
    keypoints: int = option(32, "Points of each camera's spatial softmax.", ge=1)
    camera_width: int = option(64, "Features computed from each camera's points.", ge=1)
    encoder_dims: list[int] = option([], "ReLU layers on each time step's joined features.", ge=1)

    noise_levels: int = option(100, "Timesteps of the noise schedule.", ge=1, le=10_000)
    prediction: str = option(
        "sample", "The denoiser predicts the clean chunk, the velocity or the noise.", choices=PREDICTIONS
    )
    noise_draws: int | None = option(None, "Noisy chunks per window; null is 2, or 8 with cameras.", ge=1)
    mask_padding: bool = option(
        False, "Leave out of the loss the last action's repeats past an episode's end."
    )
    sampler: str = option("ddim", "DDPM adds new noise at each step.", choices=("ddim", "ddpm"))
    sampling_steps: int = option(10, "Denoising steps per chunk.", ge=1)
    temperature: float = option(
        0.5, "Scales the noise that sampling starts from; less is steadier.", ge=0, le=2
    )

    @property
    def first_step(self) -> int:
        return 1 - self.history

    def check(self) -> None:
        super().check()
        if self.sampling_steps > self.noise_levels:
            raise CanterError(f"agent.sampling_steps may be at most agent.noise_levels={self.noise_levels}.")
        if not self.widths or self.level_width % 2:
            raise CanterError("agent.widths needs at least one width, and agent.level_width must be even.")
        multiple = 2 ** (len(self.widths) - 1)
        if self.denoiser == "unet" and (self.horizon % multiple or any(width % 8 for width in self.widths)):
            raise CanterError(
                f"This U-Net needs multiples of 8 in agent.widths and of {multiple} in agent.horizon."
            )

    def build_policy(self, spec: Spec) -> "DiffusionPolicy":
        return DiffusionPolicy(self, self.observed(spec))


class DiffusionPolicy(ChunkPolicy):
    def __init__(self, cfg: DiffusionConfig, spec: Spec) -> None:
        super().__init__(cfg, spec, by_range=True)
        self.cameras = nn.ModuleList(
            nn.Sequential(
                SpatialSoftmax(shape, cfg.keypoints),
                nn.Linear(2 * cfg.keypoints, cfg.camera_width),
                nn.ReLU(),
            )
            for shape in self.inputs.map_shapes.values()
        )
        widths = [sum(self.inputs.sizes.values()) + len(self.cameras) * cfg.camera_width, *cfg.encoder_dims]
        self.encoder = nn.Sequential(
            *(part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU()))
        )
        self.draws = cfg.noise_draws or (8 if self.cameras else 2)
        self.shape, context = (cfg.horizon, spec.action_dim), cfg.history * widths[-1]
        self.denoiser: Denoiser
        if cfg.denoiser == "unet":
            self.denoiser = UNet(spec.action_dim, context, cfg.level_width, cfg.widths, cfg.kernel_size)
        else:
            self.denoiser = ResidualMLP(cfg.horizon * spec.action_dim, context, cfg.level_width, cfg.widths)
        if cfg.prediction == "sample":
            # From zero, the output is built of the demonstrations' own shapes. Random weights would stay as jitter.
            for weight in self.denoiser.output.parameters():
                nn.init.zeros_(weight)
        self.schedule = NoiseSchedule(cfg.noise_levels, cfg.prediction)

    @pure
    def denoise(self, chunk: Tensor, film: Tensor) -> Tensor:
        """Only one denoising step is marked, since the whole loop would take minutes to compile."""
        return self.denoiser(chunk, film)

    def _condition(self, observation: Observation, augment: bool) -> Tensor:
        vectors, maps = self.inputs(observation, augment)
        features = [
            *vectors.values(),
            *(pool(m) for pool, m in zip(self.cameras, maps.values(), strict=True)),
        ]
        joined = torch.cat([feature.expand(-1, self.cfg.history, -1) for feature in features], -1)
        return self.denoiser.embed_context(self.encoder(joined).flatten(1))

    def loss(self, observation: Observation, action: Tensor, weight: Tensor, augment: bool) -> Metrics:
        total, size, device = self.cfg.noise_levels, (len(action), self.draws), action.device
        timestep = per_row(torch.randint, *size, high=total, device=device)
        noise = per_row(torch.randn, *size, *self.shape, device=device)
        noisy, target = self.schedule.add_noise(action[:, None], noise, timestep)
        if timestep.numel() > total:  # cheaper to embed each timestep once
            table = self.denoiser.embed_timesteps(torch.arange(total, device=device))
            embedded = nn.functional.embedding(timestep, table)
        else:
            embedded = self.denoiser.embed_timesteps(timestep)
        film = embedded + self._condition(observation, augment)[:, None]
        output = self.denoiser(noisy.flatten(0, 1), film.flatten(0, 1)).view(target.shape)
        error = (output - target).square()
        return {"loss": (error * weight[:, None, :, None] if self.cfg.mask_padding else error).mean()}

    def predict(self, observation: Observation) -> Tensor:
        cfg, scale = self.cfg, self.inputs.coordinates.action
        film = self._condition(observation, augment=False)
        timesteps = torch.tensor(self.schedule.timesteps(cfg.sampling_steps), device=film.device)
        embedded = self.denoiser.embed_timesteps(timesteps)
        return self.schedule.sample(
            lambda x, step: self.denoise(x, film + embedded[step]),
            cfg.temperature * torch.randn(film.shape[0], *self.shape, device=film.device),
            cfg.sampling_steps,
            cfg.sampler == "ddpm",
            scale.low,
            scale.high,
        )
