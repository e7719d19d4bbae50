"""The actor: what it takes from a learner, its rate, and its life without one."""

import json
import signal
import sys
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from remote_support import BASE, Acting, Rig, wait_until
from support import REACH, ROOT, start

import canter
from canter import CanterError
from canter.cfgs.resolve import resolve
from canter.cli import main
from canter.envs import operators
from canter.remote.protocol import messages
from canter.remote.settings import accept, as_arguments, for_actors, needing_consent, own_settings
from canter.runs.weights import tensor_bytes

sys.path.append(str(ROOT / "benchmarks"))


@pytest.fixture(scope="module")
def sent():
    return json.dumps(for_actors(resolve(canter.load_config("agent=sac-small", "env=Pendulum-v1"))))


def changed(sent, **parts):
    data = json.loads(sent)
    for key, value in parts.items():
        data[key] = data[key] | value if key in ("env", "agent") else value
    return json.dumps(data)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"env": {"simulator": "custom", "factory": "planted:Env"}}, "env.factory=planted:Env"),
        ({"env": {"name": "planted:Thing-v0"}}, "env.name=planted:Thing-v0"),
        ({"env": {"kwargs": {"xml_file": "robot"}}}, "env.kwargs.xml_file=robot"),
        ({"env": {"kwargs": {"a": {"b": [["robot"]]}}}}, "env.kwargs.a.b="),
        ({"env": {"kwargs": {"a b": 1}}}, "env.kwargs="),
        ({"env": {"task": "${oc.env:HOME}"}}, "env.task="),
        ({"env": {"simulator": "planted"}, "plugins": ["planted"]}, "plugins=\\[FILE.py\\]"),
        ({"agent": {"kind": "planted"}, "plugins": ["planted"]}, "plugins=\\[FILE.py\\]"),
        ({"agent": {"_target_": "planted.run"}}, "Unknown key"),
        ({"agent": {"norm": "planted"}}, "Unknown agent.norm"),
        ({"agent": {"vision": {"trunk": "planted"}}}, "agent.vision.trunk=planted"),
        ({"agent": {"vision": {"architecture": "{}"}}}, "agent.vision.architecture="),
        ({"operator": "planted:Person"}, "operator=planted:Person"),
    ],
)
def test_a_learner_cannot_name_code_or_files(sent, tmp_path, monkeypatch, parts, reason):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CanterError, match=reason):
        accept(changed(sent, **parts), {})
    assert "planted" not in sys.modules


def test_the_rest_of_a_learners_config_is_ignored(sent):
    extra = {
        "plugins": ["planted"],
        "run_dir": "/there",
        "checkpoint": "/there",
        "dataset": {"path": "/there"},
    }
    cfg = accept(changed(sent, **extra, agent={"compile": True}, env={"kwargs": {"g": 5.0}}), {})
    assert (cfg.plugins, cfg.run_dir, cfg.checkpoint, cfg.dataset.path) == ([], None, None, None)
    assert (cfg.agent.compile, cfg.agent.batch_size, cfg.env.kwargs) == (False, 128, {"g": 5.0})


def test_an_actor_uses_what_its_own_command_line_names(sent):
    theirs = {"simulator": "custom", "factory": "/theirs.py:Arm", "kwargs": {"port": "1", "speed": 2}}
    own = own_settings(["env.factory=mine.py:Arm", "+env.kwargs.port=/dev/ttyUSB0"])
    env = accept(changed(sent, env=theirs), own).env
    assert (env.factory, env.kwargs) == ("mine.py:Arm", {"port": "/dev/ttyUSB0", "speed": 2})
    with pytest.raises(CanterError, match="but not 'run_dir=x'"):
        own_settings(["run_dir=x"])


def test_the_suggested_arguments_say_the_same_again(sent):
    kwargs = {"a": "1", "b": "x: y", "c": ["é", "1e-3"], "d": {"e": "-- $(x)"}, "f": ""}
    config = changed(sent, env={"kwargs": kwargs})
    asked = needing_consent(accept(config, {"env.kwargs": kwargs}))
    assert accept(config, own_settings(as_arguments(asked))).env.kwargs == kwargs


def test_an_actor_reads_the_architecture_of_its_own_trunk():
    cfg = resolve(canter.load_config("agent=rlpd", "env=hil-pick", "agent.vision.trunk=/theirs"))
    cfg.agent.vision.architecture = '{"model_type": "resnet"}'
    vision = accept(json.dumps(for_actors(cfg)), {"agent.vision.trunk": "/mine"}).agent.vision
    assert (vision.trunk, vision.architecture) == ("/mine", None)


def test_cameras_arrive_unchanged(tmp_path):
    settings = *REACH, "agent.obs_types=[state,pixels]", "random_episodes=0", "num_episodes=1"
    with closing(Rig(tmp_path, *settings)) as rig, Acting(tmp_path, "env.factory=toys:Reach"):
        rig.collect_until(lambda: rig.experience.complete)
        (episode,), simulator = rig.experience.online.episodes(), rig.parts.cfg.env.make(pixels=True)
        for state, pixels in zip(episode["state"], episode["pixels"], strict=True):
            simulator.env.x, simulator.raw = float(state[0]), state
            np.testing.assert_array_equal(pixels, simulator.observe()["pixels"])


def test_an_actor_whose_env_differs_says_how(tmp_path):
    with closing(Rig(tmp_path)) as rig:
        refusal = pytest.raises(CanterError, match=r"action_low \[-2.0\], but the learner's has \[-1.0\]")
        with refusal, Acting(tmp_path, "env.factory=toys:Reach") as acting:
            acting.join(120)
        assert rig.stored() == []


def publish(rig, version, value):
    policy = {key: tensor.clone() for key, tensor in rig.parts.agent.policy.state_dict().items()}
    key = next(key for key, _ in rig.parts.agent.policy.named_parameters())
    policy[key].fill_(value)
    rig.server.weights = messages.Weights(name=version, update=version, policy=tensor_bytes(policy))
    return key


def test_a_paused_actor_holds_only_the_newest_weights(tmp_path):
    with closing(Rig(tmp_path, "learner.max_lead=0")) as rig, Acting(tmp_path) as acting:
        wait_until(lambda: rig.learner.inbox.waiting_steps == 5)  # it is now ahead, so it pauses
        courier = acting.actor.courier
        for version in range(1, 101):
            key = publish(rig, version, version)
            if version % 20 == 0:
                wait_until(lambda version=version: courier.weights and courier.weights[-1][0] == version)
            assert len(courier.weights) <= 1
        assert acting.actor.update == 0
        rig.stored()
        wait_until(lambda: rig.learner.inbox.waiting_steps)
        assert acting.actor.update == 100 and (acting.actor.agent.policy.state_dict()[key] == 100).all()


def test_weights_that_are_not_finite_never_reach_the_robot(tmp_path):
    with closing(Rig(tmp_path)) as rig:
        publish(rig, 1, torch.nan)
        with pytest.raises(CanterError, match="weights hold NaN"), Acting(tmp_path) as acting:
            acting.join(120)
        assert rig.stored() == []


def test_a_step_never_waits_for_the_network(tmp_path):
    with closing(Rig(tmp_path)) as rig, Acting(tmp_path, hz=200) as acting:
        wait_until(lambda: rig.learner.inbox.waiting_steps)
        release, push = threading.Event(), rig.server._push
        rig.server._push = lambda steps: release.wait() and push(steps)
        try:
            wait_until(lambda: len(acting.actor.spool) > 200)
        finally:
            release.set()


def test_a_bounded_spool_bridges_the_learners_absence_and_the_actors_too(tmp_path):
    rig = Rig(tmp_path)
    with Acting(tmp_path, hz=500, spool_mb=0.05) as first:
        wait_until(lambda: rig.learner.inbox.waiting_steps)
        rig.close()
        wait_until(lambda: not first.actor.courier.connected and first.actor.spool.megabytes >= 0.05)
        time.sleep(0.7)
        held = len(first.actor.spool)
        time.sleep(0.3)
        assert len(first.actor.spool) == held
        with closing(Rig(tmp_path)) as rig:  # on another port
            wait_until(lambda: first.actor.courier.connected and first.actor.courier.acknowledged > 2 * held)
        wait_until(lambda: not first.actor.courier.connected and len(first.actor.spool))
    played = first.actor.courier.acknowledged + len(first.actor.spool)

    with closing(Rig(tmp_path)) as rig:
        with Acting(tmp_path, hz=0.5) as second:
            wait_until(lambda: second.actor and second.actor.courier.acknowledged >= len(first.actor.spool))
        rig.collect_until(lambda: not rig.learner.inbox.waiting_steps)
        expected = [100 * (t // 5) + t % 5 for t in range(played)]
        expected += [
            100 * (t // 5) + t % 5 for t in range(second.actor.spool._added - len(first.actor.spool))
        ]
        assert sorted(value for episode in rig.stored() for value in episode[:-1]) == sorted(expected)


def test_the_metronome_neither_drifts_nor_bursts(monkeypatch):
    class Clock:
        now = 50.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds + 0.001

    clock, starts = Clock(), []
    monkeypatch.setattr(operators, "time", clock)
    metronome = operators.Metronome(10)
    metronome.restart()
    for work in (0.03, 0.07, 0.35, 0.01, 0.01):
        metronome.wait()
        starts.append(clock.now - 50)
        clock.now += work
    np.testing.assert_allclose(starts, [0.101, 0.201, 0.301, 0.652, 0.753])
    np.testing.assert_allclose(metronome.delays, [0.001, 0.001, 0.001, 0.252, 0.001])


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"There is no .*actor.token"):
        main(["actor", "nowhere", "--wait=0"])
    with closing(Rig(tmp_path / "run", "num_episodes=2")) as rig:
        address, token = rig.server.address, "--token=run/actor.token"
        with pytest.raises(SystemExit, match=r"actor.token is missing"):
            main(["actor", address])
        with pytest.raises(SystemExit, match=r"env.factory=toys:Counting"):
            main(["actor", address, token])
        main(["actor", address, token, "env.factory=toys:Counting", "--hz=50", "--spool=mine"])
        assert len(rig.stored()) == 2 and (tmp_path / "mine").is_dir()
    assert "The run is over. The learner acknowledged 10 steps." in capsys.readouterr().out


def test_a_frozen_local_actor_blocks_nobody_and_ends_with_its_learner(tmp_path):
    settings = "learner.local_actors=1", "learner.actor_hz=20", "random_episodes=1000", "num_eval_episodes=0"
    with start("train", *BASE, *settings, f"run_dir={tmp_path}") as learner:
        children = []
        try:
            wait_until(lambda: list(tmp_path.glob("inbox/*.safetensors")), 300)
            children = psutil.Process(learner.pid).children()
            (frozen,) = (child for child in children if "actor" in child.cmdline())
            frozen.send_signal(signal.SIGSTOP)
            with Acting(tmp_path, wait=5) as acting:
                wait_until(lambda: acting.error or (acting.actor and acting.actor.courier.acknowledged))
            frozen.send_signal(signal.SIGCONT)
            learner.kill()
            learner.communicate(timeout=120)  # the pipe closes when the actor has ended too
        finally:
            learner.kill()
            for child in filter(psutil.Process.is_running, children):
                child.kill()


def test_a_killed_local_actor_is_replaced_and_a_failed_one_ends_the_run(tmp_path):
    with closing(Rig(tmp_path, "learner.local_actors=1")) as rig:
        processes = rig.server.local_actors._processes
        (first,) = processes
        first.kill()
        rig.collect_until(lambda: processes[0] is not first)
        processes[0].send_signal(signal.SIGUSR1)
        with pytest.raises(CanterError, match="A local actor ended with code"):
            rig.collect_until(lambda: False)


def test_kills_lose_and_repeat_nothing(tmp_path):
    from remote_kills import measure

    result = measure(tmp_path, ["learner", 0], actors=1, seed=0)
    assert result["acknowledged"] > 100 and result["updates"] > 0
    assert (result["lost"], result["stored_twice"], result["out_of_order"]) == (0, 0, 0)
    assert result["counters_rise"]
