"""A run that is stopped and resumed ends exactly like one left alone."""

import json
import random
import shutil
import signal
import time

import pytest
import safetensors.torch
from support import COUNTING, REACH, SHORT, TINY, assert_same_weights, start, train, weights

from canter import CanterError, Run
from canter.runs.folder import RunFolder
from canter.runs.replays import load_replays
from canter.utils.signals import Interrupted, deferred, received

CARTPOLE = ["env=cartpole-swingup", "max_episode_steps=40"]


def learning(run):
    """The metrics, without those of the clock."""
    rows = [{key: value for key, value in row.items() if "time" not in key} for row in run.rows()]
    assert len(rows) > 5
    return rows


@pytest.fixture(params=["in turn", "deciding early"])
def either_order(request, monkeypatch):
    """The CPU's order of acting and learning, and the GPU's."""
    monkeypatch.setattr(
        "canter.training.collector.decides_early", lambda agent: request.param == "deciding early"
    )


def state(run_dir):
    saved = json.loads((run_dir / "checkpoints/last/state.json").read_text())["state"]
    return {**saved, "metrics_size": None, "progress": {**saved["progress"], "elapsed_time": None}}


@pytest.mark.parametrize(
    ("agent", "number", "step"),
    [
        ("iqrl", signal.SIGINT, 55),
        ("iqrl", signal.SIGHUP, 7),
        ("sac", signal.SIGTERM, 51),
        ("sac-classic", signal.SIGQUIT, 48),
    ],
)
def test_a_signal_saves_mid_episode_and_resume_is_exact(tmp_path, monkeypatch, request, agent, number, step):
    inherited = signal.signal(number, signal.SIG_DFL)  # under nohup, SIGHUP is ignored
    request.addfinalizer(lambda: signal.signal(number, inherited))
    settings = [
        *TINY[agent],
        *REACH,
        *SHORT,
        "num_episodes=8",
        f"+env.kwargs.signal_at=[{step},{int(number)}]",
    ]
    with pytest.raises(Interrupted):
        train(tmp_path / "stopped", *settings)
    assert Run(tmp_path / "stopped").status["state"] == "interrupted"
    assert state(tmp_path / "stopped")["progress"]["env_step"] == step

    monkeypatch.setenv("TOY_QUIET", "1")
    resumed, whole = train(tmp_path / "stopped", "resume=true"), train(tmp_path / "whole", *settings)
    assert_same_weights(resumed.dir, whole.dir)
    assert state(resumed.dir) == state(whole.dir)
    assert learning(resumed) == learning(whole)
    assert resumed.status["state"] == "finished"


@pytest.mark.parametrize(("number", "heard"), [(signal.SIGQUIT, True), (signal.SIGHUP, False)])
def test_an_ignored_signal_is_heard_if_only_the_shell_ignored_it(number, heard):
    before = signal.signal(number, signal.SIG_IGN)
    try:
        with deferred():
            signal.raise_signal(number)
            assert (received() == number) == heard
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize(("agent", "count"), [("iqrl", 1), ("sac", 4)])
def test_sigkill_at_random_moments_changes_nothing(tmp_path, agent, count):
    # Saving after every action puts most kills inside a save. The small buffer wraps around.
    settings = [*TINY[agent], *CARTPOLE, *SHORT, "num_episodes=10", "buffer_size=64", "threads=1"]
    settings += [f"num_envs={count}", "env_workers=0"]
    killed, moments = tmp_path / "killed", random.Random(agent)
    for update in (moments.randrange(10, 50), moments.randrange(60, 100)):
        process = start(
            "train", *settings, f"run_dir={killed}", "resume=true", "checkpoint_every_seconds=1e-6"
        )
        while not (
            (killed / "checkpoints/last").is_symlink()
            and int((killed / "checkpoints/last").readlink().name) >= update
        ):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.005)
        time.sleep(moments.random() / 50)
        process.kill()
        process.communicate()
        assert Run(killed).status["state"] == "running"
    resumed = train(killed, "resume=true", "checkpoint_every_seconds=300")
    whole = train(tmp_path / "whole", *settings)
    assert_same_weights(killed, whole.dir)
    assert learning(resumed) == learning(whole)


def test_an_action_that_was_decided_early_survives_a_stop(tmp_path, monkeypatch):
    settings = [*TINY["sac"], *CARTPOLE, *SHORT, "agent.frame_stack=3", "agent.actor_update_freq=1"]
    in_turn = train(tmp_path / "in turn", *settings, "num_steps=200")
    monkeypatch.setattr("canter.training.collector.decides_early", lambda agent: True)
    whole = train(tmp_path / "whole", *settings, "num_steps=200")
    for steps in (80, 82, 110, 120, 200):
        train(tmp_path / "parts", *settings, "resume=true", f"num_steps={steps}")
    assert_same_weights(tmp_path / "parts", whole.dir)
    assert state(whole.dir)["progress"] == state(in_turn.dir)["progress"]
    # The two orders first differ in the action that follows the first update.
    early, late = (load_replays(run.dir)["online"].rows(43, 45)["action"] for run in (whole, in_turn))
    assert early[0] == late[0] and early[1] != late[1]


def test_the_saved_config_wins_but_the_budget_may_grow(tmp_path):
    settings = [*TINY["sac"], *CARTPOLE, *SHORT]
    train(tmp_path / "first", *settings, "num_episodes=4")
    written = (tmp_path / "first/config.yaml").read_bytes()
    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved é")  # as scp would: links become folders
    shutil.rmtree(tmp_path / "first")

    run = train(moved, "resume=true", "num_episodes=6", "agent=sac-small", "agent.lr=0.5", "seed=7")
    assert_same_weights(moved, train(tmp_path / "whole", *settings).dir)
    log = (moved / "train.log").read_text()
    assert "agent.lr stays 0.003 as saved; 0.5 is ignored" in log
    assert "num_episodes changes from 4 to 6" in log
    assert (moved / "config.yaml").read_bytes() == written
    assert train(moved, "resume=true").rows() == run.rows()  # not the default budget, and not the first


def test_steps_after_the_last_good_checkpoint_are_logged_once(tmp_path):
    run = train(tmp_path / "run", *TINY["iqrl"], *CARTPOLE, *SHORT)
    rows, before = learning(run), weights(run.dir)
    (run.dir / "checkpoints/last/policy.safetensors").write_bytes(b"damaged")
    train(run.dir, "resume=true")
    assert learning(run) == rows
    assert all(tensor.equal(before[key]) for key, tensor in weights(run.dir).items())
    assert "Falling back to 40" in (run.dir / "train.log").read_text()


def test_an_episode_that_cannot_be_rebuilt_is_cut(tmp_path, either_order):
    run = train(tmp_path, *TINY["sac"], *COUNTING, *SHORT, "num_steps=13")
    train(tmp_path, "resume=true", "num_steps=23")
    for episode in load_replays(run.dir)["online"].episodes():
        assert (episode["state"][1:] - episode["state"][:-1] == 1).all()
    assert "cannot be rebuilt" in (tmp_path / "train.log").read_text()


def test_a_run_is_never_overwritten_or_shared(tmp_path):
    settings = [*TINY["sac"], *REACH, *SHORT, "num_episodes=3"]
    run = train(tmp_path / "run", *settings)
    files = {path: path.read_bytes() for path in run.dir.rglob("*.*") if path.is_file()}
    with pytest.raises(CanterError, match="already holds a run"):
        train(run.dir, *settings)
    owner = RunFolder(run.dir)
    with pytest.raises(CanterError, match="Another process is training"):
        train(run.dir, "resume=true", "num_episodes=5")
    owner.close()
    assert {path: path.read_bytes() for path in files} == files

    with pytest.raises(CanterError, match="no run to resume"):
        train(tmp_path / "misspelt", "resume=true", "num_episodes=5")
    (tmp_path / "other/checkpoints").mkdir(parents=True)
    with pytest.raises(CanterError, match="already holds checkpoints"):
        train(tmp_path / "other", *settings)


@pytest.mark.parametrize("agent", ["iqrl", "sac"])
def test_checkpoint_starts_a_new_run_from_saved_weights(tmp_path, agent):
    settings = [*TINY[agent], *REACH, *SHORT]
    source = weights(train(tmp_path / "source", *settings).dir)
    settings += ["num_episodes=1", "seed=1"]  # all warm-up, so the weights stay as they were loaded
    copy = weights(train(tmp_path / "copy", *settings, f"checkpoint={tmp_path}/source").dir)
    for key in ("policy/actor.output.weight", "training/critics.output.weight"):
        assert copy[key].equal(source[key])
    assert copy["training/critic_optimiser.steps"] == 0
    kept = "policy/noise" if agent == "iqrl" else "training/reward_scale.scale"
    assert copy[kept].item() == pytest.approx(source[kept].item(), rel=0.1)
    assert state(tmp_path / "copy")["agent"].get("returns", 99) > 20

    policy = tmp_path / "source/checkpoints/last/policy.safetensors"
    alone = weights(train(tmp_path / "alone", *settings, f"checkpoint={policy}").dir)
    target = "training/target_actor.copy.output.weight" if agent == "iqrl" else "policy/actor.output.weight"
    assert alone[target].allclose(source["policy/actor.output.weight"], atol=1e-7)

    tensors = safetensors.torch.load(policy.read_bytes())
    del tensors["actor.output.bias"]
    safetensors.torch.save_file(tensors, policy, {"format_version": "1"})
    with pytest.raises(CanterError, match=r"Missing key.*actor\.output\.bias"):
        train(tmp_path / "broken", *settings, f"checkpoint={policy}")
    assert not (tmp_path / "broken").exists()


@pytest.mark.parametrize("step", [7, 45])
def test_resume_after_a_simulators_error_is_exact(tmp_path, monkeypatch, step, either_order):
    monkeypatch.chdir(tmp_path)
    settings = [*TINY["sac"], *SHORT, "env=custom", "env.factory=sweep_toy:Steered", "max_episode_steps=20"]
    (tmp_path / "break-none").write_text(str(step))
    with pytest.raises(RuntimeError, match="the toy broke"):
        train("broken", *settings, "eval_every_episodes=6")
    assert state(tmp_path / "broken")["progress"]["env_step"] == step - 1
    (tmp_path / "break-none").unlink()
    assert_same_weights(train("broken", "resume=true").dir, train("whole", *settings).dir)
