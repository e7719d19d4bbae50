import os
import subprocess
import sys
import textwrap

import av
import numpy as np
import pytest
import torch
from steps import Constant, played, rollout
from support import COUNTING, REACH, SHORT, TINY, train
from torchrl.envs import check_env_specs

from canter import CanterError, Run, load_config
from canter.cfgs.resolve import resolve
from canter.envs import dmc
from canter.envs.dmc import TASKS
from canter.envs.env import Env
from canter.envs.observations import gather
from canter.envs.rendering import without_opengl
from canter.runs.replays import load_replays


def make(*overrides, count=1, pixels=False):
    return Env(resolve(load_config(*overrides)).env, count, pixels)


def states(env, seeds):
    return played(env, seeds)["next", "state"].numpy()


def test_every_suite_task_is_listed():
    with without_opengl():
        from dm_control import suite
    assert {(domain, task) for domain in TASKS for task in TASKS[domain].split()} == set(suite.ALL_TASKS)


def test_dm_control_gives_the_same_episode_as_torchrls_own_wrapper():
    env = make("env=walker-walk")
    from torchrl.envs import DMControlEnv

    reference = DMControlEnv("walker", "walk", frame_skip=2)
    reference._env.task.random.seed(5)
    theirs = reference.rollout(1000, lambda td: td.set("action", torch.full((6,), 0.3).double()))["next"]
    ours = played(env, [5])["next"]
    expected = torch.cat([theirs[key].view(500, -1) for key in ("height", "orientations", "velocity")], 1)
    assert np.array_equal(ours["state"], expected.float())
    assert np.allclose(ours["reward"], theirs["reward"])
    assert [ours[key][-1].item() for key in ("truncated", "terminated", "env_steps")] == [True, False, 2]


@pytest.mark.parametrize(
    "name", ["cup-catch", "quadruped-escape", "lqr-lqr-2-1", "Pendulum-v1", "metaworld-push"]
)
def test_an_episode_depends_on_its_seed_alone(name):
    alone, batched = (make(f"env={name}", "max_episode_steps=6", count=count) for count in (1, 2))
    first = states(alone, [1, 2, 3])
    assert np.array_equal(states(batched, [1, 2, 3]), first)
    assert np.array_equal(states(alone, [3]), np.split(first, 3)[2])
    assert not np.array_equal(*np.split(first, 3)[:2])


def test_a_preloaded_simulator_serves_one_slot_and_plays_the_same_episodes():
    expected = states(make("env=walker-walk", "max_episode_steps=6"), [1, 2])
    cfg = resolve(load_config("env=walker-walk", "max_episode_steps=6")).env
    cfg.preload()
    loading = dmc._preloaded["walker-walk"]
    env = Env(cfg, count=2)
    assert [each.env is loading.result() for each in env.batch.simulators] == [True, False]
    assert np.array_equal(states(env, [1, 2]), expected)


def test_it_is_a_torchrl_environment():
    env = make(*COUNTING, "action_repeat=2", count=2)
    check_env_specs(env)
    data = env.rollout(4, break_when_any_done=False)["next"][1]
    assert data["reward"].flatten().tolist() == [1 + 2, 3 + 4, 5, 1 + 2]
    assert (data["state"].flatten() % 100).tolist() == [2, 4, 5, 2]
    assert data["truncated"].flatten().tolist() == [False, False, True, False]
    assert not data["terminated"].any()


@pytest.mark.parametrize(("at", "expected"), [(3, (True, False)), (5, (True, False)), (6, (False, True))])
def test_termination_is_kept_apart_from_the_time_limit(at, expected):
    env = make(*COUNTING, "action_repeat=2", f"+env.kwargs.terminate_at={at}")
    last = played(env, [0])["next"][-1]
    assert (last["terminated"], last["truncated"]) == expected
    assert last["state"] == min(at, 5)


def test_a_gymnasium_time_limit_can_be_raised():
    assert len(states(make("env=Pendulum-v1"), [0])) == 200
    assert len(states(make("env=Pendulum-v1", "max_episode_steps=230"), [0])) == 230


def test_meta_worlds_scripted_policy_succeeds():
    env = make("env=metaworld-reach")
    from metaworld.policies import SawyerReachV3Policy

    class Scripted(Constant):
        def act(self, observation, active):
            return torch.tensor(SawyerReachV3Policy().get_action(observation["state"][0].numpy().copy()))[
                None
            ]

    assert played(env, [0], Scripted(env), stop_on_success=True)["next", "success"][-1] == 1
    assert (played(env, [0], Constant(env, -1))["next", "success"] == 0).all()


def test_nested_observations_are_gathered_whatever_their_order():
    image = np.zeros((4, 4, 3), np.uint8)
    found = gather({"b": (2, [3, 4]), "a": np.ones((1, 1)), "pixels": {"top": image, "side": image}})
    assert sorted(found) == ["pixels.side", "pixels.top", "state"]
    assert found["state"].tolist() == [1, 2, 3, 4]


def test_a_real_physics_blow_up_ends_the_episode():
    env = make("env=cheetah-run", "max_episode_steps=10")
    steps = iter(playing := rollout(env, [0, 1]))
    next(steps)
    env.simulator.physics.data.qvel[:] = 1e12
    broken = next(steps)["next"]
    assert (broken["diverged"], broken["truncated"], broken["terminated"]) == (True, True, False)
    assert [playing.numbers[0] for _ in steps] == [1] * 5


def test_training_drops_a_blown_up_step_and_carries_on(tmp_path):
    run = train(tmp_path, *TINY["sac"], *COUNTING, *SHORT, "+env.kwargs.fault=diverge")
    episodes = [
        episode["state"].flatten().tolist() for episode in load_replays(tmp_path)["online"].episodes()
    ]
    assert episodes[:3] == [[0, 1, 2, 3, 4, 5], [100, 101], [200, 201, 202, 203, 204, 205]]
    assert run.metrics["rollout/physics_errors"].max() == 1
    assert run.status["state"] == "finished"


@pytest.mark.parametrize(
    ("fault", "cause"), [("blind", "non-finite observation 'state'"), ("huge", "train/critic_loss")]
)
def test_non_finite_numbers_stop_the_run_and_keep_the_last_good_checkpoint(tmp_path, fault, cause):
    faulty = [f"+env.kwargs.fault={fault}", "+env.kwargs.fault_at=21", "num_eval_episodes=1"]
    with pytest.raises(CanterError, match=cause):
        train(tmp_path, *TINY["iqrl"], *COUNTING, *SHORT, *faulty)
    run = Run(tmp_path)
    assert run.status["state"] == "failed"
    assert cause in run.status["error"]
    assert run.checkpoint("last").name == "10"


def test_a_nan_action_blames_the_agent():
    env = make("env=cartpole-swingup")
    with pytest.raises(CanterError, match="The agent chose a non-finite action"):
        played(env, [0], Constant(env, np.nan))


def test_videos_show_the_episode(tmp_path):
    run = train(
        tmp_path,
        *TINY["sac"],
        *REACH,
        *SHORT,
        "capture_eval_video=true",
        "capture_train_video=true",
        "keep_videos=2",
    )
    assert sorted(path.name.split("-")[0] for path in run.videos) == ["eval", "eval", "train", "train"]
    with av.open(str(run.videos[-1])) as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    assert 1 < len(frames) <= 20
    assert all(frame[8].max() > 200 > frame.mean() for frame in frames)


def run_script(folder, script, **variables):
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in ("MUJOCO_GL", "DISPLAY", "PYOPENGL_PLATFORM")
    }
    source = "from support import *\nsettings = [*TINY['sac'], *SHORT, 'env=cartpole-swingup', 'max_episode_steps=4']\n"
    command = [sys.executable, "-c", source + textwrap.dedent(script)]
    result = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_states_need_no_opengl_and_a_backend_is_found_when_a_video_is_wanted(tmp_path):
    output = run_script(
        tmp_path,
        """
        train("plain", *settings)
        assert "OpenGL" not in sys.modules
        train("filmed", *settings, "capture_eval_video=true", "num_episodes=2")
        """,
    )
    if "cannot render here" in output:
        pytest.skip("this machine has neither EGL nor OSMesa")
    with av.open(str(Run(tmp_path / "filmed").videos[0])) as video:
        assert next(video.decode(video=0)).to_ndarray(format="rgb24").std() > 10
    assert "Traceback" not in output


def test_without_opengl_videos_are_skipped_once_and_pixels_are_refused(tmp_path):
    output = run_script(
        tmp_path,
        """
        print(train("run", *settings, "capture_eval_video=true", "capture_train_video=true").status["state"])
        try:
            train("pixels", *settings, "agent.obs_types=[pixels]")
        except canter.CanterError as error:
            print("refused:", error)
        """,
        MUJOCO_GL="disable",
    )
    assert output.count("Videos are skipped") == 1
    assert "\nfinished\n" in output
    assert "refused: MuJoCo cannot render here with MUJOCO_GL=disable" in output
    assert not list(tmp_path.glob("run/videos/*"))
