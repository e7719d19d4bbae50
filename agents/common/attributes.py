"""The state that an agent keeps outside its `state_dict()`: torch.optim's, and its plain attributes.

It is found by looking, so that an agent written as ordinary PyTorch resumes exactly with no code for that.
"""

import copy
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.agents.base import Agent
from canter.utils.errors import CanterError

Path = tuple[str | int, ...]  # a module's name, then attributes, keys and indices

_PLAIN = (type(None), int, float, str, np.generic)
_CONTAINERS = (list, tuple, set, deque, dict)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LIBRARIES = ("torch", "torchrl", "tensordict", "transformers")  # whose modules keep their state in tensors
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}
_MISSING = object()


class Attributes:
    def __init__(self, agent: Agent) -> None:
        """Plain values that stay as they are now are not saved, since building the agent gives them again."""
        self.agent = agent
        self._initial = {path: copy.deepcopy(value) for path, value in self._found() if _is_plain(value)}

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return [value for _, value in self._found() if isinstance(value, torch.optim.Optimizer)]

    def state(self) -> list[dict[str, Any]]:
        entries = []
        for path, value in self._found():
            if _is_stateful(value):
                entries.append({"path": list(path), "state": _state_of(value)})
            elif not (_is_plain(value) and self._initial.get(path, _MISSING) == value):
                entries.append({"path": list(path), "value": value})
        return entries

    def restore(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            module, *parents, key = entry["path"]
            try:
                holder = _members(self.agent.get_submodule(module))
                for parent in parents:
                    holder = _members(holder[parent])
                current = holder.get(key) if isinstance(holder, dict) else holder[key]
                if "state" in entry:
                    _load_state(current, entry["state"])
                elif isinstance(current, Tensor) and getattr(entry["value"], "shape", None) == current.shape:
                    current.data = entry["value"].to(current.device)  # an optimiser may hold this very tensor
                else:
                    holder[key] = entry["value"]
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                name = ".".join(map(str, entry["path"])).lstrip(".")
                raise CanterError(
                    f"Cannot restore the agent's `{name}`: {error!r}. Create it in `__init__`, as it was saved."
                ) from error

    def _found(self) -> Iterator[tuple[Path, Any]]:
        agent = self.agent
        elsewhere = [agent.counters, agent.cfg, *agent.modules(), *agent.parameters(), *agent.buffers()]
        seen = set(map(id, elsewhere))
        for name, module in agent.named_modules():
            keys = (
                ["training"] if _library_of(module) in _LIBRARIES else vars(module).keys() - _OF_EVERY_MODULE
            )
            for key in sorted(keys):
                yield from _leaves((name, key), vars(module)[key], seen)


def _leaves(path: Path, value: Any, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """Data is a leaf as a whole. Other containers, and objects of the user's classes, are looked into."""
    if id(value) in seen:
        return
    if _is_data(value, seen) or isinstance(value, Tensor):
        yield path, value
        return
    seen.add(id(value))
    if _is_stateful(value):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves((*path, index), item, seen)
    elif isinstance(value, dict) or _is_users_object(value):
        for key, item in _members(value).items():
            yield from _leaves((*path, key), item, seen)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (
        isinstance(value, _CONTAINERS) and all(map(_is_plain, _items(value)))
    )


def _is_data(value: Any, seen: set[int]) -> bool:
    if isinstance(value, Tensor):
        return id(value) not in seen and not (value.requires_grad and value.is_leaf)
    if isinstance(value, _CONTAINERS):
        return all(_is_data(item, seen) for item in _items(value))
    return isinstance(value, (*_PLAIN, np.ndarray))


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_users_object(value: Any) -> bool:
    """Such as running statistics, but not a logger or a config."""
    outside = _library_of(value) not in (*_LIBRARIES, "canter", "wandb", *sys.stdlib_module_names)
    return isinstance(value, SimpleNamespace) or (outside and hasattr(value, "__dict__"))


def _members(value: Any) -> Any:
    return value if isinstance(value, _CONTAINERS) else vars(value)


def _is_stateful(value: Any) -> bool:
    return isinstance(value, _GENERATORS) or (
        hasattr(value, "load_state_dict") and not isinstance(value, type)
    )


def _state_of(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    return value.state_dict() if hasattr(value, "state_dict") else value.get_state()


def _load_state(value: Any, state: Any) -> None:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        value.set_state(state)
    else:
        value.load_state_dict(state)
