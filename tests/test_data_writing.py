"""Recording, converting and `canter data info`."""

import json

import data_makers as make
import h5py
import numpy as np
import pytest
import support
from data_makers import LENGTHS, actions, codes, frames, load, shown, states
from PIL import Image
from steps import step

from canter.buffers.episode import replay_episodes
from canter.buffers.formats import lerobot_writer
from canter.buffers.replay import Replay
from canter.cli import main as command
from canter.commands.data import main
from canter.evaluation.recording import Recorder
from canter.runs.replays import load_replays
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec, Window

FEATURES = {"state": Feature((3,)), "force": Feature((1,)), "pixels.wrist": Feature((32, 48, 3), "uint8")}
SPEC = Spec(FEATURES, [0, 0], [1, 1], fps=12.5)


def steps_of(e, spec=SPEC):
    """Odd episodes terminate and succeed, and an operator takes step 1."""
    count = LENGTHS[e]
    seen = {
        "state": states(e, count + 1),
        "force": -states(e, count + 1)[:, :1],
        "pixels.wrist": frames(e, count + 1),
    }
    seen["instruction"] = np.full(count + 1, 1 - e % 2)
    rows = [{key: seen[key][t] for key in spec.observations} for t in range(count + 1)]
    for t, action in enumerate(actions(e, count)):
        end = t == count - 1
        flags = {"terminated": end and e % 2 == 1, "truncated": end and e % 2 == 0, "intervened": t == 1}
        yield step(rows[t], action, t / 4, rows[t + 1], t == 0, e % 2, success=e % 2, **flags)


def replay_of(numbers, spec=SPEC):
    replay = Replay(spec, 100)
    for e in numbers:
        for each in steps_of(e, spec):
            replay.add(each)
    return replay


def assert_same_as(replay, path):
    dataset = load(path, needs_next=True)
    assert dataset.spec.observations == replay.spec.observations
    assert (dataset.spec.instructions, dataset.spec.fps) == (replay.spec.instructions, replay.spec.fps)
    assert len(dataset.train) == len(replay)
    window, starts = Window(tuple(replay.spec.observations), range(3), (0, 1, 3), 2), np.arange(len(replay))
    assert (dataset.train.windows(window, starts) == replay.windows(window, starts)).all()
    assert all(np.flatnonzero(episode.intervened).tolist() == [1] for episode in dataset.episodes())
    return dataset


@pytest.mark.parametrize("spoken", [False, True])
def test_interleaved_slots_are_recorded_exactly(spoken, tmp_path):
    features = FEATURES | {"instruction": Feature((), "int64")}
    spec = Spec(features, [0, 0], [1, 1], instructions=["left", "right"]) if spoken else SPEC
    recorder = Recorder(tmp_path, spec, "reach", spec.instructions)
    for t in range(5):
        for e in 0, 1:
            for each in list(steps_of(e, spec))[t : t + 1]:
                recorder.add(each)
    dataset = assert_same_as(replay_of([1, 0], spec), tmp_path)  # complete before close, as after a crash
    tasks = ["left", "right"] if spoken else ["reach"] * 2
    assert [(e.success, e.task) for e in dataset.episodes()] == list(zip([True, False], tasks, strict=True))


def test_a_diverged_step_is_dropped_and_an_unfinished_episode_is_kept(tmp_path):
    recorder = Recorder(tmp_path, SPEC, "reach")
    first, second, third = list(steps_of(1))
    for each in first, second, third.set(("next", "diverged"), [True]), next(steps_of(3)):
        recorder.add(each)
    recorder.close()
    episodes = list(load(tmp_path).episodes())
    assert [episode.observations["state"][:, 0].tolist() for episode in episodes] == [
        [100, 101, 102],
        [300, 301],
    ]
    assert not any(episode.terminated.any() for episode in episodes)
    with pytest.raises(CanterError, match="not an empty folder"):
        Recorder(tmp_path, SPEC, "reach")


def test_a_replay_survives_export_over_several_chunks_and_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_writer, "FILE_MB", 0)
    monkeypatch.setattr(lerobot_writer, "FILES_PER_CHUNK", 3)
    replay, writer = replay_of(range(4)), lerobot_writer.LeRobotWriter(tmp_path / "a", SPEC, "reach")
    for episode in replay_episodes(replay):
        writer.add(episode)
    assert (tmp_path / "a/data/chunk-001/file-000.parquet").exists()
    assert_same_as(replay, tmp_path / "a")
    main(["convert", str(tmp_path / "a"), str(tmp_path / "b")])
    assert next(assert_same_as(replay, tmp_path / "b").episodes()).task == "reach"


@pytest.mark.parametrize(
    "maker",
    [make.lerobot, make.robomimic, make.aloha, make.droid_hdf5, make.rlds, make.minari, make.diffusion_zarr],
)
def test_every_format_converts_without_loss(maker, tmp_path):
    source = load(maker(tmp_path / "in"))
    main(["convert", str(tmp_path / "in"), str(tmp_path / "out")])
    result = load(tmp_path / "out")
    assert (result.spec, result.env_args) == (source.spec, source.env_args)
    assert result.parts[0].rewarded == source.parts[0].rewarded
    for ours, theirs in zip(result.episodes(), source.episodes(), strict=True):
        np.testing.assert_equal(vars(ours) | {"task": ""}, vars(theirs) | {"task": ""})


def test_conversion_keeps_splits_and_spare_columns_and_names_the_rest(tmp_path, capsys):
    main(["convert", str(make.rlds(tmp_path / "a", valid=1)), str(tmp_path / "b"), "--video"])
    dataset = load(tmp_path / "b")
    assert (len(dataset.train), len(dataset.valid)) == (15, 4)
    assert shown(next(dataset.episodes("valid")).observations["pixels"]).tolist() == codes(3, 4).tolist()
    main(["convert", str(make.robomimic(tmp_path / "c")), str(tmp_path / "d"), "--cameras", "none"])
    assert "names them: action_dict/gripper, states" in capsys.readouterr().out
    assert next(load(tmp_path / "d", state=["object"]).episodes()).observations["state"][0].tolist() == [9, 9]


def test_converting_a_mix_names_what_each_part_leaves_behind(tmp_path, capsys):
    first, second = make.aloha(tmp_path / "a"), make.robomimic(tmp_path / "b")
    mix = [
        "dataset.state=[qpos]",
        f"+dataset.mix={{lab:{{path:{second},fps:50}}}}",
        "dataset.mix.lab.weight=2",
    ]
    main(["convert", str(first), str(tmp_path / "out"), *mix])
    assert "dataset.mix.lab.vectors names them: action_dict/gripper, obs/object" in capsys.readouterr().out


def test_written_statistics_are_those_of_one_pass_over_all_episodes(tmp_path):
    root = make.aloha(tmp_path / "in")
    for path in root.iterdir():
        with h5py.File(path, "a") as file:
            camera = file["observations/images/top"]
            camera[:] = np.random.default_rng(len(camera)).integers(256, size=camera.shape)
    main(["convert", str(root), str(tmp_path / "out")])
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    pixels = np.concatenate([episode.observations["pixels"] for episode in load(root).episodes()]) / 255
    assert np.ravel(stats["observation.image"]["std"]) == pytest.approx(pixels.std((0, 1, 2)), rel=1e-9)
    acted = np.concatenate([actions(e, steps) for e, steps in enumerate(LENGTHS)]).astype(np.float64)
    assert stats["action"]["std"] == pytest.approx(acted.std(0), rel=1e-12)


def test_a_failed_conversion_leaves_nothing(tmp_path):
    root = make.lerobot(tmp_path / "in", "v2.1", lengths=[2] * 18)
    make.write_video(next(root.rglob("episode_000017.mp4")), frames(17, 1))
    for out, cause in (
        (tmp_path / "out", "1 frames"),
        (root / "out", "inside the dataset"),
        (root, "already exists"),
    ):
        with pytest.raises(CanterError, match=cause):
            main(["convert", str(root), str(out)])
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_run_is_exported_recorded_and_trained_from(tmp_path, capsys):
    agent = [*support.TINY["sac"], *support.SHORT, *support.REACH]
    support.train(run := tmp_path / "run", *agent, "num_episodes=3")
    main(["convert", str(run), str(tmp_path / "replay")])
    (replay,) = filter(len, load_replays(run).values())
    window, starts = Window(("state",), range(2), (0, 1)), np.arange(len(replay))
    exported = load(tmp_path / "replay", needs_next=True).train
    assert (exported.windows(window, starts) == replay.windows(window, starts)).all()

    capsys.readouterr()
    command(["eval", str(run), "--episodes", "3", "--json", "--record", str(tmp_path / "played")])
    returns = [episode.reward.sum() for episode in load(tmp_path / "played").episodes()]
    assert (len(returns), np.mean(returns)) == (
        3,
        pytest.approx(json.loads(capsys.readouterr().out)["episodic_return"]),
    )
    offline = [f"dataset.path={tmp_path / 'played'}", "offline_steps=10", "num_episodes=0"]
    assert support.train(tmp_path / "again", *agent, *offline).metrics["update"].max() == 10


def test_settings_and_mixes_on_the_command_line(tmp_path, capsys, monkeypatch):
    make.rlds(tmp_path / "a", droid=True), make.droid_hdf5(tmp_path / "b")
    monkeypatch.chdir(tmp_path)
    mix = [
        "+dataset@dataset.mix.lab=droid-hdf5",
        "+dataset.mix.lab.path=b",
        "+dataset.mix.lab.episodes=[0,1-2]",
        "+dataset.mix.lab.names.action=[]",
    ]
    main(
        [
            "info",
            "a",
            "dataset=droid",
            *mix,
            "dataset.actions=[action_dict/cartesian_position:3:6:euler,action/*,action/b]",
            "--json",
        ]
    )
    info = json.loads(capsys.readouterr().out)
    assert (info["format"], info["episodes"], info["features"]["action"]["shape"]) == ("rlds+droid", 5, [10])


def test_info(tmp_path, capsys):
    root = make.lerobot(tmp_path / "set", "v2.1")
    (root / "meta/stats.json").write_text(json.dumps({make.CAMERA: {"std": [[[0.004]]] * 3}}))
    main(["info", str(root), "--sheet", str(tmp_path / "sheet.png")])
    assert "a deviation of 0.004" in capsys.readouterr().out
    sheet = np.asarray(Image.open(tmp_path / "sheet.png").convert("RGB"))
    assert ((sheet[..., 0] > 240) & (sheet[..., 1] < 20)).mean() > 0.03  # the frames' red stripes

    main(["info", str(root), "--json", "--episodes", "1-2", "--cameras", "none"])
    info = json.loads(capsys.readouterr().out)
    assert [info[key] for key in ("format", "episodes", "frames", "fps")] == ["lerobot-v2.1", 2, 10, 30]
    assert list(info["features"]) == ["state", "instruction", "action"]
    assert info["stats"]["action"]["mean"] == pytest.approx(np.vstack([actions(1, 3), actions(2, 7)]).mean(0))


def test_info_check_decodes_every_episode(tmp_path, capsys):
    root = make.lerobot(tmp_path, "v2.1", lengths=[2] * 18)
    make.write_video(next(root.rglob("episode_000017.mp4")), frames(17, 1))
    main(["info", str(root), "--check"])
    assert "episode_000017.mp4 has 1 frames" in capsys.readouterr().out
