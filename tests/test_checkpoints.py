import errno
import itertools
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_windows import SPEC, filled, lengths, sample, steps_of

from canter.buffers.replay import Replay
from canter.runs.checkpoints import Checkpoints, Snapshot
from canter.utils.errors import CanterError
from canter.utils.spec import Window

WINDOW = Window(("state",), range(3), (0, 3), history=2)


def save(checkpoints, number, replay, mark=None):
    weights = {"w": torch.tensor(number if mark is None else mark)}
    checkpoints.save(number, Snapshot(weights, weights, {}, {}), {"online": replay})
    checkpoints.prune(2, ())


def load(folder, capacity=1000):
    checkpoints, replay = Checkpoints(folder), Replay(SPEC, capacity, expected_rows=2)
    checkpoints.tidy()
    _, snapshot = checkpoints.newest()
    checkpoints.fill("online", replay)
    return checkpoints, int(snapshot.policy["w"]), replay


def assert_same(one, other):
    assert (len(one), one.written) == (len(other), other.written)
    assert (sample(one, WINDOW, 200) == sample(other, WINDOW, 200)).all()


@settings(max_examples=30)
@given(lengths, st.integers(12, 40), st.sets(st.integers(0, 100), max_size=5))
def test_a_buffer_that_is_saved_and_reloaded_again_and_again_stays_the_same(lengths, capacity, stops):
    with tempfile.TemporaryDirectory() as folder:
        checkpoints, replay = Checkpoints(Path(folder)), Replay(SPEC, capacity)
        for number, add in enumerate(steps_of(lengths)):
            add(replay)
            if number in stops:
                save(checkpoints, number, replay)
                checkpoints, _, replay = load(Path(folder), capacity)
        assert_same(replay, filled(lengths, capacity))


def test_a_save_writes_only_new_rows_and_overwritten_ones_are_deleted(tmp_path):
    checkpoints, replay = Checkpoints(tmp_path), filled([99] * 50, capacity=6000)
    save(checkpoints, 1, replay)
    (first,) = tmp_path.glob("replay/*")
    before = first.stat()
    for add in steps_of([9], base=50):
        add(replay)
    save(checkpoints, 2, replay)
    (second,) = set(tmp_path.glob("replay/*")) - {first}
    assert first.stat().st_mtime_ns == before.st_mtime_ns
    assert second.stat().st_size < before.st_size / 50

    for number in (3, 4):
        for add in steps_of([99] * 61, base=100 * number):
            add(replay)
        save(checkpoints, number, replay)
    assert not first.exists()
    assert_same(load(tmp_path, 6000)[2], replay)


@pytest.mark.parametrize("number", [1, 2], ids=["replacing", "adding"])
def test_a_save_that_fails_at_any_point_leaves_one_whole_checkpoint(tmp_path, monkeypatch, number):
    outcomes = set()
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        checkpoints = Checkpoints(folder)
        save(checkpoints, 1, filled([4]), mark=4)

        def fail_in_turn(real, calls=calls, failing=failing):
            def call(*args, **kwargs):
                if next(calls) >= failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace", "symlink", "rmdir"):
                patch.setattr(os, name, fail_in_turn(getattr(os, name)))
            try:
                save(checkpoints, number, filled([4, 3]), mark=7)
                break
            except OSError:
                pass
        _, steps, replay = load(folder)
        assert_same(replay, filled({4: [4], 7: [4, 3]}[steps]))
        outcomes.add(steps)
    assert outcomes == {4, 7}


@pytest.mark.parametrize(
    "file", ["checkpoints/2/training.safetensors", "checkpoints/2/state.json", "replay/online-5-9*"]
)
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog, file, damage):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, filled([4]))
    save(checkpoints, 2, filled([4, 3]))
    (path,) = tmp_path.glob(file)
    data = path.read_bytes()
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(data[:-9] + (bytes([data[-9] ^ 1]) + data[-8:] if damage == "flip" else b""))
    _, number, replay = load(tmp_path)
    assert number == 1
    assert_same(replay, filled([4]))
    assert path.name in caplog.text


def test_resuming_without_the_replay_buffer_is_refused(tmp_path):
    save(Checkpoints(tmp_path), 1, filled([4]))
    next(tmp_path.glob("replay/*")).unlink()
    with pytest.raises(CanterError, match="empty replay buffer, set checkpoint="):
        load(tmp_path)
