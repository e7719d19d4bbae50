"""An agent is plain PyTorch, and only what its author marked is ever recorded."""

import copy
import random

import numpy as np
import pytest
import torch
from outside_agents import Annealed
from support import REACH, SHORT, assert_same_weights, train
from test_agents import SPEC, make, windows
from test_resume import learning

from canter import CanterError, load_policy
from canter.agents.base import pure
from canter.agents.common import graphs as graphs_module
from canter.agents.common.graphs import Graphs
from canter.agents.sac import SAC

pytestmark = pytest.mark.usefixtures("no_figures")

OUTSIDE = ["plugins=[outside_agents]", *REACH, *SHORT, "eval_every_episodes=100", "random_steps=20"]
SMALL_SAC = ["agent.critic_dims=[16]", "agent.actor_dims=[16]", "agent.utd_ratio=1"]


@pytest.mark.parametrize(
    "agent", [["agent=everything"], ["agent=annealed", *SMALL_SAC]], ids=["own", "subclass"]
)
def test_the_defaults_give_the_same_numbers_as_no_compiling_and_resume_exactly(tmp_path, monkeypatch, agent):
    monkeypatch.setattr("canter.training.setup.WORTH_COMPILING", 0)  # as in a long run
    default = train(tmp_path / "default", *OUTSIDE, *agent, "num_steps=80")
    plain = train(tmp_path / "plain", *OUTSIDE, *agent, "num_steps=80", "compile=false")
    assert_same_weights(default.dir, plain.dir)
    assert learning(default) == learning(plain)
    for steps in 47, 80:
        np.random.rand(), random.random()
        resumed = train(tmp_path / "resumed", *OUTSIDE, *agent, "resume=true", f"num_steps={steps}")
    assert_same_weights(resumed.dir, default.dir)
    losses = [[row for row in learning(run) if "train/samples" in row] for run in (resumed, default)]
    assert losses[0] == losses[1]
    if agent == ["agent=everything"]:
        assert [row["train/weight"] for row in losses[0][:3]] == pytest.approx([0.225, 0.725, 1])
        assert (losses[0][-1]["train/calls"], losses[0][-1]["train/lr"]) == pytest.approx((55.5, 0.0125))


def test_a_torchrl_loss_learns_resumes_and_deploys(tmp_path):
    settings = [
        *OUTSIDE,
        "agent=torchrl",
        "+env.kwargs.shaped=true",
        "agent.batch_size=64",
        "random_steps=400",
    ]
    whole = train(tmp_path / "whole", *settings, "num_steps=560", "num_eval_episodes=10")
    assert whole.score == 1 and "train/loss_qvalue" in whole.metrics
    assert load_policy(whole)([0.9])[0] < -0.5
    short = train(tmp_path / "short", *settings, "num_steps=410")
    train(tmp_path / "parts", *settings, "num_steps=405")
    assert_same_weights(train(tmp_path / "parts", "resume=true", "num_steps=410").dir, short.dir)


def test_an_agent_with_learn_is_told_what_to_write(tmp_path):
    with pytest.raises(CanterError, match=r"does not call Outdated.learn. Write `update"):
        train(tmp_path, *OUTSIDE, "agent=outdated", *SMALL_SAC)


def test_a_run_leaves_the_callers_random_numbers_alone_and_its_config_is_frozen(tmp_path, monkeypatch):
    def draws():
        return np.random.rand(), random.random(), torch.rand(()).item()

    def seed():
        np.random.seed(1), random.seed(1), torch.manual_seed(1)

    seed()
    expected = draws()
    seed()
    monkeypatch.setattr(Annealed, "update", lambda self, batch: setattr(self.cfg.vision, "crop", 0.5))
    with pytest.raises(CanterError, match=r"VisionConfig.crop cannot be set"):
        train(tmp_path, *OUTSIDE, "agent=annealed", *SMALL_SAC)
    assert draws() == expected


@pytest.fixture
def recorded(monkeypatch):
    """The names of the steps that were recorded. They replay as a traced graph, as if compiled."""
    names = []

    def build(graph, inputs, name):
        names.append(name.rpartition(".")[2])
        return lambda tensors: torch.no_grad()(graph)(*tensors)

    monkeypatch.setattr("canter.agents.common.compiling._build", build)
    monkeypatch.setattr("canter.agents.common.compiling.has_compiler", lambda: True)
    monkeypatch.setattr(graphs_module, "CHECKED_CALLS", (2,))
    return names


def losses(kind, compile, updates=3, prepare=lambda agent: None):
    cfg = make("sac-classic").cfg
    torch.manual_seed(0)
    np.random.seed(0)
    agent = kind(cfg, SPEC)
    prepare(agent)
    graphs = Graphs(agent, compile)
    found = [graphs.call(agent.update, windows(agent, update)) for update in range(updates)]
    graphs.check()
    return found


class Doubled(SAC):
    @pure
    def critic_loss(self, batch, *z):
        return self.factor() * super().critic_loss(batch, *z)

    def factor(self):
        return 2


class Drifting(Doubled):
    recordable = True

    def factor(self):
        return np.random.rand()


class PassesItIn(SAC):
    def update(self, batch):
        self.counters["updates"] += 1
        return self.step(batch, 1 / self.counters["updates"])

    @pure
    def step(self, batch, weight):
        return {"loss": weight * self.update_critics(batch)[0]["critic_loss"]}


def hooked(agent):
    agent.critics.register_forward_hook(lambda module, inputs, output: output * np.random.rand())


@pytest.mark.parametrize(
    ("kind", "prepare", "expected"),
    [
        (Annealed, None, []),
        (type("Marked", (Annealed,), {"recordable": True}), None, ["update_actor"]),
        (Doubled, None, ["update_critics", "update_actor"]),
        (Drifting, None, ["update_actor"]),
        (PassesItIn, None, ["step"]),
        (SAC, hooked, []),
    ],
    ids=[
        "no mark",
        "unmarked override",
        "marked override",
        "override below a mark",
        "a float argument",
        "a hook",
    ],
)
def test_only_what_is_marked_is_recorded(recorded, kind, prepare, expected):
    plain, replayed = (losses(kind, compile, prepare=prepare or id) for compile in (False, True))
    assert recorded == expected
    torch.testing.assert_close(replayed, plain, rtol=1e-4, atol=1e-5)


def counts(self):
    self.calls = getattr(self, "calls", 0) + 1
    return 1


def optimises(self):
    torch.optim.SGD([self.loose], 0.1, momentum=0.9).step()
    return 1


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda self: self.counters["updates"] > 50_000, "depends on something that changes"),
        (lambda self: np.random.rand(), "depends on something that changes"),
        (lambda self: torch.tensor(np.random.rand(1)).sum(), "depends on something that changes"),
        (lambda self: self.weight, "depends on something that changes"),
        (lambda self: 1 if self.log_temperature > 0 else 2, "reads a tensor's value"),
        (counts, "changes `calls`"),
        (optimises, "changes a tensor that is neither"),
    ],
)
def test_a_marked_step_that_is_not_pure_is_caught(recorded, factor, reason):
    class Impure(SAC):
        weight, loose = 1.0, torch.ones(1, requires_grad=True)
        loose.grad = torch.ones(1)

        def update(self, batch):
            self.weight *= 0.9
            return self.step(batch["reward"])

        @pure
        def step(self, reward):
            return {"loss": (factor(self) * reward).sum()}

    with pytest.raises(CanterError, match=f"Impure.step is marked `@pure`, but it {reason}"):
        losses(Impure, True)


class Shrunk(SAC):
    recordable = True

    def update(self, batch):
        if self.counters["updates"] == 1:
            for weight in self.critics.parameters():
                weight.data = 0.5 * weight.data
            self.reward_scale.scale = torch.tensor(3.0)
        return super().update(batch)


class Reborn(SAC):
    recordable = True

    def update(self, batch):
        if self.counters["updates"] == 1:
            self.critics.output = copy.deepcopy(self.critics.output)
        return super().update(batch)


def test_a_recorded_step_follows_assigned_weights_and_refuses_a_new_module(recorded):
    torch.testing.assert_close(losses(Shrunk, True, 4), losses(Shrunk, False, 4), rtol=1e-4, atol=1e-5)
    assert recorded == ["update_critics", "update_actor"]
    with pytest.raises(CanterError, match=r"`output` was replaced after SAC.update_critics"):
        losses(Reborn, True)
