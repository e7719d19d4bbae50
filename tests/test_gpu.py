"""Whole runs on a GPU. test_graphs.py compares single updates."""

import imitation_support
import imitation_toys
import numpy as np
import pytest
import torch
from imitation_support import made
from support import REACH, ROOT, SHORT, TINY, assert_same_weights, train, weights
from test_agents import make
from test_graphs import NOISELESS, learn
from test_resume import learning

from canter import load_policy
from canter.agents.sac import SAC
from canter.deploy.export import export
from canter.envs.observations import gather

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CAMERAS = [*imitation_toys.ENV, "+env.kwargs.speaks=false", "agent.obs_types=[state,pixels]"]
REWARDS = {
    "sac": [*TINY["sac"], *REACH, "agent.num_critics=3", "agent.q_sample_size=2"],
    "sac-classic": [*TINY["sac-classic"], *REACH],
    "sac, cameras": [*TINY["sac"], *CAMERAS],
    "iqrl": [*TINY["iqrl"], *REACH, "agent.q_dropout=0.1", "agent.use_rew_loss=true"],
    "iqrl, cameras": [*TINY["iqrl"], *CAMERAS],
    "rlpd, gripper": ["agent=rlpd", "env=cheetah-run", "max_episode_steps=20", "agent.gripper_choices=3"],
    "td3": [f"plugins=[{ROOT / 'examples/td3.py'}]", "agent=td3", *REACH],
}
DEMONSTRATIONS = {
    "diffusion": ["agent.obs_types=[state,goal.state]", "agent.goal_steps=[2,4]", "agent.relative_to=[0]"],
    "diffusion, trunk": ["agent.obs_types=[state,pixels,instruction]", "agent.accumulate=2"],
    "unet, cameras": ["agent.obs_types=[state,pixels]", "agent.vision.colour=0.2"],
    "act, cameras": ["agent.obs_types=[state,pixels]", "agent.dropout=0.1"],
    "act, long chunks": ["agent.horizon=200", "agent.width=128", "agent.heads=2", "agent.decoder_layers=2"],
}


def settings(case):
    """Those of a whole run, and the budgets that stop it part of the way and finish it."""
    if case in REWARDS:
        return [*SHORT, *REWARDS[case], "device=cuda"], "num_episodes=4", "num_episodes=6"
    own = [*DEMONSTRATIONS[case], "agent.decay_steps=6", "eval_every_updates=3", "dataset.valid_fraction=0.2"]
    own += [f"agent.vision.trunk={made(imitation_toys.image_model)}"] * ("trunk" in case)
    whole = imitation_support.settings(case.split(",")[0], *own, "device=cuda")
    return whole, "offline_steps=3", "offline_steps=6"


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
