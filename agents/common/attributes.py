"""The state that an agent keeps outside its `state_dict()`: torch.optim's, and its plain attributes.

It is found by looking, so that an agent written as ordinary PyTorch resumes exactly with no code for that.
"""

import copy
import dataclasses
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.utils.errors import CanterError
from canter.utils.options import Config

log = logging.getLogger(__name__)

Path = tuple[str | int, ...]  # a module's name, then attributes, keys and indices

_PLAIN = (type(None), int, float, str, np.generic, Enum)
_MUTABLE = (list, set, deque, dict)
_CONTAINERS = (*_MUTABLE, tuple)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LIBRARIES = ("torch", "torchrl", "tensordict", "transformers")  # whose modules keep their state in tensors
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}
_MISSING = object()


class Attributes:
    """Of an agent or a policy, as just built. Plain values that stay as they are now are not saved."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner = owner
        self._built = dict(self._found())
        self._unchanged = {
            path: copy.deepcopy(value) for path, value in self._built.items() if _is_plain(value)
        }
        self._learns = {name: weight.requires_grad for name, weight in owner.named_parameters()}
        self._holders = {path[:end] for path in self._built for end in range(1, len(path))}
        self._warned: set[Path] = set()

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return [value for _, value in self._found() if isinstance(value, torch.optim.Optimizer)]

    def state(self) -> list[dict[str, Any]]:
        entries, paths = self._weights(), dict[int, Path]()
        for path, value in self._found():
            if _is_plain(value) and self._unchanged.get(path, _MISSING) == value:
                continue
            self._unchanged.pop(path, None)  # an actor must also hear that a value went back
            self._warn_if_unbuilt(path, value)
            entry: dict[str, Any] = {"path": list(path)}
            if _is_stateful(value):
                entry["state"] = _state_of(value)
            else:
                entry |= {
                    "value": value,
                    "replaced": _is_mutable(value) and value is not self._built.get(path),
                }
                if _is_mutable(value) and (first := paths.setdefault(id(value), path)) != path:
                    entry["alias"] = list(first)
            entries.append(entry)
        return entries

    def _weights(self) -> list[dict[str, Any]]:
        """Those that were frozen or thawed, or that may be accumulating gradients."""
        return [
            {"weight": name, "requires_grad": weight.requires_grad, "grad": weight.grad}
            for name, weight in self.owner.named_parameters()
            if weight.grad is not None or weight.requires_grad != self._learns.get(name)
        ]

    def _warn_if_unbuilt(self, path: Path, value: Any) -> None:
        is_late = _is_stateful(value) and not _is_stateful(self._built.get(path))
        if (is_late or path[:-1] not in self._holders) and path[:2] not in self._warned:
            self._warned.add(path[:2])
            log.warning(
                f"The agent's `{_name(path[:2])}` holds an object that `__init__` did not create, so this run "
                "cannot be resumed. Create it there, or make it a dataclass."
            )

    def restore(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            try:
                if "weight" in entry:
                    weight = self.owner.get_parameter(entry["weight"]).requires_grad_(entry["requires_grad"])
                    weight.grad = None if entry["grad"] is None else entry["grad"].to(weight)
                else:
                    self._restore(entry)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise CanterError(
                    f"Cannot restore the agent's `{entry.get('weight') or _name(entry['path'])}`: {error!r}. "
                    "Create it in `__init__`, as it was saved."
                ) from error

    def _restore(self, entry: dict[str, Any]) -> None:
        *parents, key = entry["path"]
        holder = self._at(parents)
        members = _members(holder)
        current = members.get(key) if isinstance(members, dict) else members[key]
        if "state" in entry:
            _load_state(current, entry["state"])
            return
        value = self._at(entry["alias"]) if "alias" in entry else entry["value"]
        if value is not current and not entry.get("replaced"):
            value = _refilled(current, value)  # an optimiser or a closure may hold this very object
        if value is not current:
            _put(holder, key, value)

    def _at(self, path: list[Any]) -> Any:
        value = self.owner.get_submodule(path[0])
        for key in path[1:]:
            value = _members(value)[key]
        return value

    def _found(self) -> Iterator[tuple[Path, Any]]:
        owner = self.owner
        elsewhere = [vars(owner).get(name, owner) for name in ("counters", "cfg")]
        seen = set(map(id, [*elsewhere, *owner.modules(), *owner.parameters(), *owner.buffers()]))
        for name, module in owner.named_modules():
            members = vars(module)
            for key in sorted(members.keys() - _OF_EVERY_MODULE):
                is_setting = isinstance(members[key], int | float) and not key.startswith(
                    "_"
                )  # Dropout's `p`
                if is_setting or _library_of(module) not in _LIBRARIES:
                    yield from _leaves((name, key), members[key], seen)


def _name(path: Any) -> str:
    return ".".join(map(str, path)).lstrip(".")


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
    elif isinstance(value, list | tuple | deque):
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


def _is_data(value: Any, seen: set[int], within: tuple[int, ...] = ()) -> bool:
    if isinstance(value, (*_PLAIN, np.ndarray)):
        return True
    if isinstance(value, Tensor):
        return id(value) not in seen and not (value.requires_grad and value.is_leaf)
    if id(value) in within or not (isinstance(value, _CONTAINERS) or _is_record(value)):
        return False
    return all(_is_data(item, seen, (*within, id(value))) for item in _items(_members(value)))


def _is_record(value: Any) -> bool:
    """A user's dataclass that holds nothing but its fields."""
    if not (dataclasses.is_dataclass(value) and _is_users_object(value)) or isinstance(value, Config):
        return False
    return not _is_stateful(value) and _members(value).keys() == {
        each.name for each in dataclasses.fields(value)
    }


def _is_mutable(value: Any) -> bool:
    return isinstance(value, (*_MUTABLE, Tensor, np.ndarray)) or _is_record(value)


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_users_object(value: Any) -> bool:
    """Such as running statistics, but not a logger or a config."""
    outside = _library_of(value) not in (*_LIBRARIES, "canter", "wandb", *sys.stdlib_module_names)
    return isinstance(value, SimpleNamespace) or (outside and not isinstance(value, type))


def _members(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return value
    slots = (
        name
        for kind in type(value).__mro__
        for name, each in vars(kind).items()
        if isinstance(each, MemberDescriptorType)
    )
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(
        value, "__dict__", {}
    )


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, tuple):  # of data beside other objects, whose data can only have changed in place
        if holder[key] != value:
            raise ValueError("a tuple has changed")
    elif isinstance(holder, list | deque | dict):
        holder[key] = value
    else:
        object.__setattr__(holder, key, value)


def _refilled(current: Any, value: Any) -> Any:
    """`current` with the contents of `value`, if it can take them, and otherwise `value`."""
    if isinstance(current, Tensor) and isinstance(value, Tensor) and current.shape == value.shape:
        current.data = value.to(current.device)
    elif isinstance(current, np.ndarray) and isinstance(value, np.ndarray) and current.shape == value.shape:
        current[...] = value
    elif isinstance(current, dict) and isinstance(value, dict):
        build = getattr(current, "default_factory", None)  # which may be nested, and cannot be saved
        items = {key: _refilled(build(), item) if build else item for key, item in value.items()}
        current.clear()
        current.update(items)
    elif isinstance(current, list | deque | set) and isinstance(current, type(value)):
        current.clear()
        (current.update if isinstance(current, set) else current.extend)(value)
    elif _is_record(current) and type(current) is type(value):
        for name, item in _members(value).items():
            _put(current, name, item)
    else:
        return value
    return current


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
