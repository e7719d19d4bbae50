"""Putting a policy at the controls of an environment."""

import numpy as np

from canter.agents.base import Policy
from canter.agents.common.caution import CautiousController
from canter.agents.common.controller import Controller
from canter.agents.common.graphs import Graphs
from canter.envs.env import Env

RAMP_UPDATES = 2000


def episode_seed(*identity: int) -> int:
    """A training episode's seed. It has bit 31 set, so it is never an evaluation seed."""
    return int(np.random.SeedSequence(identity).generate_state(1)[0]) | 2**31


def controller_for(env: Env, policy: Policy, explore: bool, graphs: Graphs | None = None) -> Controller:
    """A real robot's policy is never compiled, which would stall it within an episode."""
    cfg = env.cfg
    if not cfg.real:
        return Controller(policy, env.count, env.texts, explore, graphs)
    if cfg.exploration_limit is None:
        return Controller(policy, env.count, env.texts, explore)
    # None is a run that was trained elsewhere. Its policy is played as it is, unless it is still learning.
    ramp = RAMP_UPDATES * explore if cfg.ramp_updates is None else cfg.ramp_updates
    return CautiousController(policy, env.task_spec, env.texts, explore, cfg.exploration_limit, ramp)
