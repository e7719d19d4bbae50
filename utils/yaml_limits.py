"""Refusing YAML that would take minutes or gigabytes to load, such as nested aliases."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from canter.utils.errors import CanterError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 4_000_000, 100_000, 32


@dataclass
class _Size:
    """Of a value, with its aliases written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0


def read_limited(path: Path) -> bytes:
    """The bytes of a YAML file that is safe to load. Raises `yaml.YAMLError` if it is not YAML."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES or not _fits(data):
        raise CanterError(
            f"{path} is too large for a config. With its aliases written out, it may have {MAX_VALUES:,} values, "
            f"{MAX_DEPTH} levels and {MAX_BYTES // 10**6} MB."
        )
    return data


def _fits(data: bytes) -> bool:
    """Goes by the parser's events, which build nothing."""
    anchors: dict[str | None, _Size] = {}
    enclosing: list[tuple[str | None, _Size]] = [(None, _Size())]
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = _Size(values=MAX_VALUES)  # an alias inside its own anchor never ends
            enclosing.append((event.anchor, _Size()))
            size = _Size(values=0, depth=-1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = enclosing.pop()
            anchors[anchor] = size
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = _Size(characters=len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, _Size())
        else:
            continue
        total = enclosing[-1][1]
        total.values += size.values
        total.characters += size.characters
        total.depth = max(total.depth, size.depth + 1)
        if total.values > MAX_VALUES or total.characters > MAX_BYTES:
            return False
        if len(enclosing) + total.depth > MAX_DEPTH + 2:
            return False
    return True
