"""Normalising an imitation policy's observations and actions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from canter.agents.networks.object_frame import ObjectFrame, turned
from canter.utils.errors import CanterError
from canter.utils.spec import GOAL, Spec

Observation = Mapping[str, Tensor]
GOAL_STATE = f"{GOAL}state"


class Scale(nn.Module):
    """Maps the data's range to [-1, 1], or its mean and standard deviation to 0 and 1. A constant is only centred.

    `low` and `high` are the data's range, normalised.
    """

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        for name, value in ("centre", 0.0), ("radius", 1.0), ("low", -1.0), ("high", 1.0):
            self.register_buffer(name, torch.full(shape, value))

    def set_stats(self, stats: Mapping[str, Sequence[float] | Tensor], by_range: bool) -> "Scale":
        mean, std, low, high = (
            torch.as_tensor(stats[name]).to(self.low) for name in ("mean", "std", "min", "max")
        )
        centre, radius = ((high + low) / 2, (high - low) / 2) if by_range else (mean, std)
        self.centre.copy_(centre)
        self.radius.copy_(radius.where(_varies(radius, centre), 1))
        self.low.copy_(self(low))
        self.high.copy_(self(high))
        return self

    def fit(self, rows: Tensor) -> None:
        self.set_stats(
            {"mean": rows.mean(0), "std": rows.std(0), "min": rows.amin(0), "max": rows.amax(0)}, False
        )

    def cover(self, other: "Scale") -> None:
        """Widen the range to include that of `other`'s data. What has been seen keeps its normalised value."""
        low, high = self.unnormalise(self.low), self.unnormalise(self.high)
        was_constant = ~_varies((high - low) / 2, self.centre)
        low, high = low.minimum(other.unnormalise(other.low)), high.maximum(other.unnormalise(other.high))
        # A constant is normalised to 0 by any radius, so its radius is free to fit the new data.
        reach = (high - self.centre).maximum(self.centre - low)
        self.radius.copy_(reach.where(was_constant & _varies(reach, self.centre), self.radius))
        self.low.copy_(self(low))
        self.high.copy_(self(high))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.radius

    def unnormalise(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.centre, x, self.radius)


def _varies(radius: Tensor, centre: Tensor) -> Tensor:
    return radius > 1e-6 * centre.abs().clamp(min=1)


class Coordinates(nn.Module):
    """Normalises vector observations and actions. Relative ones need statistics of their own, from `calibrate`."""

    low: Tensor
    high: Tensor
    relative_to: Tensor

    def __init__(
        self,
        spec: Spec,
        history: int,
        horizon: int,
        by_range: bool,
        relative_to: Sequence[int],
        object_pose: Sequence[int],
        mirror: bool,
    ) -> None:
        super().__init__()
        _check(spec, relative_to, object_pose, mirror)
        self.register_buffer("relative_to", torch.tensor(relative_to, dtype=torch.int64), persistent=False)
        self.frame = ObjectFrame(spec, relative_to, object_pose, mirror) if object_pose else None
        scales = {
            key: Scale(feature.size).set_stats(spec.stats[key.removeprefix(GOAL)], by_range)
            for key, feature in spec.observations.items()
            if not feature.is_image and key != "instruction"
        }
        if self.frame is not None:
            scales.pop(GOAL_STATE, None)
            scales["state"] = Scale(history, ObjectFrame.FEATURES + len(self.frame.others))
        self.sizes = {key: scale.centre.shape[-1] for key, scale in scales.items()}
        self.scales = nn.ModuleList(scales.values())
        self.action = Scale(horizon, spec.action_dim).set_stats(spec.stats["action"], by_range)
        self.register_buffer("low", torch.tensor(spec.action_low))
        self.register_buffer("high", torch.tensor(spec.action_high))

    def calibrate(self, observation: Observation, action: Tensor) -> None:
        """Each step of a relative chunk gets its own scale, because later ones lie much further away."""
        self.action.fit(self._relative(action, observation))
        if self.frame is not None:
            scale = self.scales[list(self.sizes).index("state")]
            scale.fit(self.frame(observation["state"], observation.get(GOAL_STATE)))  # type: ignore[operator]

    def cover(self, other: "Coordinates") -> None:
        """For fine-tuning: also take in the ranges that `other` has from the new data."""
        for own, new in zip((*self.scales, self.action), (*other.scales, other.action), strict=True):
            own.cover(new)
        self.low.copy_(self.low.minimum(other.low))
        self.high.copy_(self.high.maximum(other.high))

    def vectors(self, observation: Observation) -> dict[str, Tensor]:
        """Each as [batch, history, sizes[key]]."""
        raw = {key: observation[key].flatten(2) for key in self.sizes}
        if self.frame is not None:
            raw["state"] = self.frame(raw["state"], observation.get(GOAL_STATE))
        return {key: scale(raw[key]) for key, scale in zip(self.sizes, self.scales, strict=True)}

    def to_unit(self, action: Tensor, observation: Observation) -> Tensor:
        return self.action(self._relative(action, observation))

    def to_robot(self, unit: Tensor, observation: Observation) -> Tensor:
        """Clipped to the range of the demonstrations."""
        action = self.action.unnormalise(unit)
        if self.frame is not None:
            action = turned(action, self.frame.axes(observation["state"])[0].mT)
        if len(self.relative_to):
            action = action + self._origin(observation)
        return action.clamp(self.low, self.high)

    def _relative(self, action: Tensor, observation: Observation) -> Tensor:
        if len(self.relative_to):
            action = action - self._origin(observation)
        return action if self.frame is None else turned(action, self.frame.axes(observation["state"])[0])

    def _origin(self, observation: Observation) -> Tensor:
        # An action that stays absolute has the column -1, which selects the zero that is padded on.
        return nn.functional.pad(observation["state"][:, -1:], (0, 1))[..., self.relative_to]


def _check(spec: Spec, relative_to: Sequence[int], object_pose: Sequence[int], mirror: bool) -> None:
    size = spec.observations["state"].size if "state" in spec.observations else 0
    for name, columns in ("relative_to", relative_to), ("object_pose", object_pose):
        if columns and max(0, *columns) >= size:
            raise CanterError(f"agent.{name}={list(columns)} names columns of `state`, which has {size}.")
    if relative_to and len(relative_to) != spec.action_dim:
        raise CanterError(
            f"agent.relative_to needs a column for each of the {spec.action_dim} action numbers."
        )
    if object_pose and (len(object_pose) != 3 or len(relative_to) != 2 or -1 in relative_to):
        raise CanterError(
            "agent.object_pose needs the columns of x, y and an angle, and agent.relative_to those of the tool's "
            "x and y, which the action moves."
        )
    if mirror and (not object_pose or size != 5 or set(spec.observations) != {"state", GOAL_STATE}):
        raise CanterError(
            "agent.mirror=true can flip only a tool and an object. It needs agent.object_pose, a state of those "
            "5 numbers, and agent.obs_types=[state,goal.state]."
        )
