"""Config fields that carry their default, meaning and valid range in one place."""

import copy
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from canter.utils.errors import CanterError, unknown

C = TypeVar("C")

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


class Config:
    """The base of config dataclasses. Once resolved they are frozen, so that every part reads the same."""

    def __setattr__(self, name: str, value: Any) -> None:
        if "_frozen" in vars(self):
            raise CanterError(
                f"{type(self).__name__}.{name} cannot be set: a run's config is frozen. Keep what changes in an "
                "attribute of the agent or the simulator."
            )
        super().__setattr__(name, value)


def frozen(config: C) -> C:
    """A copy that cannot be changed, down to its nested configs."""
    config = copy.deepcopy(config)
    for _, owner, _ in walk(config):
        vars(owner)["_frozen"] = True
    vars(config)["_frozen"] = True
    return config


def thawed(config: C) -> C:
    """A copy that can be changed."""
    config = copy.deepcopy(config)
    for _, owner, _ in walk(config):
        vars(owner).pop("_frozen", None)
    vars(config).pop("_frozen", None)
    return config


def option(
    default: Any, meaning: str, *, choices: Sequence[Any] = (), path: bool = False, **bounds: float
) -> Any:
    """A dataclass field. `choices` and the bounds `ge`, `gt`, `le`, `lt` apply to each item of a list.

    A `path` is made absolute against the user's working directory.
    """
    metadata = {"meaning": meaning, "choices": choices, "bounds": bounds, "path": path}
    if isinstance(default, list | dict) or dataclasses.is_dataclass(default):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Every leaf option below `config`, as (dotted key, the dataclass that holds it, its field)."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif isinstance(value, dict) and any(map(dataclasses.is_dataclass, value.values())):
            for name, item in value.items():
                yield from walk(item, f"{prefix}{field.name}.{name}.")
        else:
            yield f"{prefix}{field.name}", config, field


def settings_of(config: Any) -> dict[str, Any]:
    """Every leaf option's value, by dotted key."""
    return {key: getattr(owner, field.name) for key, owner, field in walk(config)}


def check_options(config: Any, prefix: str = "") -> None:
    """Refuse the first value that is outside its field's range."""
    for key, owner, field in walk(config, prefix):
        value = getattr(owner, field.name)
        choices = field.metadata.get("choices")
        for item in value if isinstance(value, list) else [value]:
            if item is None:
                continue
            if isinstance(item, float) and not math.isfinite(item):
                raise CanterError(f"{key}={value} is impossible: it must be a finite number.")
            if choices and item not in choices:
                raise unknown(key, str(item), (str(choice).lower() for choice in choices))
            for name, bound in field.metadata.get("bounds", {}).items():
                holds, words = _BOUNDS[name]
                if not holds(item, bound):
                    raise CanterError(f"{key}={value} is impossible: it must be {words} {bound}.")
