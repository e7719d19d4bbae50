"""Whole runs on a GPU. test_graphs.py compares single updates."""

import imitation_toys
import numpy as np
import pytest
import torch
from device_cases import DEMONSTRATIONS, REWARDS, SIMULATORS, host_copies, settings, simulated
from support import REACH, assert_same_weights, train, weights
from test_agents import make
from test_graphs import NOISELESS, learn
from test_resume import learning

from canter import load_policy
from canter.agents.sac import SAC
from canter.deploy.export import export
from canter.envs.observations import gather

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", [*REWARDS, *DEMONSTRATIONS])
def test_cuda_graphs_and_resuming_change_nothing(tmp_path, case, precision):
    whole, part, rest = settings(case)
    whole.append(f"precision={precision}")
    graphs = train(tmp_path / "graphs", *whole)
    assert "runs as it is" not in (graphs.dir / "train.log").read_text()
    train(tmp_path / "resumed", *whole, part)
    assert_same_weights(train(tmp_path / "resumed", "resume=true", rest).dir, graphs.dir)
    plain = train(tmp_path / "plain", *whole, "cuda_graphs=false")
    assert_same_weights(plain.dir, graphs.dir)
    assert learning(plain) == learning(graphs)


@pytest.mark.parametrize("case", ["sac, cameras", "iqrl, cameras", "act, cameras"])
def test_a_run_moves_between_the_gpu_and_the_cpu(tmp_path, case):
    whole, part, rest = settings(case)
    run = train(tmp_path / "run", *whole, part)
    seen = gather(imitation_toys.TwoGoals(speaks=False).reset(seed=0)[0])
    on_gpu, exported = load_policy(run, device="cuda")(seen), export(run, tmp_path / "policy")
    np.testing.assert_allclose(load_policy(exported)(seen), on_gpu, atol=5e-3)
    assert "training/random.cuda" in weights(run.dir)
    train(run.dir, "resume=true", rest, "device=cpu")
    assert "training/random.cuda" not in weights(run.dir)
    train(run.dir, "resume=true", rest.replace("6", "8"), "device=cuda")
    assert "training/random.cuda" in weights(run.dir)


@pytest.mark.parametrize("name", ["iqrl", "sac", "sac-classic"])
def test_an_update_is_that_of_the_cpu(name, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))
    cpu, gpu = make(name, *NOISELESS), make(name, *NOISELESS, "device=cuda")
    gpu.load_state_dict(cpu.state_dict())
    torch.testing.assert_close(learn(gpu), learn(cpu), check_device=False, rtol=1e-3, atol=1e-4)


def test_a_step_that_calls_unmarked_code_is_not_captured(tmp_path, monkeypatch):
    whole, plain = settings("sac")[0], SAC.critic_loss
    expected = train(tmp_path / "graphs", *whole)
    monkeypatch.setattr(
        SAC, "critic_loss", lambda self, batch, *z: batch["valid"].any() and plain(self, batch, *z)
    )
    run = train(tmp_path / "waiting", *whole)
    assert "update_critics runs as it is written" in (run.dir / "train.log").read_text()
    assert_same_weights(run.dir, expected.dir)


@pytest.mark.parametrize("actors", [0, 1])
def test_it_learns_with_actors_or_without(tmp_path, actors):
    options = [
        "num_steps=3000",
        "random_steps=200",
        "eval_every_steps=3000",
        f"learner.local_actors={actors}",
    ]
    run = train(tmp_path / "run", "agent=sac-small", *REACH, *options)
    assert run.config["device"] == "cuda"
    assert run.rows("eval/")[-1]["eval/episodic_success"] >= 0.9


@pytest.mark.parametrize("case", SIMULATORS)
def test_a_simulator_on_the_gpu_keeps_its_observations_and_actions_there(tmp_path, case):
    whole = simulated(case, "cuda")
    with host_copies() as copies:
        plain = train(tmp_path / "plain", *whole, "cuda_graphs=false")
    assert copies == []
    assert_same_weights(train(tmp_path / "graphs", *whole).dir, plain.dir)
    assert train(plain.dir, "resume=true", "num_steps=84").rows()[-1]["env_step"] == 84


@pytest.mark.parametrize("case", ["sac, cameras", "rlpd, gripper, dataset"])
def test_replay_on_the_gpu_changes_nothing(tmp_path, case):
    whole = settings(case)[0]
    there, here = (train(tmp_path / where, *whole, f"buffer_device={where}") for where in ("learner", "cpu"))
    assert_same_weights(there.dir, here.dir)
