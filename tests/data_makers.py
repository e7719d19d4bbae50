"""The same small episodes in every format, written without canter's own code."""

import io
import json
import struct
import zlib
from fractions import Fraction

import av
import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig
from canter.buffers.windows import Draw

LENGTHS = (5, 3, 7, 4)


def codes(episode, steps):
    return 100 * episode + np.arange(steps)


def states(episode, steps):
    return np.stack([codes(episode, steps), -np.arange(steps), np.full(steps, episode)], 1).astype(np.float32)


def actions(episode, steps):
    return np.stack([codes(episode, steps) + 0.5, np.arange(steps)], 1).astype(np.float32)


def frames(episode, steps):
    """32 x 48 frames with their code in binary above a red stripe. Both survive compression."""
    bits = (codes(episode, steps)[:, None] >> np.arange(18) & 1).reshape(steps, 3, 6, 1)
    pictures = np.zeros((steps, 32, 48, 3), np.uint8)
    pictures[:, :24] = 255 * bits.repeat(8, 1).repeat(8, 2)
    pictures[:, 24:, :, 0] = 255
    return pictures


def shown(pictures):
    """The codes of [..., height, width, 3] frames."""
    pictures = np.asarray(pictures)
    assert pictures[..., 29, :, 0].min() > 200 > 60 > pictures[..., 29, :, 2].max(), "the stripe is not red"
    return (pictures[..., 4:24:8, 4::8, 1] > 128).reshape(*pictures.shape[:-3], 18) @ 2 ** np.arange(18)


def encode(picture, kind="PNG"):
    Image.fromarray(picture).save(data := io.BytesIO(), kind, quality=95)
    return data.getvalue()


def load(path, keys=None, needs_next=False, **settings):
    return open_dataset(DatasetConfig(path=str(path), **settings), needs_next, keys)


def draw(update=0, size=64, rank=0, ranks=1):
    return Draw((7,), update, size, slice(rank * size // ranks, (rank + 1) * size // ranks), rank, ranks)


def write_video(path, pictures, fps=30, codec="libx264"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, {"g": "12", "crf": "10"})
        stream.height, stream.width = pictures[0].shape[:2]
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def edit_table(path, **columns):
    """Replace columns by a function of their values, or drop them for None."""
    table = pq.read_table(path).to_pydict()
    changed = {key: change and change(table.get(key)) for key, change in columns.items()}
    pq.write_table(pa.table({k: v for k, v in (table | changed).items() if v is not None}), path)


def edit_json(path, change):
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


CAMERA = "observation.images.top"


def lerobot(root, version="v3.0", camera="video", lengths=LENGTHS, per_file=2, per_video=3):
    """In v3, rows and videos roll over to new files at different episodes."""
    tables = []
    for e, steps in enumerate(lengths):
        columns = {
            "observation.state": states(e, steps).tolist(),
            "observation.environment_state": [[9.0, 9.0]] * steps,
            "action": actions(e, steps).tolist(),
            "next.reward": np.arange(steps, dtype=np.float32),
            "next.done": np.arange(steps) == steps - 1,
            "timestamp": np.arange(steps, dtype=np.float32) / 30,
            "frame_index": np.arange(steps),
            "episode_index": [e] * steps,
            "task_index": [e % 2] * steps,
        }
        stored = {
            "struct": lambda f: {"bytes": encode(f), "path": None},
            "bytes": encode,
            "lists": np.ndarray.tolist,
        }
        if camera in stored:
            kind = pa.list_(pa.list_(pa.list_(pa.uint8()))) if camera == "lists" else None
            columns[CAMERA] = pa.array([stored[camera](frame) for frame in frames(e, steps)], kind)
        tables.append(pa.table(columns))
    first = tables[0].to_pylist()[0]
    features = {key: {"dtype": "float32", "shape": [np.size(value)]} for key, value in first.items()}
    if camera:
        features[CAMERA] = {"dtype": "video" if camera == "video" else "image", "shape": [3, 32, 48]}
    info = {"codebase_version": version, "fps": 30, "chunks_size": 3, "features": features}
    listed = [{"episode_index": e, "length": steps, "tasks": ["unused"]} for e, steps in enumerate(lengths)]
    tasks = [{"task_index": 1, "task": "öffne die Tür"}, {"task_index": 0, "task": "push"}]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info |= {"data_path": f"data/{place}.parquet", "video_path": f"videos/{{video_key}}/{place}.mp4"}
        for e, row in enumerate(listed):
            start = sum(steps / 30 for steps in lengths[e - e % per_video : e])  # summed, so it drifts
            video = {"chunk_index": 0, "file_index": e // per_video, "from_timestamp": start}
            video["to_timestamp"] = start + lengths[e] / 30
            row |= {"data/chunk_index": 0, "data/file_index": e // per_file}
            row |= {f"videos/{CAMERA}/{key}": value for key, value in video.items()}
        for e in range(0, len(lengths), per_file):
            table = pa.concat_tables(tables[e : e + per_file])
            write_table(root / f"data/chunk-000/file-{e // per_file:03d}.parquet", table, row_group_size=4)
        for e in range(0, len(lengths), per_video) if camera == "video" else ():
            pictures = np.concatenate([frames(i, n) for i, n in list(enumerate(lengths))[e : e + per_video]])
            write_video(root / f"videos/{CAMERA}/chunk-000/file-{e // per_video:03d}.mp4", pictures)
        for chunk, rows in enumerate([listed[:1], listed[1:]]):
            write_table(root / f"meta/episodes/chunk-00{chunk}/file-000.parquet", pa.Table.from_pylist(rows))
        write_table(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
    else:
        chunk, name = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        info |= {"data_path": f"data/{chunk}/{name}.parquet"}
        info |= {"video_path": f"videos/{chunk}/{{video_key}}/{name}.mp4"}
        for e, table in enumerate(tables):
            fields = {"episode_chunk": e // 3, "episode_index": e, "video_key": CAMERA}
            write_table(root / info["data_path"].format(**fields), table)
            if camera == "video":
                write_video(root / info["video_path"].format(**fields), frames(e, lengths[e]))
        for name, rows in ("episodes", listed), ("tasks", tasks):
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            (root / f"meta/{name}.jsonl").write_text(lines, "utf-8")
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def diffusion_zarr(root, lengths=LENGTHS, version=2):
    group = zarr.open_group(root, mode="w", zarr_format=version)
    for key, make in ("state", states), ("action", actions), ("img", frames), ("keypoint", states):
        values = np.concatenate([make(e, steps) for e, steps in enumerate(lengths)]).astype(np.float32)
        group.create_array(f"data/{key}", data=values, chunks=(6, *values.shape[1:]))
    group.create_array("meta/episode_ends", data=np.cumsum(lengths))
    return root


def robomimic(root, lengths=LENGTHS, next_obs=False):
    root.mkdir(parents=True)
    with h5py.File(root / "demo.hdf5", "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}}
        )
        for e, steps in enumerate(lengths):
            demo = data.create_group(f"demo_{e}")
            observed = {"robot0_eef_pos": states(e, steps + 1), "agentview_image": frames(e, steps + 1)}
            for key, values in (observed | {"object": np.full((steps + 1, 2), 9.0)}).items():
                demo.create_dataset(f"obs/{key}", data=values[:-1], compression="gzip")
                if next_obs:
                    demo[f"next_obs/{key}"] = values[1:]
            demo["actions"] = actions(e, steps).astype(np.float64)
            demo["action_dict/gripper"] = np.ones((steps, 1))
            demo["states"] = np.zeros((steps, 4))
            demo["rewards"] = demo["dones"] = (np.arange(steps) >= steps - 2) * (e % 2)
    return root / "demo.hdf5"


def aloha(root, lengths=LENGTHS, compress=False):
    root.mkdir(parents=True)
    for e, steps in enumerate(lengths):
        with h5py.File(root / f"episode_{e}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = actions(e, steps), states(e, steps)
            file["observations/qvel"] = np.zeros((steps, 3))
            pictures = frames(e, steps)
            if compress:  # as OpenCV does it: the first channel is taken for blue
                jpegs = [encode(frame[..., ::-1], "JPEG") for frame in pictures]
                file["compress_len"] = [[float(len(jpeg)) for jpeg in jpegs]]
                pictures = np.array([list(jpeg.ljust(4000, b"\0")) for jpeg in jpegs], np.uint8)
            file["observations/images/top"] = pictures
    return root


def poses(episode, steps):
    return np.hstack(
        [states(episode, steps), np.random.default_rng(episode).uniform(-3, 3, (steps, 3))]
    ).astype("f4")


def droid_hdf5(root, lengths=LENGTHS):
    for e, steps in enumerate(lengths):
        folder = root / f"lab{e}" / ("failure" if e == 1 else "success") / "day"
        folder.mkdir(parents=True)
        for name in "trajectory.h5", "trajectory_im128.h5":
            with h5py.File(folder / name, "w") as file:
                for group in "action", "observation/robot_state":
                    file[f"{group}/cartesian_position"] = poses(e, steps)
                    file[f"{group}/gripper_position"] = np.arange(steps) / 8
                file["observation/timestamp/robot_state/read_start"] = np.arange(steps)
                file["observation/lang_fixed/language_raw"] = [f"task {e}"] * steps
                for camera in (1, 2) if "im" in name else ():
                    file[f"observation/camera/image/varied_camera_{camera}_left_image"] = frames(e, steps)
    return root


def minari(root, lengths=LENGTHS, storage="hdf5"):
    (data := root / "data").mkdir(parents=True)
    image = {"type": "Box", "dtype": "uint8", "shape": [32, 48, 3]}
    spaces = {"type": "Dict", "subspaces": {"z": {"type": "Box"}, "a": {"type": "Box"}, "view": image}}
    metadata = {"total_episodes": len(lengths), "data_format": storage, "action_space": '{"type": "Box"}'}
    (data / "metadata.json").write_text(json.dumps(metadata | {"observation_space": json.dumps(spaces)}))
    for e, steps in enumerate(lengths):
        state, jpegs = states(e, steps + 1), [encode(frame, "JPEG") for frame in frames(e, steps + 1)]
        ended = (np.arange(steps) == steps - 1) & (e % 2 == 1)
        acted = {"actions": actions(e, steps), "rewards": np.arange(steps) * 1.0, "terminations": ended}
        if storage == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a") as file:
                group = file.create_group(f"episode_{e}")
                group.update(acted | {"observations/z": state[:, :2], "observations/a": state[:, 2:]})
                view = group.create_dataset("observations/view", (steps + 1,), h5py.vlen_dtype(np.uint8))
                for row, jpeg in enumerate(jpegs):
                    view[row] = np.frombuffer(jpeg, np.uint8)
        else:
            seen = [
                {"z": row[:2], "a": row[2:], "view": jpeg} for row, jpeg in zip(state, jpegs, strict=True)
            ]
            padded = {
                key: [*values.tolist(), (values[0] * 0).astype(values.dtype).tolist()]
                for key, values in acted.items()
            }
            write_table(data / str(e) / "part-0.parquet", pa.table(padded | {"observations": seen}))
            (data / str(e) / "metadata.json").write_text("{}")
    return root


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def record(values):
    """One framed tf.train.Example, from lists of bytes and arrays."""
    entries = b""
    for key, value in values.items():
        if isinstance(value, list):
            packed = _field(1, b"".join(_field(1, item) for item in value))
        elif value.dtype.kind == "f":
            packed = _field(2, _field(1, value.astype("<f4").tobytes()))
        else:
            packed = _field(3, _field(1, b"".join(_varint(int(item)) for item in value.flat)))
        entries += _field(1, _field(1, key.encode()) + _field(2, packed))
    framed = b""
    for data in struct.pack("<Q", len(payload := _field(1, entries))), payload:
        crc = google_crc32c.value(data)
        framed += data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
    return framed


def _tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def _group(**features):
    return {"featuresDict": {"features": features}}


def rlds(root, lengths=LENGTHS, droid=False, dummy_last=False, valid=0):
    """Two episodes per shard. The last `valid` ones form the split `val`."""
    (folder := root / "set/1.0.0").mkdir(parents=True)
    image, flag = {"image": {"shape": {}, "dtype": "uint8"}}, _tensor("bool")
    pose = {"cartesian_position": _tensor("float64", 6), "gripper_position": _tensor("float64", 1)}
    seen = {"state": _tensor("float32", 3, encoding="zlib"), "image": image}
    seen = pose | {f"exterior_image_{n}_left": image for n in (1, 2)} if droid else seen
    acted = _group(a=_tensor("float32", 1), b=_tensor("int32", 1), terminate_episode=_tensor("float32"))
    step = _group(
        observation=_group(**seen), action=acted, action_dict=_group(**pose), reward=_tensor("float32")
    )
    step["featuresDict"]["features"] |= {"language_instruction": {"text": {}}}
    step["featuresDict"]["features"] |= dict.fromkeys(["is_first", "is_last", "is_terminal"], flag)
    (folder / "features.json").write_text(json.dumps(_group(steps={"sequence": {"feature": step}})))
    records = []
    for e, steps in enumerate(lengths):
        rows = steps + dummy_last
        real, last = np.arange(rows) < steps, np.arange(rows) == rows - 1
        values = {"action/a": actions(e, rows)[:, 0] * real, "action/b": np.arange(rows) * real}
        values |= {"action/terminate_episode": np.zeros(rows), "reward": 1.0 * real}
        values |= {"is_first": np.arange(rows) == 0, "is_last": last, "is_terminal": last * (e % 2)}
        values |= {"language_instruction": [b"" if e == 2 else b"task %d" % e] * rows}
        values |= {"observation/state": [zlib.compress(row.tobytes()) for row in states(e, rows)]}
        values |= {f"observation/{key}": list(map(encode, frames(e, rows))) for key in seen if "image" in key}
        for group in "observation", "action_dict":
            values[f"{group}/cartesian_position"] = poses(e, rows)
            values[f"{group}/gripper_position"] = np.arange(rows) / 8
        path = b"/lab/%s/day/trajectory.h5" % (b"failure" if e == 1 else b"success")
        records.append(
            record({f"steps/{k}": v for k, v in values.items()} | {"episode_metadata/file_path": [path]})
        )
    splits = []
    for name, chosen in ("val", records[len(records) - valid :]), ("train", records[: len(records) - valid]):
        shards = [chosen[start : start + 2] for start in range(0, len(chosen), 2)]
        splits += [{"name": name, "shardLengths": [str(len(shard)) for shard in shards]}] * bool(shards)
        for index, shard in enumerate(shards):
            (folder / f"set-{name}.tfrecord-{index:05d}-of-{len(shards):05d}").write_bytes(b"".join(shard))
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": "set", "fileFormat": "tfrecord", "splits": splits})
    )
    return folder
