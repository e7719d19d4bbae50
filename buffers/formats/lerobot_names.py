"""The `names` of a LeRobot feature, in the forms that its writers use."""

from typing import Any

from canter.buffers.formats.base import MAX_DEPTH


def listed_names(names: Any, depth: int = 0) -> list[str]:
    """A flat list from a list, nested lists, {"motors": [...]}, {"name": position}, one text or null."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its names nest deeper than {MAX_DEPTH} levels")
    if isinstance(names, list):
        return [name for item in names for name in listed_names(item, depth + 1)]
    if not isinstance(names, dict):
        return [] if names is None else [str(names).strip()]
    if all(isinstance(position, int) for position in names.values()):
        return sorted(names, key=names.__getitem__)
    grouped = [(group, name) for group, item in names.items() for name in listed_names(item, depth + 1)]
    distinct = len({name for _, name in grouped}) == len(set(grouped))
    return [name if distinct else f"{group}.{name}" for group, name in grouped]
