"""The agent's settings in a run that starts from saved weights."""

import copy
import logging
from typing import Any

from canter.agents.act import ACTConfig
from canter.agents.config import AgentConfig, RLConfig
from canter.agents.diffusion import DiffusionConfig
from canter.agents.imitation import ImitationConfig
from canter.agents.iqrl import IQRLConfig
from canter.agents.sac import SACConfig
from canter.cfgs.registry import AGENTS, SHARED_WITH_AGENT
from canter.cfgs.resolve import agent_from_dict
from canter.cfgs.train import TrainConfig
from canter.utils.errors import CanterError
from canter.utils.options import settings_of, walk

log = logging.getLogger(__name__)

_VISION = "vision.trunk vision.widths vision.pretrained vision.architecture"
# The settings that decide the shapes of a policy's weights, or what those weights mean.
_POLICY = {
    AgentConfig: "obs_types",
    RLConfig: f"normalize_observations frame_stack camera_features vision.frozen vision.crop {_VISION}",
    SACConfig: "actor_dims norm activation gripper_choices",
    IQRLConfig: "mlp_dims latent_dim enc_mlp_dims enc_norm_type use_fsq fsq_levels",
    ImitationConfig: f"history horizon relative_to object_pose mirror share_trunk text_width {_VISION}",
    DiffusionConfig: "denoiser widths kernel_size level_width noise_levels prediction "
    "keypoints camera_width encoder_dims vision.crop",
    ACTConfig: "width heads feedforward encoder_layers decoder_layers posterior_layers latent_dim",
}
# The same for the networks that only training has.
_TRAINING = {
    RLConfig: "critic_obs_types",
    SACConfig: "critic_dims num_critics num_atoms",
    IQRLConfig: "num_critics use_rew_loss use_tar_enc use_latent_projection projection_mlp_dims proj_dim",
}
# These belong to one run's machine and budget.
_NOT_INHERITED = ("kind", "logging_freq", "decay_steps", *SHARED_WITH_AGENT)


def names_an_agent(cfg: TrainConfig) -> bool:
    """Whether the user chose the agent, rather than leaving the default."""
    return "agent" in cfg.typed_keys or cfg.agent.name != "iqrl"


def inherited_agent(cfg: TrainConfig, saved: dict[str, Any], with_training_networks: bool) -> AgentConfig:
    """The saved settings, except those that the user chose. The architecture cannot be chosen."""
    before = agent_from_dict(saved)
    asked, theirs = cfg.agent, settings_of(before)
    is_named = names_an_agent(cfg)
    if is_named and not (isinstance(asked, type(before)) or isinstance(before, type(asked))):
        raise CanterError(
            f"checkpoint={cfg.checkpoint} holds agent={before.kind}, not agent={asked.name}. Leave `agent=` out."
        )
    agent = copy.deepcopy(asked) if is_named else before
    tables = (_POLICY, _TRAINING) if with_training_networks else (_POLICY,)
    fixed = {
        key
        for table in tables
        for kind, keys in table.items()
        if isinstance(agent, kind)
        for key in keys.split()
    }
    ours, defaults, replaced = settings_of(asked), settings_of(AGENTS[asked.kind]()), []
    # A recipe or a script also chooses settings. The default agent's say nothing about another kind.
    is_comparable = isinstance(agent, type(asked))
    for key, owner, field in walk(agent):
        is_typed = any(f"agent.{key}.".startswith(f"{each}.") for each in cfg.typed_keys if each != "agent")
        is_chosen = is_typed or (is_comparable and ours.get(key) != defaults.get(key))
        if key == "kind" or (key == "name" and is_named) or key not in theirs:
            continue
        if key in _NOT_INHERITED:
            value = ours.get(key, field.default)
        elif key in fixed and is_typed and _differ(key, ours[key], theirs[key]):
            raise CanterError(
                f"agent.{key}={ours[key]} does not fit checkpoint={cfg.checkpoint}, which has {theirs[key]}. "
                "Leave that setting out."
            )
        else:
            value = ours[key] if is_chosen and key not in fixed and key != "name" else theirs[key]
            replaced += [f"agent.{key}={value}"] * (is_chosen and key != "name" and value != ours[key])
        setattr(owner, field.name, value)
    if replaced:
        log.info(f"The checkpoint sets {', '.join(replaced)}.")
    return agent


def _differ(key: str, ours: Any, theirs: Any) -> bool:
    # Observations can be spelt in several ways, so they are compared once they are known.
    return ours != theirs and key != "obs_types"
