"""The shapes on which agents, environments and buffers agree.

Observation keys are flat strings. Vectors are float32 (`state`), cameras are uint8 in height, width, channel
order (`pixels`, or `pixels.<camera>`), and `instruction` is an int64 index into `Spec.instructions`.
`goal.<key>` is what `<key>` shows at the end of the episode.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from canter.utils.errors import unknown

GOAL = "goal."
ENV_STATE = "env.state"  # in `Spec.names`: what the environment's dict calls the numbers that were renamed
FIRST_BOUNDS = "first_bounds"  # in `Spec.stats`: the action's `min` and `max` before any fine-tuning


@dataclass(frozen=True)
class Feature:
    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def is_image(self) -> bool:
        return self.dtype == "uint8" and len(self.shape) == 3

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Spec:
    """What a policy sees and does, in the robot's own units."""

    observations: dict[str, Feature]
    action_low: list[float]
    action_high: list[float]
    # From a dataset's training episodes: {"action" or observation key: {"mean", "std", "min", "max"}}.
    stats: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    instructions: list[str] = field(default_factory=list)
    fps: float | None = None  # decisions per second
    # {"action" or a vector's key: the name of each of its numbers}, where they have names. See `utils.names`.
    names: dict[str, list[str]] = field(default_factory=dict)

    @property
    def action_dim(self) -> int:
        return len(self.action_low)

    def select(self, names: list[str] | None) -> "Spec":
        """Keep the named observations, or all for None. `pixels` also selects every `pixels.<camera>`."""
        if names is None:
            return self
        chosen = {}
        for name in names:
            found = {k: v for k, v in self.observations.items() if k == name or k.startswith(f"{name}.")}
            if not found:
                raise unknown("observation in agent.obs_types", name, self.observations)
            chosen.update(found)
        return replace(self, observations=chosen)

    def names_of(self, key: str) -> list[str]:
        """Empty where the numbers have no names. A goal has those of what it shows."""
        return self.names.get(key) or self.names.get(key.removeprefix(GOAL), [])

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Spec":
        features = {k: Feature(tuple(v["shape"]), v["dtype"]) for k, v in data["observations"].items()}
        return cls(**{**data, "observations": features})


@dataclass(frozen=True)
class Window:
    """The steps that an agent learns from, as offsets from a uniformly drawn step.

    A batch of windows is a TensorDict of size [batch] with
      observation/<key>   [batch, len(observe_at), history, *shape]
      action              [batch, len(steps), action_dim]
      reward, terminated, valid   [batch, len(steps)]
    Offsets are clamped to the episode, so padding repeats its edge, and `valid` is false there.
    `observation[key][:, 0]` is exactly what the policy gets when it acts.
    """

    keys: tuple[str, ...]
    steps: range = range(1)
    observe_at: tuple[int, ...] = (0,)
    history: int = 1
