"""Run by another interpreter: `python data_peers.py FUNCTION FOLDER` writes or reads with the real library.

A writer also saves what that library reads back, as an .npz file in FOLDER.
"""

import os
import sys
from pathlib import Path

import numpy as np

LENGTHS = (9, 4, 12, 7, 5)
rng = np.random.default_rng(0)


def pictures(count):
    """Coarse noise, so that no two frames are alike even after compression."""
    return rng.integers(256, size=(count, 8, 12, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)


def lerobot_write(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    camera = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    features = {"observation.images.film": camera | {"dtype": "video"}}
    features |= {"observation.images.still": camera | {"dtype": "image"}}
    for key, shape in ("observation.state", (2, 3)), ("action", (2,)), ("next.reward", (1,)):
        features[key] = {"dtype": "float32", "shape": shape, "names": None}
    sizes = {"video_files_size_in_mb": 0.015, "data_files_size_in_mb": 0.02}
    dataset = LeRobotDataset.create("local/set", 30, features, folder / "set", **sizes)
    for e, steps in enumerate(LENGTHS):
        for t in range(steps):
            frame = {
                key: pictures(1)[0] if "images" in key else rng.normal(size=f["shape"]).astype(np.float32)
                for key, f in features.items()
            }
            dataset.add_frame(frame | {"task": f"tâche {e % 2 + (t > 5)}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    lerobot_read(folder)


def lerobot_read(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for root in sorted(path for path in folder.iterdir() if (path / "meta").exists()):
        dataset = LeRobotDataset("local/set", root, video_backend="pyav")
        rows = [dataset[index] for index in range(len(dataset))]
        columns = {key: np.stack([np.asarray(row[key]) for row in rows]) for key in rows[0]}
        for key in dataset.meta.camera_keys:
            columns[key] = np.rint(columns[key] * 255).astype(np.uint8).transpose(0, 2, 3, 1)
        columns["action mean"] = dataset.meta.stats["action"]["mean"]
        # The default video backend, with a subset of the episodes and a window of actions.
        subset = LeRobotDataset("local/set", root, [1], delta_timestamps={"action": [0, 1 / dataset.fps]})
        columns["window"] = subset[0]["action"].numpy()
        np.savez(root.with_suffix(".npz"), **columns)


def lerobot_write_annotated(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
        "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["dx", "dy"]}},
        "next.cost": {"dtype": "float32", "shape": (1,), "names": None},
        "grid": {"dtype": "float32", "shape": (2, 3), "names": None},
        "note": {"dtype": "string", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("local/set", 30, features, folder / "set", robot_type="arm")
    for e, steps in enumerate(LENGTHS):
        for step in range(steps):
            numbers = {
                k: rng.normal(size=f["shape"]).astype("f4") for k, f in features.items() if k != "note"
            }
            dataset.add_frame(numbers | {"note": f"step {step}", "task": f"task {e % 2}"})
        dataset.save_episode()
    dataset.finalize()


def lerobot_compare(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    source, converted = (LeRobotDataset("local/set", folder / name) for name in ("set", "converted"))
    assert (len(converted), converted.meta.robot_type) == (len(source), "arm")
    assert converted.meta.names["action"] == ["dx", "dy"]
    for index in range(len(source)):
        for key, value in source[index].items():
            np.testing.assert_array_equal(converted[index][key], value, key)


def tfds_write(folder):
    import tensorflow_datasets as tfds

    f = tfds.features
    observation = {
        "state": f.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
        "joints": f.Tensor(shape=(2, 2), dtype=np.int32, encoding="bytes"),
        "image": f.Image(shape=(64, 96, 3), encoding_format="png"),
        "raw": f.Tensor(shape=(64, 96, 3), dtype=np.uint8),
        "depth": f.Image(shape=(4, 4, 1), dtype=np.uint16),
        "points": f.Tensor(shape=(None, None), dtype=np.float32, encoding="bytes"),
        "natural_language_instruction": f.Tensor(shape=(), dtype=np.str_),
    }
    action = {"world_vector": f.Tensor(shape=(3,), dtype=np.float64), "gripper": f.Scalar(np.int64)}
    step = {"observation": observation, "action": action, "reward": np.float32}
    step |= dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)

    class Arm(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"steps": f.Dataset(step), "episode_metadata": {"file_path": f.Text()}}
            return tfds.core.DatasetInfo(builder=self, features=f.FeaturesDict(features))

        def _split_generators(self, _):
            return {name: self._generate_examples() for name in ("test", "train")}

        def _generate_examples(self):
            for e, count in enumerate(LENGTHS):
                steps = [
                    {
                        "observation": {
                            "state": rng.normal(size=3),
                            "joints": rng.integers(-9, 9, (2, 2), np.int32),
                            "image": pictures(1)[0],
                            "raw": pictures(1)[0],
                            "depth": np.ones((4, 4, 1), np.uint16),
                            "points": np.ones((t + 1, 2), np.float32),
                            "natural_language_instruction": f"tâche {e}",
                        },
                        "action": {"world_vector": rng.normal(size=3), "gripper": -t},
                        "reward": t,
                        **{"is_first": t == 0, "is_last": t == count - 1, "is_terminal": t == count - 1},
                    }
                    for t in range(count)
                ]
                yield e, {"steps": steps, "episode_metadata": {"file_path": "a/success/b"}}

    builder = Arm(data_dir=folder / "set")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    )
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    episodes = tfds.as_numpy(builder.as_dataset("train+test", read_config=in_order))
    steps = [{**s["observation"], **s["action"], "reward": s["reward"]} for e in episodes for s in e["steps"]]
    np.savez(folder / "set.npz", **{key: [s[key] for s in steps] for key in steps[0] if key != "points"})


def minari_write(folder):
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    pair = spaces.Tuple([spaces.Box(-9, 9, (2, 2)), spaces.Discrete(50)])
    view = spaces.Box(0, 255, (64, 96, 3), np.uint8)
    space = spaces.Dict({"pair": pair, "view": view, "mission": spaces.Text(9)})
    for storage, jpeg in ("hdf5", True), ("arrow", True), ("parquet", False):
        buffers = []
        for e, steps in enumerate(LENGTHS):
            seen = {"pair": (rng.normal(size=(steps + 1, 2, 2)).astype(np.float32), np.arange(steps + 1))}
            seen |= {"view": pictures(steps + 1), "mission": [f"go{e}"] * (steps + 1)}
            last = np.arange(steps) == steps - 1
            acted = rng.normal(size=(steps, 2)).astype(np.float32), rng.normal(size=steps)
            buffers.append(
                EpisodeBuffer(e, None, None, seen, *acted, last & (e % 2 == 1), last & (e % 2 == 0))
            )
        options = {"observation_space": space, "action_space": spaces.Box(-9, 9, (2,)), "jpeg_encoding": jpeg}
        dataset = minari.create_dataset_from_buffers(f"{storage}-v0", buffers, data_format=storage, **options)
        rows = [
            {
                "state": np.stack([spaces.flatten(pair[0], row) for row in e.observations["pair"][0]]),
                "count": e.observations["pair"][1],
                **{key: e.observations[key] for key in ("view", "mission")},
                **{key: getattr(e, key) for key in ("actions", "rewards", "terminations")},
            }
            for e in dataset.iterate_episodes()
        ]
        np.savez(
            folder / f"{storage}.npz", **{key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        )


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
