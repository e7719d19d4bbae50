"""HDF5 with one episode per file: ALOHA and DROID."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.formats.base import RawEpisode, Source, number_by_name, succeeded
from canter.buffers.formats.files import reading, some
from canter.buffers.formats.hdf5 import add_arrays, arrays_in, open_hdf5, text
from canter.buffers.formats.images import array_frames

_DROID_TEXT = "observation/lang_fixed/language_raw"
_DROID_STATE = ("cartesian_position", "gripper_position", "joint_positions")


class EpisodeFiles(Source):
    def __init__(self, root: Path, files: list[Path]) -> None:
        super().__init__(root)
        self.files = files
        self.paths = number_by_name(files)
        self.numbers = sorted(self.paths)

    def read(self, number: int) -> RawEpisode:
        with reading(path := self.paths[number]):
            return self._episode(path, open_hdf5(path))

    def check(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        found = (path for path in self.root.rglob("*") if path.suffix.lower() in (".h5", ".hdf5"))
        if broken := sorted(path for path in found if not path.exists()):
            message = f"The links {some(broken)} lead to no file."
            yield message if self.allow_missing else self.disagree(message)

    def frame_files(self, used: Collection[Path]) -> list[Path]:
        return [path for path in self.files if path in used]

    @abstractmethod
    def _episode(self, path: Path, file: Any) -> RawEpisode: ...


class Aloha(EpisodeFiles):
    format = "aloha"
    fps = 50.0
    observation_prefix = "observations/"
    state_keys = ("observations/qpos",)
    action_keys = ("action", "base_action")

    def _episode(self, path: Path, file: Any) -> RawEpisode:
        arrays = arrays_in(file)
        arrays.pop("compress_len", None)  # a JPEG marks its own end, so the padding after it is harmless
        episode = RawEpisode(path, len(arrays["action"]))
        add_arrays(episode, arrays)
        for key, array in arrays.items():
            if key.startswith("observations/images/") and array.ndim < 3:
                episode.columns.pop(key, None)
                episode.other = [other for other in episode.other if other != key]
                episode.cameras[key] = partial(_opencv_frames, array)
        return episode


def _opencv_frames(array: Any) -> Iterator[np.ndarray]:
    """OpenCV encoded these as if they were BGR, so reversing the channels gives back what was recorded."""
    return (frame[..., ::-1] for frame in array_frames(array))


class Droid(EpisodeFiles):
    format = "droid"
    fps = 15.0
    observation_prefix = "observation/robot_state/"
    state_keys = tuple(f"observation/robot_state/{name}" for name in _DROID_STATE)

    def __init__(self, root: Path, files: list[Path]) -> None:
        # DROID's converter puts trajectory_im128.h5 beside trajectory.h5: the same episode, with its cameras.
        converted = {path.parent: path for path in files if path.name.startswith("trajectory_im")}
        chosen = (converted.get(p.parent, p) if p.name.startswith("trajectory") else p for p in files)
        super().__init__(root, list(dict.fromkeys(chosen)))

    def _episode(self, path: Path, file: Any) -> RawEpisode:
        arrays = arrays_in(file)
        episode = RawEpisode(path, len(arrays["action/cartesian_position"]))
        add_arrays(episode, arrays)
        episode.success = bool(file.attrs["success"]) if "success" in file.attrs else succeeded(str(path))
        said = arrays.get(_DROID_TEXT)
        episode.other = [key for key in episode.other if key != _DROID_TEXT]
        episode.instruction = "" if said is None else text(np.ravel(said[0])[0])
        if not np.all(arrays.get("observation/controller_info/movement_enabled", True)):
            episode.problems.append("have steps at which the operator had paused the robot; they are kept")
        if not episode.cameras and path.with_name("recordings").exists():
            episode.problems.append("keep their cameras in recordings/, which is not read")
        return episode

    def entry_name(self, key: str) -> str:
        """As in DROID's RLDS, which has no `robot_state` level."""
        return super().entry_name(key).removeprefix("robot_state.")

    def default_actions(self, columns: Iterable[str]) -> list[str]:
        """Both are required, so that the gripper is never dropped unnoticed."""
        return ["action/cartesian_position", "action/gripper_position"]
