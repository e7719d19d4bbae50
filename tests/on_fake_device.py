"""Whole runs on the fake device. test_devices.py runs this file in a process of its own."""

import sys

import fake_device
import imitation_support
import imitation_toys
import numpy as np
import pytest
import torch
from device_cases import (
    DEMONSTRATIONS,
    NUMBERS,
    REWARDS,
    SIMULATORS,
    Arm,
    arm_demonstrations,
    host_copies,
    settings,
    simulated,
)
from imitation_support import made
from support import assert_same_weights, train
from toys import Reach

import canter.training.collector
import canter.training.train
from canter import load_policy
from canter.agents.common.controller import Controller
from canter.cli import main
from canter.deploy.export import export
from canter.utils import devices

BRIEF = ["max_episode_steps=3", "agent.utd_ratio=0.4", "agent.logging_freq=2"]
# Of the others, one differs only in its sizes and one is run below.
CASES = [case for case in (*REWARDS, *DEMONSTRATIONS) if case not in ("sac-classic", "act, long chunks")]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    pick = devices.pick_device
    for name, module in list(sys.modules.items()):
        if name.startswith("canter.") and getattr(module, "pick_device", None) is pick:
            monkeypatch.setattr(module, "pick_device", lambda name: name if name == "fake" else pick(name))
    monkeypatch.setattr(
        canter.training.collector, "decides_early", lambda agent: agent.cfg.update_every == "step"
    )
    monkeypatch.setattr(canter.training.train, "_draw_curves", lambda *_: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def on_fake(run_dir, *overrides):
    return train(run_dir, *overrides, "cuda_graphs=false", "precision=fp32", "log_dormant_neuron_ratio=true")


def test_the_fake_device_refuses_what_a_gpu_refuses():
    there, here = torch.ones(3, device="fake"), torch.ones(3)
    assert there.device == fake_device.FAKE
    assert (2 * there + torch.tensor(1.0))[torch.tensor([0])].tolist() == [3]
    for mixed in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: here[there > 0],
        lambda: there.index_select(0, torch.tensor([0])),
        lambda: torch.tensor(0.0).add_(there.sum()),
        lambda: torch.nn.Linear(3, 1)(there),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(there)


@pytest.mark.parametrize("case", CASES)
def test_an_agent_trains_resumes_and_deploys(tmp_path, case):
    whole, part, rest = settings(case, "fake")
    whole += BRIEF if case in REWARDS else BRIEF[:1]
    there = ["buffer_device=learner"] * (case in REWARDS and "," in case)
    run = on_fake(tmp_path / "run", *whole, *there, part)
    before = run.rows()[-1]["update"]
    train(run.dir, "resume=true", rest)
    assert run.rows()[-1]["update"] > before > 0
    assert run.rows("eval/")
    assert bool(run.rows("valid/action_error")) == (case in DEMONSTRATIONS)

    env = {"Reach": Reach, "Arm": Arm, "TwoGoals": imitation_toys.TwoGoals}[
        run.config["env"]["factory"].split(":")[1]
    ]
    seen = env().reset(seed=0)[0]
    words = ["go right now"] * ("instruction" in run.spec.observations)
    source = export(run, tmp_path / "policy") if case == "sac" else run
    actions = []
    for policy in load_policy(source, device="fake"), load_policy(run):
        torch.manual_seed(0)
        actions.append([policy(seen, *words) for _ in range(3)])
    np.testing.assert_allclose(*actions, atol=1e-4)
    if case in ("sac", "diffusion"):
        main(["eval", str(run.dir), "--episodes=2", "--device=fake", f"--record={tmp_path / 'recorded'}"])
    if case in ("td3", "diffusion"):
        assert on_fake(tmp_path / "tuned", *whole, part, f"checkpoint={run.dir}").rows("eval/")


def test_replay_on_the_device_changes_nothing(tmp_path):
    whole = [*settings("rlpd, gripper, dataset", "fake")[0], *BRIEF, "num_episodes=3"]
    there, here = (
        on_fake(tmp_path / where, *whole, f"buffer_device={where}") for where in ("learner", "cpu")
    )
    assert_same_weights(there.dir, here.dir)


def test_a_real_robot_is_played_from_the_device(tmp_path):
    whole = [*settings("sac", "fake")[0], *BRIEF, "num_episodes=3", "env.real=true", "learner.actor_hz=1000"]
    assert on_fake(tmp_path, *whole).rows("eval/")[-1]["update"] > 0


def test_an_objects_frame_and_other_action_bounds(tmp_path):
    data = [f"dataset.path={made(arm_demonstrations)}", "dataset.actions=['action:0:2']", "env=none"]
    frame = ["agent.relative_to=[0,1]", "agent.object_pose=[2,3,4]", "offline_steps=1", "device=fake"]
    run = on_fake(tmp_path / "frame", *imitation_support.settings("act", *data, *frame))
    actions = [load_policy(run, device=device)(np.ones(NUMBERS)) for device in ("fake", "cpu")]
    np.testing.assert_allclose(*actions, atol=1e-4)

    whole = [*settings("sac-classic", "fake")[0], *BRIEF, "num_episodes=3"]
    first = on_fake(tmp_path / "first", *whole, "env.factory=named_toys:Robot")
    wider = [f"checkpoint={first.dir}", "env.factory=named_toys:Robot", "+env.kwargs.limit=3"]
    assert on_fake(tmp_path / "wider", *whole, *wider).rows("eval/")[-1]["update"] > 0


def test_a_learner_on_the_device_serves_an_actor(tmp_path):
    whole = [*settings("sac", "fake")[0], *BRIEF, "learner.local_actors=1", "buffer_device=learner"]
    assert on_fake(tmp_path, *whole).rows("eval/")[-1]["update"] > 0


@pytest.mark.parametrize("case", SIMULATORS)
def test_a_simulator_on_the_device_keeps_its_observations_and_actions_there(tmp_path, case):
    with host_copies() as copies:
        run = on_fake(tmp_path, *simulated(case, "fake"))
    assert copies == []
    assert run.rows("eval/")[-1]["update"] >= 3
    assert train(run.dir, "resume=true", "num_steps=84").rows()[-1]["env_step"] == 84


def test_a_copy_of_observations_is_noticed():
    with host_copies() as copies:
        torch.ones(7, NUMBERS, device="fake").numpy(force=True)
        torch.ones(NUMBERS, device="fake").tolist()
    assert [shape for shape, _ in copies] == [[7, NUMBERS], [NUMBERS]]


def test_observations_that_stay_on_the_cpu_are_noticed(tmp_path, monkeypatch):
    build = Controller.__init__

    def on_the_cpu(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.device = torch.device("cpu")

    monkeypatch.setattr(Controller, "__init__", on_the_cpu)
    with pytest.raises(RuntimeError, match="same device"):
        on_fake(tmp_path, *settings("diffusion", "fake")[0], "offline_steps=1")
