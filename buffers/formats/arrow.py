"""Arrow columns as NumPy arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from canter.buffers.formats.images import DROP_CAMERA, array_frames, decode_picture
from canter.utils.errors import CanterError, require


def is_numeric(kind: Any) -> bool:
    types = require("pyarrow", "data").types
    while hasattr(kind := getattr(kind, "storage_type", kind), "value_type"):
        kind = kind.value_type
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def to_numpy(column: Any, where: str) -> np.ndarray:
    """[rows, ...] from a column of numbers or nested lists of them, whatever types it was declared with."""
    array = column.combine_chunks()
    shape = [len(array)]
    while not array.null_count and hasattr(array := getattr(array, "storage", array), "value_lengths"):
        lengths = np.unique(array.value_lengths().to_numpy())
        if len(lengths) > 1:
            raise CanterError(f"{where} has rows of {lengths[0]} and of {lengths[-1]} numbers.")
        shape.append(lengths.max(initial=0))
        array = array.flatten()
    if array.null_count:
        raise CanterError(f"{where} has empty cells.")
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def pictures(column: Any, where: str, shape: Sequence[int] = ()) -> Iterator[np.ndarray]:
    """Frames from {bytes, path} structs, bare bytes, or lists of pixels: nested, or flat of `shape`."""
    if is_numeric(column.type):
        pixels = to_numpy(column, where)
        yield from array_frames(pixels if pixels.ndim == 4 else pixels.reshape(-1, *shape))
        return
    for cell in column:
        data = cell.as_py()
        data = data["bytes"] if isinstance(data, dict) else data
        if not isinstance(data, bytes):
            raise CanterError(f"{where} does not hold its pictures. {DROP_CAMERA}")
        yield decode_picture(data)
