"""The loop's schedule, the run folder, the trackers and `canter eval`."""

import errno
import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import termios
from importlib.metadata import version

import numpy as np
import pytest
import yaml
from support import COUNTING, REACH, SHORT, TINY, assert_same_weights, train

from canter import CanterError, Run, load_config, load_policy
from canter.cfgs.resolve import resolve
from canter.cli import main
from canter.evaluation.rollouts import interval
from canter.logs.trackers import WandB
from canter.runs.replays import load_replays
from canter.utils import signals


def evaluations(run):
    return [(row["env_step"], row["update"]) for row in run.rows("eval/")]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", [(10, 0), (20, 10), (30, 20)]),
        ("agent.utd_ratio=0.5 agent.update_every=episode", [(10, 0), (20, 5), (30, 10)]),
        ("action_repeat=2 agent.utd_ratio=2", [(10, 0), (20, 12), (30, 24)]),
        ("num_steps=17 random_steps=3 eval_every_steps=8", [(8, 5), (16, 13), (17, 14)]),
        (
            "num_steps=17 random_steps=3 eval_every_steps=8 agent.update_every=episode",
            [(8, 2), (16, 12), (17, 14)],
        ),
        ("max_episode_steps=1", [(2, 0), (4, 2), (6, 4)]),
    ],
)
def test_updates_and_evaluations_follow_the_schedule(tmp_path, overrides, expected):
    assert evaluations(train(tmp_path, *TINY["sac"], *COUNTING, *SHORT, *overrides.split())) == expected


def test_sacs_warm_up_is_uniform(tmp_path):
    train(
        tmp_path, *TINY["sac"], *REACH, *SHORT, "num_steps=1000", "random_steps=1000", "eval_every_steps=1000"
    )
    actions = np.concatenate(
        [episode["action"][:-1] for episode in load_replays(tmp_path)["online"].episodes()]
    )
    assert np.abs(np.sort(actions[:, 0]) - np.linspace(-2, 2, 1000)).max() < 0.25


def test_logging_evaluating_and_prefetching_do_not_change_what_is_learnt(tmp_path):
    settings = [*TINY["iqrl"], *REACH, *SHORT, "agent.utd_ratio=3", "num_episodes=4"]
    train(tmp_path / "quiet", *settings, "prefetch=0", "num_eval_episodes=0")
    busy = train(
        tmp_path / "busy", *settings, "eval_every_episodes=1", "log_dormant_neuron_ratio=true", "verbose=true"
    )
    assert_same_weights(tmp_path / "quiet", busy.dir)
    last = busy.rows("eval/")[-1]
    assert 0 <= last["train/dormant_neuron_ratio"] < 0.5
    assert 1 <= last["train/latent_rank_0.1"] <= last["train/latent_rank_0.001"] <= 16
    assert "LatentPolicy(" in (busy.dir / "train.log").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = ["num_episodes=10", "eval_every_episodes=1", "keep_checkpoints=3", "checkpoint_at=[7]"]
    trackers = ["use_tensorboard=true", "use_wandb=true", "wandb_mode=offline", "capture_eval_video=true"]
    labels = ["wandb_project_name=project", "wandb_entity=team", "wandb_tags=[tag]", "wandb_notes=notes"]
    return train(
        tmp_path_factory.mktemp("a run"), *TINY["sac"], *REACH, *SHORT, *settings, *trackers, *labels
    )


def test_the_folder_holds_what_the_docs_say(run):
    config = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert (config["precision"], config["compile"], config["agent"]["device"], config["threads"]) == (
        "fp32",
        False,
        "cpu",
        1,
    )
    assert (run.status["state"], run.status["versions"]["torch"]) == ("finished", version("torch"))
    assert {"env_step", "update", "elapsed_time"} <= set(run.metrics.dropna(axis=1))
    assert (run.metrics["time/update_ms"].dropna() > 0).all()
    assert (run.dir / "curves.png").read_bytes().startswith(b"\x89PNG")

    rows = run.rows("eval/")
    best = max(reversed(rows), key=lambda row: (row["eval/episodic_success"], row["eval/episodic_return"]))
    assert (run.checkpoint("best").name, run.checkpoint("last").name) == (
        str(best["update"]),
        str(rows[-1]["update"]),
    )
    resumable = {path.parent.name for path in run.dir.glob("checkpoints/[0-9]*/training.safetensors")}
    assert resumable == {str(row["update"]) for row in rows[-2:]}
    kept = {path.name for path in run.dir.glob("checkpoints/[0-9]*")}
    linked = {path.readlink().name for path in run.dir.glob("checkpoints/best*")}
    assert {"7", *linked, *(str(row["update"]) for row in rows[-3:])} <= kept
    assert len(kept) < len(rows)


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # Blocks of 32 KiB, holding pieces with a 7-byte header: checksum, length and whether more follows.
    data, position, pending = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7:
            position += left
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_gets_everything_and_keeps_its_id_on_resume(run, tmp_path):
    copy = shutil.copytree(run.dir, tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("wandb"))
    resumed = train(copy, "resume=true", "num_episodes=12")
    first, second = (
        list(wandb_records(next(folder.glob("wandb/offline-run-*")))) for folder in (run.dir, copy)
    )
    opening, reopening = (next(r.run for r in records if r.HasField("run")) for records in (first, second))
    assert opening.run_id == reopening.run_id == run.status["id"]
    assert (opening.project, opening.entity, opening.notes, list(opening.tags)) == (
        "project",
        "team",
        "notes",
        ["tag"],
    )
    assert opening.run_group == "custom-sac-small"
    assert {item.key: item.value_json for item in opening.config.update}["num_episodes"] == "10"

    items = [item for record in first + second for item in record.history.item]
    logged = [
        json.loads(item.value_json)
        for item in items
        if "eval/episodic_return" in (item.key, *item.nested_key)
    ]
    assert logged == pytest.approx([row["eval/episodic_return"] for row in resumed.rows("eval/")])
    assert any(
        entry.path == "agents/sac.py" for record in first for entry in record.artifact.manifest.contents
    )
    assert {path.suffix for path in run.dir.glob("wandb/offline-run-*/files/media/**/*.*")} == {
        ".mp4",
        ".png",
    }


def test_tensorboard_gets_the_metrics(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.dir / "tensorboard")).Reload().Scalars("eval/episodic_return")
    assert [(e.step, e.value) for e in events] == [
        (r["env_step"], r["eval/episodic_return"]) for r in run.rows("eval/")
    ]


@pytest.mark.parametrize("failing", ["init", "Run.log", "Run.finish"])
def test_wandb_trouble_never_stops_training(tmp_path, monkeypatch, failing):
    def fail(*args, **kwargs):
        raise ConnectionError("W&B is down")

    monkeypatch.setattr(f"wandb.{failing}", fail)
    run = train(tmp_path, *TINY["sac"], *COUNTING, *SHORT, "use_wandb=true", "wandb_mode=disabled")
    assert evaluations(run)[-1] == (30, 20)
    assert run.status["state"] == "finished"


@pytest.mark.parametrize(("key", "mode"), [("", "offline"), ("k" * 40, "online")])
def test_wandb_with_no_key_goes_offline_without_asking(tmp_path, monkeypatch, key, mode):
    import wandb

    def init(mode, **arguments):
        raise ConnectionError(f"init was {mode}")

    def ask(*arguments, **options):
        raise AssertionError("W&B asked for a key")

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr("wandb.sdk.lib.wbauth.prompt.prompt_and_save_api_key", ask)
    for name, value in {"NETRC": tmp_path / "netrc", "WANDB_API_KEY": key, "WANDB_SILENT": "true"}.items():
        monkeypatch.setenv(name, str(value))
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{nobody.getsockname()[1]}")
        wandb.teardown()
        with pytest.raises(ConnectionError, match=f"init was {mode}"):
            WandB(resolve(load_config("wandb_mode=online")), tmp_path, "id")
        wandb.teardown()


def test_wandb_that_cannot_be_reached_goes_offline(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr("canter.logs.trackers.WANDB_PATIENCE_SECONDS", 1)
    for name, value in {"WANDB_API_KEY": "k" * 40, "WANDB_SILENT": "true"}.items():
        monkeypatch.setenv(name, value)
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{nobody.getsockname()[1]}")
        wandb.teardown()
        tracker = WandB(resolve(load_config("wandb_mode=online")), tmp_path, "id")
        tracker.row({"env_step": 7})
        tracker.close(failed=False)
        wandb.teardown()
    records = wandb_records(next(tmp_path.glob("wandb/offline-run-*")))
    assert "7" in [item.value_json for record in records for item in record.history.item]


def test_eval_needs_only_the_folder_and_repeats_the_runs_own_score(run, tmp_path, capsys):
    moved = shutil.copytree(
        run.dir, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("replay", "wandb", "training.*")
    )
    main(["eval", str(moved), "--episodes", "2", "--seed", "100000", "--checkpoint", "last", "--json"])
    result, logged = json.loads(capsys.readouterr().out), run.rows("eval/")[-1]
    for name in ("episodic_return", "episodic_success", "max_reward"):
        assert result[name] == logged[f"eval/{name}"]
        assert result["intervals"][name][0] - 1e-9 <= result[name] <= result["intervals"][name][1] + 1e-9
    with pytest.raises(SystemExit, match="no checkpoint '12345'"):
        main(["eval", str(moved), "--checkpoint", "12345"])
    with pytest.raises(SystemExit, match="is not a run folder"):
        main(["eval", str(tmp_path)])
    with pytest.raises(CanterError, match=r"state \[1\]"):
        load_policy(moved)(np.zeros(2))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_gets_one_line_that_names_the_file(run, tmp_path, monkeypatch, number):
    def refuse(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", refuse)
    for command in (
        ["train", *TINY["sac"], *REACH, f"run_dir={tmp_path / 'out'}"],
        ["eval", str(run.dir), "--record", str(tmp_path / "out/demos")],
    ):
        with pytest.raises(SystemExit, match=f"{os.strerror(number)}: '{tmp_path}/out/"):
            main(command)


def test_intervals():
    assert interval("episodic_success", np.repeat([1.0, 0.0], [8, 2])) == pytest.approx(
        [0.490, 0.943], abs=1e-3
    )
    values = np.random.default_rng(0).normal(size=400)
    assert np.diff(interval("episodic_return", values)) == pytest.approx(
        2 * 1.96 * values.std() / 20, rel=0.1
    )


def test_a_failed_run_says_why(tmp_path):
    with pytest.raises(RuntimeError, match="the toy broke"):
        train(tmp_path, *TINY["sac"], *COUNTING, *SHORT, "+env.kwargs.fault=raise")
    assert Run(tmp_path).status["state"] == "failed"
    assert "the toy broke" in Run(tmp_path).status["error"]
    assert "toys.py" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("hang", CanterError, "custom has not answered for env.timeout=2 seconds"),
        ("hang and signal", signals.Interrupted, "SIGTERM"),
        ("blind", CanterError, "non-finite observation 'state' at step 3"),
        ("raise", RuntimeError, "the toy broke"),
    ],
)
def test_a_simulator_that_fails_costs_no_step(tmp_path, monkeypatch, fault, error, message):
    monkeypatch.setattr(signals, "TICK_SECONDS", 0.1)
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.5)
    broken = [f"+env.kwargs.fault={fault}", "+env.kwargs.fault_at=18", "env.timeout=2"]
    with pytest.raises(error, match=message):
        train(tmp_path, *TINY["sac"], *COUNTING, *SHORT, *broken)
    assert Run(tmp_path).checkpoint("last").name == "7"
    assert len(load_replays(tmp_path)["online"]) == 17
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    assert evaluations(train(tmp_path, "resume=true"))[-1][0] >= 30


def test_debug_goes_through_every_stage_with_a_bar_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [
        sys.executable,
        "-m",
        "canter",
        "train",
        "agent=sac",
        "env=dog-run",
        "debug=true",
        "run_dir=here",
    ]
    process = subprocess.Popen(
        [*command, "hydra.job.chdir=true", "hydra.run.dir=elsewhere"],
        cwd=tmp_path,
        stdout=terminal,
        stderr=terminal,
    )
    output = b""
    while b"canter eval" not in output and process.poll() is None:
        output += os.read(screen, 4096) if select.select([screen], [], [], 0.2)[0] else b""
    assert process.wait() == 0, output
    assert b"3/3 [" in output and b"return=" in output
    assert evaluations(Run(tmp_path / "here")) == [(32, 16), (48, 32)]
