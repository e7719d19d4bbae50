"""Bringing two descriptions of one robot together: a dataset, an environment, a checkpoint or a policy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter.utils.errors import CanterError
from canter.utils.names import order
from canter.utils.spec import ENV_STATE, GOAL, Feature, Spec

# How far outside the environment's action bounds the demonstrations' mean may lie, as a share of those bounds.
SLACK = 0.1


class Alignment:
    """Puts the numbers of `given` in the order of `wanted`'s names, or refuses. It takes arrays and tensors.

    `sides` says whose the two are. `spec` is `given` in its new order, without any numbers that `wanted` lacks.
    """

    def __init__(self, wanted: Spec, given: Spec, sides: tuple[str, str], advice: str) -> None:
        self.orders: dict[str, list[int]] = {}
        keys = [key for key in wanted.observations if key in given.observations]
        for key in [*keys, "action"]:
            owners = f"the {key} of {sides[0]}", f"that of {sides[1]}"
            found = order(wanted.names_of(key), given.names_of(key), owners, advice, spare=key != "action")
            if found is not None:
                self.orders[key] = found
        self._back = np.argsort(self.orders["action"]).tolist() if "action" in self.orders else None
        self.spec = given if not self.orders else self._reordered(given)

    def _reordered(self, given: Spec) -> Spec:
        def chosen(key: str, values: list[Any]) -> list[Any]:
            key = "state" if key == ENV_STATE else key
            return [values[place] for place in self.orders[key]] if key in self.orders else values

        return replace(
            given,
            observations=given.observations
            | {key: Feature((len(places),)) for key, places in self.orders.items() if key != "action"},
            action_low=chosen("action", given.action_low),
            action_high=chosen("action", given.action_high),
            stats={
                key: {kind: chosen(key, v) for kind, v in each.items()} for key, each in given.stats.items()
            },
            names={key: chosen(key, names) for key, names in given.names.items()},
        )

    def observation(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """The numbers of each vector lie along its last axis. A goal follows what it shows."""
        places = {key: self.orders.get(key) or self.orders.get(key.removeprefix(GOAL)) for key in observation}
        return {key: value[..., places[key]] if places[key] else value for key, value in observation.items()}

    def to_wanted(self, action: Any) -> Any:
        return action[..., self.orders["action"]] if self._back else action

    def to_given(self, action: Any) -> Any:
        return action[..., self._back] if self._back else action


def check_match(dataset: Spec, env: Spec, env_name: str, whose: str = "The dataset") -> None:
    """After aligning, the shapes must agree. `dataset` has what the agent sees, goals included."""
    if dataset.action_dim != env.action_dim:
        raise CanterError(
            f"{whose}'s actions have {dataset.action_dim} numbers, but those of {env_name} have "
            f"{env.action_dim}. Set dataset.actions, or another env."
        )
    for key, feature in dataset.observations.items():
        if key == "instruction":
            if not env.instructions:
                raise CanterError(
                    f"The agent takes an instruction, and {env_name} gives none. Set env.instruction, such as "
                    f"'{dataset.instructions[0]}', or leave it out of agent.obs_types."
                )
        elif env.observations.get(key) != feature:
            offered = ", ".join(f"{name} {list(found.shape)}" for name, found in env.observations.items())
            settings = (
                "" if key.startswith(GOAL) else "dataset.state, dataset.cameras, dataset.image_size or "
            )
            raise CanterError(
                f"{whose} has the observation {key} {list(feature.shape)}, but {env_name} gives {offered}. "
                f"Set {settings}agent.obs_types, or another env."
            )
    if "action" in dataset.stats:
        mean, low, high = np.array([dataset.stats["action"]["mean"], env.action_low, env.action_high])
        for index in np.flatnonzero(np.maximum(low - mean, mean - high) > SLACK * (high - low)):
            raise CanterError(
                f"Number {index} of the dataset's actions averages {mean[index]:.4g}, but {env_name} takes "
                f"{low[index]:.4g} to {high[index]:.4g}. Set dataset.actions or dataset.action_scale, or another env."
            )
