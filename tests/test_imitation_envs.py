"""PushT, ALOHA, robosuite and worker processes, with the real simulators."""

import json
import os
from contextlib import closing

import h5py
import numpy as np
import psutil
import pytest
import torch
import zarr
from steps import begin, played
from support import train

from canter import CanterError
from canter.cli import main
from canter.envs.aloha import AlohaConfig
from canter.envs.env import Env
from canter.envs.gym import CustomConfig
from canter.envs.pusht import PushTConfig
from canter.envs.rendering import CannotRender
from canter.envs.robosuite import RobosuiteConfig
from canter.utils.spec import Feature, Spec

QUICK = ["offline_steps=2", "agent.batch_size=4", "num_eval_episodes=1", "max_episode_steps=3", "device=cpu"]


def test_pusht_is_gym_pushts_task_and_its_goal_solves_it():
    import gym_pusht  # noqa: F401
    import gymnasium

    theirs, ours = gymnasium.make("gym_pusht/PushT-v0"), PushTConfig(goal=True).make(pixels=True)
    theirs.reset(seed=3)
    ours.reset(3)
    for _ in range(20):
        action = ours.observe()["state"][2:4]
        state, reward, *_ = theirs.step(action)
        assert ours.step(action).reward == reward
        assert ours.observe()["state"] == pytest.approx(state)
    goal = ours.observe()["goal.state"].tolist()
    assert goal[2:] == pytest.approx([256, 256, np.pi / 4])
    ours.env.block.angle, ours.env.block.position, ours.env.agent.position = goal[4], goal[2:4], goal[:2]
    assert ours.step(np.float32(goal[:2]))[:4] == (1.0, True, False, True)
    assert np.mean(ours.observe()["pixels"] != ours.observe()["goal.pixels"]) < 0.01


def test_pushts_goal_is_the_same_scene_every_time():
    # A random start can have the pusher inside the block, which moves it at the next physics step.
    goals = {tuple(PushTConfig(goal=True).make(pixels=False).goal["goal.state"]) for _ in range(200)}
    assert goals == {(256, 400, 256, 256, np.float32(np.pi / 4))}


def test_pushts_keypoints_lie_on_the_blocks_outline():
    from shapely import MultiPoint, Point

    nine, eight = (PushTConfig(state=state).make(False) for state in ("keypoints", "corners"))
    nine.reset(5)
    eight.reset(5)
    points, corners = (each.observe()["state"].reshape(-1, 2) for each in (nine, eight))
    block = MultiPoint(corners[1:5]).convex_hull | MultiPoint(corners[5:]).convex_hull
    assert points[-1].tolist() == corners[0].tolist()
    assert max(block.distance(Point(point)) for point in points[:-1]) < 10


@pytest.mark.parametrize(
    ("choice", "shapes"),
    [
        ("recipe=pusht-state", {"state": (5,), "goal.state": (5,)}),
        ("dataset=pusht-keypoints", {"state": (20,)}),
        ("dataset=pusht-image", {"state": (2,), "pixels": (24, 32, 3)}),
    ],
)
def test_pusht_follows_the_dataset(tmp_path, capsys, choice, shapes):
    group, rng = zarr.open_group(tmp_path / "set.zarr", mode="w"), np.random.default_rng(0)
    for key, shape in ("state", (5,)), ("action", (2,)), ("keypoint", (9, 2)), ("img", (24, 32, 3)):
        group.create_array(f"data/{key}", data=rng.integers(256, size=(12, *shape)).astype(np.float32))
    group.create_array("meta/episode_ends", data=np.array([6, 12]))
    run = train(
        tmp_path / "run",
        "agent=diffusion",
        "env=pusht",
        choice,
        f"dataset.path={tmp_path / 'set.zarr'}",
        *QUICK,
    )
    assert {key: feature.shape for key, feature in run.spec.observations.items()} == shapes
    capsys.readouterr()
    main(["eval", str(run.dir), "--episodes", "1", "--seed", "100000", "--json"])
    assert json.loads(capsys.readouterr().out)["max_reward"] == run.rows('"eval/')[-1]["eval/max_reward"]


def test_aloha_follows_the_dataset_and_its_joint_targets():
    cfg = AlohaConfig(name="aloha")
    cfg.adopt(Spec({"state": Feature((14,)), "pixels.top": Feature((24, 32, 3), "uint8")}, [], []), None)
    with closing(cfg.make(pixels=True)) as aloha:
        aloha.reset(0)
        assert aloha.observe()["pixels.top"].shape == (24, 32, 3)
        assert aloha.observe()["pixels.top"].std() > 5
        target = aloha.observe()["state"] + 0.2 * np.eye(14)[7]
        for _ in range(30):
            outcome = aloha.step(target)
        assert outcome[:4] == (0.0, False, False, False)
        assert aloha.observe()["state"] == pytest.approx(target, abs=0.05)
    with closing(Env(AlohaConfig(task="insertion"))) as env:
        one, other, again = (begin(env, seed).observation["state"][0].tolist() for seed in (1, 2, 1))
        assert len(one) == 28
        assert one == again != other


def test_robosuite_is_built_from_a_robomimic_file_with_overrides(tmp_path):
    old_controller = {"type": "OSC_POSITION", "kp": 150, "control_delta": True, "interpolation": None}
    old_controller |= {"output_max": [0.05] * 3, "output_min": [-0.05] * 3, "ramp_ratio": 0.2}
    kwargs = {"robots": ["Panda"], "control_freq": 20, "has_offscreen_renderer": True, "use_camera_obs": True}
    env_args = {"env_name": "Lift", "type": 1, "env_kwargs": kwargs | {"controller_configs": old_controller}}
    with h5py.File(tmp_path / "lift.hdf5", "w") as file:
        rng, demo = np.random.default_rng(0), file.create_group("data/demo_0")
        file["data"].attrs["env_args"] = json.dumps(env_args)
        demo["actions"], demo["obs/object"] = rng.uniform(-1, 1, (5, 4)), rng.random((5, 10))
        demo["obs/robot0_eef_pos"] = rng.random((5, 3))
        demo["obs/agentview_image"] = rng.integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    options = [
        "agent=act",
        "env=robosuite",
        f"dataset.path={tmp_path / 'lift.hdf5'}",
        *QUICK,
        "num_eval_episodes=0",
    ]
    run = train(
        tmp_path / "run",
        *options,
        "dataset.state=[object,robot0_eef_pos]",
        "+env.kwargs.controller_configs.kp=200",
    )

    before = os.environ.get("MUJOCO_GL")
    with closing(RobosuiteConfig(**run.config["env"]).make(pixels=True)) as lift:
        assert os.environ.get("MUJOCO_GL") == before
        lift.reset(1)
        first = lift.observe()
        assert lift.env.robots[0].part_controllers["right"].kp[0] == 200
        assert first["state"][-3:] == pytest.approx(lift.raw["robot0_eef_pos"])
        assert first["pixels"][-6:].mean() > first["pixels"][:6].mean()  # the white table is at the bottom
        for _ in range(5):
            outcome = lift.step(np.float32([0, 0, 1, 0]))
        assert outcome.success is False
        assert lift.observe()["state"][-1] > first["state"][-1] + 0.02
        lift.reset(1)
        np.testing.assert_equal(lift.observe(), first)
    with pytest.raises(CanterError, match="not a robosuite task"):
        RobosuiteConfig().adopt(run.spec, {"env_name": "Franka3DReaching", "type": 4})


@pytest.mark.parametrize(
    "cfg",
    [PushTConfig(), CustomConfig(name="toy", factory="imitation_toys:TwoGoals", max_episode_steps=5)],
    ids=["pusht", "cameras and text"],
)
def test_workers_give_what_one_process_gives_and_end_with_it(cfg):
    results, before = [], set(psutil.Process().children())
    for workers in 0, 2:
        with closing(Env(cfg, 3, workers=workers)) as env:
            assert len(set(psutil.Process().children()) - before) == workers
            playing = begin(env, 7, 8, 9)
            playing.running[0] = False
            steps = playing.step(
                torch.tensor([[0.0, 0], [100, 100], [400, 300]])[:, : env.task_spec.action_dim]
            )
            results.append([env.task_spec, steps.numpy(), env.texts, env.frame(1)])
    np.testing.assert_equal(*results)
    assert set(psutil.Process().children()) <= before


def test_a_worker_that_cannot_render_says_so():
    cfg = CustomConfig(name="toy", factory="toys:Counting", max_episode_steps=5)
    with closing(Env(cfg, workers=1)) as env, pytest.raises(CannotRender):
        env.frame(0)


@pytest.mark.parametrize(
    ("factory", "kwargs", "error", "message"),
    [
        ("toys:Counting", {"fault": "raise", "fault_at": 1}, RuntimeError, "the toy broke"),
        ("toys:Counting", {"fault": "blind", "fault_at": 1}, CanterError, "non-finite observation"),
        ("toys:Missing", {}, CanterError, "Unknown name in env.factory"),
        ("imitation_toys:Dying", {}, CanterError, "worker process of toy died"),
    ],
)
def test_a_workers_failure_reaches_the_parent(factory, kwargs, error, message):
    cfg = CustomConfig(name="toy", factory=factory, kwargs=kwargs, max_episode_steps=5)
    with pytest.raises(error, match=message), closing(Env(cfg, workers=1)) as env:
        played(env, [0])
