"""The noise schedule of a diffusion model, and its samplers."""

import math
from collections.abc import Callable
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor, nn


class NoiseSchedule(nn.Module):
    """The cosine schedule (Nichol and Dhariwal, 2021), with DDPM (Ho et al., 2020) and DDIM (Song et al., 2021).

    The network predicts the noise (`epsilon`) or the velocity (`v`; Salimans and Ho, 2022).
    """

    signal: Tensor
    noise: Tensor

    def __init__(self, levels: int, prediction: str) -> None:
        super().__init__()
        self.prediction = prediction
        curve = [math.cos(math.pi / 2 * (level / levels + 0.008) / 1.008) ** 2 for level in range(levels + 1)]
        # The share of the variance that is still signal at each level.
        self.kept = list(accumulate((max(curve[k + 1] / curve[k], 0.001) for k in range(levels)), mul))
        self.register_buffer("signal", torch.tensor([kept**0.5 for kept in self.kept]), persistent=False)
        self.register_buffer(
            "noise", torch.tensor([(1 - kept) ** 0.5 for kept in self.kept]), persistent=False
        )

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy chunks, and what the network should make of them."""
        a, b = self.signal[level][..., None, None], self.noise[level][..., None, None]
        return a * clean + b * noise, noise if self.prediction == "epsilon" else a * noise - b * clean

    def visited(self, steps: int) -> list[int]:
        """Evenly spaced levels, noisiest first.

        A noise prediction says nothing about the chunk at the very top, so that one starts a stride lower.
        """
        levels = len(self.kept)
        if self.prediction == "epsilon":
            return [step * (levels // steps) for step in reversed(range(steps))]
        return [round(step * levels / steps) - 1 for step in range(steps, 0, -1)]

    def sample(
        self,
        predict: Callable[[Tensor, int], Tensor],
        x: Tensor,
        steps: int,
        ddpm: bool,
        low: Tensor,
        high: Tensor,
    ) -> Tensor:
        """Denoise `x`. `predict` gets the step's number. Each guess of the clean chunk is clipped."""
        kept = [*(self.kept[level] for level in self.visited(steps)), 1.0]
        for step in range(steps):
            now, then = kept[step : step + 2]
            a, b, output = now**0.5, (1 - now) ** 0.5, predict(x, step).float()
            if self.prediction == "epsilon":
                clean, noise = (x - b * output) / a, output
            else:
                clean, noise = a * x - b * output, a * output + b * x
            clean = clean.clamp(low, high)
            if not ddpm:
                x = then**0.5 * clean + (1 - then) ** 0.5 * noise
                continue
            beta = 1 - now / then
            x = then**0.5 * beta / (1 - now) * clean + (1 - beta) ** 0.5 * (1 - then) / (1 - now) * x
            if then < 1:
                x = x + (beta * (1 - then) / (1 - now)) ** 0.5 * torch.randn_like(x)
        return x
