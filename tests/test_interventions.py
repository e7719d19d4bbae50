"""Operators: taking over, demonstrating, and their devices."""

import ctypes
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from steps import begin
from support import COUNTING, REACH, SHORT, TINY, train
from tensordict import TensorDict
from toys import Counting

from canter import CanterError
from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig
from canter.cli import main
from canter.envs.base import Outcome
from canter.envs.env import Env
from canter.envs.gym import CustomConfig
from canter.envs.hil import HilPickConfig
from canter.envs.operators import Command, Operator, operate
from canter.runs.replays import load_replays


class Denying(Counting):
    def step(self, action):
        return *super().step(action)[:4], {"is_intervention": False, "teleop_action": action}


class OwnControls(Counting):
    def step(self, action):
        result = super().step(action)[:4]
        return *result, {"intervene_action": [0.75]} if 3 <= self.t <= 5 else {}


class Arm(gymnasium.Env):
    """Shows the action that it executed."""

    observation_space, action_space = (
        Box(-9, 9, (4,)),
        Box(np.float32([-1, -1, -1, 0]), np.float32([1, 1, 1, 2])),
    )

    def reset(self, seed=None, options=None):
        return np.zeros(4, np.float32), {}

    def step(self, action):
        return action, 0.0, False, False, {}


class Alternating(Operator):
    """Fails at toys.Reach in every other episode."""

    sign = -1

    def reset(self):
        self.sign *= -1

    def command(self, observation, proposed):
        return Command(self.sign * 20 * observation["state"])


class Broken(Operator):
    def command(self, observation, proposed):
        return Command(np.float32([0, 0, np.nan, 0]))


def arm(operator):
    env = Env(CustomConfig(factory="test_interventions:Arm", max_episode_steps=100))
    operate(env, operator)
    env.reset()
    return env


def outcome_of(env, action):
    step = env.step(TensorDict({"action": torch.tensor(action)[None]}, [1]))[0]
    reward, terminated, truncated, success = (step["next", key].item() for key in Outcome._fields[:4])
    taken = step["action"].numpy() if step["next", "intervened"] else None
    return step["next", "state"].double().numpy(), Outcome(
        reward, terminated, truncated, [False, True, None][success], taken
    )


def executed(env):
    """What the robot did while the policy asked for 0.5, and the outcome."""
    state, outcome = outcome_of(env, [0.5] * 4)
    if outcome.intervention is not None:
        np.testing.assert_array_equal(outcome.intervention, state)
    return state.round(2).tolist(), outcome


@pytest.mark.parametrize(
    "settings",
    [
        ["env.factory=test_interventions:Denying", "operator=remote_support:Helper"],
        ["operator=remote_support:Helper", "action_repeat=2", "max_episode_steps=20"],
        ["env.factory=test_interventions:OwnControls"],
    ],
)
def test_exactly_the_steps_taken_over_are_flagged_and_enter_both_buffers(tmp_path, settings):
    run = train(
        tmp_path, *TINY["sac"], *COUNTING, *SHORT, "max_episode_steps=10", "num_episodes=1", *settings
    )
    (online,), (helped,) = (list(replay.episodes()) for replay in load_replays(tmp_path).values())
    assert (
        np.flatnonzero(online["intervened"]).tolist()
        == np.flatnonzero(online["action"] == 0.75).tolist()
        == [2, 3, 4]
    )
    np.testing.assert_array_equal(helped["state"], online["state"][2:6])
    assert helped["action"][:-1].tolist() == [[0.75]] * 3
    assert run.rows("rollout/")[0]["rollout/intervention_rate"] == 0.3


def test_evaluation_gets_no_help(tmp_path):
    run = train(
        tmp_path,
        *TINY["sac"],
        *REACH,
        *SHORT,
        "num_episodes=2",
        "num_eval_episodes=10",
        "operator=remote_support:Expert",
    )
    assert [row["rollout/episodic_success"] for row in run.rows("rollout/")] == [1, 1]
    assert run.rows("eval/")[-1]["eval/episode_length"] > 8  # the expert needs 5 steps at most


@pytest.mark.parametrize(
    ("flags", "successes"), [([], [True] * 3), (["--keep-failures"], [False, True, False])]
)
def test_recording_keeps_successes(tmp_path, flags, successes):
    main(["record", str(tmp_path), *REACH, "operator=test_interventions:Alternating", "--episodes=3", *flags])
    episodes = list(open_dataset(DatasetConfig(path=str(tmp_path)), True, None).episodes())
    assert [episode.success for episode in episodes] == successes
    for episode in episodes:  # the stored action is the executed one, clipped to the bounds
        moves = np.diff(episode.observations["state"], axis=0)[:3]
        np.testing.assert_allclose(moves, 0.1 * episode.action[:3], atol=1e-6)


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        ("keybord", "Did you mean 'keyboard'"),
        ("scripted", "no script for this env"),
        ("toys:Reach", "must be a subclass"),
        ("test_interventions:Broken", "not 4 finite numbers"),
    ],
)
def test_a_wrong_operator_is_named(operator, reason):
    with pytest.raises(CanterError, match=reason):
        executed(arm(operator))


def test_the_keyboard():
    import pygame

    def keys(*names, event=pygame.KEYDOWN):
        for name in names:
            pygame.event.post(pygame.event.Event(event, key=pygame.key.key_code(name)))

    with closing(arm("keyboard")) as env:
        keys("up", "w")
        assert executed(env)[1].intervention is None
        keys("space")
        assert executed(env)[0] == executed(env)[0] == [-1, 0, 1, 1]
        keys("right", "c")
        keys("up", "w", "right", "c", event=pygame.KEYUP)
        assert [executed(env)[0], executed(env)[0]] == [[0, 1, 0, 2], [0, 0, 0, 1]]
        keys("space", "return")
        assert executed(env) == ([0.5] * 4, (1.0, True, False, True, None))
        keys("backspace")
        assert executed(env)[1] == (0.0, False, True, False, None)
        keys("return")  # too late for that episode
        env.reset()
        assert executed(env)[1].success is None


def test_the_gamepad():
    """SDL's virtual gamepad goes through the same code as a real one."""
    import pygame

    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("finds pygame's own SDL through /proc")
    sdl = ctypes.CDLL(
        next(word for word in maps.read_text().split() if "libSDL2-2" in word and "pygame" in word)
    )
    with pytest.raises(CanterError, match="finds no gamepad"):
        arm("gamepad").close()
        pytest.skip("a real gamepad is plugged in")
    pygame.display.init()
    pygame.joystick.init()
    index = sdl.SDL_JoystickAttachVirtual(1, 6, 15, 0)
    sdl.SDL_JoystickOpen.restype = ctypes.c_void_p
    pad = ctypes.c_void_p(sdl.SDL_JoystickOpen(index))
    with closing(arm("gamepad")) as env:
        for axis, value in enumerate([16384, -32768, 0, 2000, -32768, 32767]):
            sdl.SDL_JoystickSetVirtualAxis(pad, axis, value)
        assert executed(env)[1].intervention is None
        sdl.SDL_JoystickSetVirtualButton(pad, pygame.CONTROLLER_BUTTON_RIGHTSHOULDER, 1)
        assert executed(env)[0] == [-1, 0.5, 0, 2]
        sdl.SDL_JoystickSetVirtualButton(pad, pygame.CONTROLLER_BUTTON_Y, 1)
        assert executed(env)[1].success
        sdl.SDL_JoystickDetachVirtual(index)
        with pytest.raises(CanterError, match="unplugged"):
            executed(env)


def test_the_script_picks_the_block_and_helps_only_when_needed():
    with closing(Env(HilPickConfig())) as env:
        pick = env.simulator
        operate(env, "scripted")
        blocks = [begin(env, seed).observation["state"][0, -3:].tolist() for seed in (1, 2, 1)]
        assert blocks[0] == blocks[2] != blocks[1]
        for policy, needs_help in (
            (lambda: pick.advise()[0], False),
            (lambda: np.float32([0, 0, 0, 1]), True),
        ):
            begin(env, 1)
            outcomes = []
            while not outcomes or not (outcomes[-1].terminated or outcomes[-1].truncated):
                outcomes.append(outcome_of(env, policy())[1])
            assert outcomes[-1].success and sum(outcome.reward for outcome in outcomes) == 1
            assert any(outcome.intervention is not None for outcome in outcomes) == needs_help
