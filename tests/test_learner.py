"""The learner: order, durability, pacing, and whole runs with actors."""

import json
import os
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from remote_support import BASE, A, Acting, B, Rig
from support import REACH, TINY, train

from canter import CanterError
from canter.agents.returns import n_step_return
from canter.cli import main
from canter.remote import inbox as inbox_module
from canter.remote.access import Access
from canter.remote.link import Absent
from canter.remote.protocol import messages
from canter.runs.replays import load_replays


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path)) as rig:
        yield rig


def test_the_episodes_of_two_actors_never_mix(rig):
    rig.push(A, 1, episode=1, steps=2, end="")
    rig.push(B, 1, episode=2, steps=3, end="")
    rig.push(B, 2, episode=2, start=3, steps=2)
    assert rig.stored() == [[100, 101, 102], list(range(200, 206))]  # neither waits for the other
    rig.push(A, 2, episode=1, start=2, steps=3)
    assert rig.stored() == [list(range(100, 106)), list(range(200, 206))]
    assert [row["rollout/episode_length"] for row in rig.rows] == [5, 5]


def test_a_gap_in_an_actors_episode_starts_a_new_one(rig):
    rig.push(A, 1, episode=1, steps=2, end="")
    rig.push(A, 2, episode=1, start=4, steps=1)
    assert rig.stored() == [[100, 101, 102], [104, 105]]


def test_a_killed_learners_export_has_every_acknowledged_step(tmp_path):
    with Acting(tmp_path):
        train(tmp_path, *BASE, "num_episodes=3", "learner.max_lead=0")
    with closing(Rig(tmp_path)) as rig:  # which never saves
        rig.push(A, 1, episode=7, steps=2, end="")
        rig.push(B, 1, episode=8, steps=4)
        rig.push(A, 2, episode=7, start=2, steps=1, end="")
    episodes = [rows["state"][:, 0].tolist() for rows in load_replays(tmp_path)["online"].episodes()]
    assert [len(episode) - 1 for episode in episodes] == [5, 5, 5, 3, 4]
    assert episodes[3] == [700, 701, 702, 703]


def test_a_piece_sent_twice_is_acknowledged_twice_and_stored_once(rig):
    assert not rig.push(A, 1).finished and not rig.push(A, 1).finished
    assert len(rig.stored()) == 1
    assert not rig.push(A, 1).finished
    assert len(rig.stored()) == 1


@pytest.mark.parametrize(("end", "target"), [("truncated", 10), ("terminated", 1)])
def test_a_time_limit_still_bootstraps_after_the_trip(rig, end, target):
    rig.push(A, 1, steps=1, end=end)
    rig.stored()
    reward, discount = n_step_return(rig.parts.batches[0], 0.9, rig.parts.cfg.agent.nstep)
    torch.testing.assert_close(reward + discount * 10, torch.full_like(reward, target))


def test_a_physics_blow_up_is_counted_and_not_stored(rig):
    rig.push(A, 1, steps=2, end="")
    rig.push(A, 2, start=2, steps=2, end="diverged")
    assert rig.stored() == [[0, 1, 2, 3]]
    assert rig.rows[-1]["rollout/physics_errors"] == 1


def test_nothing_is_acknowledged_unless_it_is_on_disk(rig, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Absent, match="No space left"):
        patch.setattr(inbox_module, "write_atomic", full_disk)
        rig.push(A, 1)
    assert rig.stored() == []
    rig.push(A, 1)
    assert [path.read_bytes()[-60:] for path in (rig.dir / "inbox").iterdir()] == [rig.piece()[-60:]]


def test_acknowledged_steps_survive_without_a_checkpoint(tmp_path):
    with closing(Rig(tmp_path)) as rig:
        rig.push(A, 1, steps=2, end="")
    with closing(Rig(tmp_path)) as rig:
        rig.push(A, 1, steps=2, end="")  # as if the answer had been lost
        rig.push(A, 2, start=2, steps=3)
        assert rig.stored() == [[0, 1, 2, 3, 4, 5]]


def test_pieces_stay_until_both_resumable_checkpoints_have_them(rig):
    for number, (update, kept) in enumerate([(1, 1), (1, 2), (2, 1), (3, 1)], 1):
        rig.push(A, number)
        rig.stored()
        rig.experience.progress.update = update
        rig.learner.saved()
        assert len(list((rig.dir / "inbox").iterdir())) == kept


def test_it_waits_without_spinning(rig):
    start, cpu = time.monotonic(), time.thread_time()
    rig.learner.collect(idle=True)
    assert time.monotonic() - start > 0.19 and time.thread_time() - cpu < 0.05
    assert rig.learner.allowed_updates() == 0


def test_weights_go_out_on_a_timer(tmp_path):
    with closing(Rig(tmp_path, "learner.publish_every_seconds=1000")) as rig:
        rig.experience.progress.update = 7
        for seconds, published in ((0, 0), (1000, 7)):
            rig.learner._published_at -= seconds
            rig.learner.collect(idle=False)
            assert rig.link.call("Pull", messages.WeightsRequest()).update == published
        rig.push(A, 1)
        rig.stored()
        assert rig.learner.metrics()["learner/weight_staleness"] == 7


@pytest.mark.parametrize("agent", ["sac", "iqrl"])
def test_a_run_keeps_its_ratio_resumes_and_exports(tmp_path, agent):
    common = [override for override in BASE if override not in TINY["sac"]]
    settings = [*TINY[agent], *common, "agent.utd_ratio=2", "num_episodes=6", "max_episode_steps=10"]
    helped = "env.factory=toys:Counting", "operator=remote_support:Helper"
    with Acting(tmp_path, *helped) as acting:
        run = train(tmp_path, *settings, "learner.max_lead=0")
        acting.join(60)
        assert not acting.is_alive()  # it has heard that the run is over
    assert [run.rows()[-1][key] for key in ("episode", "env_step", "update")] == [6, 60, 80]
    logged = {key for row in run.rows() for key in row}
    assert {"learner/updates_per_second", "learner/weight_staleness", "eval/episodic_return"} <= logged
    assert {row["rollout/intervention_rate"] for row in run.rows("rollout/")} == {0.3}

    with Acting(tmp_path, *helped):
        run = train(tmp_path, "resume=true", "num_episodes=8")
    assert [run.rows()[-1][key] for key in ("episode", "env_step", "update")] == [8, 80, 120]
    replays = load_replays(tmp_path)
    assert (len(replays["online"]), len(replays["interventions"])) == (80, 24)

    main(["data", "convert", str(tmp_path), str(tmp_path / "out")])
    exported = (json.loads((tmp_path / "out" / name / "meta/info.json").read_text()) for name in replays)
    assert [info["total_frames"] for info in exported] == [80, 24]

    token = Access.read(tmp_path / "actor.token").token.encode()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if token in path.read_bytes()] == []


def test_running_freely_ignores_the_ratio(tmp_path):
    settings = "learner.run_freely=true", "agent.utd_ratio=0.001", "random_episodes=0", "num_episodes=4"
    with Acting(tmp_path, hz=12):
        last = train(tmp_path, *BASE, *settings).rows()[-1]
    assert last["env_step"] == 20 and last["update"] >= 1


def test_it_learns_from_two_actors(tmp_path):
    """Actors draw their own seeds, so the task is one that any seed learns: shaped, with a short horizon."""
    settings = [
        *REACH,
        "+env.kwargs.shaped=true",
        "num_episodes=80",
        "num_eval_episodes=10",
        "random_episodes=25",
    ]
    settings += ["eval_every_episodes=80", "agent.batch_size=64", "agent.gamma=0.5", "agent.tau=0.2"]
    settings += ["learner.max_lead=40", "learner.publish_every_seconds=0.05"]
    with Acting(tmp_path, "env.factory=toys:Reach") as one, Acting(tmp_path, "env.factory=toys:Reach") as two:
        run = train(tmp_path, *BASE, *settings)
    assert one.actor.courier.acknowledged and two.actor.courier.acknowledged
    assert run.score == 1
    assert np.mean([row["rollout/episodic_success"] for row in run.rows("rollout/")[-20:]]) >= 0.8


def test_a_learner_never_opens_a_real_robot(tmp_path):
    robot = "env.factory=only_on_the_robot:Arm", "env.real=true"
    with Acting(tmp_path, hz=100):
        run = train(tmp_path, *BASE, *robot, "num_episodes=4")
    assert run.spec.observations["state"].shape == (1,)
    assert run.rows()[-1]["update"] == 10 and not run.rows("eval/")
    with Acting(tmp_path, hz=100):
        assert train(tmp_path, "resume=true", "num_episodes=5").rows()[-1]["update"] == 15


def test_actors_wait_for_the_pretraining(tmp_path):
    demos, run_dir = tmp_path / "demos", tmp_path / "run"
    main(["record", str(demos), *REACH, "operator=remote_support:Expert", "--episodes=3"])
    with Acting(run_dir, "env.factory=toys:Reach") as acting:
        run = train(run_dir, *BASE, *REACH, f"dataset.path={demos}", "offline_steps=40", "num_episodes=3")
    assert run.rows("rollout/")[0]["update"] == 40
    assert acting.actor.update >= 40 and not acting.actor.courier.status.uniform


def test_actors_need_an_agent_that_collects(tmp_path):
    with pytest.raises(CanterError, match="Actors and operators need an env"):
        train(tmp_path, "env=none", f"dataset.path={tmp_path}", "offline_steps=1", "learner.listen=0")


@pytest.mark.parametrize(("hz", "cores", "left"), [(10, 2, [1]), (10, 3, []), ("null", 2, [])])
def test_a_learner_on_every_core_leaves_one_to_an_actor_with_a_rate(tmp_path, monkeypatch, hz, cores, left):
    asked = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    Rig(tmp_path, f"learner.actor_hz={hz}").close()
    assert asked == left
