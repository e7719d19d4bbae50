"""A trained policy for use outside training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.agents.base import Agent
from canter.agents.common.controller import Controller
from canter.agents.imitation import ChunkPolicy
from canter.cfgs.registry import AGENTS
from canter.cfgs.resolve import from_dict
from canter.envs.base import gather
from canter.runs.checkpoints import POLICY
from canter.runs.resume import saved_config
from canter.runs.run import Run, check_version
from canter.runs.weights import load_tensors, load_weights
from canter.training.parts import build_agent
from canter.utils.devices import pick_device, randomness_kept
from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.spec import Feature, Spec

DESCRIPTION = "policy.json"  # of an exported folder


def load_agent(run: Run, checkpoint: str | int, device: str) -> Agent:
    """The run's agent with its acting state loaded; the rest of it is untrained."""
    settings = run.config["agent"]
    if settings.get("kind") not in AGENTS:
        saved_config(run)  # imports the run's plugins, which may need its simulator
    return _load(settings, run.spec, run.checkpoint(checkpoint), device)


def _load_exported(folder: Path, device: str) -> Agent:
    path = folder / DESCRIPTION
    try:
        description = read_json(path)
        check_version(description["format_version"], path)
        settings, spec = description["agent"], Spec.from_dict(description["spec"])
        if settings["kind"] not in AGENTS:
            raise CanterError(
                f"{path} is of agent={settings['kind']}. Import the code that registers it first."
            )
    except (ValueError, KeyError, TypeError) as error:
        raise CanterError(f"{path} does not describe a policy: {error!r}") from None
    return _load(settings, spec, folder, device)


def _load(settings: dict[str, Any], spec: Spec, folder: Path, device: str) -> Agent:
    cfg = from_dict({"agent": settings, "env": {"simulator": "none"}}).agent
    cfg.device = pick_device(device)
    with randomness_kept(torch.device(cfg.device)):
        agent = build_agent(cfg, spec)
    load_weights(agent.policy, load_tensors(folder / POLICY), folder)
    return agent


def optional_keys(agent: Agent) -> tuple[str, ...]:
    """The observations for which the policy has a default."""
    return agent.policy.optional if isinstance(agent.policy, ChunkPolicy) else ()


class DeployedPolicy:
    """Maps one raw observation to one action, both NumPy and in the robot's own units."""

    def __init__(self, agent: Agent, compile: bool = False) -> None:
        self.spec = agent.spec
        self._controller = Controller(agent, compile=compile)
        self._optional = optional_keys(agent)

    def reset(self) -> None:
        """Call at the start of each episode, to forget the history and any queued actions."""
        self._controller.reset(0)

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
        return self._controller.act([0], [checked])[0]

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


def load_policy(
    run: str | Path | Run, checkpoint: str | int = "best", device: str = "cpu", compile: bool = False
) -> DeployedPolicy:
    """From a run folder or an exported one. It needs no dataset, no simulator and no network.

    With `compile`, the first call takes up to a minute on a new machine, and the later ones are faster.
    """
    folder = run.dir if isinstance(run, Run) else Path(run).expanduser()
    if not (folder / DESCRIPTION).is_file():
        return DeployedPolicy(load_agent(Run(folder), checkpoint, device), compile)
    if checkpoint != "best":
        raise CanterError(f"{folder} is an exported policy, which has only one checkpoint.")
    return DeployedPolicy(_load_exported(folder, device), compile)
