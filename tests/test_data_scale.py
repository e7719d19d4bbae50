"""The frame cache and streaming."""

import multiprocessing
import os
import signal
import tracemalloc
from collections import Counter

import data_makers as make
import h5py
import numpy as np
import psutil
import pytest
from data_makers import codes, draw, frames, load, shown

from canter.buffers import frames as decoding
from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig, PartConfig
from canter.utils.spec import Window

FRAME_GB = 32 * 48 * 3 / 1e9
WINDOW = Window(("state", "pixels"), range(3), history=2)
fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the episodes whose cameras get decoded."""
    numbers, decode = [], decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda part, span, names: numbers.append(span.number) or decode(part, span, names)
    )
    return numbers


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return make.aloha(tmp_path_factory.mktemp("many") / "set", [3, 4, 5] * 20)


def episodes_in(batch):
    seen = batch["observation", "state"][..., 0]
    np.testing.assert_array_equal(shown(batch["observation", "pixels"]), seen)
    return (seen[:, 0, 0] // 100).int().tolist()


def assert_frames(dataset):
    for episode in dataset.episodes():
        np.testing.assert_array_equal(
            shown(episode.observations["pixels"]), codes(episode.number, len(episode.action))
        )


def test_frames_are_decoded_once_for_all_subsets_and_unused_cameras_never(tmp_path, decoded):
    root = make.lerobot(tmp_path)
    load(root, keys=["state"])
    assert decoded == []
    for settings in {"episodes": [3, 1]}, {}, {"valid_fraction": 0.5, "drop_last": 1}:
        episodes_in(load(root, **settings).train.sample(WINDOW, draw()))
    assert sorted(decoded) == [0, 1, 2, 3]


def test_a_changed_source_is_noticed_even_with_its_size_and_date_kept(tmp_path):
    path = make.aloha(tmp_path / "set", [4]) / "episode_0.hdf5"
    load(path)
    before = path.stat()
    with h5py.File(path, "a") as file:
        file["observations/images/top"][:], file["action"][:] = frames(7, 4), 7
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    dataset = load(path)
    assert shown(next(dataset.episodes()).observations["pixels"]).tolist() == [700, 701, 702, 703]
    assert dataset.spec.stats["action"]["mean"] == [7, 7]


def test_a_killed_job_leaves_its_finished_episodes(many, tmp_path, decoded):
    def job():
        write_json = decoding.write_json

        def write_and_die(path, index):
            if len(index["starts"]) == 21:
                os.kill(os.getpid(), signal.SIGKILL)
            write_json(path, index)

        decoding.COMMIT_SECONDS, decoding.write_json = -1, write_and_die
        load(many, cache_dir=str(tmp_path))

    (process := fork.Process(target=job)).start()
    process.join(30)
    assert process.exitcode == -signal.SIGKILL
    assert_frames(load(many, cache_dir=str(tmp_path)))
    assert sorted(decoded) == list(range(20, 60))


def test_concurrent_jobs_share_one_copy(many, tmp_path):
    def job(episodes):
        assert_frames(load(many, cache_dir=str(tmp_path), episodes=episodes))

    jobs = [fork.Process(target=job, args=[episodes]) for episodes in (None, None, ["20-59"])]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join(30)
    assert [process.exitcode for process in jobs] == [0, 0, 0]
    assert [path.stat().st_size for path in tmp_path.rglob("frames.bin")] == [240 * 32 * 48 * 3]


def test_the_cache_is_bounded_and_spares_what_is_in_use(many, tmp_path):
    def held():
        return sum(path.stat().st_size for path in tmp_path.rglob("*.bin")) / 1e9

    settings = {"cache_dir": str(tmp_path), "cache_gb": 90 * FRAME_GB}
    for episodes in "0-19", "20-39":
        assert_frames(load(many, episodes=[episodes], **settings))
        assert 70 * FRAME_GB < held() <= 90 * FRAME_GB
    in_use = load(many, episodes=["0-9"], bgr_cameras=["top"], **settings)
    assert held() <= 90 * FRAME_GB
    load(many, episodes=["0-19"], **settings)
    load(many, **settings | {"cache_gb": 0})
    assert len(list(tmp_path.rglob("frames.bin"))) == 2
    assert (in_use.frames[0].entries["pixels"].folder / "frames.bin").exists()


def stream(path, pool=40, **settings):
    return load(path, cache_gb=0, stream_gb=(pool + 0.5) * FRAME_GB, stream_steps=8, **settings).train


def test_a_stream_depends_on_the_draw_alone(many):
    ordered, jumping = stream(many), stream(many)
    batches = [ordered.sample(WINDOW, draw(update, 16)) for update in range(35)]
    for update in 33, 2, 29, 29:
        assert (jumping.sample(WINDOW, draw(update, 16)) == batches[update]).all()


def test_a_stream_is_shuffled_even_and_decodes_each_episode_once_per_epoch(many, decoded):
    buffer = stream(many)
    decoded.clear()
    batches = [episodes_in(buffer.sample(WINDOW, draw(update, 200))) for update in range(60)]
    assert len(set(batches[0])) >= 8 and max(batches[0]) > 30
    assert len(decoded) <= 2 * 60 + 12
    per_step = np.bincount(np.ravel(batches[5:]), minlength=60) / np.tile([3, 4, 5], 20)
    assert per_step.min() > 0.4 * per_step.mean() and per_step.max() < 1.6 * per_step.mean()


def test_ranks_stream_different_episodes(many):
    seen = []
    for rank in 0, 1:
        buffer = stream(many, pool=8)
        seen.append({e for u in range(15) for e in episodes_in(buffer.sample(WINDOW, draw(u, 64, rank, 2)))})
    assert not seen[0] & seen[1]
    assert len(seen[0] | seen[1]) == 60
    assert set(episodes_in(stream(many, episodes=[5]).sample(WINDOW, draw(3, 8, 3, 4)))) == {5}


def test_a_mix_streams_only_the_part_that_does_not_fit(many, tmp_path, decoded):
    small = PartConfig(str(make.lerobot(tmp_path)), action_offset=[0, 50], fps=50)
    buffer = open_dataset(DatasetConfig(str(many), mix={"small": small}, cache_gb=50 * FRAME_GB)).train
    assert [type(part).__name__ for part in buffer.buffers] == ["StreamBuffer", "StoredBuffer"]
    batch = buffer.sample(WINDOW, draw())
    assert max(episodes_in(batch)) > 3 and (batch["action"][:, 0, 1] >= 50).sum() == 32


def test_a_forked_worker_builds_the_same_batches(tmp_path):
    for buffer in (
        stream(make.lerobot(tmp_path / "a"), pool=4),
        stream(make.diffusion_zarr(tmp_path / "b"), pool=4),
    ):
        expected = buffer.sample(WINDOW, draw(1))["observation", "pixels"].numpy()
        buffer.pool.clear()

        def job(buffer=buffer, expected=expected):
            np.testing.assert_array_equal(buffer.sample(WINDOW, draw(1))["observation", "pixels"], expected)

        (process := fork.Process(target=job)).start()
        process.join(30)
        assert process.exitcode == 0


def test_open_files_and_memory_level_off_over_300_videos(tmp_path):
    root = make.lerobot(tmp_path, "v2.1", lengths=[2] * 300)
    buffer, seen, levels = stream(root, pool=16), Counter(), []
    tracemalloc.start()
    for update in range(150):
        seen.update(episodes_in(buffer.sample(WINDOW, draw(update, 16))))
        assert len(buffer.pool) <= 8
        if update in (20, 149):
            levels.append((psutil.Process().num_fds(), tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    assert len(seen) > 295
    assert levels[1][0] <= levels[0][0]
    assert levels[1][1] - levels[0][1] < 100 * FRAME_GB * 1e9
