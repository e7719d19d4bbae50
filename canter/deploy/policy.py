"""A trained policy for use outside training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter.agents.base import Policy
from canter.agents.common.controller import Controller
from canter.agents.common.graphs import Graphs
from canter.envs.observations import gather
from canter.utils.errors import CanterError
from canter.utils.spec import Feature


class DeployedPolicy:
    """Maps one raw observation to one action, both NumPy and in the robot's own units."""

    def __init__(self, policy: Policy, compile: bool = False) -> None:
        self.spec, self._optional = policy.input_spec, policy.optional
        self._texts: list[str] = []
        self._controller = Controller(policy, texts=self._texts, graphs=Graphs(policy, compile))

    def reset(self) -> None:
        """Call at the start of each episode, to forget the history and any queued actions."""
        self._controller.reset()

    def __call__(self, observation: Any, instruction: str | None = None) -> np.ndarray:
        """`observation` has the keys of `spec.observations`, or is what the environment itself returns."""
        features = self.spec.observations
        if not (
            isinstance(observation, Mapping)
            and set(features) - {"instruction", *self._optional} <= set(observation)
        ):
            observation = gather(observation)
        if instruction is not None:
            if "instruction" not in features:
                raise CanterError("This policy was trained without instructions, so it cannot follow one.")
            observation = {**observation, "instruction": instruction}
        keys = [key for key in features if key in observation or key not in self._optional]
        checked = {key: _checked(observation, key, features[key]) for key in keys}
        if "instruction" in checked:
            if (text := str(checked["instruction"])) not in self._texts:
                self._texts.append(text)
            checked["instruction"] = np.array(self._texts.index(text))
        batch = {key: torch.from_numpy(value)[None] for key, value in checked.items()}
        return self._controller.act(batch)[0].numpy(force=True).copy()

    act = __call__


def _checked(observation: Mapping[str, Any], key: str, feature: Feature) -> np.ndarray:
    """A copy, because a robot's driver may write its next reading into the same array."""
    if key not in observation or np.shape(observation[key]) != feature.shape:
        given = {name: list(np.shape(value)) for name, value in observation.items()}
        raise CanterError(f"The policy needs the observation {key} {list(feature.shape)}, but got {given}.")
    value = np.array(observation[key])
    if key == "instruction":
        if value.dtype.kind != "U":
            raise CanterError("The instruction must be text.")
        return value
    if feature.is_image and value.dtype != np.uint8:
        raise CanterError(f"The observation {key} must be uint8, from 0 to 255.")
    if value.dtype.kind not in "fiub" or not np.isfinite(value := value.astype(feature.dtype)).all():
        raise CanterError(f"The observation {key} is not finite.")
    return value
