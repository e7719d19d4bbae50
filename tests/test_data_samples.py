"""Datasets that other people made. Skipped unless they are in ../shared/data."""

from pathlib import Path

import numpy as np
import pytest

from canter.buffers.dataset import Dataset
from canter.buffers.dataset_config import DatasetConfig

SAMPLES = Path(__file__).parents[2] / "shared/data"
pytestmark = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample datasets")


def sample(name, **settings):
    return Dataset(DatasetConfig(str(SAMPLES / name), **settings), cached=False)


@pytest.mark.parametrize(
    ("name", "settings", "split", "episodes", "frames", "total"),
    [
        ("zarr-pusht-human", {}, "train", 206, 25650, 13395167),
        ("lerobot20-gr00t-picknplace", {}, "train", 5, 2096, -17347.796541),
        ("lerobot21-g1-bottle", {"allow_missing": True}, "train", 1, 221, 1850.946257),
        ("lerobot21-synthetic-inline", {}, "train", 2, 6, 0.3),
        ("lerobot30-rebot", {}, "train", 1, 871, -67691.600060),
        ("lerobot30-synthetic-video", {}, "train", 2, 6, 0.75),
        ("robomimic-franka-reach", {"split": "all", "valid_split": "none"}, "train", 11, 1320, -571.359643),
        ("robomimic-franka-reach", {}, "valid", 1, 120, -44.824643),
        ("robomimic-lift-rollout", {}, "train", 2, 81, -44.029950),
        ("rlds-bridge-octo", {}, "train", 25, 250, 179.191858),
        ("rlds-bridge-octo", {}, "valid", 25, 250, 179.191858),
    ],
)
def test_counts_and_action_sums(name, settings, split, episodes, frames, total):
    actions = [episode.action for episode in sample(name, cameras=[], **settings).episodes(split)]
    assert (len(actions), sum(map(len, actions))) == (episodes, frames)
    assert np.concatenate(actions).sum(dtype=np.float64) == pytest.approx(total, rel=1e-7)


@pytest.mark.parametrize(
    ("name", "episode", "camera", "mean"),
    [
        ("zarr-pusht-human", 0, "img", 249.051),
        ("lerobot20-gr00t-picknplace", 0, "ego_view", [109.2, 98.2, 85.4]),
        ("lerobot21-g1-bottle", 29, "cam_high", [114.2, 118.5, 116.1]),
        ("rlds-bridge-octo", 0, "image_0", 121.03),
    ],
)
def test_first_frames(name, episode, camera, mean):
    first = next(sample(name, episodes=[episode], cameras=[camera]).episodes()).observations["pixels"][0]
    assert first.mean(axis=(0, 1) if isinstance(mean, list) else None) == pytest.approx(mean, abs=0.06)


def test_the_fingerprint_that_stored_runs_hold_is_accepted_with_a_camera():
    dataset = sample("lerobot30-synthetic-video", image_size=[8, 8])
    assert dataset.matches("720d2c57ce3f7bafb4e9ccdbafe42cfd")


def test_names():
    motors = [
        "shoulder_pan",
        "shoulder_lift",
        "elbow_flex",
        "wrist_flex",
        "wrist_yaw",
        "wrist_roll",
        "gripper",
    ]
    assert sample("lerobot30-rebot").spec.names == {
        k: [f"{m}.pos" for m in motors] for k in ("state", "action")
    }
    nested = sample("lerobot21-g1-bottle", allow_missing=True, cameras=[]).spec.names["action"]
    assert (len(nested), nested[3]) == (26, "kLeftElbow")
    assert sample("lerobot20-gr00t-picknplace", cameras=[]).spec.names == {}


def test_demonstrations_that_all_last_until_the_time_limit_never_terminate():
    episodes = list(sample("robomimic-franka-reach").episodes())
    assert [(len(e.observations["state"]), e.terminated.any()) for e in episodes] == [(121, False)] * 10
