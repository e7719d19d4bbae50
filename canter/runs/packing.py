"""Python data as JSON beside a dict of tensors, so that checkpoints need no pickles."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.utils.errors import CanterError

_SEQUENCES = {"tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict, deque)}  # of a defaultdict


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`, whose arrays are added to `tensors`. What is JSON already stays as it is."""
    if (names := _fields(type(value))) is not None:
        kind = type(value)
        items = value.value if isinstance(value, Enum) else [getattr(value, name) for name in names]
        return {"$": "record", "class": [kind.__module__, kind.__qualname__], "items": pack(items, tensors)}
    if isinstance(value, np.generic):
        return {"$": "scalar", "dtype": value.dtype.str, "value": value.item()}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        return {"$": "objects", "items": pack(value.tolist(), tensors), "dtype": value.dtype.str}
    if isinstance(value, Tensor | np.ndarray):
        name = f"packed.{len(tensors)}"
        if isinstance(value, np.ndarray):
            tensors[name] = torch.from_numpy(value.copy())
            return {"$": "array", "name": name}
        tensors[name] = value.detach().clone()
        return {"$": "tensor", "name": name, "on_cpu": value.is_cpu}
    if isinstance(value, dict):
        # A scheduler's state holds functions, which it rebuilds.
        kept = {key: item for key, item in value.items() if not callable(item)}
        if type(value) is dict and all(type(key) is str and key != "$" for key in kept):
            return {key: pack(item, tensors) for key, item in kept.items()}
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        pairs = pack([list(pair) for pair in kept.items()], tensors)
        name = type(value).__name__
        return {"$": name if name in _MAPPINGS else "dict", "items": pairs, "factory": factory}
    if not isinstance(value, list | tuple | set | deque):
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    listed = [pack(item, tensors) for item in value]
    if isinstance(value, deque):
        return {"$": "deque", "items": listed, "maxlen": value.maxlen}
    return (
        listed
        if isinstance(value, list)
        else {"$": "set" if isinstance(value, set) else "tuple", "items": listed}
    )


def unpack(data: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """The inverse of `pack`. Tensors that were not on the CPU go to `device`."""
    _loaded.cache_clear()  # a notebook defines its classes again and again
    return _unpack(data, tensors, device)


def _unpack(data: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if isinstance(data, list):
        return [_unpack(item, tensors, device) for item in data]
    if not isinstance(data, dict):
        return data
    if (kind := data.get("$")) is None:
        return {key: _unpack(item, tensors, device) for key, item in data.items()}
    if kind == "scalar":
        return np.dtype(data["dtype"]).type(data["value"])
    if kind == "array":
        return tensors[data["name"]].numpy().copy()
    if kind == "tensor":
        return tensors[data["name"]].to("cpu" if data["on_cpu"] else device, copy=True)
    items = _unpack(data["items"], tensors, device)
    if kind == "objects":
        return np.array(items, data["dtype"])
    if kind == "record":
        return _record(items, *data["class"])
    if data.get("factory") in _FACTORIES:
        return defaultdict(_FACTORIES[data["factory"]], items)
    if kind == "deque":
        return deque(items, data["maxlen"])
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)


def _fields(kind: type) -> list[str] | None:
    """Of the only classes that a checkpoint can name: enums, named tuples and dataclasses."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return (
        [] if issubclass(kind, Enum) else getattr(kind, "_fields", None) if issubclass(kind, tuple) else None
    )


def _record(items: Any, module: str, name: str) -> Any:
    """Its class must be loaded already, and no constructor runs. A plugin's module may have been renamed."""
    found = _loaded(name)
    if not found:
        raise CanterError(f"This checkpoint holds a {name}, which the agent's code no longer defines.")
    kind = ([kind for kind in found if kind.__module__ == module] or found)[-1]
    if issubclass(kind, Enum):
        return kind(items)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    record: Any = object.__new__(kind)
    for field, item in zip(_fields(kind) or (), items, strict=True):
        object.__setattr__(record, field, item)
    return record


@cache
def _loaded(name: str) -> list[type]:
    return [kind for kind in _classes(object) if kind.__qualname__ == name and _fields(kind) is not None]


def _classes(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from _classes(kind)
