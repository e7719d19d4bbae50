"""Wherever two sides meet, the same numbers give the same action, or are refused with both lists of names."""

import dataclasses
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from imitation_support import imitate, made
from imitation_toys import TwoGoals
from named_toys import JOINTS, MOTORS, ROBOT, Robot, named_demonstrations, nested, reading
from support import ROOT, SHORT, TINY, train

from canter import CanterError, Run, load_config, load_policy
from canter.buffers.aligned import AlignedDataset
from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig, PartConfig
from canter.buffers.windows import Draw
from canter.cfgs.resolve import resolve
from canter.deploy.export import export
from canter.deploy.loading import load_trained
from canter.deploy.reading import Reader, TrainingEnv
from canter.envs.env import Env
from canter.evaluation.rollouts import open_env, play
from canter.remote.actor import _agreed
from canter.remote.settings import Robot as RemoteRobot
from canter.utils.spec import Feature, Spec, Window

SEEN = reading(0, 0)
STATE = np.float32(list(SEEN.values()))


def act(policy, observation):
    policy.reset()
    return policy(observation)


def imitated(folder, *overrides):
    return imitate(folder, "act", f"dataset.path={made(named_demonstrations)}", "offline_steps=2", *overrides)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on the dataset alone."""
    return imitated(tmp_path_factory.mktemp("named"), "env=none")


@pytest.fixture(scope="module")
def policy(run):
    return load_policy(run)


@st.composite
def spellings(draw, names):
    """The names in any order, and whether one of them was changed."""
    spelt, is_renamed = draw(st.permutations(names)), draw(st.integers(0, 3)) == 0
    if is_renamed:
        spelt[0] = draw(st.sampled_from([spelt[0].upper(), f"left_{spelt[0]}", f"{spelt[0]}2"]))
    return spelt, is_renamed


def check_refused(call, wanted, given):
    with pytest.raises(CanterError, match="Cannot match by name") as refusal:
        call()
    assert all(name in str(refusal.value) for name in (*wanted, *given))


RESHAPES = [
    float,
    np.float64,
    torch.tensor,
    lambda x: [x],
    lambda x: np.full((1, 1), x),
    lambda x: torch.tensor([x]),
]


@given(spellings(JOINTS), st.data())
def test_a_caller_and_a_policy(policy, spelling, data):
    names, is_renamed = spelling
    seen = {name: data.draw(st.sampled_from(RESHAPES))(SEEN.get(name, 0.0)) for name in names}
    seen = data.draw(st.sampled_from([dict, nested]))(seen)
    seen = data.draw(st.sampled_from([seen, {"state": seen}]))
    extras = {"battery": [3.0, np.nan], "status": "ok", "top": np.zeros((4, 4, 3), np.uint8), "ankle.pos": 1}
    seen = {name: extras[name] for name in data.draw(st.sets(st.sampled_from(sorted(extras))))} | seen
    if is_renamed:
        check_refused(lambda: policy(seen), JOINTS, names)
    else:
        np.testing.assert_array_equal(act(policy, seen), act(policy, {"state": STATE}))


def robot_settings(joints, motors, form, extra=False):
    names = {"state_names": joints} if form in ("array", "parts") else {}
    kwargs = {"joints": joints, "motors": motors, "form": form, "extra": extra}
    return {"kwargs": kwargs, "action_names": motors, **names}


@pytest.fixture(scope="module")
def cfg():
    return resolve(load_config(*ROBOT, *TINY["sac"], "device=cpu"))


ROBOTS = (
    spellings(JOINTS),
    spellings(MOTORS),
    st.sampled_from(["dict", "nested", "array", "parts"]),
    st.booleans(),
)


@pytest.fixture(scope="module")
def score(run, cfg):
    """The return in an environment, whose reward depends on each motor's action by that motor's name."""
    trained = load_trained(run, "last", "cpu").policy

    def play_in(settings):
        with closing(open_env(cfg, dataclasses.replace(cfg.env, **settings), trained.input_spec, 1)) as env:
            return play(trained, env, range(1), False, 0)[0].episodic_return

    return play_in, play_in(robot_settings(JOINTS, MOTORS, "array"))


@given(*ROBOTS)
def test_a_dataset_and_an_environment(score, joints, motors, form, extra):
    (play_in, expected), settings = score, robot_settings(joints[0], motors[0], form, extra)
    if joints[1] or motors[1]:
        check_refused(lambda: play_in(settings), *((JOINTS, joints[0]) if joints[1] else (MOTORS, motors[0])))
    else:
        assert play_in(settings) == pytest.approx(expected, abs=1e-5)


@given(*ROBOTS)
def test_an_actor_and_a_learner(run, cfg, joints, motors, form, extra):
    """The learner hears of the robot, tells it the order of the dataset, and the actor agrees."""
    with closing(
        Env(dataclasses.replace(cfg.env, **robot_settings(joints[0], motors[0], form, extra)))
    ) as env:
        heard = RemoteRobot.parse(RemoteRobot(env.task_spec, 6).dump(), ["state"])
        if joints[1] or motors[1]:
            names = (JOINTS, joints[0]) if joints[1] else (MOTORS, motors[0])
            check_refused(lambda: heard.aligned(run.spec), *names)
            check_refused(lambda: _agreed(env, cfg, json.dumps(dataclasses.asdict(run.spec))), *names)
            return
        _agreed(env, cfg, json.dumps(dataclasses.asdict(heard.aligned(run.spec).task_spec)))
        first = env.reset()
        now = reading(env.simulator.env.seed, 0)
        np.testing.assert_array_equal(first["state"][0], list(now.values()))
        best = [0.5 * (now[JOINTS[0]] - 10), 1 + 0.3 * (now[JOINTS[1]] - 20), -1 + 0.2 * (now["grip"] - 0.5)]
        assert env.step(first.set("action", torch.tensor([best])))["next", "reward"].item() > -1e-5


def windows(buffer):
    batch = buffer.sample(Window(("state",), range(2)), Draw((0,), 0, 16, slice(0, 16)))
    return torch.cat([batch["observation", "state"].flatten(1), batch["action"].flatten(1)], 1)


@pytest.mark.parametrize("seed", range(6))
def test_the_parts_of_a_mix_and_a_checkpoint_and_a_new_run(tmp_path, run, policy, seed):
    rng, plain = np.random.default_rng(seed), str(made(named_demonstrations))
    joints, motors = rng.permutation(JOINTS).tolist(), rng.permutation(MOTORS).tolist()
    if seed > 3:
        (joints if seed == 4 else motors)[0] = "other"
    other = str(named_demonstrations(tmp_path / "set", joints, motors))

    def mixed(path):
        return windows(open_dataset(DatasetConfig(plain, mix={"more": PartConfig(path)})).train)

    def tuned():
        return imitated(
            tmp_path / "run", "env=none", f"checkpoint={run.dir}", f"dataset.path={other}", "agent.lr=1e-9"
        )

    if seed > 3:
        for call in (lambda: mixed(other), tuned):
            check_refused(call, *((JOINTS, joints) if seed == 4 else (MOTORS, motors)))
        return
    assert mixed(other).equal(mixed(plain))
    aligned = AlignedDataset(open_dataset(DatasetConfig(other)), run.spec, "the saved policy")
    assert windows(aligned.train).equal(windows(open_dataset(DatasetConfig(plain)).train))
    if seed == 0:
        new = load_policy(tuned())
        assert new.spec.names == {"state": JOINTS, "action": MOTORS}
        np.testing.assert_allclose(act(new, SEEN), act(policy, SEEN), atol=1e-5)


def test_weights_without_names_leave_the_dataset_and_the_environment_to_agree(tmp_path):
    first = imitated(tmp_path / "first", "env=none", "dataset.use_stored_names=false")
    tuned = imitated(
        tmp_path / "tuned", *ROBOT, f"checkpoint={first.dir}", "agent.lr=1e-9", "num_eval_episodes=1"
    )
    policy, env, total = load_policy(first), Robot(form="array"), 0
    seen = env.reset(seed=100_000)[0]
    for _ in range(6):
        seen, reward, *_ = env.step(policy(seen))
        total += reward
    assert tuned.score == pytest.approx(total, abs=1e-4)
    check_refused(lambda: policy(SEEN), ["without names"], JOINTS)


def test_an_export_has_the_names_and_arrays_go_by_position(tmp_path, run, policy):
    exported, expected = load_policy(export(run, tmp_path / "out")), act(policy, {"state": STATE})
    assert exported.spec.names == policy.spec.names == {"state": JOINTS, "action": MOTORS}
    for seen in (
        SEEN,
        STATE,
        tuple(STATE),
        torch.tensor(STATE)[None],
        {"observation.state": STATE.reshape(2, 2)},
    ):
        np.testing.assert_array_equal(act(exported, seen), expected)
    check_refused(lambda: exported({"battery": STATE[:3], "temp": STATE[3:]}), JOINTS, ["battery.2", "temp"])
    with pytest.raises(CanterError, match=r"needs the observation state \[4\], which is \[shoulder"):
        exported(STATE[:3])
    with pytest.raises(CanterError, match=r"two entries named elbow\.pos"):
        exported(SEEN | {"elbow": {"pos": 0}})


@pytest.mark.parametrize("form", ["array", "parts"])
def test_a_policy_fits_its_own_robot_whose_order_is_not_the_datasets(tmp_path, form):
    joints, motors = JOINTS[::-1], MOTORS[::-1]
    kwargs = [
        f"+env.kwargs.{key}={value}"
        for key, value in {"joints": joints, "motors": motors, "form": form}.items()
    ]
    names = [f"env.state_names={joints}", f"env.action_names={motors}", "num_eval_episodes=1"]
    run = imitated(tmp_path, *ROBOT, *kwargs, *names)
    policy, env, total = load_policy(run), Robot(joints, motors, form), 0
    assert policy.spec.names == {"state": JOINTS, "action": motors}
    seen = env.reset(seed=100_000)[0]
    if form == "array":
        with pytest.raises(CanterError, match="could be either"):
            policy(seen)
    for _ in range(6):
        seen, reward, *_ = env.step(policy(seen if form == "parts" else dict(zip(joints, seen, strict=True))))
        total += reward
    assert run.score == pytest.approx(total, abs=1e-4)


def test_entries_that_are_kept_apart_or_only_for_the_critics(tmp_path):
    seen = ["agent.obs_types=[state,grip]", "agent.critic_obs_types=[battery]", "+env.kwargs.extra=true"]
    run = train(tmp_path, *TINY["sac"], *ROBOT, *SHORT, *seen, "num_episodes=1")
    policy = load_policy(run)
    assert policy.spec.observations == {"state": Feature((3,)), "grip": Feature((1,))}
    expected = act(policy, {"state": STATE[[1, 0, 2]], "grip": STATE[3:]})
    for each in SEEN, nested(SEEN) | {"battery": [1, 2]}:
        np.testing.assert_array_equal(act(policy, each), expected)
    read = Reader(Spec({"state": Feature((2,))}, [], []), env=TrainingEnv(separate=["critic"]))
    assert read({"actor": [1, 2], "critic": {"mass": [3, 4]}})["state"].tolist() == [1, 2]
    read = Reader(Spec({"state": Feature((2,))}, [], []), env=TrainingEnv(state=["arm"]))
    assert read({"accelerometer": [3, 4], "arm": [1, 2]})["state"].tolist() == [1, 2]


def test_vectors_that_share_their_names_are_not_confused():
    keys = ("state", "velocity", "goal.state")
    read = Reader(
        Spec(dict.fromkeys(keys, Feature((2,))), [], [], names={key: ["b", "a"] for key in keys[:2]})
    )
    rest = {"velocity": {"a": 3, "b": 4}, "goal": {"state": {"a": 5, "b": 6}}}
    assert [value.tolist() for value in read({"a": 1, "b": 2, **rest}).values()] == [[2, 1], [4, 3], [6, 5]]
    for key in rest:
        with pytest.raises(CanterError, match=f"needs the observation {key}"):
            read({"a": 1, "b": 2, **rest, key: {}})


def test_cameras_are_found_by_name_in_any_layout():
    top, side = np.random.default_rng(0).integers(256, size=(2, 16, 24, 3), dtype=np.uint8)
    read = Reader(Spec(dict.fromkeys(("pixels.top", "pixels.side"), Feature(top.shape, "uint8")), [], []))
    for seen in (
        {"pixels.top": top, "pixels.side": side},
        {"pixels": {"top": top / 255, "side": side.transpose(2, 0, 1), "wrist": top}},
        {"top": torch.tensor(top).permute(2, 0, 1)[None] / 255, "side": side},
        {"observation.images.top": top, "observation.images.side": side},
    ):
        np.testing.assert_equal(read(seen), {"pixels.top": top, "pixels.side": side})
    for seen in {"top": top, "wrist": side}, {"top": top, "side": side.swapaxes(0, 1)}:
        with pytest.raises(CanterError, match=r"needs the observation pixels.side \[16, 24, 3\]"):
            read(seen)
    one = Reader(Spec({"pixels": Feature(top.shape, "uint8")}, [], []))
    np.testing.assert_equal(one({"camera": top, "joints": [1]}), {"pixels": top})
    with pytest.raises(CanterError, match="needs the observation pixels"):
        one(TwoGoals().reset(seed=0)[0])


@pytest.mark.parametrize(("agent", "simulator"), [("sac", "gym"), ("act", "gym"), ("act", "none")])
def test_format_1_sorts_only_an_environments_dict(tmp_path, agent, simulator):
    run = Run(shutil.copytree(ROOT / "tests/stored/1" / agent, tmp_path / "run", symlinks=True))
    config = run.dir / "config.yaml"
    config.write_text(config.read_text().replace("simulator: gym", f"simulator: {simulator}"))
    policy, seen = load_policy(run), {"speed": 0.3, "angle": [0.6, 0.8]}
    expected = act(policy, [0.6, 0.8, 0.3])
    if simulator == "none":
        check_refused(lambda: policy(seen), ["without names"], ["angle.1", "speed"])
        return
    np.testing.assert_array_equal(act(policy, seen), expected)
    # An export as format 1 wrote it, which does not say whether an imitator had an environment.
    out = shutil.copytree(run.checkpoint(), tmp_path / "out")
    described = {
        "format_version": 1,
        "agent": run.config["agent"],
        "spec": json.loads((run.dir / "spec.json").read_text()),
    }
    (out / "policy.json").write_text(json.dumps(described))
    if agent == "sac":
        np.testing.assert_array_equal(act(load_policy(out), seen), expected)
    else:
        check_refused(lambda: load_policy(out)(seen), ["without names"], ["speed"])
