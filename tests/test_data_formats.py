"""Every format gives the same episodes, in all the ways that real files differ."""

import json
import shutil
from functools import partial
from pathlib import Path

import data_makers as make
import h5py
import numpy as np
import pytest
import zarr
from data_makers import CAMERA, LENGTHS, actions, codes, edit_json, edit_table, frames, load, shown, states
from hypothesis import given
from hypothesis import strategies as st
from support import train

from canter.buffers.formats.tfrecord import index_records, read_example
from canter.cfgs.compose import load_config
from canter.cfgs.resolve import resolve
from canter.utils.errors import CanterError

MAKERS = {
    "v2.0 video": partial(make.lerobot, version="v2.0"),
    "v2.1 bytes": partial(make.lerobot, version="v2.1", camera="bytes"),
    "v2.1 lists": partial(make.lerobot, version="v2.1", camera="lists"),
    "v3.0 video": make.lerobot,
    "v3.0 inline": partial(make.lerobot, camera="struct"),
    "zarr 2": make.diffusion_zarr,
    "zarr 3": partial(make.diffusion_zarr, version=3),
    "zarr zip": lambda root: Path(
        shutil.make_archive(root, "zip", root.parent, make.diffusion_zarr(root).name)
    ),
    "robomimic": make.robomimic,
    "robomimic next": partial(make.robomimic, next_obs=True),
    "aloha": make.aloha,
    "aloha jpeg": partial(make.aloha, compress=True),
    "rlds": make.rlds,
    "rlds final": partial(make.rlds, dummy_last=True),
    "minari final": make.minari,
    "minari parquet final": partial(make.minari, storage="parquet"),
}


def assert_usual(dataset, numbers=range(4), final=False):
    episodes = list(dataset.episodes())
    assert [episode.number for episode in episodes] == list(numbers)
    for episode in episodes:
        e, steps = episode.number, LENGTHS[episode.number]
        np.testing.assert_array_equal(episode.action, actions(e, steps))
        np.testing.assert_array_equal(episode.observations["state"], states(e, steps + final))
        np.testing.assert_array_equal(shown(episode.observations["pixels"]), codes(e, steps + final))


def texts(dataset):
    return [
        dataset.spec.instructions[episode.observations["instruction"][0]] for episode in dataset.episodes()
    ]


def preset(name):
    return {
        key: value
        for key, value in vars(resolve(load_config(f"dataset={name}")).dataset).items()
        if key != "path"
    }


@pytest.mark.parametrize("name", MAKERS)
def test_a_path_is_enough_and_nothing_in_it_changes(name, tmp_path):
    path = MAKERS[name](tmp_path / "set")
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    dataset = load(path)
    assert dataset.spec.observations.keys() - {"instruction"} == {"state", "pixels"}
    assert_usual(dataset, final=name.endswith(("next", "final")))
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


def test_privileged_columns_are_left_out_and_reported(tmp_path, caplog):
    load(make.lerobot(tmp_path / "a"))
    load(make.robomimic(tmp_path / "b"))
    assert "names them: observation.environment_state" in caplog.text
    assert "names them: obs/object" in caplog.text


def test_a_run_shows_and_keeps_the_datasets_warnings(tmp_path, capsys):
    choice = ["agent=diffusion", "env=none", f"dataset.path={make.robomimic(tmp_path / 'set')}"]
    run = train(tmp_path / "run", *choice, "agent.obs_types=[state]", "offline_steps=1", "agent.batch_size=4")
    for text in capsys.readouterr().out, (run.dir / "train.log").read_text():
        assert text.count("names them: obs/object") == 1


def test_lerobot_tasks_rewards_and_ends(tmp_path):
    root = make.lerobot(tmp_path)
    edit_table(
        root / "data/chunk-000/file-001.parquet", **{"next.truncated": lambda _: [True] * 7 + [False] * 4}
    )
    dataset = load(root)
    assert texts(dataset) == ["push", "öffne die Tür"] * 2
    assert dataset.spec.fps == 30
    assert [episode.terminated.sum() for episode in dataset.episodes()] == [1, 1, 0, 1]
    assert next(dataset.episodes()).reward.tolist() == [0, 1, 2, 3, 4]


def test_lerobot_with_wrong_pointers_and_third_party_columns(tmp_path):
    root = make.lerobot(tmp_path)
    changes = {"data/file_index": lambda _: [0.0] * 3, "episode_index": lambda v: np.float64(v)}
    last_frame = {f"videos/{CAMERA}/to_timestamp": lambda ends: np.array(ends) - 1 / 30}
    edit_table(root / "meta/episodes/chunk-001/file-000.parquet", **changes, **last_frame)
    for path in (root / "data").rglob("*.parquet"):
        edit_table(path, frame_index=None, task_index=None, timestamp=lambda times: np.array(times) * 9 + 0.1)
    edit_json(root / "meta/info.json", lambda info: info.update(fps=30.0, splits={"train": "0:1"}, extra=1))
    dataset = load(root)
    assert_usual(dataset)
    assert texts(dataset) == ["unused"] * 4


def test_metadata_saved_on_windows_or_a_mac(tmp_path):
    root = make.lerobot(tmp_path, "V2.1")
    for path in list((root / "meta").iterdir()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    (root / "data/chunk-000/._episode_000000.parquet").write_bytes(b"resource fork")
    dataset = load(root)
    assert_usual(dataset)
    assert texts(dataset)[1] == "öffne die Tür"


def test_a_longer_video_is_matched_by_time(tmp_path):
    root = make.lerobot(tmp_path, "v2.1", lengths=[3])
    make.write_video(next(root.rglob("*.mp4")), frames(0, 9))
    edit_table(next(root.rglob("*.parquet")), timestamp=lambda _: np.array([1, 4, 8]) / 30 + 0.004)
    assert shown(next(load(root).episodes()).observations["pixels"]).tolist() == [1, 4, 8]


def test_fifty_episodes_in_one_video_decode_exactly_in_any_order(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 40, 50).tolist()
    dataset = load(make.lerobot(tmp_path, lengths=lengths, per_file=50, per_video=50), cache_gb=0)
    for e in np.random.default_rng(1).permutation(50):
        pictures = dataset.frames[0].episode(dataset.parts[0].spans[e])["pixels"]
        np.testing.assert_array_equal(shown(pictures), codes(e, lengths[e]))


def test_an_episode_in_the_second_video_starts_at_its_first_frame(tmp_path):
    assert_usual(load(make.lerobot(tmp_path, per_video=2), episodes=[2, 3]), [2, 3])


def test_a_video_at_a_higher_rate_than_the_rows(tmp_path):
    root = make.lerobot(tmp_path, lengths=[3, 2])
    make.write_video(next(root.rglob("*.mp4")), frames(0, 10), fps=60)
    assert [shown(e.observations["pixels"]).tolist() for e in load(root).episodes()] == [[0, 2, 4], [6, 8]]


def test_linked_subfolders(tmp_path):
    root = make.diffusion_zarr(tmp_path / "set")
    (root / "data/img").symlink_to((root / "data/img").rename(tmp_path / "elsewhere"))
    assert_usual(load(root))


def test_robomimic_numbers_filter_keys_and_env_args(tmp_path, caplog):
    path = make.robomimic(tmp_path / "set", lengths=[3] * 12)
    with h5py.File(path, "a") as file:
        del file["data/demo_1"]
        file["data/demo_2"].attrs["ep_meta"] = json.dumps({"lang": "lift"})
        masks = {"train": [10, 2, 0], "valid": [3], "few_train": [4], "few_valid": [5], "better": [3, 11]}
        masks["test"] = [10, 11]
        for name, numbers in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{n}" for n in numbers], "S")

    def numbers(**settings):
        dataset = load(path, **settings)
        return [[episode.action[0, 0] // 100 for episode in dataset.episodes(s)] for s in ("train", "valid")]

    assert numbers() == [[0, 2, 10], [3]]
    assert "7 episode(s) outside 'train' are unused" in caplog.text
    assert numbers(split="all") == [[0, 2, 4, 5, 6, 7, 8, 9], [3, 10, 11]]
    assert numbers(split="few_train") == [[4], [5]]
    assert numbers(split="better") == [[3, 11], []]
    assert numbers(split="all", valid_split="none", only_successful=True) == [[3, 5, 7, 9, 11], []]
    dataset = load(path, actions=["actions:0:1", "action_dict/gripper"])
    assert (dataset.env_args["env_name"], dataset.spec.fps, texts(dataset)) == ("Lift", 20, ["", "lift", ""])
    assert next(dataset.episodes("valid")).action.tolist() == [[300.5, 1], [301.5, 1], [302.5, 1]]


def test_isaac_lab_layout(tmp_path):
    with h5py.File(tmp_path / "lab.HDF5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo.attrs["success"] = True
        demo.update(
            {"actions": actions(0, 4), "obs/actions": actions(1, 4), "obs/arm/joint_pos": states(0, 4)}
        )
        demo["states/articulation/robot/joint_position"] = np.ones((4, 2))
    (episode,) = load(tmp_path, only_successful=True).episodes()
    np.testing.assert_array_equal(episode.observations["state"], states(0, 4))


def test_rlds_splits_language_and_ends(tmp_path):
    dataset = load(make.rlds(tmp_path / "a", valid=1, dummy_last=True), only_labelled=True)
    assert texts(dataset) == ["task 0", "task 1"]
    assert [episode.terminated.tolist() for episode in dataset.episodes("valid")] == [[False] * 3 + [True]]


def test_rlds_with_the_features_file_of_old_tfds(tmp_path):
    def old(node):
        ((kind, content),) = node.items()
        if kind == "featuresDict":
            return {"type": "a.FeaturesDict", "content": {k: old(v) for k, v in content["features"].items()}}
        if kind == "sequence":
            return {"type": "a.Dataset", "content": {"feature": old(content["feature"]), "length": None}}
        shape = [int(size) for size in content.get("shape", {}).get("dimensions", [])]
        return {"type": f"a.{kind.title()}", "content": content and content | {"shape": shape}}

    path = make.rlds(tmp_path) / "features.json"
    path.write_text(json.dumps(old(json.loads(path.read_text()))))
    assert_usual(load(tmp_path))


def test_both_droid_presets_give_the_same_episodes(tmp_path):
    rlds = load(make.rlds(tmp_path / "a", droid=True), **preset("droid"))
    hdf5 = load(make.droid_hdf5(tmp_path / "b"), **preset("droid-hdf5"))
    assert rlds.spec.observations == hdf5.spec.observations
    assert rlds.spec.observations["pixels.exterior_2"].shape == (128, 128, 3)
    assert (rlds.spec.action_dim, hdf5.spec.fps, texts(hdf5)) == (10, 15, ["task 0", "task 2", "task 3"])
    for ours, theirs in zip(rlds.episodes(), hdf5.episodes(), strict=True):
        np.testing.assert_array_equal(ours.action, theirs.action)
        np.testing.assert_array_equal(ours.action[:, :3], states(ours.number, len(ours.action)))
        for key in "state", "pixels.exterior_1":
            np.testing.assert_array_equal(ours.observations[key], theirs.observations[key])


def test_other_presets(tmp_path):
    path = make.robomimic(tmp_path / "robomimic", lengths=[3])
    with h5py.File(path, "a") as file:
        file["data/demo_0/obs"].update(robot0_eef_quat=np.ones((3, 4)), robot0_gripper_qpos=np.ones((3, 2)))
        file["data/demo_0/obs/robot0_eye_in_hand_image"] = frames(0, 3)
    pusht, picture = make.diffusion_zarr(tmp_path / "pusht"), (32, 48, 3)
    for name, data, expected in [
        ("pusht", pusht, {"state": (3,)}),
        ("pusht-image", pusht, {"state": (2,), "pixels": picture}),
        ("pusht-keypoints", pusht, {"state": (5,)}),
        ("aloha", make.aloha(tmp_path / "aloha"), {"state": (3,), "pixels": picture}),
        ("robomimic", path, {"state": (11,)}),
        (
            "robomimic-image",
            path,
            {"state": (9,), "pixels.agentview": picture, "pixels.robot0_eye_in_hand": picture},
        ),
    ]:
        assert {key: f.shape for key, f in load(data, **preset(name)).spec.observations.items()} == expected


def test_zarr_with_videos_beside_it_and_unit_range_images(tmp_path):
    group = zarr.open_group(make.diffusion_zarr(tmp_path / "replay_buffer.zarr", [3]), mode="a")
    group["data/img"][:] /= 255
    group.create_array("data/timestamp", data=1.7e9 + np.arange(3) / 10)
    make.write_video(tmp_path / "videos/0/1.mp4", frames(0, 8))
    (episode,) = load(tmp_path).episodes()
    assert shown(episode.observations["pixels.camera_1"]).tolist() == [0, 3, 6]
    np.testing.assert_array_equal(episode.observations["pixels.img"], frames(0, 3))


def test_float_frames_that_begin_black_keep_their_scale(tmp_path, monkeypatch):
    monkeypatch.setattr("canter.buffers.formats.images._BLOCK_BYTES", 1)
    pictures = np.array([0, 200, 1]).repeat(32 * 48 * 3).reshape(3, 32, 48, 3)
    zarr.open_group(make.diffusion_zarr(tmp_path, [3]), mode="a")["data/img"][:] = pictures
    np.testing.assert_array_equal(next(load(tmp_path).episodes()).observations["pixels"], pictures)


def test_a_hub_id_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "datasets--lab--cups"
    make.lerobot(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/v3.0").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_usual(load("lab/cups@v3.0"))
    with pytest.raises(CanterError, match="lab/plates is no path here"):
        load("lab/plates")


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), st.lists(st.binary(), min_size=1), st.data())
def test_records_parse_exactly_and_any_changed_byte_is_noticed(tmp_path_factory, numbers, blobs, data):
    path = tmp_path_factory.getbasetemp() / "record"
    path.write_bytes(whole := make.record({"n": np.array(numbers), "b": blobs}))
    assert {k: list(v) for k, v in read_example(path, *index_records(path)[0]).items()} == {
        "n": numbers,
        "b": blobs,
    }
    position = data.draw(st.integers(0, len(whole) - 1))
    path.write_bytes(whole[:position] + bytes([whole[position] ^ 16]) + whole[position + 1 :])
    if records := index_records(path):
        with pytest.raises(CanterError, match="checksum"):
            read_example(path, *records[0])
