"""Checking that a dataset and an environment describe the same robot."""

from canter.utils.errors import CanterError
from canter.utils.spec import GOAL, Spec


def check_match(dataset: Spec, env: Spec, env_name: str) -> None:
    if dataset.action_dim != env.action_dim:
        raise CanterError(
            f"The dataset's actions have {dataset.action_dim} numbers, but those of {env_name} have "
            f"{env.action_dim}. Set dataset.actions, or another env."
        )
    for key, feature in dataset.observations.items():
        if key != "instruction" and not key.startswith(GOAL) and env.observations.get(key) != feature:
            offered = ", ".join(f"{name} {list(found.shape)}" for name, found in env.observations.items())
            raise CanterError(
                f"The dataset has the observation {key} {list(feature.shape)}, but {env_name} gives {offered}. "
                "Set dataset.state, dataset.cameras, dataset.image_size or agent.obs_types, or another env."
            )
