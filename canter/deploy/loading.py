"""Loading a trained policy from a run or an export, without its agent."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from canter.agents.base import Policy
from canter.agents.common.building import build_policy
from canter.agents.config import AgentConfig
from canter.cfgs.registry import AGENTS
from canter.cfgs.resolve import agent_from_dict
from canter.cfgs.secrets import restored
from canter.deploy.policy import DeployedPolicy
from canter.deploy.reading import TrainingEnv
from canter.runs.checkpoints import POLICY
from canter.runs.resume import policy_settings
from canter.runs.run import Run, check_version
from canter.runs.trust import check_named
from canter.runs.weights import load_tensors, load_weights
from canter.utils.devices import pick_device, randomness_kept
from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.options import frozen
from canter.utils.spec import Spec

DESCRIPTION = "policy.json"  # of an exported folder


class Trained(NamedTuple):
    policy: Policy
    cfg: AgentConfig
    spec: Spec  # the agent's, of which the policy may see a part


def load_trained(run: Run, checkpoint: str | int, device: str, trust: bool = False) -> Trained:
    return _load(policy_settings(run, trust), run.spec, run.checkpoint(checkpoint), device)


def read_export(folder: Path, trust: bool) -> tuple[dict[str, Any], Spec, TrainingEnv | None]:
    """The agent's settings, its spec, and how its run read the environment."""
    path = folder / DESCRIPTION
    try:
        description = read_json(path)
        check_version(description["format_version"], path)
        settings, spec = description["agent"], Spec.from_dict(description["spec"])
        if settings["kind"] not in AGENTS:
            raise CanterError(
                f"{path} is of agent={settings['kind']}. Import the code that registers it first."
            )
        env = TrainingEnv.of_export(description, spec, AGENTS[settings["kind"]].needs_rewards)
    except (ValueError, KeyError, TypeError) as error:
        raise CanterError(f"{path} does not describe a policy: {error!r}") from None
    if not trust:
        check_named({"agent": settings}, {}, folder)
    return restored({"agent": settings})["agent"], spec, env


def _load(settings: dict[str, Any], spec: Spec, folder: Path, device: str) -> Trained:
    cfg = frozen(agent_from_dict({**settings, "device": pick_device(device)}))
    with randomness_kept(torch.device(cfg.device)):
        policy = build_policy(cfg, spec).eval()
    load_weights(policy, load_tensors(folder / POLICY), folder)
    return Trained(policy, cfg, spec)


def load_policy(
    run: str | Path | Run,
    checkpoint: str | int = "best",
    device: str = "cpu",
    compile: bool = False,
    trust: bool = False,
) -> DeployedPolicy:
    """From a run folder or an exported one. It needs no dataset, no simulator and no network.

    With `compile`, the first call takes up to a minute on a new machine, and the later ones are faster.
    `trust` lets a run from someone else import the plugins that its agent needs.
    """
    folder = run.dir if isinstance(run, Run) else Path(run).expanduser()
    if not (folder / DESCRIPTION).is_file():
        policy = load_trained(source := Run(folder), checkpoint, device, trust).policy
        return DeployedPolicy(policy, compile, TrainingEnv.of_run(source.settings["env"]))
    if checkpoint != "best":
        raise CanterError(f"{folder} is an exported policy, which has only one checkpoint.")
    settings, spec, env = read_export(folder, trust)
    return DeployedPolicy(_load(settings, spec, folder, device).policy, compile, env)
