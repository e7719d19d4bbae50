"""The one checkpoint writer.

A checkpoint is a folder that appears whole, by one rename. Replay rows go to files in `replay/` that
checkpoints share, so each save writes only the rows that are new.
"""

import json
import logging
import shutil
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from canter.buffers.replay import Replay
from canter.runs.run import FORMAT_VERSION, check_version
from canter.runs.segments import load_rows, save_new_rows
from canter.runs.weights import tensor_bytes
from canter.utils.errors import CanterError
from canter.utils.files import read_json, sync_folder, write_atomic, write_json

log = logging.getLogger(__name__)

POLICY, TRAINING, STATE = "policy.safetensors", "training.safetensors", "state.json"
RESUMABLE = 2


@dataclass
class Snapshot:
    policy: dict[str, Tensor]
    training: dict[str, Tensor]
    state: dict[str, Any]  # JSON
    links: dict[str, int]  # best* and the checkpoint that each points to


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.dir = run_dir, run_dir / "checkpoints"
        self.segments: dict[str, list[dict[str, Any]]] = {}  # of each replay buffer, as last saved or loaded

    def numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.dir.glob("*") if path.name.isdecimal())

    def save(self, number: int, snapshot: Snapshot, replays: Mapping[str, Replay]) -> None:
        staging, folder = self.dir / ".saving", self.dir / str(number)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        segments = {
            name: save_new_rows(self.run_dir, name, replay, self.segments.get(name, []))
            for name, replay in replays.items()
        }
        files = {
            name: _write(staging / name, tensor_bytes(tensors))
            for name, tensors in ((POLICY, snapshot.policy), (TRAINING, snapshot.training))
        }
        contents = {"files": files, "replay": segments, "links": snapshot.links, "state": snapshot.state}
        write_json(staging / STATE, {"format_version": FORMAT_VERSION, "crc32": _crc(contents), **contents})
        if (
            folder.exists()
        ):  # nothing was learnt since the last save; `tidy` undoes this if we are killed here
            folder.rename(self.dir / f".{number}.replaced")
        staging.rename(folder)
        sync_folder(self.dir)
        self.segments = segments
        self.tidy()
        self.link(number, snapshot.links)

    def link(self, last: int, links: Mapping[str, int]) -> None:
        for name, number in {"last": last, **links}.items():
            link, new = self.dir / name, self.dir / ".link"
            if link.is_dir() and not link.is_symlink():  # a copy of the run that followed its links
                shutil.rmtree(link)
            new.unlink(missing_ok=True)
            new.symlink_to(str(number))
            new.replace(link)

    def tidy(self) -> None:
        """Finish or undo the replacement of a checkpoint."""
        for replaced in self.dir.glob(".*.replaced"):
            folder = self.dir / replaced.name.split(".")[1]
            if folder.exists():
                shutil.rmtree(replaced)
            else:
                replaced.rename(folder)

    def prune(self, keep: int, pinned: Collection[int]) -> None:
        """Keep the newest `keep`, the best and the pinned. Only the newest two keep what resuming needs."""
        numbers = self.numbers()
        wanted, files = {*numbers[-keep:], *pinned}, set[str]()
        for number in numbers[-RESUMABLE:]:
            try:
                contents = self._contents(number)
            except _Damaged:
                continue
            wanted.update(contents["links"].values())
            files.update(segment["file"] for segments in contents["replay"].values() for segment in segments)
        for number in numbers[:-RESUMABLE]:
            (self.dir / str(number) / TRAINING).unlink(missing_ok=True)
            if number not in wanted:
                shutil.rmtree(self.dir / str(number))
        for path in self.run_dir.glob("replay/*"):
            if f"replay/{path.name}" not in files:
                path.unlink()

    def newest(self) -> tuple[int, Snapshot] | None:
        """The newest checkpoint that is whole, or None if none was ever saved. Changes no file."""
        problems = []
        for number in reversed(self.numbers()[-RESUMABLE:]):
            try:
                contents = self._contents(number)
                policy, training = (
                    safetensors.torch.load(_read(self.dir / str(number) / name, contents["files"][name]))
                    for name in (POLICY, TRAINING)
                )
                for segments in contents["replay"].values():
                    for segment in segments:
                        _read(self.run_dir / segment["file"], segment["crc32"])
            except _Damaged as problem:
                problems.append(str(problem))
                continue
            if problems:
                log.warning(f"The newest checkpoint is damaged: {problems[0]}. Falling back to {number}.")
            self.segments = contents["replay"]
            return number, Snapshot(policy, training, contents["state"], contents["links"])
        if problems:
            raise CanterError(
                f"No checkpoint can resume: {'; '.join(dict.fromkeys(problems))}. To start a new run from the "
                f"saved weights, with an empty replay buffer, set checkpoint={self.run_dir} and another run_dir."
            )
        return None

    def fill(self, name: str, replay: Replay) -> None:
        """Load the rows of the checkpoint that `newest` returned."""
        load_rows(self.run_dir, replay, self.segments[name])

    def set_aside_after(self, number: int) -> None:
        """Move damaged checkpoints out of the way of the ones that the resumed run will save."""
        for later in self.numbers():
            if later > number:
                shutil.rmtree(self.dir / f"{later}.damaged", ignore_errors=True)
                (self.dir / str(later)).rename(self.dir / f"{later}.damaged")

    def _contents(self, number: int) -> dict[str, Any]:
        path = self.dir / str(number) / STATE
        try:
            contents = read_json(path)
            version, crc = contents.pop("format_version"), contents.pop("crc32")
        except (FileNotFoundError, ValueError, KeyError) as error:
            raise _Damaged(f"{path} is missing or unreadable") from error
        check_version(version, path)
        if _crc(contents) != crc:
            raise _Damaged(f"{path} does not match its checksum")
        return contents


class _Damaged(Exception):
    pass


def _crc(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents).encode())


def _write(path: Path, data: bytes) -> int:
    write_atomic(path, data)
    return zlib.crc32(data)


def _read(path: Path, crc: int) -> bytes:
    if not path.is_file():
        raise _Damaged(f"{path} is missing")
    data = path.read_bytes()
    if zlib.crc32(data) != crc:
        raise _Damaged(f"{path} does not match its checksum")
    return data
