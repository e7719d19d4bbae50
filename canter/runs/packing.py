"""Python data as JSON beside a dict of tensors, so that checkpoints need no pickles."""

from collections import Counter, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES = {"tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "Counter": Counter}


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`, whose arrays are added to `tensors`. What is JSON already stays as it is."""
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
        items = {
            key: item for key, item in value.items() if not callable(item)
        }  # a scheduler's, which it rebuilds
        if all(isinstance(key, str) and key != "$" for key in items) and not isinstance(value, Counter):
            return {key: pack(item, tensors) for key, item in items.items()}
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return {"$": kind, "items": pack([list(pair) for pair in items.items()], tensors)}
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
    if isinstance(data, list):
        return [unpack(item, tensors, device) for item in data]
    if not isinstance(data, dict):
        return data
    if (kind := data.get("$")) is None:
        return {key: unpack(item, tensors, device) for key, item in data.items()}
    if kind == "scalar":
        return np.dtype(data["dtype"]).type(data["value"])
    if kind == "array":
        return tensors[data["name"]].numpy().copy()
    if kind == "tensor":
        return tensors[data["name"]].to("cpu" if data["on_cpu"] else device, copy=True)
    items = unpack(data["items"], tensors, device)
    if kind == "objects":
        return np.array(items, data["dtype"])
    if kind == "deque":
        return deque(items, data["maxlen"])
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)
