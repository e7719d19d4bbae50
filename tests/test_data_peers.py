"""Against the real lerobot, TFDS and Minari. Each needs the path of a Python that has it, in a variable."""

import os
import subprocess
from pathlib import Path

import data_makers as make
import numpy as np
import pytest
from data_makers import load, shown
from numpy.testing import assert_array_equal
from test_data_writing import SPEC, steps_of

from canter.buffers.formats import lerobot_writer
from canter.commands.data import main
from canter.evaluation.recording import Recorder


def peer(variable):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a Python that has it")
    command = [os.environ[variable], Path(__file__).with_name("data_peers.py")]

    def run(function, folder):
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
        subprocess.run([*command, function, folder], check=True, env=env, timeout=300)

    return run


def joined(dataset, trim=False):
    """All episodes end to end. With `trim`, without their final observations."""
    rows = []
    for episode in [*dataset.episodes(), *dataset.episodes("valid")]:
        seen = {
            key: value[: len(episode.action) if trim else None] for key, value in episode.observations.items()
        }
        said = [dataset.spec.instructions[i] for i in seen.get("instruction", [])] or [episode.task] * len(
            episode.action
        )
        rows.append(
            seen
            | {key: getattr(episode, key) for key in ("action", "reward", "terminated", "intervened")}
            | {"task": said}
        )
    return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}


def test_what_lerobot_writes(tmp_path):
    peer("LEROBOT_PYTHON")("lerobot_write", tmp_path)
    assert 1 < len(list(tmp_path.glob("set/videos/*/*/*.mp4"))) < 5
    assert 1 < len(list(tmp_path.glob("set/data/*/*.parquet"))) < 5
    theirs, ours = np.load(tmp_path / "set.npz"), joined(load(tmp_path / "set"))
    assert_array_equal(ours["state"], theirs["observation.state"].reshape(-1, 6))
    for key, name in [("action", "action"), ("reward", "next.reward"), ("task", "task")]:
        assert_array_equal(ours[key], theirs[name])
    for camera in "still", "film":
        assert_array_equal(ours[f"pixels.{camera}"], theirs[f"observation.images.{camera}"])


def test_lerobot_reads_what_canter_writes(tmp_path, monkeypatch):
    run = peer("LEROBOT_PYTHON")
    recorder = Recorder(tmp_path / "recorded", SPEC, "reach")
    for e in range(4):
        for step in steps_of(e):
            recorder.add(step)
    source = str(make.rlds(tmp_path / "source", valid=1))
    main(["convert", source, str(tmp_path / "still")])
    main(["convert", source, str(tmp_path / "film"), "--video", "--task", "none given"])
    monkeypatch.setattr(lerobot_writer, "FILE_MB", 1e-6)
    main(["convert", source, str(tmp_path / "films"), "--video"])
    run("lerobot_read", tmp_path)
    for name in "recorded", "still", "film", "films":
        theirs = np.load(tmp_path / f"{name}.npz")
        ours = joined(load(tmp_path / name if name == "recorded" else source), trim=True)
        for key in ours.keys() & {"state", "force", "pixels", "pixels.wrist"}:
            values = theirs[lerobot_writer.column_name(key)].reshape(ours[key].shape)
            read = shown if "film" in name and key == "pixels" else np.asarray
            assert_array_equal(read(values), read(ours[key]))
        for key, column in [
            ("action", "action"),
            ("reward", "next.reward"),
            ("task", "task"),
            ("intervened", "complementary_info.is_intervention"),
        ]:
            assert_array_equal(theirs[column], ours[key])
        assert_array_equal(theirs["next.done"] & ~theirs["next.truncated"], ours["terminated"])
        assert_array_equal(theirs["window"], make.actions(1, 2))
        np.testing.assert_allclose(theirs["action mean"], ours["action"].mean(0), rtol=1e-6)


def test_lerobot_reads_names_and_copied_columns(tmp_path):
    run = peer("LEROBOT_PYTHON")
    run("lerobot_write_annotated", tmp_path)
    main(["convert", str(tmp_path / "set"), str(tmp_path / "converted")])
    assert load(tmp_path / "converted").spec.names == {"state": ["pan", "lift"], "action": ["dx", "dy"]}
    run("lerobot_compare", tmp_path)


def test_what_tfds_writes(tmp_path):
    peer("TFDS_PYTHON")("tfds_write", tmp_path)
    dataset = load(tmp_path / "set", vectors={"joints": ["joints"]}, only_successful=True)
    theirs, ours = np.load(tmp_path / "set.npz"), joined(dataset)
    assert (len(dataset.train), len(dataset.valid), len(list(tmp_path.rglob("*.tfrecord-*")))) == (37, 37, 6)
    assert_array_equal(
        ours["action"], np.column_stack([theirs["gripper"], theirs["world_vector"]]).astype("f4")
    )
    assert_array_equal(ours["task"], np.char.decode(theirs["natural_language_instruction"], "utf-8"))
    for key in "state", "joints", "reward", "pixels.image", "pixels.raw":
        expected = theirs[key.removeprefix("pixels.")].astype(ours[key].dtype)
        assert_array_equal(ours[key], expected.reshape(ours[key].shape))


def test_what_minari_writes(tmp_path):
    peer("MINARI_PYTHON")("minari_write", tmp_path)
    for storage in "hdf5", "arrow", "parquet":
        theirs, ours = np.load(tmp_path / f"{storage}.npz"), joined(load(tmp_path / f"{storage}-v0"))
        assert_array_equal(ours["state"], np.column_stack([theirs["state"], theirs["count"]]))
        names = {"pixels": "view", "task": "mission", "action": "actions", "terminated": "terminations"}
        for key, name in names.items():
            assert_array_equal(ours[key], theirs[name])
        assert_array_equal(ours["reward"], theirs["rewards"].astype(np.float32))
