"""MLPs, alone or as ensembles whose members run in one batched product."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from canter.utils.errors import CanterError


class _Mish(torch.autograd.Function):
    """tanh(softplus(x)) is 2 / (1 + sigmoid(-x)²) - 1, which a CPU computes several times faster."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        s = x.float().neg().sigmoid()
        gate = s.square().add_(1).reciprocal_().mul_(2).sub_(1)
        ctx.save_for_backward(x, s, gate)
        return (x * gate).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        x, s, gate = ctx.saved_tensors
        return gate.square().sub_(1).mul_(s - 1).mul_(x).add_(gate).mul_(gradients[0]).to(x.dtype)


def mish(x: Tensor) -> Tensor:
    faster = x.is_cpu and not torch.compiler.is_exporting() and x.numel() > 4096
    return _Mish.apply(x) if faster else F.mish(x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "mish": mish, "silu": F.silu}
NORMS = ("ln", "bn", "none")
NARROW = 128  # outputs this narrow stay in float32: bf16 would round a value of 200 to a whole number


def _select(tensor: Tensor, members: Tensor | None) -> Tensor:
    return tensor if members is None else tensor.index_select(0, members)


class Linear(nn.Module):
    """The weight is [*ensemble, in, out], which multiplies faster on a CPU than nn.Linear's transpose."""

    def __init__(self, inputs: int, outputs: int, ensemble: tuple[int, ...] = (), bias: bool = True) -> None:
        super().__init__()
        bound = inputs**-0.5  # nn.Linear's default
        self.weight = nn.Parameter(torch.empty(*ensemble, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(*ensemble, outputs).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        if self.weight.dim() == 2:
            y = x @ self.weight
            return y if self.bias is None else y.add_(self.bias)
        weight = _select(self.weight, members)
        y = torch.bmm(x.expand(len(weight), -1, -1), weight)
        return y if self.bias is None else y.add_(_select(self.bias, members)[:, None])

    @torch.no_grad()
    def orthogonal_(self) -> None:
        for matrix in self.weight.view(-1, *self.weight.shape[-2:]):
            nn.init.orthogonal_(matrix)
        if self.bias is not None:
            self.bias.zero_()

    @torch.no_grad()
    def project_(self) -> None:
        """Give every unit's incoming weights length 1."""
        self.weight.mul_(self.weight.square().sum(-2, keepdim=True).rsqrt())


class Norm(nn.Module):
    """LayerNorm or BatchNorm, with a gain and a shift for each member."""

    mean: Tensor
    variance: Tensor

    def __init__(self, kind: str, width: int, ensemble: tuple[int, ...]) -> None:
        super().__init__()
        self.kind = kind
        self.gain = nn.Parameter(torch.ones(*ensemble, width))
        self.shift = nn.Parameter(torch.zeros(*ensemble, width))
        if kind == "bn":
            self.register_buffer("mean", torch.zeros(*ensemble, width))
            self.register_buffer("variance", torch.ones(*ensemble, width))

    def forward(self, x: Tensor, training: bool, members: Tensor | None) -> Tensor:
        gain, shift = _select(self.gain, members), _select(self.shift, members)
        if self.kind == "ln":
            if gain.dim() == 1 or len(gain) == 1:
                return F.layer_norm(x, gain.shape[-1:], gain.flatten(), shift.flatten())
            return torch.addcmul(shift[:, None], F.layer_norm(x, gain.shape[1:]), gain[:, None]).to(x.dtype)
        # A subset's statistics are copies, so only a pass of the whole ensemble moves the running ones.
        mean, variance = _select(self.mean, members), _select(self.variance, members)
        if gain.dim() == 1:
            return F.batch_norm(x, mean, variance, gain, shift, training, momentum=0.01, eps=1e-3)
        side_by_side = x.expand(len(gain), -1, -1).transpose(0, 1).flatten(1)
        y = F.batch_norm(
            side_by_side,
            mean.view(-1),
            variance.view(-1),
            gain.view(-1),
            shift.view(-1),
            training=training,
            momentum=0.01,
            eps=1e-3,
        )
        return y.unflatten(1, gain.shape).transpose(0, 1)


class Hidden(nn.Module):
    """Linear, dropout, normalisation, activation."""

    def __init__(self, linear: Linear, dropout: float, norm: Norm | None, activation: str) -> None:
        super().__init__()
        self.linear, self.dropout, self.norm, self.activation = linear, dropout, norm, ACTIVATIONS[activation]

    def forward(self, x: Tensor, training: bool, members: Tensor | None) -> Tensor:
        x = self.linear(x, members)
        if self.dropout and training:
            x = F.dropout(x, self.dropout)
        return self.activation(x if self.norm is None else self.norm(x, training, members))


class MLP(nn.Module):
    """From [batch, in] to float32 [batch, out], or to [members, batch, out] for an ensemble.

    With `norm="bn"` the input is normalised too. Dropout acts on the first hidden layer only.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        norm: str = "ln",
        activation: str = "mish",
        dropout: float = 0.0,
        members: int | None = None,
    ) -> None:
        super().__init__()
        ensemble = () if members is None else (members,)
        self.input_norm = Norm(norm, sizes[0], ensemble) if norm == "bn" else None
        self.hidden = nn.ModuleList(
            Hidden(
                Linear(inputs, outputs, ensemble, bias=norm != "bn"),
                dropout if index == 0 else 0.0,
                None if norm == "none" else Norm(norm, outputs, ensemble),
                activation,
            )
            for index, (inputs, outputs) in enumerate(pairwise(sizes[:-1]))
        )
        self.output = Linear(sizes[-2], sizes[-1], ensemble)
        self.linears = [module for module in self.modules() if isinstance(module, Linear)]

    def forward(self, x: Tensor, training: bool = False, members: Tensor | None = None) -> Tensor:
        """`training` turns on dropout and batch statistics; `members` runs only those of an ensemble."""
        if self.input_norm is not None:
            x = self.input_norm(x, training, members)
        for layer in self.hidden:
            x = layer(x, training, members)
        if torch.is_autocast_enabled(x.device.type) and self.output.weight.shape[-1] <= NARROW:
            with torch.autocast(x.device.type, enabled=False):
                return self.output(x.float(), members)
        return self.output(x, members).float()

    def orthogonal_(self) -> None:
        for linear in self.linears:
            linear.orthogonal_()

    def project_(self) -> None:
        for linear in self.linears:
            linear.project_()


def check_subset(count: int, total: int) -> None:
    if count > total:
        raise CanterError(f"agent.q_sample_size={count} is more than agent.num_critics={total}.")


def draw_members(total: int, count: int, device: torch.device) -> Tensor | None:
    """`count` different members of an ensemble, or None for all of them."""
    return None if count == total else torch.rand(total, device=device).topk(count).indices
