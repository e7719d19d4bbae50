"""A trained policy for use outside training."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from canter.agents.base import Policy
from canter.agents.common.controller import Controller
from canter.agents.common.graphs import Graphs
from canter.deploy.reading import Reader, TrainingEnv
from canter.utils.matching import Alignment
from canter.utils.spec import Spec


class DeployedPolicy:
    """Maps one raw observation to one action, in the robot's own units.

    `spec.observations` has the keys and shapes that it needs. `spec.names` has the names of each vector's numbers
    and of the action's, where training had them.
    """

    def __init__(self, policy: Policy, compile: bool = False, env: TrainingEnv | None = None) -> None:
        # The run's robot may have taken its actions in another order than the dataset's.
        robot = Spec({}, [], [], names={"action": env.action_names} if env and env.action_names else {})
        self._to_robot = Alignment(robot, policy.input_spec, ("env.action_names", "the policy"), "")
        spec = self._to_robot.spec
        self.spec = replace(
            spec,
            names={key: names for key in (*spec.observations, "action") if (names := spec.names_of(key))},
        )
        self._read = Reader(policy.input_spec, policy.optional, env)
        self._texts: list[str] = []
        self._controller = Controller(policy, texts=self._texts, graphs=Graphs(policy, compile))

    def reset(self) -> None:
        """Call at the start of each episode, to forget the history and any queued actions."""
        self._controller.reset()

    def __call__(self, observation: Any, instruction: str | None = None) -> np.ndarray:
        """`observation` has the keys of `spec.observations`, or the names of `spec.names`, or is the environment's."""
        seen = self._read(observation, instruction)
        if "instruction" in seen:
            if (text := str(seen["instruction"])) not in self._texts:
                self._texts.append(text)
            seen["instruction"] = np.array(self._texts.index(text))
        batch = {key: torch.from_numpy(value)[None] for key, value in seen.items()}
        return self._to_robot.to_wanted(self._controller.act(batch)[0].numpy(force=True).copy())

    act = __call__
