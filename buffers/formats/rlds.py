"""RLDS as TFDS writes it (DROID, Open-X): one record per episode, in shards of named splits."""

import math
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.base import MAX_DEPTH, MAX_EPISODES, RawEpisode, Source, succeeded
from canter.buffers.formats.files import files_in, load_json, reading, some
from canter.buffers.formats.images import array_frames, decode_picture, is_camera
from canter.buffers.formats.tfrecord import MAX_RECORD_BYTES, index_records, read_example
from canter.utils.errors import CanterError


@dataclass(frozen=True)
class Leaf:
    shape: tuple[int, ...] = ()
    dtype: str = "string"
    encoding: str = "none"
    image: bool = False  # each value is an encoded picture


class Rlds(Source):
    format = "rlds"
    observation_prefix = "observation"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.files = files_in(root)
        self._records = cache(index_records)
        self.places: list[tuple[Path, int, int]] = []  # each episode's shard, position and that shard's size
        with reading(root / "features.json"):
            self.leaves = dict(_leaves("", load_json(root / "features.json")))
        if "steps/is_first" not in self.leaves:
            raise CanterError(f"{root / 'features.json'} has no steps/is_first, so this is not RLDS.")
        with reading(root / "dataset_info.json"):
            self._list_shards(load_json(root / "dataset_info.json"))
        self.numbers = list(range(len(self.places)))

    def _list_shards(self, info: dict[str, Any]) -> None:
        if info.get("fileFormat", "tfrecord").lower() != "tfrecord":
            raise CanterError(f"{self.root} is stored as {info['fileFormat']}. Only tfrecord can be read.")
        for split in sorted(info["splits"], key=lambda split: split["name"] != "train"):
            first, sizes = len(self.places), [int(size) for size in split.get("shardLengths", [])]
            if first + sum(map(abs, sizes)) > MAX_EPISODES:
                raise ValueError(f"it lists over {MAX_EPISODES} episodes")
            for shard, size in enumerate(sizes):
                index, count = f"{shard:05d}", f"{len(sizes):05d}"
                fields = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
                fields |= {"SHARD_INDEX": index, "NUM_SHARDS": count, "SHARD_X_OF_Y": f"{index}-of-{count}"}
                name = split.get("filepathTemplate") or "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
                for field, value in fields.items():
                    name = name.replace(f"{{{field}}}", value)
                path = self.root / name
                self.places += [(path, position, size) for position in range(size)]
            self.splits[split["name"]] = list(range(first, len(self.places)))

    def check(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        listed = {path for path, _, _ in self.places}
        shards = [path for path in self.files if ".tfrecord" in path.name and path.stat().st_size]
        if unlisted := [path.name for path in shards if path not in listed]:
            yield f"{self.root}: dataset_info.json does not list {some(unlisted)}, which are not read."

    def frame_files(self, used: Collection[Path]) -> list[Path]:
        return [path for path in self.files if path in used or path.suffix == ".json"]

    def read(self, number: int) -> RawEpisode:
        path, position, size = self.places[number]
        with reading(path):
            records = self._records(path)
            if position >= len(records) or len(records) > size:
                raise ValueError(f"it has {len(records)} whole records, but dataset_info.json lists {size}")
            return self._episode(path, read_example(path, *records[position]))

    def _episode(self, path: Path, values: dict[str, Any]) -> RawEpisode:
        count = len(values["steps/is_first"])
        episode = RawEpisode(path, count)
        said = {}
        for stored, leaf in self.leaves.items():
            key = stored.removeprefix("steps/")
            if stored not in values or key == stored:  # ragged, or about the whole episode
                continue
            if leaf.image:
                if leaf.dtype == "uint8":
                    episode.cameras[key] = partial(map, decode_picture, values[stored])
            elif leaf.dtype == "string":
                if re.search(r"instruction(_\d)?$", key) and len(values[stored]) == count:
                    said[key] = [line.decode(errors="replace") for line in values[stored]]
                episode.other.append(key)
            elif is_camera(leaf.shape, np.dtype(leaf.dtype)):
                episode.cameras[key] = partial(_tensor_frames, values[stored], leaf, count)
            else:
                episode.columns[key] = partial(_tensor, values[stored], leaf, count)
        if spoken := next((key for key in sorted(said) if any(said[key])), None):
            episode.instruction = said[spoken]
        episode.other = [key for key in episode.other if key != spoken and any(values[f"steps/{key}"])]
        episode.reward, episode.terminated = episode.flat("reward"), episode.flat("is_terminal")
        if count > 1 and self._ends_with_observation(episode):
            episode.steps, episode.final = count - 1, True
            episode.reward = None if episode.reward is None else episode.reward[:-1]
            # The flag describes an observation, so it belongs to the step that led there.
            episode.terminated = None if episode.terminated is None else episode.terminated[1:]
        for key, value in values.items():
            if re.fullmatch(r"(episode_metadata/)?success", key) and value:
                episode.success = bool(value[0])
            elif key == "episode_metadata/file_path" and value and episode.success is None:
                episode.success = succeeded(value[0].decode(errors="replace"))
        for stored, leaf in self.leaves.items():
            if stored.startswith(("steps/observation", "steps/action")) and stored not in values:
                reason = "is declared in features.json, but is absent or ragged"
                if leaf.dtype == "uint8" or (leaf.dtype != "string" and not leaf.image):
                    episode.withhold(stored.removeprefix("steps/"), reason, camera=leaf.image)
        return episode

    def _ends_with_observation(self, episode: RawEpisode) -> bool:
        """RLDS gives the last step no action or reward, yet robot datasets store real ones there."""
        columns = episode.columns
        if "is_last" not in columns or not columns["is_last"]()[-1]:
            return False
        keys = [*self.default_actions(columns), *columns.keys() & {"reward"}]
        return not any(columns[key]()[-1].any() for key in keys)


def _tensor(values: Any, leaf: Leaf, count: int) -> np.ndarray:
    if leaf.encoding == "none":
        dtype = "float32" if "float" in leaf.dtype else leaf.dtype
        return np.array(values).astype(dtype).reshape(count, *leaf.shape)
    if leaf.encoding == "zlib":  # never unpacked to more than it claims to be
        size = np.dtype(leaf.dtype).itemsize * math.prod(leaf.shape)
        limit = size + 1 if 0 < size < MAX_RECORD_BYTES else MAX_RECORD_BYTES // count
        values = [zlib.decompressobj().decompress(data, limit) for data in values]
    return np.frombuffer(b"".join(values), leaf.dtype).reshape(count, *leaf.shape)


def _tensor_frames(values: Any, leaf: Leaf, count: int) -> Iterator[np.ndarray]:
    return array_frames(_tensor(values, leaf, count))


def _leaves(key: str, node: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, Leaf]]:
    """Walk features.json. Old TFDS wrote {"type", "content"} where new TFDS writes {"<kind>": content}."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its features nest deeper than {MAX_DEPTH} levels")
    kind = node.get("pythonClassName", node.get("type", "")).rpartition(".")[2]
    names = ("content", "featuresDict", "sequence", "tensor", "image", "text")
    content: Any = next((node[name] for name in names if name in node), {})
    if kind == "FeaturesDict" or "featuresDict" in node:
        plain = "content" in node and "proto_cls" not in node
        for name, child in (content if plain else content.get("features", {})).items():
            yield from _leaves(f"{key}/{name}".removeprefix("/"), child, depth + 1)
    elif "feature" in content:
        inner = _leaves(key, content["feature"], depth + 1)
        # A sequence within a step is stored ragged, under other keys.
        yield from inner if key == "steps" else ()
    elif kind == "Text" or "text" in node:
        yield key, Leaf()
    elif "dtype" in content:
        shape = content.get("shape") or []
        shape = shape.get("dimensions", []) if isinstance(shape, dict) else shape
        sizes = tuple(-1 if size is None else int(size) for size in shape)
        encoding = (content.get("encoding") or "none").lower()
        yield key, Leaf(sizes, content["dtype"], encoding, image=kind == "Image" or "image" in node)
