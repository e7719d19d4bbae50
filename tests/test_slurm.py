"""Sweeps on a real Slurm."""

import json
import signal
import sys
import time
from pathlib import Path

import data_makers
import pytest
import slurm_cluster
import yaml
from slurm_cluster import ask, release, show
from support import TINY, assert_same_weights, train
from sweeps import STEERED, held, processes, project, states, status, sweep, until  # noqa: F401

from canter import Run
from canter.cli import main

pytestmark = pytest.mark.skipif(not slurm_cluster.can_start(), reason="needs Slurm's daemons and root")


@pytest.fixture(scope="module")
def daemons():
    with slurm_cluster.cluster():
        yield


@pytest.fixture(autouse=True)
def slurm(daemons, project):  # noqa: F811
    yield
    slurm_cluster.clear()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), *STEERED).dir


def submit(*overrides):
    assert " UP" in ask("scontrol", "ping")  # or the sweep would run on this machine
    sweep(*overrides, "hydra.launcher.wait=false")
    return [row["slurm_id"] for row in status()]


def preempt():
    ask("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--mem=1G", "--wrap=true")


def test_a_sweep_survives_requeues_a_kill_and_an_error(undisturbed, capsys):
    Path("hold-requeued").write_text("30")
    Path("hold-killed").write_text("50")
    Path("break-raises").write_text("45")
    requeued, killed, raises = submit(
        *STEERED,
        "env.factory=mine.py:Steered",
        "+env.kwargs.role=requeued,killed,raises",
        "checkpoint_every_updates=5",
    )
    Path("mine.py").write_text(Path("mine.py").read_text().replace("COST = 1.0", "COST = 2.0"))

    ids = set()
    for again in (True, False):
        held("requeued")
        ids.add(Run("sweep/0").status["id"])
        if again:
            Path("hold-requeued").write_text("30")
        assert states()[0] == "running"
        ask("scancel", "--signal=USR2", requeued)
        until(lambda: show(requeued)["JobState"] == "PENDING")
        assert states()[0] == "pending"
        release(requeued)
    run = held("killed")
    for process in (run.parent(), run):
        process.kill()
    until(lambda: not ask("squeue", "-h"))

    capsys.readouterr()
    main(["status", "sweep", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert [row["state"] for row in rows] == ["finished", "died", "failed"]
    assert [show(job)["JobState"] for job in (requeued, killed, raises)] == ["COMPLETED", "FAILED", "FAILED"]
    assert (show(requeued)["Restarts"], rows[0]["attempts"]) == ("2", 3)
    assert ids == {Run("sweep/0").status["id"]}  # which is the W&B run's
    assert_same_weights("sweep/0", undisturbed)
    assert rows[1]["settings"] == {"+env.kwargs.role": "killed"} and 0 < rows[1]["progress"]["done"] <= 50
    assert "the toy broke" in rows[2]["error"] and "in obey" in Path("sweep/2/error.txt").read_text()

    Path("break-raises").unlink()
    main(["retry", "sweep", "hydra.launcher.mem_gb=3", "hydra.launcher.runs_per_job=2"])
    assert [(row["state"], row["attempts"]) for row in status()] == [("finished", 3), *[("finished", 2)] * 2]
    assert_same_weights("sweep/1", undisturbed)
    assert_same_weights("sweep/2", undisturbed)
    (script,) = Path("sweep/launches").glob("2-*.sh")
    assert "--mem=3G" in script.read_text() and "--array=0-0" in script.read_text()


def test_a_run_continues_after_preemption_and_node_failure(undisturbed):
    Path("hold-none").write_text("30")
    Path("cluster/hydra/launcher").mkdir(parents=True)
    own = {"defaults": ["slurm", "_self_"], "partition": "main", "cpus_per_task": 10}
    Path("cluster/hydra/launcher/mine.yaml").write_text(yaml.safe_dump(own))
    (job,) = submit(*STEERED, "hydra/launcher=mine", "checkpoint_every_updates=5", "--config-dir=cluster")

    held("none")
    Path("hold-none").write_text("40")
    preempt()
    release(job)

    run = held("none")
    doomed, node = [run.parent(), run], f"nodename={show(job)['NodeList']}"
    for process in doomed:
        process.suspend()  # so that it gets no word of what follows
    ask("scontrol", "update", node, "state=down", "reason=test")
    for process in doomed:
        process.kill()
    release(job)

    def finished():
        if "held" in ask("squeue", "-h", "-o", "%r"):  # Slurm can take the node's death for a failed launch
            time.sleep(2)
            ask("scontrol", "release", job)
            ask("scontrol", "update", f"job={job}", "StartTime=now")
        return states() == ["finished"]

    until(finished)
    until(lambda: not ask("squeue", "-h"))
    ask("scontrol", "update", node, "state=resume")
    assert status()[0]["attempts"] == 3
    assert_same_weights("sweep/0", undisturbed)


def test_two_nodes_requeue_once_and_scancel_leaves_nothing(project):  # noqa: F811
    data_makers.minari(Path("data"))
    offline = ["env=none", "dataset.path=data", "offline_steps=1000000", "eval_every_updates=1000000"]
    (job,) = submit(
        *TINY["sac"], *offline, "device=cpu", "data_workers=2", "agent.batch_size=8", "agent.logging_freq=5",
        "compile=false", "hydra.launcher.nodes=2",
    )  # fmt: skip

    def updates():
        rows = Run("sweep/0").rows() if Path("sweep/0/config.yaml").exists() else []
        return rows[-1]["update"] if rows else 0

    until(updates)
    assert "2 x cpu" in Path("sweep/0/train.log").read_text()
    assert sum("canter.cluster.worker" in process.cmdline() for process in processes(project)) == 6
    ask("scancel", "--signal=USR2", job)
    until(lambda: show(job)["JobState"] == "PENDING")
    (saved,) = Path("sweep/0/checkpoints").glob("[0-9]*")
    assert not processes(project)

    release(job)
    until(lambda: updates() > int(saved.name))
    ask("scancel", job)
    until(lambda: not ask("squeue", "-h"))
    assert (show(job)["JobState"], show(job)["Restarts"]) == ("CANCELLED", "1")
    assert len(list(Path("sweep/0/checkpoints").glob("[0-9]*"))) == 2
    assert (states(), status()[0]["error"]) == (["interrupted"], f"stopped by {signal.SIGTERM.name}")
    assert not processes(project)


def test_a_run_that_makes_no_progress_stops_requeueing():
    (job,) = submit(*STEERED, "hydra.launcher.max_num_timeout=1")
    for last in (False, True):
        until(lambda: json.loads(Path("sweep/0/status.json").read_text())["state"] == "running")
        ask("scancel", "--signal=USR2", job)
        if not last:
            release(job)
    until(lambda: not ask("squeue", "-h"))
    assert (states(), show(job)["JobState"]) == (["failed"], "FAILED")
    assert "no progress in 2 attempts" in status()[0]["error"]


def test_the_launchers_settings_beat_the_shells(monkeypatch):
    shell = "ACCOUNT=other NO_REQUEUE=1 TIMELIMIT=3 MEM_PER_CPU=1G GPUS=1 ARRAY_INX=5 WAIT=1 JOB_NAME=x PARTITION=spare"
    for name, _, value in (each.partition("=") for each in shell.split()):
        monkeypatch.setenv(f"SBATCH_{name}", value)
    (job,) = submit(
        *STEERED, "hydra.launcher.account=mine", "+hydra.launcher.additional_parameters.hold=true"
    )
    expected = {"Account": "mine", "Requeue": "1", "TimeLimit": "1-00:00:00", "MinMemoryNode": "32G"}
    expected |= {
        "ArrayTaskId": "0",
        "JobName": "custom",
        "Partition": "spare",
    }  # no setting names a partition
    assert {key: show(job)[key] for key in expected} == expected


def test_refusals_and_broken_setups_are_explained():
    with pytest.raises(SystemExit, match=r"(?s)Slurm refused.*partition.*canter retry"):
        submit(*STEERED, "hydra.launcher.partition=absent")
    assert states() == ["interrupted"]
    with pytest.raises(SystemExit, match="1 of 1 runs did not finish"):
        main(
            [
                "retry",
                "sweep",
                "hydra.launcher.partition=main",
                "hydra.launcher.setup=[echo no modules; exit 3]",
            ]
        )
    assert status()[0]["error"].endswith("ends: no modules")


def test_a_run_in_a_container_requeues_even_where_preemption_cancels():
    """The container's program is a stand-in, which hides Slurm's commands as an image would."""
    Path("image.sif").touch()
    Path("enter").write_text('#!/bin/sh\necho "$1" > entered; shift; PATH=/nowhere exec "$@"\n')
    Path("enter").chmod(0o755)
    Path("hold-none").write_text("5")
    (job,) = submit(
        *STEERED, "hydra.launcher.container=image.sif", "hydra.launcher.container_command=[./enter]",
        f"hydra.launcher.python={sys.executable}", "hydra.launcher.partition=spare",
    )  # fmt: skip
    held("none")
    preempt()
    until(lambda: show(job)["JobState"] == "PENDING")
    assert Path("entered").read_text().strip() == str(Path("image.sif").resolve())
