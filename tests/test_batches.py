"""Collecting from several environments at once, of every kind."""

import signal
from contextlib import closing

import numpy as np
import pytest
import torch
from steps import played
from support import REACH, SHORT, TINY, assert_same_weights, train, weights
from test_envs import make
from test_resume import learning, state

from canter import CanterError, load_policy
from canter.buffers.windows import Draw
from canter.runs.replays import load_replays
from canter.utils.signals import Interrupted
from canter.utils.spec import Window

pytestmark = pytest.mark.usefixtures("no_figures")

KINDS = {
    "copies": "Tagged",
    "workers": "Tagged env_workers=2",
    **{f"sync, {mode}": f"sync +env.kwargs.mode={mode}" for mode in ("NextStep", "SameStep", "Disabled")},
    "async": "in_processes +env.kwargs.shared_memory=true",
    "async, unshared": "in_processes +env.kwargs.shared_memory=false",
    **{
        f"tensors, {mode}": f"OwnVector +env.kwargs.mode={mode}"
        for mode in ("NextStep", "SameStep", "Disabled")
    },
    "torchrl": "torchrl_batch",
    "torchrl, copies": "torchrl_single",
    "torchrl, serial": "torchrl_serial",
    "torchrl, vector": "torchrl_over_vector",
}
QUICK = [*TINY["sac"], *SHORT, "agent.utd_ratio=0.1", "eval_every_episodes=1000", "num_eval_episodes=5"]


def counting(kind, limit=7):
    return f"env=custom max_episode_steps={limit} env.factory=batched_toys:{KINDS[kind]}".split()


def check_counting(replay, repeat=1):
    """Every stored episode is one that was played, from its start, and no window leaves it."""
    unfinished = 0
    for episode in replay.episodes():
        tag, t, length, echo = episode["state"].T
        assert (tag == tag[0]).all()
        assert t.tolist() == [min(repeat * k, length[0], 7) for k in range(len(t))]
        assert np.array_equal(episode["action"][:-1, 0], echo[1:])
        assert episode["reward"].sum() == t[-1] * (t[-1] + 1) / 2
        assert episode["terminated"].tolist() == [False] * (len(t) - 2) + [
            t[-1] == length[0] and t[-1] % 2 == 0,
            False,
        ]
        unfinished += t[-1] < min(length[0], 7)
    batch = replay.sample(
        Window(("state",), range(-1, 4), (0, 1, 4), history=3), Draw((0,), 0, 2000, slice(None))
    )
    tag, t, _, _ = batch["observation", "state"].flatten(1, 2).unbind(-1)
    assert (tag == tag[:, :1]).all()
    assert torch.equal(t[:, 2] - t[:, 1], t[:, 2].clamp(max=repeat))
    assert torch.equal(batch["action"][:, 1, 0], batch["observation", "state"][:, 1, -1, 3])
    return unfinished


@pytest.mark.parametrize("kind", KINDS)
def test_no_window_crosses_a_stream_or_an_episode(tmp_path, kind):
    # An evaluation batch of 2 has to reuse its environments, and leave one idle at the end.
    run = train(tmp_path, *QUICK, *counting(kind), "num_envs=3", "num_episodes=30", "eval_batch_size=2")
    replay, last = load_replays(tmp_path)["online"], run.rows()[-1]
    assert check_counting(replay) <= 3
    assert len(replay) == last["env_step"]
    assert 30 <= last["episode"] == len(run.rows("rollout/")) <= 32
    assert len({row["rollout/episode_length"] for row in run.rows("rollout/")}) > 3
    for row in run.rows("rollout/"):
        length = row["rollout/episode_length"]
        assert row["rollout/episodic_return"] == length * (length + 1) / 2
        assert "torchrl" in kind or row["rollout/episodic_success"] == (length >= 4)
    assert 2 <= last["eval/episode_length"] <= 7


@pytest.mark.parametrize(
    "kind", ["copies", "sync, NextStep", "sync, SameStep", "tensors, Disabled", "torchrl"]
)
def test_a_repeated_action_stops_at_the_episodes_end(tmp_path, kind):
    train(tmp_path, *QUICK, *counting(kind), "num_envs=3", "num_episodes=30", "action_repeat=3")
    assert check_counting(load_replays(tmp_path)["online"], repeat=3) <= 3


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("workers", "async, unshared")])
def test_evaluation_plays_the_same_episodes_every_time(kind):
    with closing(make(*counting(kind), count=2)) as env:
        first, other, again = (played(env, range(seed, seed + 5))["state"] for seed in (1, 11, 1))
    assert torch.equal(first, again) and first[0, 0] != other[0, 0]
    assert (first[:, 1] == 0).sum() == 5


def test_envpool_stores_no_reset_step_and_keeps_the_last_observation(tmp_path):
    pytest.importorskip("envpool")
    settings = ["env=envpool", "env.name=Pendulum-v1", "max_episode_steps=5", "num_envs=3", "num_episodes=9"]
    run = train(tmp_path, *QUICK, *settings)
    episodes = list(load_replays(tmp_path)["online"].episodes())
    assert [len(episode["state"]) for episode in episodes] == [6] * 9
    for episode in episodes:  # the pendulum's own equations
        _, sin, speed = episode["state"].T
        np.testing.assert_allclose(
            speed[1:], speed[:-1] + 0.05 * (15 * sin[:-1] + 3 * episode["action"][:-1, 0]), atol=1e-4
        )
    assert len({row["rollout/episodic_return"] for row in run.rows("rollout/")}) == 9
    train(tmp_path, "resume=true", "num_steps=51")
    train(tmp_path, "resume=true", "num_steps=57")
    assert "3 unfinished episode(s) cannot be rebuilt" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize("agent", ["sac", "iqrl"])
def test_budget_ratio_warm_up_and_schedules_mean_the_same_for_any_number(tmp_path, agent):
    settings = [*TINY[agent], *SHORT, "env=Pendulum-v1", "max_episode_steps=12", "num_episodes=12"]
    settings += ["random_episodes=3", "eval_every_episodes=5", "agent.utd_ratio=0.25", "num_eval_episodes=1"]
    one, four = (train(tmp_path / str(count), *settings, f"num_envs={count}") for count in (1, 4))
    for run in one, four:
        counters = [[row[key] for key in ("env_step", "update")] for row in run.rows("eval/")]
        assert counters == [[60, 6], [120, 21], [144, 27]]
        assert len(run.rows("rollout/")) == 12
    if agent == "iqrl":
        assert weights(one.dir)["policy/noise"] == weights(four.dir)["policy/noise"] < 1
    else:  # each environment has a running return of its own
        returns = []
        for episode in load_replays(four.dir)["online"].episodes():
            total = 0
            returns += [total := 0.98 * total + reward for reward in episode["reward"][:-1]]
        expected = max(np.std(returns), np.abs(returns).max() / 5)
        assert weights(four.dir)["training/reward_scale.scale"].item() == pytest.approx(expected, rel=1e-5)


def test_many_episodes_that_end_together_share_rows(tmp_path):
    run = train(
        tmp_path, *QUICK, *counting("torchrl"), "+env.kwargs.length=3", "num_envs=100", "num_episodes=100"
    )
    rows = run.rows("rollout/")
    assert len(rows) == 32 and sum(row["rollout/episodes"] for row in rows) == 100
    assert {row["rollout/episodic_return"] for row in rows} == {6}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("copies", "agent.frame_stack=3 buffer_size=64"),
        ("sync, SameStep", "action_repeat=2"),
        ("sync, Disabled", "agent.normalize_observations=true"),
        ("torchrl, copies", ""),
        ("torchrl", "+env.kwargs.length=5"),
    ],
)
def test_resuming_in_the_middle_of_episodes_is_exact(tmp_path, kind, more):
    settings = [*QUICK, *counting(kind), "num_envs=4", "agent.utd_ratio=0.25", *more.split()]
    whole = train(tmp_path / "whole", *settings, "num_steps=130")
    for steps in 10, 71, 130:
        train(tmp_path / "parts", *settings, "resume=true", f"num_steps={steps}")
    assert_same_weights(tmp_path / "parts", whole.dir)
    assert "cannot be" not in (tmp_path / "parts/train.log").read_text()


def test_workers_change_nothing(tmp_path, monkeypatch):
    settings = [*QUICK, "env=cartpole-swingup", "max_episode_steps=10", "num_envs=3", "num_steps=100"]
    monkeypatch.setattr("canter.envs.env._cores", lambda: 2)
    alone, shared = (train(tmp_path / count, *settings, f"env_workers={count}") for count in ("0", "null"))
    assert_same_weights(alone.dir, shared.dir)


def test_a_signal_in_one_of_several_environments_resumes_exactly(tmp_path, monkeypatch):
    settings = [
        *TINY["iqrl"],
        *REACH,
        *SHORT,
        "num_envs=3",
        f"+env.kwargs.signal_at=[27,{int(signal.SIGTERM)}]",
    ]
    with pytest.raises(Interrupted):
        train(tmp_path / "stopped", *settings, "eval_every_episodes=100")
    monkeypatch.setenv("TOY_QUIET", "1")
    resumed = train(tmp_path / "stopped", "resume=true")
    whole = train(tmp_path / "whole", *settings, "eval_every_episodes=100")
    assert state(resumed.dir) == state(whole.dir)
    assert_same_weights(resumed.dir, whole.dir)
    assert learning(resumed) == learning(whole)


@pytest.mark.parametrize("kind", ["torchrl", "tensors, NextStep"])
def test_episodes_that_cannot_be_repeated_are_cut_and_nothing_else_is_lost(tmp_path, kind):
    train(tmp_path, *QUICK, *counting(kind), "num_envs=4", "num_steps=70")
    before = list(load_replays(tmp_path)["online"].episodes())
    run = train(tmp_path, "resume=true", "num_steps=140")
    replay = load_replays(tmp_path)["online"]
    assert "unfinished episode(s) cannot be rebuilt" in (tmp_path / "train.log").read_text()
    np.testing.assert_equal(list(replay.episodes())[: len(before)], before)
    assert check_counting(replay) <= 8 and len(replay) == run.rows()[-1]["env_step"]


def test_a_factorys_own_batch_sets_num_envs(tmp_path):
    assert train(tmp_path, *QUICK, *counting("tensors, Disabled")).config["num_envs"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            [*counting("tensors, NextStep"), "env.kwargs.mode=Lost"],
            "cannot tell where its last observation is",
        ),
        ([*counting("tensors, NextStep"), "action_repeat=2"], "cannot reset one of its environments alone"),
        (counting("torchrl", limit=30), "ends its episodes after 20 steps"),
        ([*REACH, "num_envs=2", "env.real=true"], "env.real needs one environment"),
        ([*REACH, "num_envs=2", "learner.local_actors=1"], "learner.local_actors needs one environment"),
        ([*REACH, "num_envs=8", "buffer_size=64"], "buffer_size of at least 128"),
        ([*REACH, "num_envs=100000"], "at most 65536"),
        ([*REACH, "agent.batch_size=1000000000"], "agent.batch_size=1000000000 is impossible"),
        (["env=envpool", "env.name=Pendulum-v11"], "Did you mean 'Pendulum-v1'|This needs envpool"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(CanterError, match=message):
        train(tmp_path, *QUICK, *settings)


@pytest.mark.parametrize("agent", ["sac-classic", "iqrl"])
def test_the_critic_can_see_what_the_policy_cannot(tmp_path, agent):
    settings = ["env=custom", "env.factory=batched_toys:Asymmetric", "max_episode_steps=1", "num_envs=8"]
    settings += ["agent.critic_obs_types=[critic]", "agent.lr=0.02", "agent.normalize_observations=true"]
    settings += ["num_episodes=400", "random_episodes=200", "eval_every_episodes=400", "agent.utd_ratio=0.6"]
    run = train(tmp_path, *TINY[agent], *SHORT, *settings)
    assert run.rows("critic_loss")[-1]["train/critic_loss"] < 0.2  # the reward's variance is 1.33
    policy = load_policy(run)
    assert {key: feature.shape for key, feature in policy.spec.observations.items()} == {"state": (2,)}
    assert policy({"state": [5, 7]}).shape == (1,)
    seen = np.concatenate([episode["state"][:1] for episode in load_replays(tmp_path)["online"].episodes()])
    mean, std = (weights(run.dir)[f"policy/inputs.{name}"].numpy() for name in ("mean", "std"))
    np.testing.assert_allclose(mean, seen.sum(0) / 401, rtol=1e-5)
    np.testing.assert_allclose(std**2, (np.square(seen).sum(0) + 1) / 401 - np.square(mean), rtol=1e-3)


def test_a_simulator_that_draws_as_it_is_made_does_not_let_evaluating_change_training(tmp_path):
    settings = [
        *TINY["sac"],
        *SHORT,
        "env=custom",
        "env.factory=torchrl.envs:PendulumEnv",
        "max_episode_steps=5",
    ]
    train(tmp_path / "evaluated", *settings)
    train(tmp_path / "not", *settings, "num_eval_episodes=0")
    assert_same_weights(tmp_path / "evaluated", tmp_path / "not")
