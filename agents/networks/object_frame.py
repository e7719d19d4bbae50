"""The geometry of pushing an object in a plane, as in PushT. Only `agent.object_pose` uses it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from canter.utils.spec import FIRST_BOUNDS, Spec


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
        bounds = spec.stats.get(FIRST_BOUNDS, {"min": spec.action_low, "max": spec.action_high})
        self.near = (bounds["max"][0] - bounds["min"][0]) / 40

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
