"""Between a policy's actions in [-1, 1] and the robot's own units."""

import torch
from torch import Tensor, nn

from canter.utils.errors import CanterError
from canter.utils.spec import Spec


class ActionScale(nn.Module):
    centre: Tensor
    radius: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        low, high = torch.tensor(spec.action_low), torch.tensor(spec.action_high)
        if not (high - low).isfinite().all():
            raise CanterError(
                "This agent needs finite action bounds, and the environment has none. "
                "Give its action space a low and a high, and pass it as env.factory."
            )
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    def to_robot(self, action: Tensor) -> Tensor:
        return torch.addcmul(self.centre, action, self.radius)

    def to_unit(self, action: Tensor) -> Tensor:
        return (action - self.centre) / self.radius.clamp(min=1e-8)
