"""What the HDF5 formats share."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from canter.buffers.formats.base import RawEpisode
from canter.buffers.formats.files import reading
from canter.buffers.formats.images import array_frames, is_camera
from canter.utils.errors import require

Arrays = dict[str, Any]


def open_hdf5(path: Path) -> Any:
    """The file stays open while any of its arrays is referred to."""
    h5py = require("h5py", "data")
    with reading(path):
        return h5py.File(path, "r", locking=False)  # many cluster file systems refuse HDF5's locks


def arrays_in(group: Any) -> Arrays:
    """Every array below `group`, by its path."""
    arrays: Arrays = {}
    group.visititems(lambda key, item: arrays.update({key: item}) if getattr(item, "shape", None) else None)
    return arrays


def add_arrays(episode: RawEpisode, arrays: Arrays, encoded: Collection[str] = (), start: int = 0) -> None:
    """Offer the rows from `start` on as columns and cameras. Those in `encoded` may hold JPEGs."""
    for key, array in arrays.items():
        if is_camera(array.shape[1:], array.dtype) or key in encoded:
            episode.cameras[key] = partial(array_frames, array, start)
        elif array.dtype.kind in "biuf":
            episode.columns[key] = partial(array.__getitem__, slice(start, None))


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
