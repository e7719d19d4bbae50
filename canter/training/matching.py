"""Checking that a dataset and an environment describe the same robot."""

import numpy as np

from canter.utils.errors import CanterError
from canter.utils.spec import GOAL, Spec

# How far outside the environment's action bounds the demonstrations' mean may lie, as a share of those bounds.
SLACK = 0.1


def check_match(dataset: Spec, env: Spec, env_name: str) -> None:
    """`dataset` has what the agent sees, goals included."""
    if dataset.action_dim != env.action_dim:
        raise CanterError(
            f"The dataset's actions have {dataset.action_dim} numbers, but those of {env_name} have "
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
                f"The dataset has the observation {key} {list(feature.shape)}, but {env_name} gives {offered}. "
                f"Set {settings}agent.obs_types, or another env."
            )
    if "action" in dataset.stats:
        mean, low, high = np.array([dataset.stats["action"]["mean"], env.action_low, env.action_high])
        for index in np.flatnonzero(np.maximum(low - mean, mean - high) > SLACK * (high - low)):
            raise CanterError(
                f"Number {index} of the dataset's actions averages {mean[index]:.4g}, but {env_name} takes "
                f"{low[index]:.4g} to {high[index]:.4g}. Set dataset.actions or dataset.action_scale, or another env."
            )
