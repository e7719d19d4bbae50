"""Whatever an ordinary PyTorch agent keeps in attributes is resumed, and its policy's reach deployment."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from support import COUNTING, ROOT, SHORT, assert_same_weights, train
from torch import nn

import canter
from canter.agents.base import Agent, Policy
from canter.agents.common.attributes import Attributes
from canter.agents.config import RLConfig
from canter.deploy.export import export
from canter.runs.packing import pack, unpack
from canter.runs.weights import load_tensors
from canter.utils.spec import Window

pytestmark = pytest.mark.usefixtures("no_figures")

Pair = namedtuple("Couple", "left right")


class Phase(enum.IntEnum):
    WARM, MAIN = 0, 5


@dataclass(slots=True)
class Slotted:
    count: int = 0


@dataclass
class Node:
    count: int = 0
    others: list = field(default_factory=list)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0), nn.Linear(2, 1))
        self.phase, self.pair, self.slotted, self.latest = Phase.WARM, Pair(0, 0), Slotted(), None
        self.table, self.votes = defaultdict(lambda: defaultdict(int)), Counter()
        self.nodes, self.recent = [], deque(maxlen=2)
        self.one = self.same = {"count": 0}
        self.kept = self.parted = []
        self.loop = Node()
        self.loop.others.append(self.loop)

    def advance(self):
        self.phase, self.pair = Phase.MAIN, Pair(self.pair.left + 1, torch.ones(1))
        self.slotted.count += 1
        self.loop.count += 1
        self.table[self.slotted.count]["a"] += 1
        self.table[1][self.slotted.count] += 1
        self.votes["a"] += 1
        self.nodes.append(Node(len(self.nodes), [Phase.MAIN]))
        self.recent.append(Slotted(len(self.nodes)))
        self.one["count"] += 1
        self.parted = [*self.parted, 1]
        if self.latest is None:
            self.latest = self.alias = defaultdict(list)
            self.ordered = OrderedDict(a=1, b=2)
        self.alias[self.slotted.count].append(1)
        self.ordered.move_to_end(next(iter(self.ordered)))
        self.net[1].p += 0.125
        self.net[0].requires_grad_(self.slotted.count > 5)
        (self.net[2].bias * self.slotted.count).sum().backward()

    def summary(self):
        names = sorted(vars(self).keys() - vars(nn.Module()).keys() - {"table", "loop"})
        own = [self.loop.count, self.net[1].p, self.net[0].weight.requires_grad, self.net[2].bias.grad]
        return repr([*(getattr(self, name) for name in names), *own, list(self.table.items())])


def test_every_kind_of_attribute_goes_on_as_if_there_had_been_no_stop():
    whole, stopped = Holder(), Holder()
    attributes = Attributes(stopped)
    for _ in range(3):
        whole.advance(), stopped.advance()
        tensors, stopped = {}, Holder()
        saved, attributes = pack(attributes.state(), tensors), Attributes(stopped)
        attributes.restore(unpack(saved, tensors, torch.device("cpu")))
        assert stopped.summary() == whole.summary()
    assert Phase.WARM.value == 0 and stopped.net[2].bias.grad == 6


def test_an_optimiser_that_is_made_late_is_reported_at_the_first_save(caplog):
    holder = Holder()
    attributes = Attributes(holder)
    holder.advance()
    attributes.state()
    assert not caplog.text
    holder.late = torch.optim.SGD(holder.parameters())
    attributes.state(), attributes.state()
    assert caplog.text.count("`late` holds an object that `__init__` did not create") == 1


class Shifted(Policy):
    def __init__(self, spec):
        super().__init__()
        size = spec.observations["state"].size
        self.net = nn.Sequential(
            nn.Linear(size, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, spec.action_dim)
        )
        self.shift, self.gain = 0.0, np.ones(1, np.float32)

    def forward(self, observation, explore=False):
        return (self.net(observation["state"].flatten(1)) * float(self.gain[0]) + self.shift)[:, None]


class Calibrated(Agent):
    newest = None

    def __init__(self, cfg, spec):
        super().__init__(cfg, spec)
        self.window, self.policy, self.target = Window(("state",)), Shifted(spec), 0.0
        self.optimiser = torch.optim.SGD(self.parameters(), 0.01)
        Calibrated.newest = self

    def calibrate(self, sample):
        self.target = sample(self.window)["reward"].mean().item()

    def update(self, batch):
        assert self.policy.net.training
        self.policy.shift, self.policy.gain[0] = 0.25, 0.125
        loss = (self.policy.net(batch["observation", "state"].flatten(1)) - self.target).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss}


@dataclass
class CalibratedConfig(RLConfig):
    def build(self, spec):
        return Calibrated(self, spec)


def test_calibrated_values_resume_and_a_policy_deploys_in_eval_mode_with_its_attributes(tmp_path):
    canter.register_agent("calibrated", CalibratedConfig)
    settings = ["agent=calibrated", "env=Pendulum-v1", "max_episode_steps=5", *SHORT]
    settings.append(f"dataset.path={ROOT / 'tests/stored/1/demos'}")
    train(tmp_path / "parts", *settings, "num_episodes=4")
    train(tmp_path / "parts", "resume=true", "num_episodes=6")
    run = train(tmp_path / "whole", *settings)
    assert_same_weights(run.dir, tmp_path / "parts")
    policy, state = Calibrated.newest.policy.eval(), torch.tensor([0.6, 0.8, 0.1])
    expected = policy.net(state[None]).item() * 0.125 + 0.25
    for source in (run, "last"), (export(run, tmp_path / "export", "last"),):
        assert canter.load_policy(*source)(state) == pytest.approx([expected])


@pytest.mark.parametrize("agent", ["sac-small", "iqrl"])
def test_a_built_in_policy_is_its_weights_alone(tmp_path, agent):
    run = train(tmp_path, f"agent={agent}", *COUNTING, *SHORT, "num_episodes=2")
    assert not [key for key in load_tensors(run.checkpoint() / "policy.safetensors") if "$" in key]
    assert '"record"' not in (run.checkpoint() / "state.json").read_text()
