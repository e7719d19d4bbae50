"""AdamW whose whole state is tensors, so that it is saved, compiled and graph-captured with the agent."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch import distributed as dist

from canter.agents.common.compiling import is_recording


def average_over_ranks(optimiser: torch.optim.Optimizer) -> None:
    """Average each gradient as soon as `backward` has it, so that clipping sees the whole batch's too."""

    def average(weight: Tensor) -> None:
        assert weight.grad is not None
        dist.all_reduce(weight.grad.div_(dist.get_world_size()))

    for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(average)


class Adam(nn.Module):
    """`schedule` maps the number of steps taken so far, as a tensor, to a factor on `lr`."""

    steps: Tensor

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        schedule: Callable[[Tensor], Tensor] = torch.ones_like,
    ) -> None:
        super().__init__()
        self.weights = [parameter for parameter in parameters if parameter.requires_grad]
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.clip_norm, self.schedule = clip_norm, schedule
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{index}", torch.zeros_like(weight))
            self.register_buffer(f"square_{index}", torch.zeros_like(weight))

    def rate(self) -> Tensor:
        """The learning rate of the next step."""
        return self.lr * self.schedule(self.steps.float())

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        """Only this optimiser's weights get gradients, so an actor's loss costs no critic gradients."""
        return torch.autograd.grad(loss, self.weights, materialize_grads=True)

    def minimise(self, loss: Tensor) -> Tensor | None:
        return self.step(self.gradients(loss))

    def step(self, gradients: Sequence[Tensor]) -> Tensor | None:
        """Average over processes, clip, and step. Returns the norm before clipping, if there is a limit."""
        return step_together([self], gradients, self.clip_norm)

    def _descend(self, gradients: list[Tensor], excess: Tensor | None) -> None:
        """One step along `gradients / excess`."""
        rate = self.rate()
        self.steps += 1
        _, *moments = self._buffers.values()
        (self._plain if is_recording() else self._fused)(gradients, moments[::2], moments[1::2], rate, excess)

    def _fused(
        self, gradients: list, means: list, squares: list, rate: Tensor, excess: Tensor | None
    ) -> None:
        # The kernel walks raw memory, so each gradient must be laid out like its weight.
        gradients = [
            gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]
        torch._fused_adamw_(
            self.weights,
            gradients,
            means,
            squares,
            max_exp_avg_sqs=[],
            state_steps=[self.steps.float()] * len(gradients),
            beta1=self.betas[0],
            beta2=self.betas[1],
            amsgrad=False,
            maximize=False,
            lr=rate,
            weight_decay=self.weight_decay,
            eps=self.eps,
            grad_scale=excess,
        )

    def _plain(
        self, gradients: list, means: list, squares: list, rate: Tensor, excess: Tensor | None
    ) -> None:
        """The same step in elementary operations, which the compiler fuses with their neighbours."""
        beta1, beta2 = self.betas
        # A stack is computed once. Alone, the compiler would work the powers out again in every loop.
        step_size, correction, decay = torch.stack(
            [rate / (1 - beta1**self.steps), (1 - beta2**self.steps).rsqrt(), rate * self.weight_decay]
        )
        for weight, gradient, mean, square in zip(self.weights, gradients, means, squares, strict=True):
            gradient = gradient if excess is None else gradient / excess
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient * gradient, 1 - beta2)
            change = step_size * mean / (square.sqrt() * correction + self.eps)
            weight.sub_(change + decay * weight if self.weight_decay else change)


@torch.no_grad()
def step_together(
    optimisers: Iterable[Adam], gradients: Sequence[Tensor], clip_norm: float | None
) -> Tensor | None:
    """Step the parameter groups of one loss. `gradients` are those of each in turn, and share one norm."""
    gradients = list(gradients)
    if dist.is_initialized():
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
        dist.all_reduce(flat)
        pieces = flat.split([gradient.numel() for gradient in gradients])
        gradients = [piece.view(gradient.shape) for piece, gradient in zip(pieces, gradients, strict=True)]
    norm = excess = None
    if clip_norm is not None:
        norm = nn.utils.get_total_norm(gradients, foreach=not is_recording())
        excess = (norm / clip_norm).clamp(min=1)
    for optimiser in optimisers:
        count = len(optimiser.weights)
        optimiser._descend(gradients[:count], excess)
        gradients = gradients[count:]
    return norm
