"""Bad data is refused with the file, the cause and the setting."""

import json

import data_makers as make
import h5py
import numpy as np
import pytest
from data_makers import CAMERA, edit_json, edit_table, frames, load

from canter.utils.errors import CanterError

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
FILES = [
    (make.lerobot, "file-001.parquet"),
    (make.lerobot, "file-001.mp4"),
    (make.lerobot, "tasks.parquet"),
    (make.lerobot, "info.json"),
    (make.robomimic, "demo.hdf5"),
    (make.aloha, "episode_2.hdf5"),
    (make.rlds, "set-train.tfrecord-00001-of-00002"),
    (make.rlds, "features.json"),
    (make.minari, "main_data.hdf5"),
    (make.diffusion_zarr, "action/1.0"),
    (make.diffusion_zarr, "img/1.0.0.0"),
]


def refusal(path, **settings):
    with pytest.raises(CanterError) as caught:
        load(path, **settings)
    return str(caught.value)


@pytest.mark.parametrize(("maker", "name"), FILES)
def test_a_cut_off_file_or_an_lfs_pointer(maker, name, tmp_path):
    root = maker(tmp_path / "set")
    (path,) = tmp_path.rglob(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    message = refusal(root)
    assert str(path) in message
    assert "cut off" in message
    path.write_bytes(POINTER)
    assert f"{path} is a Git LFS pointer" in refusal(root)


@pytest.mark.parametrize(
    ("maker", "name", "left"),
    [
        (make.rlds, "set-train.tfrecord-00000-of-00002", [2, 3]),
        (make.lerobot, "file-001.parquet", [0, 1]),
        (make.lerobot, "file-000.mp4", [3]),
    ],
)
def test_missing_files_are_left_out_only_on_request(maker, name, left, tmp_path, caplog):
    root = maker(tmp_path)
    (path,) = root.rglob(name)
    path.unlink()
    assert f"{path} is missing" in (message := refusal(root))
    assert "dataset.allow_missing=true" in message
    assert [episode.action[0, 0] // 100 for episode in load(root, allow_missing=True).episodes()] == left
    assert f"{4 - len(left)} episode(s) left out" in caplog.text


def test_a_missing_zarr_chunk_is_not_read_as_zeros(tmp_path):
    (make.diffusion_zarr(tmp_path) / "data/state/1.0").unlink()
    assert "data/state/1.0 is missing" in refusal(tmp_path)
    assert not list(load(tmp_path, allow_missing=True).episodes())[1].observations["state"][1:].any()


def test_a_declared_camera_without_files_matters_only_if_it_is_used(tmp_path):
    ghost = {"observation.images.ghost": {"dtype": "video", "shape": [8, 8, 3]}}
    edit_json(make.lerobot(tmp_path, "v2.0") / "meta/info.json", lambda info: info["features"].update(ghost))
    assert f"dataset.cameras=[{CAMERA}]" in refusal(tmp_path)
    assert list(load(tmp_path, keys=["pixels.top"]).spec.observations) == ["pixels.top"]


def test_features_that_cannot_be_read_are_reported(tmp_path):
    features = {CAMERA: {"dtype": "movie"}, "range": {"dtype": "video", "info": {"is_depth_map": True}}}
    edit_json(make.lerobot(tmp_path) / "meta/info.json", lambda info: info["features"].update(features))
    problems = " ".join(load(tmp_path).problems)
    assert "unknown dtype 'movie'" in problems and "range is a depth map" in problems


def test_nan_and_mismatched_lengths_list_their_episodes(tmp_path):
    path = make.robomimic(tmp_path / "set")
    with h5py.File(path, "a") as file:
        file["data/demo_1/actions"][2, 0] = np.nan
        del file["data/demo_3/obs/robot0_eef_pos"]
        file["data/demo_3/obs/robot0_eef_pos"] = np.zeros((5, 3))
    message = refusal(path)
    assert f"Episode 1: {path}: 'actions' is NaN or infinite at step 2" in message
    assert "'obs/robot0_eef_pos' has 5 rows for an episode of 4 steps" in message
    assert "[1,3] to dataset.exclude" in message
    assert len(load(path, exclude=[1, 3]).train) == 12


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"action": lambda rows: [[1.0], *rows[1:]]}, "'action' has rows of 1 and of 2 numbers"),
        ({"action": lambda rows: [None, *rows[1:]]}, "'action' has empty cells"),
        ({"action": lambda rows: [[1.0]] * len(rows)}, "action has shape (1,), but (2,) before"),
        ({"next.reward": lambda rows: [np.inf] * len(rows)}, "reward is NaN or infinite"),
        ({"episode_index": lambda _: [2] * 6 + [3] * 5}, "has 6 rows of it, but meta lists 7"),
        ({"episode_index": lambda _: [2, 3] * 4 + [2] * 3}, "interleaves"),
        ({"frame_index": lambda rows: rows[::-1]}, "out of order"),
        ({"task_index": lambda rows: [5] * len(rows)}, "task_index 5"),
        ({"observation.state": None}, "'observation.state' is absent"),
    ],
)
def test_bad_rows(changes, expected, tmp_path):
    edit_table(path := make.lerobot(tmp_path, camera=None) / "data/chunk-000/file-001.parquet", **changes)
    assert f"Episode 2: {path}" in (message := refusal(tmp_path))
    assert expected in message


def test_a_video_that_is_too_short_never_lends_frames_of_another_episode(tmp_path):
    root = make.lerobot(tmp_path / "v2", "v2.1")
    make.write_video(next(root.rglob("episode_000001.mp4")), frames(1, 2))
    assert "episode_000001.mp4 has 2 frames for an episode of 3 steps" in refusal(root)
    root = make.lerobot(tmp_path / "v3")
    early = {f"videos/{CAMERA}/from_timestamp": lambda _: [5 / 30, 7 / 30, 0]}
    early[f"videos/{CAMERA}/to_timestamp"] = lambda _: [7 / 30, 14 / 30, 4 / 30]
    edit_table(root / "meta/episodes/chunk-001/file-000.parquet", **early)
    assert "file-000.mp4 has 2 frames for an episode of 3 steps" in refusal(root)


def test_a_camera_with_too_many_frames_or_another_size(tmp_path):
    root = make.aloha(tmp_path / "set")
    for episode, pictures in (1, frames(1, 4)), (3, frames(3, 4)[:, :16]):
        with h5py.File(root / f"episode_{episode}.hdf5", "a") as file:
            del file["observations/images/top"]
            file["observations/images/top"] = pictures
    assert "episode_1.hdf5: camera 'observations/images/top' has 4 frames for 3" in refusal(root)
    assert "Set dataset.image_size" in refusal(root, exclude=[1])
    assert len(load(root, exclude=[1], image_size=[8, 8]).train) == 16


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"state": ["observations/qpoz"]}, "in dataset.state 'observations/qpoz'. Did you mean"),
        ({"cameras": ["side"]}, "Choose from: observations/images/top"),
        ({"actions": ["action:0:3"]}, "has 2 numbers, so it has no slice 0:3"),
        ({"actions": ["action:euler"]}, "cannot be one euler rotation"),
        ({"actions": ["action[0]"]}, "Did you mean 'action'"),
        ({"state": ["*torque"]}, "in dataset.state '*torque'"),
        ({"actions": ["action:1"]}, "Write key, key:0:3"),
        ({"action_mask": [1]}, "action_mask has 1 numbers, but the action has 2"),
        ({"vectors": {"reward": ["qpos"]}}, "'reward' cannot name an observation"),
        ({"image_size": [8]}, "[height,width]"),
        ({"episodes": ["2-9"]}, "episode 9, which does not exist"),
        ({"episodes": ["1"], "valid_fraction": 0.5}, "single episode"),
        ({"valid_fraction": 1.0}, "dataset.valid_fraction=1.0 is impossible"),
        ({"split": "best"}, "in dataset.split 'best'"),
        ({"drop_last": 3}, "3 steps, and dataset.drop_last is 3"),
        ({"only_successful": True}, "does not say whether it succeeded"),
        ({"only_labelled": True}, "4 episode(s) left out by dataset.only_labelled"),
        ({"state": [], "cameras": []}, "gives no observation. Set dataset.state"),
        ({"needs_next": True}, "has no rewards"),
        ({"keys": ["instruction", "state"]}, "'instruction'"),
    ],
)
def test_bad_settings(settings, expected, tmp_path):
    assert expected in refusal(make.aloha(tmp_path / "set"), **settings)


def test_paths_that_are_not_one_dataset(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "is not a LeRobot" in refusal(tmp_path)
    make.lerobot(tmp_path / "a", camera=None)
    assert "would be inside" in refusal(tmp_path / "a", cache_dir=str(tmp_path / "a/cache"))
    make.rlds(tmp_path / "b")
    assert "holds 2 datasets" in refusal(tmp_path)


def test_limits_of_size_and_nesting(tmp_path):
    root = make.rlds(tmp_path)
    edit_json(root / "dataset_info.json", lambda info: info["splits"][0].update(shardLengths=[str(10**12)]))
    assert "over 10000000 episodes" in refusal(root)
    node = {}
    for _ in range(20):
        node = {"featuresDict": {"features": {"a": node}}}
    (root / "features.json").write_text(json.dumps(node))
    assert "deeper than 16" in refusal(root)
    (root / "features.json").write_text("[" * 10**6)
    assert "Cannot read" in refusal(root)
    with (root / "features.json").open("wb") as file:
        file.truncate(2**30)
    assert "limit is 512 MiB" in refusal(root)
