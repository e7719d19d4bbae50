"""A run folder loses nothing: not to a copy, a zip, a resume, or damage to its small files."""

import errno
import json
import os
import shutil
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REACH, ROOT, SHORT, TINY, train

from canter import CanterError, Run, load_config, load_policy
from canter.cfgs.resolve import resolve
from canter.runs.checkpoints import Checkpoints
from canter.runs.folder import RunFolder
from canter.runs.metrics import read_rows, size_at_checkpoint
from canter.runs.resume import resumed_config
from canter.runs.run import weights_at
from canter.runs.state import TrainingState

SETTINGS = [*TINY["sac"], *REACH, *SHORT, "max_episode_steps=5", "keep_checkpoints=2", "checkpoint_at=[3]"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its best checkpoint is 10, and its last 20."""
    scores = iter([0.0, 1.0, 0.0])
    note = TrainingState.note_scores
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            TrainingState,
            "note_scores",
            lambda self, row: note(self, {"eval/episodic_success": 9 * next(scores)}),
        )
        return train(tmp_path_factory.mktemp("original"), *SETTINGS).dir


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run", symlinks=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def policy(checkpoint):
    return (checkpoint / "policy.safetensors").read_bytes()


def replace_links(run, how):
    for link in [path for path in run.glob("checkpoints/*") if path.is_symlink()]:
        target = link.resolve()
        link.unlink()
        if how == "copies":
            shutil.copytree(target, link)
        elif how == "empty folders":
            link.mkdir()
        elif how == "small files":
            link.write_text(target.name)


@pytest.mark.parametrize("how", ["dropped", "copies", "empty folders", "small files"])
def test_a_run_survives_what_zips_do_to_links(run, original, how):
    replace_links(run, how)
    assert [Run(run).checkpoint(name).name for name in ("best", "best_success", "last")] == ["10", "10", "20"]
    assert policy(weights_at(run)) == policy(original / "checkpoints/20")
    best = weights_at(run / "checkpoints/best/policy.safetensors")
    assert (
        best.read_bytes()
        == policy(weights_at(run / "checkpoints/best"))
        == policy(original / "checkpoints/10")
    )
    assert load_policy(run)([0.5]) == load_policy(original, 10)([0.5])
    number, snapshot = Checkpoints(run).newest()
    Checkpoints(run).link(number, snapshot.links)
    assert [(run / "checkpoints" / name).readlink().name for name in ("best", "last")] == ["10", "20"]
    assert not list(run.glob("checkpoints/*.kept*"))


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "symlink", refuse)
    train(tmp_path / "first", *SETTINGS, "num_episodes=3")
    first = train(tmp_path / "first", "resume=true", "num_episodes=4")
    assert (first.dir / "checkpoints/last").read_text() == "10\n"
    second = train(tmp_path / "second", *SETTINGS, "num_episodes=1", f"checkpoint={first.dir}")
    assert load_policy(second)([0.5]) == load_policy(first, "last")([0.5])


@pytest.mark.parametrize("deleted", ["checkpoints/[0-9]* replay", "checkpoints", "checkpoints status*"])
def test_a_run_that_cannot_resume_is_never_started_again(run, deleted):
    replace_links(run, "copies")
    for path in [path for pattern in deleted.split() for path in run.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(run)
    with pytest.raises(CanterError, match="No checkpoint can resume"):
        train(run, "resume=true", "trust=true")
    assert contents(run) == before


def test_a_copy_that_is_the_only_one_left_becomes_the_checkpoint(run, original):
    replace_links(run, "copies")
    for path in run.glob("checkpoints/[0-9]*"):
        shutil.rmtree(path)
    resumed = train(run, "resume=true", "num_episodes=7")
    assert resumed.checkpoint("last").name == "25"
    assert policy(resumed.checkpoint("best")) == policy(original / "checkpoints/10")
    assert resumed.rows()[:3] == Run(original).rows()[:3]


def test_pinned_checkpoints_and_the_users_files_outlast_pruning(run):
    mine = ["replay/NOTES.txt", "replay/mine-1-2.safetensors", "replay/old/a", "checkpoints/20/NOTES.txt"]
    mine += [
        "checkpoints/best_so_far/policy.safetensors",
        "checkpoints/999/NOTES.txt",
        "checkpoints/best_return/a",
    ]
    for name in mine:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    train(run, "resume=true", "num_episodes=7", "checkpoint_at=[22,33]")
    (run / "checkpoints/favourite").symlink_to("25")
    train(run, "resume=true", "num_episodes=10", "checkpoint_at=[36]")
    kept = set(Checkpoints(run).numbers())
    assert {3, 22, 25, 36} <= kept and not {20, 33} & kept
    assert sum(data == b"mine" for data in contents(run).values()) == len(mine)


@pytest.mark.parametrize("name", ["spec.json", "status.json", "robot.json", "replay/NOTES.txt"])
def test_a_new_run_replaces_none_of_the_users_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"state": "mine"}')
    with pytest.raises(CanterError, match=f"already holds {name.split('/')[0]}"):
        train(tmp_path, *SETTINGS)
    assert list(contents(tmp_path).values()) == [b'{"state": "mine"}']


def test_a_start_that_was_killed_before_its_config_can_be_repeated(tmp_path, original):
    for _ in range(2):
        (tmp_path / "config.yaml").unlink(missing_ok=True)
        folder = RunFolder(tmp_path)
        folder.create(resolve(load_config(*SETTINGS)), Run(original).spec)
        folder.close()
    assert Run(tmp_path).spec == Run(original).spec and Checkpoints(tmp_path).newest() is None


def test_a_damaged_status_keeps_the_id_and_the_changed_settings(run):
    before = train(run, "resume=true", "num_episodes=7").status
    for text in (
        "",
        "[]",
        "{}",
        '{"format_version": 2, "state": "running", "changes": 3}',
        "\0" * 99,
        "[" * 10**5,
    ):
        (run / "status.json").write_text(text)
        assert (Run(run).status["id"], Run(run).settings["num_episodes"]) == (before["id"], 7)
    after = train(run, "resume=true").status
    assert (after["state"], after["attempts"], after["changes"]) == ("finished", 3, before["changes"])
    assert "status.json is damaged" in (run / "train.log").read_text()


def test_a_damaged_metrics_line_costs_only_its_row(run, original):
    first, *rest = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([first[:9] + b"\xff" * 999 + b"\n", *rest]))
    assert Run(run).score == Run(original).score
    rows = train(run, "resume=true", "num_episodes=7").rows()
    assert rows[: len(rest)] == Run(original).rows()[1:] and rows[-1]["update"] == 25


@given(
    st.lists(st.binary(max_size=9) | st.sampled_from([b"[1]", b'{"update": 1}', b'{"env_st']), max_size=4),
    st.data(),
)
def test_the_rows_of_a_checkpoint_are_found_among_any_damage(tmp_path_factory, junk, data):
    path = tmp_path_factory.getbasetemp() / "metrics.jsonl"
    rows = [{"env_step": step, "update": step, "elapsed_time": step / 2} for step in range(1, 7)]
    lines = [f"{json.dumps(row)}\n".encode() for row in rows]
    size = len(b"".join(lines[:4]))
    for text in junk:
        lines.insert(data.draw(st.integers(0, len(lines))), text + data.draw(st.sampled_from([b"", b"\n"])))
    path.write_bytes(b"".join(lines))
    assert read_rows(path) == rows
    os.truncate(path, size_at_checkpoint(path, size, 2.0))
    assert read_rows(path) == rows[:4]


def test_a_checkpoint_cannot_name_files_outside_the_run(run, tmp_path):
    for number in (10, 20):
        path = run / f"checkpoints/{number}/state.json"
        state = {
            key: value
            for key, value in json.loads(path.read_text()).items()
            if key not in ("format_version", "crc32")
        }
        state["links"]["../../mine"] = number
        path.write_text(
            json.dumps({"format_version": 2, "crc32": zlib.crc32(json.dumps(state).encode()), **state})
        )
    with pytest.raises(CanterError, match="names files outside the run"):
        Checkpoints(run).newest()


@pytest.mark.parametrize(
    "spelling", ["dataset.mix.lab.path=/new", "+dataset.mix.lab.path=/new", "+dataset.mix={lab:{path:/new}}"]
)
def test_a_part_of_a_mix_may_move_and_compile_may_change(tmp_path, spelling):
    config = (ROOT / "tests/stored/1/act/config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(config.replace("mix: {}", "mix: {lab: {path: /old, weight: 3.0}}"))
    asked = [f"run_dir={tmp_path}", "resume=true", "compile=true"]
    cfg, changes, notes = resumed_config(resolve(load_config(*asked, spelling)), Run(tmp_path))
    assert (cfg.dataset.mix["lab"].path, cfg.dataset.mix["lab"].weight, cfg.agent.compile) == (
        "/new",
        3,
        True,
    )
    assert changes == {"dataset.mix.lab.path": "/new", "compile": True, "agent.compile": True}
    assert not any("ignored" in note for note in notes)
    with pytest.raises(CanterError, match=r"no part 'lob'. It has: lab"):
        resumed_config(resolve(load_config(*asked, spelling.replace("lab", "lob"))), Run(tmp_path))
