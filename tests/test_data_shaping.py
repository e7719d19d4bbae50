"""Subsets, splits, shaping, statistics and mixes."""

import shutil

import data_makers as make
import h5py
import numpy as np
import pytest
import torch
from data_makers import LENGTHS, actions, draw, frames, load, shown, states
from hypothesis import example, given, settings
from hypothesis import strategies as st
from imitation_support import imitate
from scipy.spatial.transform import Rotation

from canter import load_policy
from canter.buffers.columns import Column, rotation_6d
from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig, PartConfig
from canter.buffers.selection import parse_episodes
from canter.utils.errors import CanterError
from canter.utils.spec import Window

quick = settings(max_examples=25)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make.lerobot(tmp_path_factory.mktemp("videos"))


@quick
@given(st.sets(st.integers(0, 3), min_size=1))
@example(chosen={1, 3})
def test_a_subset_gives_the_windows_of_the_whole(videos, chosen):
    window = Window(("state", "pixels", "goal.pixels"), range(-1, 4), history=2)
    whole, subset = load(videos).train, load(videos, episodes=list(chosen)).train
    starts = np.flatnonzero(np.isin(np.repeat(range(4), LENGTHS), list(chosen)))
    assert len(subset) == len(starts)
    batch = subset.windows(window, np.arange(len(starts)))
    assert (batch == whole.windows(window, starts)).all()
    np.testing.assert_array_equal(
        shown(batch["observation", "pixels"]), batch["observation", "state"][..., 0]
    )


@quick
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).map(sorted)))
def test_episode_ranges(ranges):
    items = [f" {2 * low}-{2 * high}" if low < high else 2 * low for low, high in ranges]
    expected = {2 * n for low, high in ranges for n in range(low, high + 1)}
    assert parse_episodes(items, range(0, 62, 2), "episodes") == expected


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["a", "obs/a", ":", ":", "-", "1", "12", "euler", " "]), max_size=7).map("".join)
)
def test_a_column_is_refused_or_prints_as_itself(text):
    try:
        column = Column.parse(text, ["obs/a"], "column")
    except CanterError as error:
        assert "column" in str(error)
    else:
        assert column.key == "obs/a"
        assert Column.parse(str(column), ["obs/a"], "column") == column


def test_rotations_agree_with_scipy():
    turns = Rotation.concatenate([Rotation.identity(), Rotation.random(50, random_state=0)])
    quaternions = turns.as_quat()
    forms = {"euler": turns.as_euler("xyz"), "axis_angle": turns.as_rotvec(), "quat_xyzw": -2 * quaternions}
    for kind, values in (forms | {"quat_wxyz": quaternions[:, [3, 0, 1, 2]]}).items():
        np.testing.assert_allclose(
            rotation_6d(values, kind), turns.as_matrix()[:, :2].reshape(-1, 6), atol=1e-12
        )


def test_choosing_renaming_and_rescaling(tmp_path):
    dataset = load(
        make.aloha(tmp_path / "set"),
        state=["qpos:-1:", "QPOS::1"],
        vectors={"speed": ["qvel"]},
        cameras=["top:front", "top:again"],
        bgr_cameras=["top"],
        image_size=[16, 24],
        actions=["action", "qpos:2:3"],
        action_scale=[2],
        action_offset=[1, 0, 5],
        action_mask=[1, 0, 1],
        fps=5,
    )
    episode = list(dataset.episodes())[2]
    assert list(episode.observations) == ["state", "speed", "pixels.front", "pixels.again"]
    assert episode.observations["state"][3].tolist() == [2, 203]
    assert episode.observations["pixels.front"].shape == (7, 16, 24, 3)
    assert episode.observations["pixels.again"][0, -1, 0].tolist() == [0, 0, 255]
    assert (episode.action[3].tolist(), dataset.spec.fps) == ([408, 0, 9], 5)
    assert dataset.spec.action_low[1] < 0 < dataset.spec.action_high[1] < 1e-3


def test_drop_last_keeps_the_next_observation_and_forgets_the_end(videos):
    episode = next(load(videos, drop_last=2).episodes())
    assert (len(episode.action), episode.terminated.any()) == (3, False)
    assert shown(episode.observations["pixels"]).tolist() == [0, 1, 2, 3]


def test_long_episodes_are_subsampled_without_losing_steps(tmp_path):
    path = make.robomimic(tmp_path / "set", lengths=[10, 90])
    for limit, share in (None, 0.9), (10, 0.5):
        batch = load(path, subsample_length=limit).train.sample(Window(()), draw(size=4000))
        assert (batch["action"][:, 0, 0] > 100).float().mean() == pytest.approx(share, abs=0.03)
        assert len(batch["action"][:, 0, 0].unique()) == 100


@pytest.mark.parametrize(
    ("final", "end", "starts"),
    [(False, "stored", 17), (False, "truncated", 15), (True, "stored", 19), (False, "terminated", 19)],
)
def test_rl_steps_have_their_own_successor_or_terminate(final, end, starts, tmp_path):
    dataset = load(make.robomimic(tmp_path / "set", next_obs=final), needs_next=True, episode_end=end)
    assert len(dataset.train) == starts
    batch = dataset.train.sample(Window(("state", "pixels"), range(2), observe_at=(0, 1, 2)), draw(size=400))
    assert len(batch["action"][:, 0, 0].unique()) == starts
    for seen in (
        batch["observation", "state"][:, :, 0, 0].numpy(),
        shown(batch["observation", "pixels"][:, :, 0]),
    ):
        needed = batch["valid"] & (final | ~batch["terminated"])
        assert (np.diff(seen)[needed] == 1).all()


def test_statistics_ignore_an_outlier_in_validation(tmp_path):
    path = make.robomimic(tmp_path / "set")
    (held_out,) = (episode.number for episode in load(path, valid_fraction=0.25).episodes("valid"))
    with h5py.File(path, "a") as file:
        file[f"data/demo_{held_out}/actions"][0] = 1e9
    dataset = load(path, valid_fraction=0.25)
    kept = np.concatenate([actions(e, n) for e, n in enumerate(LENGTHS) if e != held_out]).astype(np.float64)
    for name, expected in {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}.items():
        np.testing.assert_allclose(dataset.spec.stats["action"][name], expected(kept, axis=0), rtol=1e-12)
    assert dataset.spec.action_high == kept.max(0).tolist()
    assert dataset.valid.sample(Window(()), draw())["action"].max() == 1e9
    assert dataset.train.sample(Window(()), draw())["action"].max() < 400
    others = {next(load(path, valid_fraction=0.25, split_seed=s).episodes("valid")).number for s in range(4)}
    assert len(others) > 1


def test_a_policy_acts_the_same_whatever_was_held_out_and_needs_no_dataset(tmp_path):
    chosen = []
    for outlier in 0, 1e6:
        path = make.robomimic(tmp_path / "set")
        with h5py.File(path, "a") as file:
            file["mask/valid"] = [b"demo_2"]
            for key in "actions", "obs/robot0_eef_pos":
                file[f"data/demo_2/{key}"][0] += outlier
        run = imitate(
            tmp_path / str(outlier), "act", "env=none", f"dataset.path={path}", "dataset.cameras=[]"
        )
        shutil.rmtree(path.parent)
        torch.manual_seed(0)
        chosen.append(load_policy(run.dir, "last")({"state": states(1, 1)[0]}))
    np.testing.assert_array_equal(*chosen)
    assert 0 < chosen[0][0] < 400


def test_random_frames_have_the_deviation_of_a_uniform_distribution(tmp_path):
    with h5py.File(make.aloha(tmp_path / "set", [20]) / "episode_0.hdf5", "a") as file:
        file["observations/images/top"][:] = np.random.default_rng(0).integers(256, size=frames(0, 20).shape)
    assert load(tmp_path).spec.stats["pixels"]["std"] == pytest.approx([0.289] * 3, abs=0.003)


def test_a_mix_of_formats_by_weight(videos, tmp_path):
    other = PartConfig(str(make.rlds(tmp_path, valid=1)), weight=3, action_offset=[1000, 0])
    dataset = open_dataset(DatasetConfig(str(videos), mix={"other": other}))
    batch = dataset.train.sample(Window(("instruction",)), draw(size=400))
    codes = batch["action"][:, 0, 0].int().tolist()
    assert sum(code >= 1000 for code in codes) == 300
    said = {0: "push", 1: "öffne die Tür", 2: "push", 3: "öffne die Tür", 10: "task 0", 11: "task 1", 12: ""}
    instructions = batch["observation", "instruction"].flatten()
    assert [dataset.spec.instructions[index] for index in instructions] == [
        said[code // 100] for code in codes
    ]
    parts = [np.concatenate([states(e, LENGTHS[e]) for e in range(count)])[:, 0] for count in (4, 3)]
    weights = np.repeat([1 / 19, 3 / 15], [19, 15])
    assert dataset.spec.stats["state"]["mean"][0] == pytest.approx(
        np.average(np.hstack(parts), weights=weights)
    )
    assert dataset.spec.stats["state"]["std"][0] ** 2 == pytest.approx(
        np.cov(np.hstack(parts), aweights=weights, ddof=0)
    )
    assert len(dataset.valid) == 4

    other.image_size = [8, 8]
    with pytest.raises(CanterError, match=r"'pixels' is \(8, 8, 3\).*dataset\.mix\.other"):
        open_dataset(DatasetConfig(str(videos), mix={"other": other}))
    with pytest.raises(CanterError, match=r"in dataset\.mix\.other\.state 'joints'"):
        open_dataset(DatasetConfig(mix={"other": PartConfig(str(videos), state=["joints"])}))


def test_advice_on_a_part_of_a_mix_names_its_own_settings(videos, tmp_path):
    def mixed(path, needs_next=False, **settings):
        return open_dataset(
            DatasetConfig(str(videos), mix={"lab": PartConfig(str(path))}, **settings), needs_next
        )

    root = make.lerobot(tmp_path / "set", "v2.1")
    assert "unless dataset.mix.lab.state or" in mixed(root).problems[-1]
    make.write_video(next(root.rglob("episode_000001.mp4")), frames(1, 2))
    for cache_gb in 0, 1:  # streamed and cached
        with pytest.raises(CanterError, match=r"add \[1\] to dataset\.mix\.lab\.exclude"):
            mixed(root, cache_gb=cache_gb)
    with pytest.raises(CanterError, match=r"no rewards.*Check dataset\.mix\.lab\.path"):
        mixed(make.aloha(tmp_path / "aloha"), needs_next=True, fps=50)
    (tmp_path / "empty").mkdir()
    with pytest.raises(CanterError, match=r"Minari dataset\. Check dataset\.mix\.lab\.path"):
        mixed(tmp_path / "empty")


def test_the_fingerprint_that_stored_runs_hold_is_accepted(tmp_path):
    shaping = {"cameras": [], "actions": ["action/cartesian_position:3:6:euler"], "valid_fraction": 0.25}
    assert load(make.droid_hdf5(tmp_path), **shaping).matches("a977a326d62afbf3b4f4e803076afb89")


def test_the_fingerprint_follows_data_and_shaping_but_not_the_place(videos, tmp_path):
    original = load(videos).fingerprint
    moved = shutil.copytree(videos, tmp_path / "moved", copy_function=shutil.copyfile)
    assert load(moved, cache_dir=str(tmp_path / "cache")).fingerprint == original
    shapings = [{"episodes": [1]}, {"image_size": [8, 8]}, {"action_scale": [2]}, {"valid_fraction": 0.5}]
    changed = [load(moved, **settings).fingerprint for settings in [*shapings, {"subsample_length": 2}]]
    make.write_video(next(moved.rglob("file-001.mp4")), frames(9, 4))
    assert len({original, load(moved).fingerprint, *changed}) == 7
