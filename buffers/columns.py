"""The column syntax of the config, `key[:start:stop][:rotation]`, and rotations as six numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch

import numpy as np

from canter.buffers.formats.base import DROP_COLUMN, RawEpisode, short_name
from canter.utils.errors import CanterError, unknown

ROTATIONS = {"euler": 3, "axis_angle": 3, "quat_xyzw": 4, "quat_wxyz": 4}
_PICTURE_MARKS = (b"\xff\xd8\xff", b"\x89PNG")


def find_key(name: str, keys: Iterable[str], kind: str) -> str:
    """The file's key for a name, which may leave out a prefix such as `obs/` or `observation.images.`."""
    keys = list(keys)
    found = [name] if name in keys else [key for key in keys if short_name(key).lower() == name.lower()]
    if len(found) != 1:
        raise unknown(kind, name, found or keys)
    return found[0]


def expand(text: str, keys: Iterable[str]) -> list[str]:
    """A key with `*` stands for all that match it, which may be none."""
    name, colon, rest = text.partition(":")
    if "*" not in name:
        return [text]
    found = [key for key in sorted(keys) if fnmatch(key, name) or fnmatch(short_name(key), name)]
    return [key + colon + rest for key in found]


@dataclass(frozen=True)
class Column:
    key: str
    start: int | None = None
    stop: int | None = None
    rotation: str | None = None

    @classmethod
    def parse(cls, text: str, keys: Iterable[str], kind: str) -> "Column":
        parts = re.fullmatch(r"([^:]+)(?::(-?\d{1,9})?:(-?\d{1,9})?)?(?::([a-z_]+))?", text.strip())
        if parts is None:
            raise CanterError(f"Cannot parse the {kind} '{text}'. Write key, key:0:3 or key:3:6:euler.")
        name, start, stop, rotation = parts.groups()
        if rotation is not None and rotation not in ROTATIONS:
            raise unknown(f"rotation of the {kind}", rotation, ROTATIONS)
        low, high = (None if end is None else int(end) for end in (start, stop))
        return cls(find_key(name, keys, kind), low, high, rotation)

    def __str__(self) -> str:
        ends = ["" if end is None else str(end) for end in (self.start, self.stop)]
        return ":".join([self.key, *(ends if any(ends) else []), *filter(None, [self.rotation])])

    def stored(self, episode: RawEpisode) -> np.ndarray:
        """The whole column as [rows, width], with one row per step and perhaps the final observation's."""
        where = f"{episode.file}: '{self.key}'"
        if self.key not in episode.columns:
            raise CanterError(f"{where} is absent, though other episodes have it.")
        try:
            values = np.asarray(episode.columns[self.key]())
        except ValueError as error:
            raise CanterError(
                f"{where} does not fit the episode's {episode.steps} steps: {error}."
            ) from error
        if len(values) not in (episode.steps, episode.steps + episode.final):
            raise CanterError(f"{where} has {len(values)} rows for an episode of {episode.steps} steps.")
        values = values.reshape(len(values), -1)
        if values.dtype == np.uint8 and all(row[:4].tobytes().startswith(_PICTURE_MARKS) for row in values):
            raise CanterError(f"{where} holds the bytes of encoded pictures, not numbers. {DROP_COLUMN}")
        return values

    def read(self, episode: RawEpisode) -> np.ndarray:
        """The chosen numbers, as finite float32 [rows, width]."""
        where, values = f"{episode.file}: '{self.key}'", self.stored(episode)
        width = values.shape[1]
        values = values[:, self.start : self.stop]
        if not values.size or max(abs(self.start or 0), abs(self.stop or 0)) > width:
            raise CanterError(f"{where} has {width} numbers, so it has no slice {self.start}:{self.stop}.")
        if self.rotation:
            if values.shape[1] != ROTATIONS[self.rotation]:
                raise CanterError(
                    f"{where} gives {values.shape[1]} numbers, which cannot be one {self.rotation} rotation."
                )
            values = rotation_6d(values.astype(np.float64), self.rotation)
        return finite(values, where)


def finite(values: np.ndarray, where: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise CanterError(f"{where} is NaN or infinite at step {np.argwhere(~np.isfinite(values))[0, 0]}.")
    return values


def rotation_6d(values: np.ndarray, kind: str) -> np.ndarray:
    """The first two rows of each rotation's matrix. Euler angles turn about the fixed x, y and z in turn.

    SciPy is not used, because it rounds differently near zero, which would change datasets' fingerprints.
    """
    if kind == "euler":
        (cx, cy, cz), (sx, sy, sz) = np.cos(values.T), np.sin(values.T)
        first = [cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx]
        second = [sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx]
        return np.stack(first + second, axis=1)
    if kind == "axis_angle":
        angle = np.linalg.norm(values, axis=1, keepdims=True)
        values = np.hstack([values * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2)])
    elif kind == "quat_wxyz":
        values = np.roll(values, -1, axis=1)
    with np.errstate(invalid="ignore"):  # a zero quaternion becomes NaN, which is then reported
        x, y, z, w = values.T / np.linalg.norm(values, axis=1)
    first = [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)]
    second = [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)]
    return np.stack(first + second, axis=1)
