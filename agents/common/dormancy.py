"""The dormant-neuron ratio (Sokar et al., 2023)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from canter.agents.networks.mlp import Hidden

THRESHOLD = 0.025
_ACTIVATIONS = (Hidden, nn.ReLU, nn.SiLU, nn.GELU, nn.Mish)


def dormant_ratio(network: nn.Module, forward: Callable[[], Any]) -> float:
    """The share of units whose mean |activation| during `forward` is below THRESHOLD of their layer's mean."""
    layers: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, inputs: Any, output: Tensor) -> None:
        activity = output.float().abs()
        if isinstance(module, Hidden):  # [*members, batch, units]
            activity = activity.mean(-2)
        else:  # units come second in a feature map, and last otherwise
            activity = activity.mean((0, 2, 3)) if output.dim() == 4 else activity.flatten(0, -2).mean(0)
        layers[module] = activity <= THRESHOLD * activity.mean(-1, keepdim=True)

    hooks = [
        module.register_forward_hook(note) for module in network.modules() if isinstance(module, _ACTIVATIONS)
    ]
    try:
        forward()
    finally:
        for hook in hooks:
            hook.remove()
    return sum(int(dormant.sum()) for dormant in layers.values()) / max(
        sum(map(Tensor.numel, layers.values())), 1
    )
