"""An agent and an environment from outside canter: python train.py 'plugins=[examples/td3.py]' agent=td3 env=puck"""

from dataclasses import dataclass

import numpy as np
import torch

from canter import register_agent, register_env
from canter.agents.base import Agent, Policy
from canter.agents.config import RLConfig
from canter.agents.networks.actions import ActionScale
from canter.agents.networks.mlp import MLP
from canter.agents.networks.targets import Target
from canter.agents.returns import n_step_return
from canter.envs.base import EnvConfig, Outcome, Simulator
from canter.utils.options import option
from canter.utils.spec import Window


@dataclass
class TD3Config(RLConfig):
    width: int = option(256, "Width of the two hidden layers.", ge=1)
    lr: float = option(1e-3, "Learning rate.", gt=0)

    def build(self, spec):
        return TD3(self, spec)


class Actor(Policy):
    def __init__(self, sizes, spec):
        super().__init__()
        self.mlp, self.scale = MLP(sizes), ActionScale(spec)

    def forward(self, observation, explore=False):
        action = self.mlp(observation["state"].flatten(1)).tanh()
        action = (action + 0.2 * torch.randn_like(action)).clamp(-1, 1) if explore else action
        return self.scale.to_robot(action)[:, None]


class TD3(Agent):  # Fujimoto et al., 2018
    def __init__(self, cfg, spec):
        super().__init__(cfg, spec)
        self.window = Window(("state",), steps=range(cfg.nstep), observe_at=(0, cfg.nstep))
        states, actions = spec.observations["state"].size, spec.action_dim
        self.policy = Actor([states, cfg.width, cfg.width, actions], spec)
        self.critics = MLP([states + actions, cfg.width, cfg.width, 1], members=2)
        self.target_actor, self.target_critics = Target(self.policy.mlp), Target(self.critics)
        self.actor_optimiser = torch.optim.Adam(self.policy.parameters(), cfg.lr)
        self.critic_optimiser = torch.optim.Adam(self.critics.parameters(), cfg.lr)

    def update(self, batch):  # plain PyTorch, which runs as it is written
        obs, next_obs = batch["observation", "state"].flatten(2).unbind(1)
        action = self.policy.scale.to_unit(batch["action"][:, 0])
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
            next_action = (self.target_actor(next_obs).tanh() + noise).clamp(-1, 1)
            next_q = self.target_critics(torch.cat([next_obs, next_action], 1)).amin(0)[:, 0]
            reward, discount = n_step_return(batch, self.cfg.gamma, self.cfg.nstep)
        loss = (
            (self.critics(torch.cat([obs, action], 1))[..., 0] - reward - discount * next_q).square().mean()
        )
        minimise(loss, self.critic_optimiser)
        if self.counters["updates"] % 2 == 1:
            q = self.critics(torch.cat([obs, self.policy.mlp(obs).tanh()], 1))[0]
            minimise(-q.mean(), self.actor_optimiser)
            self.target_actor.soft_update(0.01)
            self.target_critics.soft_update(0.01)
        return {"critic_loss": loss}


def minimise(loss, optimiser):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


@dataclass
class PuckConfig(EnvConfig):
    def make(self, pixels):
        return Puck()


class Puck(Simulator):  # slide it to the origin
    action_low, action_high, max_episode_steps = -np.ones(2), np.ones(2), 30

    def reset(self, seed):
        self.position = np.random.default_rng(seed).uniform(-1, 1, 2)

    def step(self, action):
        self.position = self.position + 0.1 * action
        distance = float(np.linalg.norm(self.position))
        return Outcome(-distance, terminated=distance < 0.2, success=distance < 0.2)

    def observe(self):
        return {"state": self.position.astype(np.float32)}


register_agent("td3", TD3Config)
register_env("puck", PuckConfig)
