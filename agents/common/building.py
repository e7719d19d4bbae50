"""Building an agent, or its policy alone, from a config."""

from dataclasses import replace

import torch

from canter.agents.base import UPGRADE, Agent, Policy
from canter.agents.config import AgentConfig
from canter.utils.errors import CanterError
from canter.utils.spec import Spec


def build_agent(cfg: AgentConfig, spec: Spec) -> Agent:
    with torch.device(cfg.device):
        agent = cfg.build(spec)
    if lazy := [name for name, weight in agent.named_parameters() if torch.nn.parameter.is_lazy(weight)]:
        raise CanterError(
            f"The agent's `{lazy[0]}` has no size yet. Call its lazy module once in `__init__`."
        )
    policy, seen = agent.policy, cfg.for_policy(agent.spec)
    if not hasattr(policy, "input_spec"):
        features = {key: feature for key, feature in seen.observations.items() if key in agent.window.keys}
        policy.input_spec = replace(seen, observations=features)
    if not hasattr(policy, "n_obs_steps"):
        policy.n_obs_steps = agent.window.history
    return agent


def build_policy(cfg: AgentConfig, spec: Spec) -> Policy:
    """Without the agent's other networks, unless only the agent knows how to build it."""
    if _depth(cfg, "build_policy") > _depth(cfg, "build"):
        return build_agent(cfg, spec).policy
    with torch.device(cfg.device):
        return cfg.build_policy(spec)


def check_can_learn(agent: Agent) -> None:
    """A `learn` or `schedule` that no `update` of the same author calls would be ignored without a word."""
    own = _depth(agent, "update")
    for name in ("learn", "schedule"):
        if _depth(agent, name) < own:
            raise CanterError(f"canter does not call {type(agent).__name__}.{name}. {UPGRADE}")


def _depth(instance: object, name: str) -> int:
    """How far up the instance's classes a method is defined."""
    classes = type(instance).__mro__
    return next((depth for depth, kind in enumerate(classes) if name in vars(kind)), len(classes))
