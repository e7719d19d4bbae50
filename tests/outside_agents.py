"""Agents as a researcher might write them, used as `plugins=[outside_agents] agent=name`."""

import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from canter import register_agent
from canter.agents.base import Agent, Policy, observation_at
from canter.agents.config import AgentConfig, RLConfig
from canter.agents.returns import transitions
from canter.agents.sac import SAC, SACConfig
from canter.utils.spec import Window


def register(name, kind, base):
    config = dataclass(type(f"{kind.__name__}Config", (base,), {"build": lambda cfg, spec: kind(cfg, spec)}))
    config.__module__ = __name__
    register_agent(name, config)


class Linear(Policy):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(spec.observations["state"].size, spec.action_dim)

    def forward(self, observation, explore=False):
        action = self.layer(observation["state"])
        return action + float(np.random.normal()) if explore else action


class Meter:
    total = 0.0

    def __init__(self):
        self.sums = np.zeros(2)


class Everything(Agent):
    """Counts, anneals, branches, draws from every generator, and keeps state in every usual place."""

    def __init__(self, cfg, spec):
        super().__init__(cfg, spec)
        self.window, self.policy = Window(("state",)), Linear(spec)
        self.log_weight = torch.zeros(1, requires_grad=True)
        self.optimisers = {"main": torch.optim.Adam([*self.parameters(), self.log_weight], 0.05)}
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimisers["main"], [15, 45], 0.5)
        self.rng, self.calls, self.recent, self.meter = np.random.default_rng(0), 0, deque(maxlen=5), Meter()
        self.rewards = 0.0

    def observe(self, reward, done, warmup):
        self.rewards += reward

    def update(self, batch):
        self.calls += 1
        weight = min(self.counters["updates"] / 20, 1)
        error = (self.policy(observation_at(batch, 0)) - batch["action"]).square().mean()
        loss = (
            weight * error
            + (self.log_weight - np.random.rand() - random.random() - self.rng.random()).square()
        )
        if error > np.mean([*self.recent, 0]):
            loss = loss + error * getattr(self, "late", 1)
        self.late = torch.rand(())
        self.recent.append(error.item())
        self.meter.sums += [1, error.item()]
        self.meter.total += self.rewards
        self.optimisers["main"].zero_grad()
        loss.backward()
        self.optimisers["main"].step()
        self.scheduler.step()
        rate = self.scheduler.get_last_lr()[0]
        return {
            "loss": loss,
            "weight": weight,
            "calls": self.calls,
            "lr": rate,
            "meter": self.meter.total + self.meter.sums[1],
        }


class Cloner(Agent):
    validates = True

    def __init__(self, cfg, spec):
        super().__init__(cfg, spec)
        self.window, self.policy = Window(("state",)), Linear(spec)
        self.optimiser = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def update(self, batch):
        loss = (self.policy(observation_at(batch, 0)) - batch["action"]).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.parameters(), 0.05)
        self.optimiser.step()
        return {"loss": loss.item(), "grad_norm": norm}


class Critic(nn.Sequential):
    def forward(self, state, action):
        return super().forward(torch.cat([state, action], -1))


class Squashed(Policy):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 2), NormalParamExtractor())

    def forward(self, observation, explore=False):
        loc, scale = self.network(observation["state"])
        return 2 * (loc + explore * scale * torch.randn_like(loc)).tanh()


class WithTorchRL(Agent):
    def __init__(self, cfg, spec):
        super().__init__(cfg, spec)
        self.window, self.policy = Window(("state",), observe_at=(0, 1)), Squashed()
        actor = ProbabilisticActor(
            TensorDictModule(self.policy.network, ["state"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": -2, "high": 2},
        )
        critic = ValueOperator(Critic(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1)), ["state", "action"])
        self.loss = SACLoss(actor, critic, target_entropy=-1, alpha_init=0.02)
        self.loss.make_value_estimator(gamma=0.5)
        self.targets, self.optimiser = (
            SoftUpdate(self.loss, tau=0.2),
            torch.optim.Adam(self.loss.parameters(), 0.01),
        )

    def update(self, batch):
        losses = self.loss(transitions(batch))
        self.optimiser.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        self.optimiser.step()
        self.targets.step()
        return losses


class Annealed(SAC):
    def critic_loss(self, batch, *z):
        return (
            min(self.counters["updates"] / 20, 1) * np.random.uniform(1, 2) * super().critic_loss(batch, *z)
        )


class Outdated(SAC):
    def learn(self, batch, **schedule):
        return {}


register("everything", Everything, RLConfig)
register("cloner", Cloner, AgentConfig)
register("torchrl", WithTorchRL, RLConfig)
register("annealed", Annealed, SACConfig)
register("outdated", Outdated, SACConfig)
