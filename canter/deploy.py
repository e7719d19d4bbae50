"""A trained policy for use outside training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.agents.base import Agent
from canter.agents.controller import Controller
from canter.checkpoints import POLICY, load_tensors
from canter.envs.base import gather
from canter.parts import build_agent
from canter.resume import saved_config
from canter.run import Run
from canter.state import load_weights
from canter.utils.devices import pick_device
from canter.utils.errors import CanterError


def load_agent(run: Run, checkpoint: str | int, device: str) -> Agent:
    """The run's agent with its acting state loaded; the rest of it is untrained."""
    cfg = saved_config(run).agent
    cfg.device = pick_device(device)
    with torch.random.fork_rng([]):
        agent = build_agent(cfg, run.spec)
    folder = run.checkpoint(checkpoint)
    load_weights(agent.policy, load_tensors(folder / POLICY), folder)
    return agent


class DeployedPolicy:
    """Maps one raw observation to one action, both NumPy and in the robot's own units."""

    def __init__(self, agent: Agent) -> None:
        self.spec = agent.spec
        self._controller = Controller(agent)

    def reset(self) -> None:
        """Call at the start of each episode, to forget the history and any queued actions."""
        self._controller.reset(0)

    def __call__(self, observation: Any) -> np.ndarray:
        """`observation` has the keys of `spec.observations`, or is what the environment itself returns."""
        features = self.spec.observations
        if not (isinstance(observation, Mapping) and set(features) <= set(observation)):
            observation = gather(observation)
        checked = {}
        for key, feature in features.items():
            if key not in observation or np.shape(observation[key]) != feature.shape:
                given = {name: list(np.shape(value)) for name, value in observation.items()}
                raise CanterError(
                    f"The policy needs the observation {key} {list(feature.shape)}, but got {given}."
                )
            if feature.is_image and np.asarray(observation[key]).dtype != np.uint8:
                raise CanterError(f"The observation {key} must be uint8, from 0 to 255.")
            checked[key] = np.array(observation[key], feature.dtype)
            if not np.isfinite(checked[key]).all():
                raise CanterError(f"The observation {key} is not finite.")
        return self._controller.act([0], [checked])[0]

    act = __call__


def load_policy(run: str | Path | Run, checkpoint: str | int = "best", device: str = "cpu") -> DeployedPolicy:
    """Needs only the run folder: no dataset and no simulator."""
    return DeployedPolicy(load_agent(run if isinstance(run, Run) else Run(run), checkpoint, device))
