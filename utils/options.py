"""Config fields that carry their default, meaning and valid range in one place."""

import copy
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from canter.utils.errors import CanterError, unknown

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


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
