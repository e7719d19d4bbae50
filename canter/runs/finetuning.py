"""`checkpoint=`: starting a new run from the weights of another."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from canter.agents.base import Agent
from canter.agents.common.attributes import Attributes
from canter.agents.imitation import Imitator
from canter.agents.networks.coordinates import Coordinates
from canter.agents.optim import Adam
from canter.agents.returns import RewardScale
from canter.cfgs.registry import AGENTS
from canter.cfgs.resolve import resolve
from canter.cfgs.train import TrainConfig
from canter.deploy.loading import DESCRIPTION, read_export
from canter.runs.architecture import inherited_agent, names_an_agent
from canter.runs.links import POLICY, STATE, TRAINING
from canter.runs.packing import unpack
from canter.runs.resume import policy_settings
from canter.runs.run import Run, weights_at
from canter.runs.weights import load_tensors, load_weights, tensors_of
from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.spec import FIRST_BOUNDS, Spec

log = logging.getLogger(__name__)

# Keys that only the state of a torch.optim optimiser, a scheduler or a NumPy generator has.
_STARTS_AFRESH = {"param_groups", "last_epoch", "_schedulers", "bit_generator"}


def inherited(cfg: TrainConfig) -> tuple[TrainConfig, Spec | None]:
    """The config of a run that starts from `cfg.checkpoint`, and the spec that those weights were trained on.

    Weights that lie outside any run or export say nothing of either.
    """
    policy, training = _files(str(cfg.checkpoint))
    if (origin := _origin(policy)) is None:
        return cfg, None
    if isinstance(origin, Run):
        spec, kind = origin.spec, str(origin.settings["agent"].get("kind"))
        if kind not in AGENTS and names_an_agent(cfg):  # the user's own agent stands in for the run's plugin
            return cfg, spec
        settings = policy_settings(origin, cfg.trust)
    else:
        settings, spec, _ = read_export(origin, cfg.trust)
    cfg = copy.deepcopy(cfg)
    obs_types = cfg.agent.obs_types if "agent.obs_types" in cfg.typed_keys else None
    cfg.agent = inherited_agent(cfg, settings, training is not None)
    # By their keys, so that the new data's other cameras stay out, and an instruction stays in though it never varies.
    cfg.agent.obs_types = obs_types or list(cfg.agent.for_policy(spec).observations)
    sizes = {feature.shape[:2] for feature in spec.observations.values() if feature.is_image}
    for part in cfg.dataset.parts.values() if len(sizes) == 1 else ():
        part.image_size = part.image_size or list(min(sizes))
    return resolve(cfg), spec


def continued(spec: Spec, trained_on: Spec | None, has_hard_bounds: bool) -> Spec:
    """The spec of an agent that will load weights: the new one, with the statistics that those were normalised by.

    An environment's action bounds are hard. A dataset's are only its range, so they are joined with the old ones.
    """
    if trained_on is None or spec.action_dim != trained_on.action_dim:
        return spec
    if not has_hard_bounds:
        low = list(map(min, spec.action_low, trained_on.action_low))
        spec = replace(
            spec, action_low=low, action_high=list(map(max, spec.action_high, trained_on.action_high))
        )
    stats = {key: each for key, each in spec.stats.items() if key == "action"}
    for key in (key for key in trained_on.stats if key != "action"):
        old, new = trained_on.stats[key], spec.stats.get(key, {})
        is_alike = len(new.get("min", ())) == len(old["min"])
        stats[key] = old | {end: new[end] for end in ("min", "max") if is_alike}
    if (spec.action_low, spec.action_high) != (trained_on.action_low, trained_on.action_high):
        stats.setdefault(FIRST_BOUNDS, {"min": trained_on.action_low, "max": trained_on.action_high})
    return replace(spec, stats=stats, names=trained_on.names | spec.names)


def start_from(agent: Agent, checkpoint: str) -> None:
    """Load the networks of a run, a checkpoint, an export or a policy file. Optimisers and replay start afresh.

    `agent` has been calibrated on the new data, whose ranges are added to the saved ones.
    """
    policy, training = _files(checkpoint)
    # Its only other network is the one that the policy averages. Starting that from the policy makes pruning harmless.
    is_all_policy = type(agent) is Imitator
    if (origin := _origin(policy)) is not None:
        saved = (
            origin.spec
            if isinstance(origin, Run)
            else Spec.from_dict(read_json(origin / DESCRIPTION)["spec"])
        )
        _check_sees_the_same(agent, saved, training is not None, checkpoint)
    ranges = [(each, copy.deepcopy(each)) for each in agent.modules() if isinstance(each, Coordinates)]
    load_weights(agent.policy, load_tensors(policy), policy.parent)
    if is_all_policy:
        agent.adopt_policy()
        log.info(f"Loaded the policy from {policy}. The optimiser starts afresh.")
    elif training is None:
        agent.adopt_policy()
        log.warning(
            f"Loaded only the policy from {policy}: the critics and other networks start untrained. "
            "A run keeps those only in its two newest checkpoints."
        )
    else:
        _load_training_state(agent, training)
        log.info(f"Loaded every network from {training.parent}. Optimisers and replay start afresh.")
    for coordinates, new in ranges:
        coordinates.cover(new)


def _files(checkpoint: str) -> tuple[Path, Path | None]:
    """The policy's file, and that of the other networks if they are to be loaded."""
    path = weights_at(Path(checkpoint))
    if path.is_file():
        return path, None
    if not path.exists():
        raise CanterError(f"checkpoint={checkpoint} does not exist.")
    if not (path / POLICY).is_file():
        raise CanterError(f"checkpoint={checkpoint} is not a run, a checkpoint, an export or a policy file.")
    return path / POLICY, path / TRAINING if (path / TRAINING).is_file() else None


def _origin(policy: Path) -> Run | Path | None:
    """The run or the exported folder that a policy file lies in."""
    folder = policy.parent
    if (folder / DESCRIPTION).is_file():
        return folder
    is_in_run = folder.parent.name == "checkpoints" and (folder.parent.parent / "config.yaml").is_file()
    return Run(folder.parent.parent) if is_in_run else None


def _check_sees_the_same(agent: Agent, saved: Spec, with_critics: bool, checkpoint: str) -> None:
    """Weights can fit by their shapes and still be given other observations, such as two cameras swapped."""
    old, new = (spec if with_critics else agent.cfg.for_policy(spec) for spec in (saved, agent.spec))
    if (before := _described(old)) != (now := _described(new)):
        raise CanterError(
            f"checkpoint={checkpoint} was trained on {before}, but this run has {now}. Choose the same "
            "observations and actions with agent.obs_types and the settings of the dataset or the env."
        )


def _described(spec: Spec) -> str:
    seen = ", ".join(f"{key} {list(feature.shape)}" for key, feature in spec.observations.items())
    return f"{seen} -> {spec.action_dim} actions"


def _load_training_state(agent: Agent, path: Path) -> None:
    tensors = load_tensors(path)
    optimisers = tuple(f"{name}." for name, module in agent.named_modules() if isinstance(module, Adam))
    saved = {k: v for k, v in tensors.items() if not k.startswith(("random.", "packed.", *optimisers))}
    own = {k: v for k, v in tensors_of(agent).items() if k.startswith(("policy.", *optimisers))}
    scales = [(each, each.counters["largest"]) for each in agent.modules() if isinstance(each, RewardScale)]
    load_weights(agent, saved | own, path.parent)
    counters, attributes = _saved_state(path.with_name(STATE), tensors, agent)
    Attributes(agent).restore([entry for entry in attributes if _is_learnt(entry)])
    # These include the statistics of the reward's scale, in whose units the critics have learnt.
    agent.counters.update(counters, updates=0)
    for scale, largest in scales:
        if scale.limit is not None:  # the new dataset's returns must fit within the critic's atoms too
            scale.counters["largest"] = max(scale.counters["largest"], largest)
            scale.scale.clamp_(min=largest / scale.limit)


def _saved_state(path: Path, tensors: dict[str, Tensor], agent: Agent) -> list[Any]:
    try:
        state = read_json(path)["state"]
        return unpack([state["agent"], state.get("attributes", [])], tensors, agent.device)
    except (OSError, ValueError, KeyError, TypeError):
        raise CanterError(
            f"{path} is missing or damaged. To start from the policy alone, set checkpoint={path.with_name(POLICY)}."
        ) from None


def _is_learnt(entry: dict[str, Any]) -> bool:
    """True of plain values and of networks outside the agent's modules, but not of optimisers or generators."""
    return "value" in entry or (
        isinstance(entry.get("state"), dict) and _STARTS_AFRESH.isdisjoint(entry["state"])
    )
