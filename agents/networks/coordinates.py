"""Between the robot's units and the numbers that an imitation policy works with."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from canter.utils.errors import CanterError
from canter.utils.spec import GOAL, Spec

Observation = Mapping[str, Tensor]
GOAL_STATE = f"{GOAL}state"


class Scale(nn.Module):
    """Maps the data's range to [-1, 1], or its mean and deviation to 0 and 1. A constant is only centred."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        for name, value in ("centre", 0.0), ("radius", 1.0), ("low", -1.0), ("high", 1.0):
            self.register_buffer(name, torch.full(shape, value))

    def take(self, stats: Mapping[str, Sequence[float] | Tensor], by_range: bool) -> "Scale":
        mean, std, low, high = (
            torch.as_tensor(stats[name]).to(self.low) for name in ("mean", "std", "min", "max")
        )
        centre, radius = ((high + low) / 2, (high - low) / 2) if by_range else (mean, std)
        self.centre.copy_(centre)
        self.radius.copy_(radius.where(radius > 1e-6 * centre.abs().clamp(min=1), 1))
        self.low.copy_(self(low))
        self.high.copy_(self(high))
        return self

    def fit(self, rows: Tensor) -> None:
        self.take({"mean": rows.mean(0), "std": rows.std(0), "min": rows.amin(0), "max": rows.amax(0)}, False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.radius

    def undo(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.centre, x, self.radius)


class ObjectFrame(nn.Module):
    """For moving an object in a plane: the tool, the goal and the actions as seen from that object.

    Contact does not depend on where it happens, so every demonstration then teaches about every place.
    With `mirror`, the frame is flipped to keep the tool on one side, so each also teaches its mirror image.
    """

    FEATURES = 9
    tool: Tensor
    pose: Tensor
    others: Tensor
    landmark: Tensor

    def __init__(self, spec: Spec, tool: Sequence[int], pose: Sequence[int], mirror: bool) -> None:
        super().__init__()
        self.mirror = mirror
        others = [i for i in range(spec.observations["state"].size) if i not in (*tool, *pose)]
        for name, columns in ("tool", tool), ("pose", pose), ("others", others):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.int64), persistent=False)
        # Without a goal, this tells where on the table the object is.
        self.register_buffer(
            "landmark", torch.tensor(spec.stats["state"]["mean"])[self.pose], persistent=False
        )
        self.near = (spec.action_high[0] - spec.action_low[0]) / 40

    def axes(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The newest frame's axes as the rows of [batch, 2, 2], and -1 where it is flipped as [batch, 1]."""
        x, y, angle = state[:, -1:, self.pose].unbind(-1)
        cos, sin, side = angle.cos(), angle.sin(), torch.ones_like(angle)
        if self.mirror:
            tool_x, tool_y = state[:, -1:, self.tool].unbind(-1)
            side = side.where(cos * (tool_x - x) + sin * (tool_y - y) >= 0, -side)
        return torch.stack([side * cos, side * sin, -sin, cos], -1).view(-1, 2, 2), side

    def forward(self, state: Tensor, goal: Tensor | None) -> Tensor:
        """[batch, history, FEATURES + others]. Earlier steps are given as their difference from the newest."""
        (axes, side), pose = self.axes(state), state[..., self.pose]
        target = self.landmark if goal is None else goal[..., self.pose]
        tool = turned(state[..., self.tool] - pose[:, -1:, :2], axes)
        offset = turned(target[..., :2] - pose[..., :2], axes)
        angle = (side * (target[..., 2] - pose[..., 2]))[..., None]
        # The last millimetres decide success, and would vanish beside the whole table's range.
        close_up = torch.cat([offset / self.near, 10 * (angle / 2).tan()], -1).asinh().clamp(-3, 3)
        seen = torch.cat([tool, offset, angle.sin(), angle.cos(), close_up, state[..., self.others]], -1)
        return torch.cat([seen[:, :-1] - seen[:, -1:], seen[:, -1:]], 1)


def turned(vectors: Tensor, axes: Tensor) -> Tensor:
    """[batch, steps, 2] along `axes`. No matrix product, which mixed precision would round."""
    return (vectors[:, :, None] * axes[:, None]).sum(-1)


class Coordinates(nn.Module):
    """Normalises vector observations and actions. Whatever is relative is measured by `calibrate`."""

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
            key: Scale(feature.size).take(spec.stats[key.removeprefix(GOAL)], by_range)
            for key, feature in spec.observations.items()
            if not feature.is_image and key != "instruction"
        }
        if self.frame is not None:
            scales.pop(GOAL_STATE, None)
            scales["state"] = Scale(history, ObjectFrame.FEATURES + len(self.frame.others))
        self.sizes = {key: scale.centre.shape[-1] for key, scale in scales.items()}
        self.scales = nn.ModuleList(scales.values())
        self.action = Scale(horizon, spec.action_dim).take(spec.stats["action"], by_range)
        self.register_buffer("low", torch.tensor(spec.action_low))
        self.register_buffer("high", torch.tensor(spec.action_high))

    def calibrate(self, observation: Observation, action: Tensor) -> None:
        """Each step of a relative chunk gets its own scale, because later ones lie much further away."""
        self.action.fit(self._relative(action, observation))
        if self.frame is not None:
            scale = self.scales[list(self.sizes).index("state")]
            scale.fit(self.frame(observation["state"], observation.get(GOAL_STATE)))  # type: ignore[operator]

    def vectors(self, observation: Observation) -> dict[str, Tensor]:
        """Each as [batch, history, sizes[key]]."""
        raw = {key: observation[key].flatten(2) for key in self.sizes}
        if self.frame is not None:
            raw["state"] = self.frame(raw["state"], observation.get(GOAL_STATE))
        return {key: scale(raw[key]) for key, scale in zip(self.sizes, self.scales, strict=True)}

    def to_unit(self, action: Tensor, observation: Observation) -> Tensor:
        return self.action(self._relative(action, observation))

    def to_robot(self, unit: Tensor, observation: Observation) -> Tensor:
        """Never outside the range of the demonstrations."""
        action = self.action.undo(unit)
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
        # Column -1, of the dimensions that stay absolute, is this added zero.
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
