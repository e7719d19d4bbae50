"""The reward side of a temporal-difference target."""

import torch
from torch import Tensor

from canter.agents.base import Batch


def n_step_return(batch: Batch, gamma: float, steps: int) -> tuple[Tensor, Tensor]:
    """The discounted sum of the first `steps` rewards, and the weight of the value that follows; [batch] each.

    The sum stops at the episode's end. Only termination removes the value; a time limit does not.
    """
    valid = batch.valid[:, :steps]
    discounts = gamma ** torch.arange(steps, device=valid.device)
    total = (batch.reward[:, :steps] * valid * discounts).sum(1)
    ended = (batch.terminated[:, :steps] & valid).any(1)
    return total, gamma ** valid.sum(1) * ~ended
