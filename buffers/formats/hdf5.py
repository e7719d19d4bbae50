"""What the HDF5 formats share."""

import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from canter.buffers.formats.base import MAX_DEPTH, RawEpisode
from canter.buffers.formats.files import check_file, reading
from canter.buffers.formats.images import array_frames, is_camera
from canter.utils.errors import CanterError, require

MAX_MEMBERS = 10**4  # of an episode's groups, together
Arrays = dict[str, Any]


def open_hdf5(path: Path) -> Any:
    """The file stays open while any of its arrays is referred to."""
    h5py = require("h5py", "data")
    with reading(path):
        return h5py.File(path, "r", locking=False)  # many cluster file systems refuse HDF5's locks


def arrays_in(group: Any) -> Arrays:
    """Every array below `group`, by its path. Unlike h5py's own walk, this follows links."""
    arrays: Arrays = {}
    for count, (key, item) in enumerate(_members(group), 1):
        if count > MAX_MEMBERS or key.count("/") > MAX_DEPTH:
            limits = f"nest deeper than {MAX_DEPTH} levels or have over {MAX_MEMBERS} members"
            raise CanterError(f"{group.file.filename}: the groups in {group.name} {limits}.")
        if item is None:
            raise CanterError(f"{group.file.filename}: '{key}' links to something that is missing.")
        if getattr(item, "shape", None):
            arrays[key] = item
    return arrays


def _members(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name in sorted(group):
        yield prefix + name, (item := group.get(name))
        if hasattr(item, "keys"):
            yield from _members(item, f"{prefix}{name}/")


def _files_of(array: Any) -> list[Path]:
    """The files that hold an array: its own, and those of a virtual or externally stored one."""
    own = Path(os.fsdecode(require("h5py", "data").h5f.get_name(array.id)))
    others = [Path(name).resolve() for name, _, _ in array.external or ()]
    if array.is_virtual:
        names = {source.file_name for source in array.virtual_sources()} - {"."}
        others += [own.parent / name for name in sorted(names)]
    for path in others:
        check_file(path)  # HDF5 would give the fill value instead
    return [own, *others]


def add_arrays(episode: RawEpisode, arrays: Arrays, encoded: Collection[str] = (), start: int = 0) -> None:
    """Offer the rows from `start` on as columns and cameras. Those in `encoded` may hold JPEGs."""
    for key, array in arrays.items():
        episode.linked += [path for path in _files_of(array) if path != episode.file]
        if is_camera(array.shape[1:], array.dtype) or key in encoded:
            episode.cameras[key] = partial(array_frames, array, start)
        elif array.dtype.kind in "biuf":
            episode.columns[key] = partial(array.__getitem__, slice(start, None))
        else:
            episode.other.append(key)


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
