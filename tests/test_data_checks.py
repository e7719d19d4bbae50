"""What a dataset declares is checked against what it holds, and every file that is read is followed."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import data_makers as make
import h5py
import numpy as np
import pytest
import zarr
from data_makers import CAMERA, codes, edit_json, edit_table, frames, load, shown, states
from test_data_errors import refusal

from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig, PartConfig, as_trained
from canter.buffers.hub import pinned
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec, Window


def put(path, arrays):
    """Replace arrays of an HDF5 file, or delete them for None."""
    with h5py.File(path, "a") as file:
        for key, values in arrays.items():
            if key in file:
                del file[key]
            if values is not None:
                file[key] = values


def problems(path, **settings):
    return " ".join(load(path, **settings).problems)


@pytest.mark.parametrize("form", ["jpeg", "ragged jpeg", "wider", "absent"])
def test_a_minari_vector_that_is_not_what_its_space_declares(form, tmp_path):
    root = make.minari(tmp_path, lengths=[3]) / "data"
    respace(root, a={"type": "Box", "dtype": "uint8", "shape": [3]})
    jpeg = np.frombuffer(make.encode(np.uint8([1, 2, 3]), "JPEG"), np.uint8)
    stored = {"jpeg": np.stack([jpeg] * 4), "wider": np.zeros((4, 5), np.uint8)}
    put(root / "main_data.hdf5", {"episode_0/observations/a": stored.get(form)})
    if form == "ragged jpeg":
        with h5py.File(root / "main_data.hdf5", "a") as file:
            file.create_dataset("episode_0/observations/a", (4,), h5py.vlen_dtype(np.uint8))[0] = jpeg
    message = refusal(root)
    assert "'observations/a'" in message and "metadata.json declares" in message and "exclude" not in message
    assert (
        next(load(root, state=["z"]).episodes()).observations["state"].tolist()
        == states(0, 4)[:, :2].tolist()
    )


def respace(root, **spaces):
    """Change some of the observation spaces that a Minari dataset declares."""

    def change(metadata):
        (whole := json.loads(metadata["observation_space"]))["subspaces"].update(spaces)
        metadata["observation_space"] = json.dumps(whole)

    edit_json(root / "metadata.json", change)


def test_a_minari_grid_that_jpeg_has_blurred_is_refused(tmp_path):
    root = make.minari(tmp_path, lengths=[3]) / "data"
    respace(root, view={"type": "Box", "dtype": "uint8", "shape": [7, 7, 3]})
    jpeg = list(make.encode(frames(0, 1)[0, :7, :7], "JPEG"))
    put(root / "main_data.hdf5", {"episode_0/observations/view": np.uint8([jpeg] * 4)})
    assert "'observations/view' is too small a grid" in refusal(root)


def test_a_minari_picture_of_floats_is_a_camera_in_arrow_too(tmp_path):
    root = make.minari(tmp_path, lengths=[3], storage="parquet") / "data"
    respace(root, view={"type": "Box", "dtype": "float32", "shape": [32, 48, 3]})
    flat = frames(0, 4).reshape(4, -1) / 255
    edit_table(
        root / "0/part-0.parquet",
        observations=lambda rows: [row | {"view": flat[n]} for n, row in enumerate(rows)],
    )
    seen = next(load(root).episodes()).observations
    assert (seen["state"].shape, shown(seen["pixels"]).tolist()) == ((4, 3), [0, 1, 2, 3])


def test_encoded_pictures_never_become_state(tmp_path):
    path = make.robomimic(tmp_path / "set", lengths=[2])
    jpegs = [list(make.encode(frame, "JPEG").ljust(4000, b"\0")) for frame in frames(0, 2)]
    put(path, {"data/demo_0/obs/robot0_eye_in_hand_image": np.uint8(jpegs)})
    assert "'obs/robot0_eye_in_hand_image' holds the bytes of encoded pictures" in refusal(path)


def test_a_declared_column_or_camera_that_no_episode_has(tmp_path):
    root = make.lerobot(tmp_path / "a", camera="struct", per_file=4)
    edit_table(root / "data/chunk-000/file-000.parquet", **{"observation.state": None, CAMERA: None})
    assert f"'{CAMERA}' is absent, though info.json declares it" in refusal(root)
    assert "'observation.state' is absent, though info.json declares it" in refusal(root, cameras=[])
    assert f"go without '{CAMERA}'" in problems(root, state=["environment_state"], strict=False)
    root = make.rlds(tmp_path / "b")
    (root / "features.json").write_text((root / "features.json").read_text().replace('"state"', '"joints"'))
    assert "'observation/joints' is declared in features.json, but is absent" in refusal(root)


def test_a_lerobot_shape_that_is_not_the_declared_one_is_reported(tmp_path):
    root = make.lerobot(tmp_path, camera=None)
    edit_json(root / "meta/info.json", lambda info: info["features"]["action"].update(shape=[7]))
    assert "action has 2 numbers, but info.json declares [7]" in problems(root)


def ended(root, lengths, rewards=lambda steps: np.arange(steps) % 2, **env_args):
    """robomimic demonstrations with `dones` at their last step."""
    path = make.robomimic(root, lengths, next_obs=True)
    for e, steps in enumerate(lengths):
        put(
            path,
            {f"data/demo_{e}/dones": np.arange(steps) == steps - 1, f"data/demo_{e}/rewards": rewards(steps)},
        )
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"type": 4} | env_args)
    return path


def terminations(path, **settings):
    return [int(episode.terminated.sum()) for episode in load(path, cameras=[], **settings).episodes()]


def test_values_bootstrap_at_a_time_limit(tmp_path):
    path = ended(tmp_path / "a", [4, 6, 6])
    assert (terminations(path), terminations(path, episodes=[1])) == ([1, 0, 0], [0])
    assert terminations(path, episode_end="stored") == [1, 1, 1]
    buffer = load(path, needs_next=True, episodes=[1]).train
    last = buffer.windows(Window(("state",), observe_at=(0, 1)), np.array([5]))
    assert (last["observation", "state"][0, :, 0, 0].tolist(), last["terminated"].item()) == (
        [105, 106],
        False,
    )
    assert terminations(ended(tmp_path / "b", [4, 6])) == [1, 1]
    assert terminations(ended(tmp_path / "c", [4, 6], env_kwargs={"max_episode_steps": 6})) == [1, 0]
    assert terminations(ended(tmp_path / "d", [4, 6], np.zeros, type=1)) == [0, 0]
    assert terminations(ended(tmp_path / "e", [6, 6], lambda steps: np.arange(steps) // 5)) == [1, 1]


def test_lerobots_done_is_a_time_limit_only_where_nothing_tells_them_apart(tmp_path):
    root = make.lerobot(tmp_path, camera=None, lengths=[5, 3, 5], per_file=3)
    assert terminations(root) == [0, 1, 0]
    edit_table(root / "data/chunk-000/file-000.parquet", **{"next.truncated": lambda _: [False] * 13})
    assert terminations(root) == [1, 1, 1]


def with_codec(root, codec, encode):
    """A zipped zarr whose camera has one chunk per frame, as UMI writes it."""
    make.diffusion_zarr(root, [3])
    shutil.rmtree(folder := root / "data/img")
    folder.mkdir()
    array = {"shape": [3, 32, 48, 3], "chunks": [1, 32, 48, 3], "dtype": "|u1", "compressor": codec}
    usual = {"zarr_format": 2, "fill_value": 0, "filters": None, "order": "C"}
    (folder / ".zarray").write_text(json.dumps(array | usual))
    for step, frame in enumerate(frames(0, 3)):
        (folder / f"{step}.0.0.0").write_bytes(encode(frame))
    return shutil.make_archive(f"{root}.zarr", "zip", root)


@pytest.mark.parametrize("name", ["jpegxl", "jpeg2k"])
def test_zarr_cameras_in_picture_codecs(name, tmp_path):
    encode = getattr(pytest.importorskip("imagecodecs"), f"{name}_encode")
    path = with_codec(tmp_path / "umi", {"id": f"imagecodecs_{name}", "level": 99}, encode)
    assert shown(next(load(path).episodes()).observations["pixels"]).tolist() == [0, 1, 2]
    skipped = open_dataset(
        DatasetConfig(**as_trained({"path": path}, Spec({"state": Feature((3,))}, [], [])))
    )
    assert list(skipped.spec.observations) == ["state"]


@pytest.mark.parametrize(("codec", "cause"), [("secret", "secret"), ("pickle", "it is pickled")])
def test_a_zarr_camera_that_cannot_be_decoded_is_not_dropped(codec, cause, tmp_path):
    path = with_codec(tmp_path / "umi", {"id": codec}, np.ndarray.tobytes)
    assert "'img' cannot be decoded" in (message := refusal(path)) and cause in message
    assert list(load(path, cameras=[]).spec.observations) == ["state"]


def test_frames_replaced_in_place_are_noticed_wherever_they_lie(tmp_path):
    path = make.aloha(tmp_path / "set", [200]) / "episode_0.hdf5"
    seen = {load(path).fingerprint}
    for step in 8, 60, 113, 190:
        with h5py.File(path, "a") as file:
            file["observations/images/top"][step, 0, 0] = 7
        dataset = load(path)
        assert not any(map(dataset.matches, seen))
        seen.add(dataset.fingerprint)
    assert load(shutil.copytree(path.parent, tmp_path / "moved")).matches(dataset.fingerprint)


@pytest.mark.parametrize("virtual", [False, True])
def test_files_that_an_hdf5_file_links_to_are_followed(virtual, tmp_path):
    path, key = make.robomimic(tmp_path / "set", [3]), "data/demo_0/obs/agentview_image"
    put(other := path.with_name("frames.bin"), {"frames": frames(0, 3)})
    put(path, {key: None if virtual else h5py.ExternalLink(other.name, "frames")})
    if virtual:
        layout = h5py.VirtualLayout(shape := (3, 32, 48, 3), np.uint8)
        layout[:] = h5py.VirtualSource(other.name, "frames", shape)
        with h5py.File(path, "a") as file:
            file.create_virtual_dataset(key, layout)
    seen = set()
    for e in 1, 2, 3:
        put(other, {"frames": frames(e, 3)})
        dataset = load(path)
        assert shown(next(dataset.episodes()).observations["pixels"]).tolist() == codes(e, 3).tolist()
        seen.add(dataset.fingerprint)
    assert len(seen) == 3
    other.unlink()
    assert "is missing" in refusal(path)


def test_lerobot_files_outside_the_usual_folders_are_followed(tmp_path):
    root = make.lerobot(tmp_path, "v2.1", camera=None, lengths=[2, 3])
    (root / "data").rename(root / "rows")
    edit_json(root / "meta/info.json", lambda info: info.update(data_path="rows" + info["data_path"][4:]))
    late = (path := root / "rows/chunk-000/episode_000001.parquet").rename(root / "late")
    assert len(load(root, allow_missing=True).train) == 2
    late.rename(path)
    assert len(load(root, allow_missing=True).train) == 5
    edit_table(path, action=lambda rows: [[900.0, 0.0]] * 3)
    assert load(root, allow_missing=True).spec.action_high[0] == 900


def test_a_run_keeps_to_the_commit_that_it_began_with(tmp_path, monkeypatch):
    repository = tmp_path / "datasets--lab--cups"
    for commit, lengths in ("a", [2, 3]), ("b", [4, 4]):
        make.lerobot(repository / "snapshots" / (commit * 40), camera=None, lengths=lengths)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    asked = DatasetConfig("lab/cups", mix={"again": PartConfig("lab/cups@main")})
    before, stored = asdict(asked), pinned(asked)
    assert (asdict(asked), stored.pin) == (before, "lab/cups@" + "a" * 40)
    saved = open_dataset(stored).fingerprint
    (repository / "refs/main").write_text("b" * 40)
    assert open_dataset(stored).matches(saved) and pinned(stored) == stored
    assert [len(open_dataset(cfg).train) for cfg in (asked, replace(stored, path="lab/cups@main"))] == [
        16,
        13,
    ]
    assert pinned(DatasetConfig(str(tmp_path))) == DatasetConfig(str(tmp_path))
    with pytest.raises(CanterError, match=r"Check dataset\.mix\.new\.path"):
        pinned(DatasetConfig(mix={"new": PartConfig("lab/plates")}))


def test_a_moved_part_of_a_mix_names_its_setting_and_still_matches(tmp_path):
    root = make.lerobot(tmp_path / "a", camera=None)
    saved = open_dataset(cfg := DatasetConfig(mix={"lab": PartConfig(str(root))})).fingerprint
    moved = root.rename(tmp_path / "b")
    with pytest.raises(CanterError, match=r"does not exist. Set dataset\.mix\.lab\.path"):
        open_dataset(cfg)
    assert open_dataset(DatasetConfig(mix={"lab": PartConfig(str(moved))})).matches(saved)


def test_lerobot_episodes_and_videos_that_are_not_listed(tmp_path):
    root = make.lerobot(tmp_path / "a")
    (root / "meta/episodes/chunk-001/file-000.parquet").unlink()
    text = problems(root)
    assert "does not list the episodes 1, 2, 3 in file-000.parquet, file-001.parquet" in text
    assert f"do not list videos/{CAMERA}/chunk-000/file-001.mp4" in text
    edit_json(root / "meta/info.json", lambda info: info.update(total_episodes=4))
    assert "does not list the episodes 1, 2, 3" in refusal(root)
    assert len(load(root, strict=False).train) == 5
    root = make.lerobot(tmp_path / "b", "v2.1", camera=None)
    lines = (root / "meta/episodes.jsonl").read_text().splitlines()
    (root / "meta/episodes.jsonl").write_text("\n".join(lines[:3]))
    (root / "data/chunk-000/episode_000000.parquet").unlink()
    (root / "data/chunk-001/episode_000004.parquet").write_bytes(b"PAR1")
    text = problems(root, allow_missing=True)
    assert "episodes 3 in episode_000003.parquet" in text and "episode_000004.parquet is not listed" in text


def test_files_that_the_other_formats_do_not_list(tmp_path):
    root = make.rlds(tmp_path / "a", valid=1)
    edit_json(root / "dataset_info.json", lambda info: info["splits"].pop(0))
    assert "does not list set-val.tfrecord-00000-of-00001" in problems(root)
    for storage in "hdf5", "parquet":
        root = make.minari(tmp_path / storage, storage=storage)
        edit_json(root / "data/metadata.json", lambda metadata: metadata.update(total_episodes=2))
        assert "counts 2 episodes, so 2, 3 are not read" in problems(root)
    root = make.diffusion_zarr(tmp_path / "b")
    (root / "data/img/.zarray").unlink()
    assert "data/img hold chunks but no .zarray" in refusal(root)
    root = make.aloha(tmp_path / "c")
    (root / "episode_4.hdf5").symlink_to(tmp_path / "nowhere")
    assert "episode_4.hdf5 lead to no file" in refusal(root)
    with h5py.File(path := make.robomimic(tmp_path / "d"), "a") as file:
        file["data/demo_1"].attrs["num_samples"] = 9
    assert "1 episode(s) have a num_samples other than" in problems(path)


def test_a_shared_video_that_lost_frames_is_not_mended_by_excluding_its_last_episode(tmp_path):
    root = make.lerobot(tmp_path)
    make.write_video(
        next(root.rglob("file-000.mp4")), np.concatenate([frames(0, 3), frames(1, 3), frames(2, 7)])
    )
    for settings in {}, {"exclude": [2]}:
        assert "any of the episodes 0, 1, 2 may be paired" in (message := refusal(root, **settings))
        assert "dataset.exclude" not in message
    assert len(load(root, episodes=[3]).train) == 4


def test_a_fault_of_most_episodes_gets_no_advice_to_exclude(tmp_path):
    root = make.diffusion_zarr(tmp_path / "a")
    zarr.open_array(root / "data/action", mode="a").resize((18, 2))
    messages = [refusal(root)]
    assert "18 rows, but meta/episode_ends counts 19" in messages[0]
    root = make.aloha(tmp_path / "b", [2] * 24)
    messages.append(refusal(root, actions=["action:0:3"]))
    assert "20 of the 20 episode(s) checked fail" in messages[-1]
    for path in (root := make.aloha(tmp_path / "c", [2] * 9)).iterdir():
        put(path, {"observations/images/top": frames(0, 3)})
    messages += [refusal(root), refusal(root, cache_gb=0)]
    assert "5 of the 5 episode(s) checked fail" in messages[-1]
    for path in sorted((root := make.aloha(tmp_path / "d")).iterdir())[1:]:
        put(path, {"action": None})
    messages.append(refusal(root, episodes=["1-3"]))
    assert not any("exclude" in message for message in messages)


def test_an_odd_first_episode_is_blamed_instead_of_all_the_others(tmp_path):
    path = make.robomimic(tmp_path / "set")
    put(path, {"data/demo_0/actions": np.zeros((5, 1))})
    assert "add [0] to dataset.exclude" in refusal(path)
    for key in "obs/agentview_image", "obs/robot0_eef_pos":
        path = make.robomimic(tmp_path / Path(key).name)
        put(path, {f"data/demo_0/{key}": None})
        assert f"episode 0 lacks {key}, which later ones have. Add [0] to dataset.exclude" in refusal(path)
        assert list(load(path, exclude=[0]).spec.observations) == ["state", "pixels"]


def test_rewards_that_some_episodes_lack_are_not_taken_for_zero(tmp_path):
    path = make.robomimic(tmp_path / "set")
    put(path, {"data/demo_3/rewards": None})
    assert "no rewards for the episodes 3" in refusal(path, needs_next=True)
    assert [len(load(path, needs_next=True, **s).train) for s in ({"exclude": [3]}, {"strict": False})] == [
        13,
        17,
    ]


def test_hdf5_groups_that_link_in_a_circle(tmp_path):
    path = make.robomimic(tmp_path / "set", [2])
    put(path, {"data/demo_0/obs/again": h5py.SoftLink("/data/demo_0")})
    assert "nest deeper than 16 levels" in refusal(path)
