"""The noise schedule of a diffusion model, and its samplers."""

import math
from collections.abc import Callable
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor, nn

PREDICTIONS = ("sample", "v", "epsilon")


class NoiseSchedule(nn.Module):
    """The cosine schedule (Nichol and Dhariwal, 2021), with DDPM (Ho et al., 2020) and DDIM (Song et al., 2021).

    The network predicts the clean chunk (`sample`), the noise (`epsilon`) or the velocity (`v`; Salimans and Ho,
    2022). The last two require it to reproduce every number of the noise, and what it misses ends up in the actions.
    """

    signal: Tensor
    noise: Tensor

    def __init__(self, train_steps: int, prediction: str) -> None:
        super().__init__()
        self.prediction = prediction
        curve = [
            math.cos(math.pi / 2 * (t / train_steps + 0.008) / 1.008) ** 2 for t in range(train_steps + 1)
        ]
        alphas = (max(curve[t + 1] / curve[t], 0.001) for t in range(train_steps))
        self.alphas_cumprod = list(accumulate(alphas, mul))
        for name, variances in (
            ("signal", self.alphas_cumprod),
            ("noise", [1 - a for a in self.alphas_cumprod]),
        ):
            self.register_buffer(name, torch.tensor([v**0.5 for v in variances]), persistent=False)

    def add_noise(self, clean: Tensor, noise: Tensor, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy chunks, and the network's target."""
        a, b = self.signal[timestep][..., None, None], self.noise[timestep][..., None, None]
        noisy = a * clean + b * noise
        if self.prediction == "v":
            return noisy, a * noise - b * clean
        return noisy, noise if self.prediction == "epsilon" else clean.expand_as(noise)

    def timesteps(self, steps: int) -> list[int]:
        """Evenly spaced, noisiest first.

        At the last timestep the noise says nothing about the chunk, so `epsilon` starts one stride lower.
        """
        total = len(self.alphas_cumprod)
        if self.prediction == "epsilon":
            return [step * (total // steps) for step in reversed(range(steps))]
        return [round(step * total / steps) - 1 for step in range(steps, 0, -1)]

    def sample(
        self,
        predict: Callable[[Tensor, int], Tensor],
        x: Tensor,
        steps: int,
        ddpm: bool,
        low: Tensor,
        high: Tensor,
    ) -> Tensor:
        """Denoise `x`. `predict` gets the index into `timesteps`. Each estimate of the clean chunk is clipped."""
        alphas_cumprod = [*(self.alphas_cumprod[timestep] for timestep in self.timesteps(steps)), 1.0]
        for step in range(steps):
            alpha, next_alpha = alphas_cumprod[step : step + 2]
            a, b, output = alpha**0.5, (1 - alpha) ** 0.5, predict(x, step).float()
            if self.prediction == "sample":
                clean, noise = output, (x - a * output) / b
            elif self.prediction == "epsilon":
                clean, noise = (x - b * output) / a, output
            else:
                clean, noise = a * x - b * output, a * output + b * x
            clean = clean.clamp(low, high)
            if not ddpm:
                x = next_alpha**0.5 * clean + (1 - next_alpha) ** 0.5 * noise
                continue
            beta = 1 - alpha / next_alpha
            of_clean = next_alpha**0.5 * beta / (1 - alpha)
            x = of_clean * clean + (1 - beta) ** 0.5 * (1 - next_alpha) / (1 - alpha) * x
            if next_alpha < 1:
                x = x + (beta * (1 - next_alpha) / (1 - alpha)) ** 0.5 * torch.randn_like(x)
        return x
