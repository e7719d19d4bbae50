"""Between a policy's actions in [-1, 1] and the robot's own units."""

import torch
from torch import Tensor, nn

from canter.utils.errors import CanterError
from canter.utils.spec import FIRST_BOUNDS, Spec

KNEE = 0.9


class ActionScale(nn.Module):
    """Maps [-1, 1] to the action's bounds, linearly.

    A policy that is fine-tuned with other bounds keeps its first map, so that it acts as it has learnt to. A narrower
    bound clips that map. A wider one stretches its end, from ±KNEE on, to reach the new bound.
    """

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        low, high = torch.tensor(spec.action_low), torch.tensor(spec.action_high)
        if not (high - low).isfinite().all():
            raise CanterError(
                "This agent needs finite action bounds, and the environment has none. "
                "Give its action space a low and a high, and pass it as env.factory."
            )
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)
        self.has_other_bounds = FIRST_BOUNDS in spec.stats
        if self.has_other_bounds:
            low, high = (torch.tensor(spec.stats[FIRST_BOUNDS][end]) for end in ("min", "max"))
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    def to_robot(self, action: Tensor) -> Tensor:
        result = torch.addcmul(self.centre, action, self.radius)
        if not self.has_other_bounds:
            return result
        below, above = self._extra_slopes()
        result = result + above * (action - KNEE).relu() - below * (-KNEE - action).relu()
        return result.clamp(self.low, self.high)

    def to_unit(self, action: Tensor) -> Tensor:
        radius = self.radius.clamp(min=1e-8)
        if not self.has_other_bounds:
            return (action - self.centre) / radius
        (below, above), offset = self._extra_slopes(), action - self.centre
        inner = offset.clamp(-KNEE * radius, KNEE * radius)
        return inner / radius + (offset - inner) / (radius + above.where(offset > 0, below))

    def _extra_slopes(self) -> tuple[Tensor, Tensor]:
        gains = self.centre - self.radius - self.low, self.high - self.centre - self.radius
        return gains[0].relu() / (1 - KNEE), gains[1].relu() / (1 - KNEE)
