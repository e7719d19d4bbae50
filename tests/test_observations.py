"""What an environment returns is read, not guessed."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from steps import played
from test_envs import make
from torchrl.envs import GymEnv, GymWrapper, VecNormV2

from canter import CanterError
from canter.cfgs.resolve import from_dict
from canter.envs.env import Env
from canter.envs.gym import CustomConfig
from canter.envs.observations import Layout, gather

BUILD = [None]


def build():
    return BUILD[0]()


def opened(factory, **settings):
    BUILD[0] = factory
    return closing(Env(CustomConfig(name="toy", factory="test_observations:build", **settings)))


class Giving(gymnasium.Env):
    action_space, observation_space = Box(-1, 1, (1,)), Box(0, 255, (84, 84), np.uint8)

    def __init__(self, first=(0.0,), then=None, reward=0.0, flag=False):
        self.first, self.result = (
            first,
            (first if then is None else then, reward, flag, flag, {"success": flag}),
        )

    def reset(self, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return self.result


@given(st.integers(16, 40), st.integers(16, 40), st.sampled_from([1, 3, 4]), st.integers(1, 5), st.data())
def test_an_image_is_the_same_in_every_usual_layout(rows, columns, channels, frames, data):
    stack = np.random.default_rng(0).integers(256, size=(frames, rows, columns, channels), dtype=np.uint8)
    layouts = [stack, stack.transpose(0, 3, 1, 2)] + [stack[..., 0]] * (channels == 1)
    layouts += [each[0] for each in layouts] * (frames == 1)
    given = data.draw(st.sampled_from(layouts))
    if given.ndim > 2:
        given = data.draw(st.sampled_from([given, given / 255, given.astype(np.float32), given.astype(int)]))
    expected = np.concatenate(list(stack), -1)
    seen = gather(
        {"camera": data.draw(st.sampled_from([given, torch.tensor(given.copy())])), "joints": [1, 2]}
    )
    assert seen["state"].tolist() == [1, 2] and seen["pixels"].dtype == np.uint8
    np.testing.assert_array_equal(seen["pixels"], expected)
    batch = np.stack([given] * 2)
    np.testing.assert_array_equal(Layout(batch, batched=True)(batch)["pixels"][1], expected)


def test_stacked_grey_frames_are_84_by_84_and_stacked_states_are_no_image():
    frame = np.zeros((84, 84), np.uint8)
    with opened(lambda: wrappers.FrameStackObservation(Giving(frame), 4), max_episode_steps=2) as env:
        assert env.task_spec.observations["pixels"].shape == (84, 84, 4)
    assert list(gather(np.zeros((4, 376)))) == ["state"]


def test_a_depth_map_is_refused_unless_it_is_called_state():
    seen = {"depth": np.full((48, 48), 2.5), "joints": np.ones(2), "unused": np.ones(3)}
    with pytest.raises(CanterError, match=r"depth is an image of \[48, 48\] with values from 2.5.*env.state"):
        gather(seen)
    layout = Layout(seen, state=["joints", "depth"])
    assert layout(seen)["state"].tolist() == [1, 1] + [2.5] * 48 * 48
    assert layout.names["state"][:3] == ["joints.0", "joints.1", "depth.0"]


def test_a_format_1_run_reads_its_environment_as_it_was_trained():
    cfg = from_dict({"agent": {"kind": "sac"}, "env": {"simulator": "custom"}}).env
    seen = {"camera": np.zeros((3, 20, 20), np.uint8), "map": np.zeros((32, 32))}
    assert {key: value.shape for key, value in cfg.layout(seen)(seen).items()} == {
        "pixels": (3, 20, 20),
        "state": (1024,),
    }
    settings = {"keep_wrappers": cfg.keep_wrappers, "max_episode_steps": 20}
    with opened(lambda: wrappers.NormalizeReward(wrappers.TimeLimit(pendulum(), 10)), **settings) as env:
        assert len(played(env, [0])) == 10


def test_a_nearly_black_frame_keeps_the_scale_of_the_earlier_ones():
    bright, dark = np.full((2, 16, 16, 3), 1, np.float32) * np.float32([200, 1])[:, None, None, None]
    layout = Layout(bright)
    assert [layout(frame)["pixels"].max() for frame in (bright, dark)] == [200, 1]


class TakenOver(Giving):
    observation_space = Box(-1, 1, (1,))

    def step(self, action):
        return *self.result[:4], {"intervene_action": [1.4]}


def test_an_environments_own_takeover_is_held_to_the_bounds_and_refused_in_a_batch():
    with opened(TakenOver, max_episode_steps=2) as env:
        assert env.rollout(2)["action"].flatten().tolist() == [1, 1]
    batch = partial(gymnasium.vector.SyncVectorEnv, [TakenOver])
    with opened(batch, max_episode_steps=2) as env, pytest.raises(CanterError, match="reports a takeover"):
        env.rollout(2)


@pytest.mark.parametrize(
    "kind", [np.array, torch.tensor, lambda value: np.array([value]), lambda value: torch.tensor([value])]
)
def test_scalars_may_be_arrays_or_tensors(kind):
    with opened(lambda: Giving(kind(0.5), reward=kind(2.0), flag=kind(True)), max_episode_steps=2) as env:
        after = played(env, [0])["next"]
    assert [after[key].item() for key in ("state", "reward", "terminated", "success")] == [0.5, 2, True, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": 1e39}, r"gave the reward 1e\+39"),
        ({"reward": np.ones(2)}, "reward is array.*not one number"),
        ({"reward": None}, "reward is None"),
        ({"first": {"a": None}}, "a is None, which is neither numbers nor text"),
        ({"first": {"a": 1}, "then": {"a": None}}, "a is None"),
        ({"first": np.ones(2), "then": np.ones(3)}, r"was \[2\] at first, and is now \[3\]"),
        ({"first": {"a": 1}, "then": {"b": 1}}, r"was a \[\] at first, and is now b \[\]"),
    ],
)
def test_what_cannot_be_read_gets_one_line(settings, message):
    with (
        pytest.raises(CanterError, match=message),
        opened(lambda: Giving(**settings), max_episode_steps=2) as env,
    ):
        played(env, [0])


def pendulum():
    return gymnasium.make("Pendulum-v1")


def in_torchrl():
    return GymEnv("Pendulum-v1").append_transform(VecNormV2(["observation"]))


@pytest.mark.parametrize(
    ("factory", "setting"),
    [
        (lambda: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(pendulum())), "agent.num_atoms"),
        (
            lambda: wrappers.ClipAction(wrappers.NormalizeObservation(pendulum())),
            "agent.normalize_observations",
        ),
        (lambda: wrappers.vector.NormalizeReward(gymnasium.make_vec("Pendulum-v1")), "agent.num_atoms"),
        (
            lambda: gymnasium.make_vec("Pendulum-v1", wrappers=[wrappers.NormalizeObservation]),
            "normalize_observations",
        ),
        (
            lambda: gymnasium.make_vec("Pendulum-v1", 1, "async", wrappers=[wrappers.NormalizeReward]),
            "num_atoms",
        ),
        (in_torchrl, "agent.normalize_observations"),
        (lambda: GymWrapper(wrappers.NormalizeReward(pendulum())), "agent.num_atoms"),
    ],
)
def test_running_statistics_that_canter_cannot_keep_are_refused(factory, setting):
    with pytest.raises(CanterError, match=setting):
        opened(factory)


@pytest.mark.parametrize(
    ("factory", "limit", "steps"),
    [
        (pendulum, 400, 400),
        (pendulum, 7, 7),
        (pendulum, None, 200),
        (lambda: GymEnv("Pendulum-v1"), None, 200),
        (lambda: GymEnv("Pendulum-v1"), 210, 210),
        (lambda: wrappers.TimeLimit(Giving(), 30), None, 30),
    ],
)
def test_the_time_limit_is_the_one_asked_for_or_else_the_wrappers(factory, limit, steps):
    with opened(factory, max_episode_steps=limit) as env:
        assert len(played(env, [0])) == steps == env.max_episode_steps


def test_an_environments_numbers_have_names():
    assert make("env=cartpole-swingup").task_spec.names["state"][2:4] == ["position.2", "velocity.0"]
    assert make("env=Pendulum-v1").task_spec.names == {}
    assert make("env=Pendulum-v1", "env.action_names=[torque]").task_spec.names == {"action": ["torque"]}
    with pytest.raises(CanterError, match=r"env.state_names needs 3 different names"):
        make("env=Pendulum-v1", "env.state_names=[a,b]")
