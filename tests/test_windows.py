"""The sampler and the replay buffer, on episodes whose observation is 100 * episode + step."""

import numpy as np
import psutil
import torch
from hypothesis import given
from hypothesis import strategies as st
from steps import step

from canter.buffers.mix import Mix
from canter.buffers.replay import Replay
from canter.buffers.windows import Draw
from canter.utils.spec import Feature, Spec, Window

SPEC = Spec({"state": Feature((1,))}, [-1.0], [1.0])
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=12)


def steps_of(lengths, base=0):
    """Calls that fill a replay buffer, one for each step."""
    for episode, length in enumerate(lengths, base):
        for t in range(length):

            def add(replay, value=100 * episode + t, t=t, last=t == length - 1):
                obs, next_obs = {"state": [float(value)]}, {"state": [value + 1.0]}
                replay.add(step(obs, [value], value, next_obs, t == 0, terminated=last))

            yield add


def filled(lengths, capacity=1000, base=0):
    replay = Replay(SPEC, capacity, expected_rows=2)
    for add in steps_of(lengths, base):
        add(replay)
    return replay


def sample(buffer, window, size=1000, update=0, rows=slice(None)):
    return buffer.sample(window, Draw((0,), update, size, rows))


def test_the_next_observation_is_never_from_the_next_episode():
    batch = sample(filled([3, 3, 3]), Window(("state",), observe_at=(0, 1)))
    obs, next_obs = batch["observation", "state"].flatten(1).T
    assert (next_obs - obs == 1).all()
    assert set(obs.tolist()) == {0, 1, 2, 100, 101, 102, 200, 201, 202}


def test_a_full_buffer_draws_every_window_that_is_left_and_no_other():
    batch = sample(filled([9, 9], capacity=12), Window(("state",), range(4), (0, 4)))
    assert set(batch["action"][:, 0, 0].tolist()) == {8, *range(100, 109)}


@given(lengths, st.integers(12, 60), st.integers(1, 4), st.integers(0, 2), st.integers(1, 5))
def test_windows_match_a_plain_listing(lengths, capacity, history, past, future):
    window = Window(("state", "goal.state"), range(-past, future), (0, future), history)
    kept = [100 * e + t for e, length in enumerate(lengths) for t in range(length + 1)][-capacity:]
    expected = set()
    for episode, length in enumerate(lengths):
        for t in range(length):
            frames = [
                max(min(t + at, length) - back, 0) for at in (0, future) for back in reversed(range(history))
            ]
            steps = [min(max(t + k, 0), length - 1) for k in window.steps]
            if all(100 * episode + k in kept for k in frames + steps):
                values = [100 * episode + k for k in [*frames, *steps, length]]
                expected.add((*values, *(0 <= t + k < length for k in window.steps)))

    batch = sample(filled(lengths, capacity), window, size=2000)
    goal = batch["observation", "goal.state"][:, 0, 0]
    columns = [batch["observation", "state"].flatten(1), batch["action"][..., 0], goal, batch["valid"]]
    assert set(map(tuple, torch.cat(columns, 1).int().tolist())) == expected
    assert torch.equal(batch["reward"], batch["action"][..., 0])


@given(
    st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=8, max_size=40), st.integers(24, 90), st.data()
)
def test_streams_at_any_pace_give_every_whole_window_and_no_other(turns, capacity, data):
    """The observation is 1000 * stream + 100 * episode + step, and episodes end at random."""
    replay, values, window = (
        Replay(SPEC, capacity, 2),
        [0, 1000, 2000, 3000],
        Window(("state",), range(2), (0, 2), 2),
    )
    for streams in turns:
        steps = []
        for stream in sorted(streams):
            value = values[stream]
            steps.append(
                step({"state": [1.0 * value]}, [value], 0, {"state": [value + 1.0]}, value % 100 == 0, stream)
            )
            values[stream] = (
                value + 1 if data.draw(st.integers(0, 5)) or value % 1000 > 800 else value // 100 * 100 + 100
            )
        replay.add(torch.cat(steps))
    episodes = [episode["state"][:, 0].astype(int).tolist() for episode in replay.episodes()]
    assert all(rows == list(range(rows[0], rows[-1] + 1)) for rows in episodes)
    assert len(replay) == sum(len(rows) - 1 for rows in episodes)
    assert replay.oldest or len(replay) == sum(map(len, turns))
    possible = {
        (rows[max(t - 1, 0)], rows[t], rows[min(t + 2, len(rows) - 1)]): t > 0 or rows[0] % 100 == 0
        for rows in episodes
        for t in range(len(rows) - 1)
    }
    drawn = set(
        map(
            tuple,
            sample(replay, window, 3000)["observation", "state"].flatten(1)[:, [0, 1, 3]].int().tolist(),
        )
    )
    assert {key for key, is_whole in possible.items() if is_whole} <= drawn <= set(possible)

    reloaded = Replay(SPEC, capacity, 2)
    reloaded.restore(replay.oldest, replay.rows(replay.oldest, replay.written))
    assert len(reloaded) == len(replay) and (sample(reloaded, window, 50) == sample(replay, window, 50)).all()


def test_steps_are_drawn_uniformly_whatever_the_episode_length():
    episodes = sample(filled([1, 9]), Window(("state",), range(5)), size=20_000)["action"][:, 0, 0] // 100
    assert abs(episodes.mean() - 0.9) < 0.01


def test_recent_steps_are_drawn_as_often_as_recency_says():
    replay = filled([20])
    for replay.recency in 1, 2:
        steps = sample(replay, Window(("state",)), size=50_000)["action"][:, 0, 0].long()
        expected = np.diff(np.linspace(0, 1, 21) ** (1 + replay.recency))
        np.testing.assert_allclose(steps.bincount() / len(steps), expected, atol=0.005)


@given(st.integers(2, 40), st.floats(0.05, 0.95), st.integers(0, 1000))
def test_ranks_split_the_batch_that_one_process_would_draw(size, share, update):
    mix, window = Mix([filled([5, 2]), filled([4], base=7)], [share, 1 - share]), Window(("state",))
    whole = sample(mix, window, size, update)["action"]
    halves = [
        sample(mix, window, size, update, rows)["action"]
        for rows in (slice(size // 2), slice(size // 2, None))
    ]
    assert torch.equal(torch.cat(halves), whole)
    assert abs((whole < 700).sum() - share * size) < 1 + 1e-6


def test_an_empty_buffer_leaves_its_share_to_the_others():
    assert sample(Mix([filled([]), filled([4])], [0.5, 0.5]), Window(("state",)), 8).shape == (8,)


def test_memory_follows_what_is_stored():
    before = psutil.Process().memory_info().rss
    replay = Replay(Spec({"state": Feature((100,))}, [-1.0], [1.0]), 10_000_000, expected_rows=10_000_000)
    replay.add(step({"state": np.ones(100)}, [0], 0, {"state": np.ones(100)}, True))
    assert psutil.Process().memory_info().rss - before < 50e6  # of 4 GB
