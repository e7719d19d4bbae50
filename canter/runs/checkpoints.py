"""The one checkpoint writer.

A checkpoint is a folder that appears whole, by one rename. Replay rows go to files in `replay/` that
checkpoints share, so each save writes only the rows that are new. Files that canter did not write are
never deleted, wherever they lie.
"""

import filecmp
import itertools
import json
import logging
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from canter.buffers.replay import Replay
from canter.runs.links import FILES, LINKS, POLICY, STATE, TRAINING, copies, numbers, pointed_at, write_link
from canter.runs.run import FORMAT_VERSION, check_version
from canter.runs.segments import load_rows, save_new_rows
from canter.runs.status import read_status
from canter.runs.weights import tensor_bytes
from canter.utils.errors import CanterError
from canter.utils.files import read_json, sync_folder, write_atomic, write_json

log = logging.getLogger(__name__)

RESUMABLE = 2
_SEGMENT = re.compile(r"\.?(.+)-\d+-\d+\.safetensors(\.\d+\.partial)?")


@dataclass
class Snapshot:
    policy: dict[str, Tensor]
    training: dict[str, Tensor]
    state: dict[str, Any]  # JSON
    links: dict[str, int]  # the number of the checkpoint that each best* name points to


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.dir = run_dir, run_dir / "checkpoints"
        self.segments: dict[str, list[dict[str, Any]]] = {}  # of each replay buffer, as last saved or loaded

    def numbers(self) -> list[int]:
        return numbers(self.dir)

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
        contents = {
            "number": number,
            "files": files,
            "replay": segments,
            "links": snapshot.links,
            "state": snapshot.state,
        }
        write_json(staging / STATE, {"format_version": FORMAT_VERSION, "crc32": _crc(contents), **contents})
        # There has been no update since the last save. If the process is killed here, `tidy` undoes the rename.
        if folder.exists():
            folder.rename(self.dir / f".{number}.replaced")
        staging.rename(folder)
        sync_folder(self.dir)
        self.segments = segments
        self.tidy()
        self.link(number, snapshot.links)

    def link(self, last: int, links: Mapping[str, int]) -> None:
        self._clear_copies()
        for name, number in {"last": last, **links}.items():
            path = self.dir / name
            if path.is_file() and not path.is_symlink() and pointed_at(path) is None:
                _set_aside(path, "kept")
            write_link(path, number)

    def tidy(self) -> None:
        """Finish or undo the replacement of a checkpoint."""
        for replaced in self.dir.glob(".[0-9]*.replaced"):
            folder = self.dir / replaced.name.split(".")[1]
            if not folder.exists():
                replaced.rename(folder)
                continue
            for path in list(replaced.iterdir()):
                if path.name not in FILES:
                    path.rename(folder / path.name)
            _delete(replaced)

    def prune(self, keep: int, pinned: Collection[int]) -> None:
        """Keep the newest `keep`, the best and the pinned. Only the newest two keep what resuming needs."""
        numbers = self.numbers()
        linked = [pointed_at(path) for path in self.dir.iterdir() if path.is_symlink()]  # also by the user
        wanted, files = {*numbers[-keep:], *pinned, *linked}, set[str]()
        for number in numbers[-RESUMABLE:]:
            try:
                contents = _contents(self.dir / str(number))
            except _Damaged:
                continue
            wanted.update(contents["links"].values())
            files.update(segment["file"] for segments in contents["replay"].values() for segment in segments)
        for number in numbers[:-RESUMABLE]:
            if (folder := self.dir / str(number)).is_symlink():  # the user has moved it, to keep it
                continue
            (folder / TRAINING).unlink(missing_ok=True)
            if number not in wanted:
                _delete(folder)
        for path in self.run_dir.glob("replay/*"):
            segment = _SEGMENT.fullmatch(path.name)
            if segment and segment[1].startswith(tuple(self.segments)) and f"replay/{path.name}" not in files:
                path.unlink()

    def newest(self) -> tuple[int, Snapshot] | None:
        """The newest checkpoint that is whole, or None if none was ever saved. Changes no file."""
        folders = {number: path for path, number in copies(self.dir).items() if number is not None}
        folders |= {number: self.dir / str(number) for number in self.numbers()}
        problems = []
        for number in sorted(folders, reverse=True)[:RESUMABLE]:
            try:
                contents = _contents(folders[number])
                policy, training = (
                    safetensors.torch.load(_read(folders[number] / name, contents["files"][name]))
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
        if not problems and not self._has_saved():
            return None
        cause = "; ".join(dict.fromkeys(problems)) or f"those that the run saved are gone from {self.dir}"
        advice = (
            f"To start a new run from the saved weights, with an empty replay buffer, set checkpoint={self.run_dir} and"
            if any(self.dir.glob(f"[!.]*/{POLICY}"))
            else "To start again, set"
        )
        raise CanterError(f"No checkpoint can resume: {cause}. {advice} another run_dir.")

    def fill(self, name: str, replay: Replay) -> None:
        """Load the rows of the checkpoint that `newest` returned."""
        load_rows(self.run_dir, replay, self.segments[name])

    def set_aside_after(self, number: int) -> None:
        """Move damaged checkpoints out of the way of the ones that the resumed run will save."""
        self._clear_copies()
        for later in self.numbers():
            if later > number:
                _set_aside(self.dir / str(later), "damaged")

    def _has_saved(self) -> bool:
        """Whether starting again would replace results. The status gets its `progress` with the first save."""
        status, metrics = read_status(self.run_dir), self.run_dir / "metrics.jsonl"
        if "progress" in status or any(path.name in LINKS for path in self.dir.glob("*")):
            return True
        return (not status or "damaged" in status) and metrics.is_file() and metrics.stat().st_size > 0

    def _clear_copies(self) -> None:
        """Make room for links where a copy of the run has folders. Only a duplicate is deleted."""
        for copy, number in copies(self.dir).items():
            original, names = self.dir / str(number), [path.name for path in copy.iterdir()]
            if number is not None and not original.exists():
                copy.rename(original)
            elif filecmp.cmpfiles(copy, original, names, shallow=False)[0] == names:
                shutil.rmtree(copy)
            else:
                _set_aside(copy, "kept")


def _delete(checkpoint: Path) -> None:
    for name in FILES:
        (checkpoint / name).unlink(missing_ok=True)
    with suppress(OSError):  # the user has put something there
        checkpoint.rmdir()


def _set_aside(path: Path, label: str) -> None:
    names = (path.with_name(f"{path.name}.{label}{count or ''}") for count in itertools.count())
    path.rename(next(name for name in names if not name.exists()))


def _contents(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / STATE
    try:
        contents = read_json(path)
        version, crc = contents.pop("format_version"), contents.pop("crc32")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _Damaged(f"{path} is missing or unreadable") from error
    check_version(version, path)
    if _crc(contents) != crc:
        raise _Damaged(f"{path} does not match its checksum")
    # A resume writes these links and reads these files, so they must not lead out of the run.
    files = [Path(segment["file"]) for segments in contents["replay"].values() for segment in segments]
    has_links = all(name in LINKS and type(number) is int for name, number in contents["links"].items())
    if not has_links or any(file.is_absolute() or ".." in file.parts for file in files):
        raise _Damaged(f"{path} names files outside the run")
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
