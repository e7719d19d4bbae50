"""The names of a dataset's numbers: reading, joining, aligning a mix, and writing."""

import itertools
import json
import shutil
from dataclasses import asdict, replace

import data_makers as make
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_makers import actions, draw, edit_json, edit_table, load, states
from hypothesis import given
from hypothesis import strategies as st

from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig, PartConfig, as_trained
from canter.buffers.episode import Episode
from canter.buffers.formats.lerobot_names import listed_names
from canter.buffers.formats.lerobot_writer import LeRobotWriter
from canter.commands.data import main
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec, Window

XYZ = ["x", "y", "z"]
STATE = "observation.state"


def declare(root, names):
    edit_json(
        root / "meta/info.json",
        lambda info: [info["features"][key].update(names=listed) for key, listed in names.items()],
    )
    return root


def joints(root, order, stem="j"):
    """Joint n always holds 10 n as its action, and the negative of that as its state."""
    make.lerobot(root, camera=None, lengths=[2, 3])
    values = 10.0 * np.array(order)
    changes = {"action": lambda rows: [values] * len(rows), STATE: lambda rows: [-values] * len(rows)}
    edit_table(next((root / "data").rglob("*.parquet")), **changes)
    return declare(root, {key: [f"{stem}{n}" for n in order] for key in changes})


def mixed(first, *others, **settings):
    parts = {f"lab{n}": PartConfig(str(path), **settings) for n, path in enumerate(others)}
    return open_dataset(DatasetConfig(str(first), mix=parts))


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (XYZ, XYZ),
        ([XYZ], XYZ),
        ({"motors": XYZ}, XYZ),
        ({"y": 1, "z": 2, "x": 0}, XYZ),
        ({"left": ["x", "y"], "right": ["x"]}, ["left.x", "left.y", "right.x"]),
        (["joint1", "joint2", "joint3"], ["joint1", "joint2", "joint3"]),
        (["motor_1", "motor_0", "motor_2"], ["motor_1", "motor_0", "motor_2"]),
        ({"motors": ["motor_0", "motor_1", "motor_2"]}, None),
        (["State 1", "State 2", "State 3"], None),
        ([0, 1, 2], None),
        (["state"], None),
        ("state", None),
        (None, None),
        (["x", "y"], None),
    ],
)
def test_every_form_of_lerobots_names(stored, names, tmp_path):
    dataset = load(declare(make.lerobot(tmp_path, camera=None, lengths=[2, 3]), {STATE: stored}))
    assert dataset.spec.names == ({"state": names} if names else {})
    assert any("3 numbers but 2 names" in text for text in dataset.problems) == (stored == ["x", "y"])


@given(st.lists(st.text("abc._", min_size=1), unique=True, min_size=1), st.data())
def test_grouping_and_nesting_keep_the_order_of_names(names, data):
    cut = data.draw(st.integers(0, len(names)))
    shuffled = data.draw(st.permutations(list(enumerate(names))))
    forms = [names[:cut], [names[cut:]]], {"b": names[:cut], "a": {"c": names[cut:]}}
    for form in *forms, {name: position for position, name in shuffled}:
        assert listed_names(form) == names


def test_joined_columns_slices_and_rotations(tmp_path):
    root = declare(make.lerobot(tmp_path / "a", camera=None), {STATE: XYZ, "action": ["x", "grip"]})

    def names(path, *state):
        return load(path, state=list(state), cameras=[]).spec.names.get("state")

    assert names(root, "state:1:") == ["y", "z"]
    assert names(root, "state:2:", "environment_state") == ["z", "environment_state.0", "environment_state.1"]
    assert names(root, "state", "action") == ["state.x", "y", "z", "action.x", "grip"]
    assert names(root, "state:euler") == [f"x.rot6d.{n}" for n in range(6)]
    path = make.robomimic(tmp_path / "b")
    assert names(path, "robot0_eef_pos") is None
    assert names(path, "robot0_eef_pos:1:", "robot0_eef_pos::1") is None
    expected = ["robot0_eef_pos.1", "robot0_eef_pos.2", "object.0", "object.1", "gripper"]
    assert names(path, "robot0_eef_pos:-2:", "object", "action_dict/gripper") == expected
    assert names(path, "robot0_eef_pos:euler", "object::1")[5:] == ["robot0_eef_pos.rot6d.5", "object.0"]


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_a_minari_dict_is_named_in_the_datas_order(storage, tmp_path):
    assert load(make.minari(tmp_path, storage=storage), cameras=[]).spec.names == {
        "state": ["z.0", "z.1", "a"]
    }


def test_a_minari_key_may_hold_a_dot(tmp_path):
    root = make.minari(tmp_path, lengths=[3], storage="parquet") / "data"
    rename = lambda rows: [{"z": row["z"], "a.pos": row["a"], "view": row["view"]} for row in rows]  # noqa: E731
    edit_table(root / "0/part-0.parquet", observations=rename)
    (root / "metadata.json").write_text((root / "metadata.json").read_text().replace('"a\\"', '"a.pos\\"'))
    assert load(root).spec.names["state"] == ["z.0", "z.1", "a.pos"]


def test_a_mix_is_aligned_to_its_first_part(tmp_path):
    orders = list(itertools.permutations([1, 2, 3]))
    dataset = mixed(*(joints(tmp_path / str(n), order) for n, order in enumerate(orders)))
    assert dataset.spec.names == {"state": ["j1", "j2", "j3"], "action": ["j1", "j2", "j3"]}
    for kind in "mean", "min", "max":
        assert dataset.spec.stats["action"][kind] == [10, 20, 30]
        assert dataset.spec.stats["state"][kind] == [-10, -20, -30]
    batch = dataset.train.sample(Window(("state", "goal.state"), range(2), history=2), draw())
    for values in batch["action"], -batch["observation", "state"], -batch["observation", "goal.state"]:
        assert values.reshape(-1, 3).unique(dim=0).tolist() == [[10, 20, 30]]
    assert {tuple(episode.action[0]) for episode in dataset.episodes()} == {(10, 20, 30)}


def test_a_mix_with_other_names_is_refused_until_they_are_set(tmp_path):
    first, other = joints(tmp_path / "a", [1, 2, 3]), joints(tmp_path / "b", [2, 3, 1], "q")
    with pytest.raises(
        CanterError, match=r"\[j1, j2, j3\].*\[q2, q3, q1\].*\+dataset\.mix\.lab0\.names\.state"
    ):
        mixed(first, other)
    renamed = {key: ["j2", "j3", "j1"] for key in ("state", "action")}
    assert mixed(first, other, names=renamed).spec.stats["action"]["mean"] == [10, 20, 30]
    for settings in {"names": {"state": [], "action": []}}, {"use_stored_names": False}:
        dataset = mixed(first, other, **settings)
        assert dataset.spec.stats["action"]["mean"] == [15, 25, 20]
        assert dataset.spec.names["action"] == ["j1", "j2", "j3"]
    for names, cause in [
        ({"state": ["a", "b"]}, r"dataset\.mix\.lab0\.names\.state needs 3 different names"),
        ({"state": ["a", "b", "a"]}, "needs 3 different names"),
        ({"actions": XYZ}, "Did you mean 'action'"),
    ]:
        with pytest.raises(CanterError, match=cause):
            mixed(first, other, names=names)


def test_placeholders_match_any_names_by_position_and_their_own_by_name(tmp_path):
    plain = joints(tmp_path / "a", [1, 2, 3], "motor_")
    for other in joints(tmp_path / "b", [1, 2, 3]), joints(tmp_path / "c", [3, 1, 2], "motor_"):
        assert mixed(plain, other).spec.stats["action"]["mean"] == [10, 20, 30]


def test_a_mix_of_format_1_is_read_by_position_or_not_at_all(tmp_path):
    saved = "682dab2398face4132393be08984e757"  # by version 0.1.0
    first, other = joints(tmp_path / "a", [1, 2, 3]), joints(tmp_path / "b", [2, 3, 1])
    cfg = DatasetConfig(str(first), mix={"lab": PartConfig(str(other))})
    assert not open_dataset(cfg).matches(saved)
    assert as_trained(asdict(cfg), None) == asdict(cfg)
    old = as_trained({"path": str(first), "mix": {"lab": {"path": str(other)}}}, None)
    dataset = open_dataset(replace(DatasetConfig(**old), mix={"lab": PartConfig(**old["mix"]["lab"])}))
    assert dataset.matches(saved)
    assert (dataset.spec.stats["action"]["mean"], dataset.spec.names) == ([15, 25, 20], {})


def test_names_changed_in_place_change_the_fingerprint(tmp_path):
    before = load(joints(tmp_path, [1, 2, 3])).fingerprint
    assert load(tmp_path).matches(before)
    assert not load(declare(tmp_path, {"action": ["j2", "j1", "j3"]})).matches(before)


def test_written_names_read_back_the_same(tmp_path):
    names = {"state": ["motor_0", "motor_1", "motor_2"], "action": ["arm.0", "grip"]}
    spec = Spec({"state": Feature((3,)), "force": Feature((3,))}, [0, 0], [1, 1], names=names)
    writer, never = LeRobotWriter(tmp_path, spec, "reach"), np.zeros(3, bool)
    writer.add(Episode(dict.fromkeys(spec.observations, states(0, 4)), actions(0, 3), never, never, never))
    writer.commit()
    assert load(tmp_path).spec.names == names
    features = json.loads((tmp_path / "meta/info.json").read_text())["features"]
    assert [features[key]["names"] for key in (STATE, "action", "observation.force")] == [
        *names.values(),
        None,
    ]


def test_info_shows_names(tmp_path, capsys):
    main(["info", str(joints(tmp_path, [2, 3, 1]))])
    assert capsys.readouterr().out.count("names  j2, j3, j1") == 2
    main(["info", str(tmp_path), "--json", "+dataset.names.state=[x,y,z]"])
    assert json.loads(capsys.readouterr().out)["features"]["state"]["names"] == XYZ


def annotated(root):
    declare(make.lerobot(root, camera=None, per_file=4), {STATE: XYZ, "action": ["motor_0", "motor_1"]})
    count = sum(make.LENGTHS)
    columns = {
        "subtask_index": np.arange(count) % 2,
        "next.cost": np.where(np.arange(count) == 6, np.nan, np.arange(count) / 3),
        "next.success": np.arange(count) == 4,
        "annotation.human.task": [1] * count,
        "contacts": [[0.5] * steps for steps in make.LENGTHS for _ in range(steps)],
        "note": [f"étape {n}" for n in range(count)],
    }
    edit_table(next((root / "data").rglob("*.parquet")), **{k: lambda _, v=v: v for k, v in columns.items()})
    note = {"note": {"dtype": "string", "shape": [1], "names": None}}
    edit_json(
        root / "meta/info.json", lambda info: info.update(robot_type="arm", features=info["features"] | note)
    )
    make.write_table(
        root / "meta/subtasks.parquet", pa.table({"subtask_index": [0, 1], "subtask": ["a", "b"]})
    )
    (root / "meta/modality.json").write_text("{}")
    return root, [*columns, "observation.environment_state"]


def test_conversion_keeps_names_robot_type_and_every_other_column(tmp_path, capsys):
    root, keys = annotated(tmp_path / "a")
    main(["convert", str(root), str(tmp_path / "b"), "--episodes", "1-3"])
    assert f"Not written from {root}: meta/modality.json\n" in capsys.readouterr().out
    main(["convert", str(tmp_path / "b"), str(out := tmp_path / "c")])
    assert "Not written" not in capsys.readouterr().out
    ours, theirs = (pq.read_table(path / "data/chunk-000/file-000.parquet") for path in (out, root))
    np.testing.assert_equal(ours.select(keys).to_pydict(), theirs.select(keys)[5:].to_pydict())
    info = json.loads((out / "meta/info.json").read_text())
    assert info["features"].keys() == set(ours.column_names)
    assert (info["robot_type"], info["features"]["subtask_index"]["dtype"]) == ("arm", "int64")
    assert [info["features"][key]["names"] for key in (STATE, "action")] == [XYZ, ["motor_0", "motor_1"]]
    assert load(out).spec.names == {"state": XYZ}
    assert pq.read_table(out / "meta/tasks.parquet")["task"].to_pylist() == ["push", "öffne die Tür"]
    assert (out / "meta/subtasks.parquet").read_bytes() == (root / "meta/subtasks.parquet").read_bytes()


def test_a_converted_mix_keeps_no_index_into_a_table_that_its_parts_do_not_share(tmp_path, capsys):
    root, _ = annotated(tmp_path / "a")
    (other := shutil.copytree(root, tmp_path / "b")).joinpath("meta/subtasks.parquet").unlink()
    main(["convert", str(root), str(tmp_path / "c"), f"+dataset.mix={{lab:{{path:{other},drop_last:1}}}}"])
    assert "dataset.mix.lab.vectors names them: subtask_index\n" in capsys.readouterr().out
    table = pq.read_table(tmp_path / "c/data")
    assert "subtask_index" not in table.column_names
    assert table["note"].to_pylist()[22:24] == ["étape 3", "étape 5"]


def test_conversion_names_text_that_it_leaves_and_invents_no_rewards(tmp_path, capsys):
    path = make.robomimic(tmp_path / "a", lengths=[2, 3])
    with h5py.File(path, "a") as file:
        file["data/demo_0/remarks"] = ["slow", "fast"]
        del file["data/demo_1/rewards"]
    main(["convert", str(path), str(tmp_path / "b")])
    assert f"Not written from {path}: remarks\nNo rewards are written" in capsys.readouterr().out
    assert "next.reward" not in pq.read_table(tmp_path / "b/data").column_names
