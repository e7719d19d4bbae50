"""What `Env` asks of a batch of simulators, whatever they are and wherever they run. Nothing here loads torch."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from canter.envs.rendering import CannotRender
from canter.utils.spec import Spec

UNDEFINED = -1  # the success of a task that does not define it


class Outcomes(NamedTuple):
    """One decision of each simulator, repeats included. The rows of those that were not active mean nothing."""

    observation: dict[
        str, Any
    ]  # [count, *shape], the true last one where an episode ended; arrays or tensors
    # These are NumPy arrays of [count].
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    success: np.ndarray  # 1, 0 or UNDEFINED
    env_steps: np.ndarray
    diverged: np.ndarray  # the physics blew up, so there is no observation
    intervened: np.ndarray
    intervention: np.ndarray | None = None  # [count, action_dim]: what was executed there instead


class Batch(ABC):
    """Applies action repeat and the time limit, and checks what the simulators return."""

    count: int
    spec: Spec
    max_episode_steps: int
    device = "cpu"  # of the observations
    # What a seed decides: each `episode`, the episodes of a `batch` that all start together, or only the `first`.
    seeds: str = "episode"

    @abstractmethod
    def reset(
        self, mask: np.ndarray, seeds: np.ndarray, running: np.ndarray, anew: bool
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Start episodes where `mask` says, without disturbing the `running` ones. `anew` begins a rollout.

        Returns every simulator's newest observation, and which episodes did start. One that cannot be reset alone
        is left out until it has reset itself.
        """

    @abstractmethod
    def step(self, action: Any, active: np.ndarray) -> Outcomes:
        """`action` is an array on the CPU, or a tensor on another `device`."""

    def render(self, index: int) -> np.ndarray:
        raise CannotRender("This batch of environments has no `render` method.")

    @abstractmethod
    def close(self) -> None: ...
