"""Bounds hold at the edge, and a real robot is never surprised."""

import time
from contextlib import closing

import numpy as np
import pytest
import robot_toys
from remote_support import Acting, Rig, wait_until
from robot_toys import COMMANDS, Watcher
from support import SHORT, TINY, train

from canter import CanterError
from canter.cli import main
from canter.runs.replays import load_replays

pytestmark = pytest.mark.usefixtures("no_figures")

ENV = ["env=custom", "env.factory=robot_toys:Robot", "max_episode_steps=10"]
BASE = [*TINY["sac"], *SHORT, *ENV, "num_episodes=3", "num_eval_episodes=1", "eval_every_episodes=100"]
REAL = [*BASE, "env.real=true", "learner.actor_hz=5000"]
CLONE = [
    "agent=diffusion",
    "agent.widths=[8]",
    "offline_steps=2",
    "agent.batch_size=4",
    "num_eval_episodes=1",
]


@pytest.fixture(autouse=True)
def new_robot(monkeypatch):
    COMMANDS.clear()
    monkeypatch.setattr(Watcher, "asked", 0)


def commands():
    """Those since the last call."""
    times, actions = zip(*COMMANDS, strict=True)
    COMMANDS.clear()
    return np.array(times), np.array(actions)


def test_no_action_outside_the_bounds_reaches_an_environment(tmp_path, monkeypatch):
    wide = train(tmp_path / "wide", *BASE)
    main(["record", str(tmp_path / "demos"), *ENV, "operator=robot_toys:Watcher", "--episodes=1"])
    assert np.abs(commands()[1]).max() == 5
    monkeypatch.setattr(robot_toys, "BOUND", [0.1])  # which float32 rounds up
    main(["eval", str(wide.dir), "--episodes=1"])
    train(wide.dir, "resume=true", "num_episodes=4")
    train(tmp_path / "tuned", *BASE, f"checkpoint={wide.dir}")
    assert np.abs(commands()[1]).max() == 0.1
    stored = list(load_replays(wide.dir)["online"].episodes())[-1]["action"]
    assert np.abs(stored).max() == np.float32(0.1)

    monkeypatch.setattr(robot_toys, "BOUND", [4.5])  # the demonstrations hold 5
    train(tmp_path / "clone", *CLONE, *ENV, f"dataset.path={tmp_path / 'demos'}")
    assert commands()[1][:, 0].tolist() == [4.5] * 10


@pytest.mark.parametrize("settings", ["agent=sac-small", "random_episodes=0", " ".join(TINY["iqrl"])])
def test_neither_chance_nor_an_untrained_policy_moves_a_robot_far(tmp_path, settings):
    real = [each for each in REAL if each not in TINY["sac"]] if "iqrl" in settings else REAL
    train(tmp_path / "gentle", *real, *settings.split())
    actions = commands()[1]
    assert 0 < np.abs(actions).max() <= 0.1 * 5 + 30 / 2000 * 5
    stored = np.concatenate(
        [rows["action"][:-1] for rows in load_replays(tmp_path / "gentle")["online"].episodes()]
    )
    np.testing.assert_array_equal(stored, actions[:30])
    train(tmp_path / "asked", *real, *settings.split(), "env.exploration_limit=null")
    assert np.abs(commands()[1]).max() > 4


def test_a_policy_gains_the_whole_range_as_it_learns(tmp_path):
    train(tmp_path, *REAL, "env.ramp_updates=10", "env.exploration_limit=0")
    actions = np.abs(commands()[1])
    assert actions[:21].max() == 0 and actions[30:].max() > 1


def test_position_targets_start_from_where_the_arm_is(tmp_path):
    names = ["env.state_names=[elbow,wrist]", "env.action_names=[elbow,wrist]", "+env.kwargs.positions=true"]
    train(tmp_path, *REAL, *names, "learner.actor_hz=500", "num_episodes=2", "random_episodes=1")
    assert np.abs(commands()[1] - [3, -2]).max() < 0.5


def test_every_command_paces_a_robot_and_keeps_its_operator(tmp_path):
    def rate():
        times = commands()[0][-10:]
        return 9 / (times[-1] - times[0])

    watched = ["env.real=true", "operator=robot_toys:Watcher"]
    main(["record", str(tmp_path / "demos"), *ENV, *watched, "--episodes=1", "--hz=100"])
    assert rate() < 120
    clone = train(tmp_path / "clone", *CLONE, *ENV, *watched, f"dataset.path={tmp_path / 'demos'}")
    assert rate() < 120
    learnt = train(
        tmp_path / "run", *BASE, *watched, "num_episodes=1", "num_eval_episodes=0", "learner.actor_hz=100"
    )
    assert rate() < 120
    for run in clone, learnt:
        Watcher.asked = 0
        main(["eval", str(run.dir), "--episodes=1"])
        assert Watcher.asked == 10 and COMMANDS[2][1].tolist() == [5, 0.25]
        assert rate() < 120
    train(
        tmp_path / "repeated",
        *BASE,
        "env.real=true",
        "+env.kwargs.fps=100",
        "action_repeat=5",
        "num_episodes=1",
    )
    assert np.median(np.diff(commands()[0])) > 0.008


def test_a_robot_that_nobody_learns_from_finishes_its_episode_and_waits(tmp_path):
    robot = ["env.factory=robot_toys:Robot", "env.real=true"]
    with Acting(tmp_path, *robot, hz=200) as acting:
        with closing(Rig(tmp_path, *robot)) as rig:
            wait_until(lambda: rig.learner.inbox.waiting_steps)
        wait_until(lambda: not acting.actor.courier.connected)
        time.sleep(0.3)
        sent = len(COMMANDS)
        time.sleep(0.3)
        assert len(COMMANDS) == sent and sent % 5 == 0
        (tmp_path / "config.yaml").touch()  # as a resumed run has
        with closing(Rig(tmp_path, *robot)):
            wait_until(lambda: len(COMMANDS) > sent)
    assert np.abs(commands()[1]).max() <= 0.5


def test_a_robot_is_never_opened_twice(tmp_path):
    with pytest.raises(CanterError, match=r"eval_envs.slow is a real robot"):
        train(tmp_path, *REAL, "+eval_envs.slow.max_episode_steps=3")


def test_nothing_is_compiled_in_the_process_that_drives_a_robot(tmp_path, monkeypatch):
    monkeypatch.setattr("canter.training.setup.WORTH_COMPILING", 0)
    for choice in "auto", "true":
        assert train(tmp_path / choice, *REAL, f"compile={choice}").config["agent"]["compile"] is False
