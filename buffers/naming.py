"""The names of a dataset's numbers, from what its files declare and how their columns are joined."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from canter.buffers.columns import Column
from canter.buffers.formats.base import Source
from canter.utils.names import numbered

_GENERIC = r"(motor|dim|dimension|state|action|obs|observation|observation\.state|feature|value|index|)s?"


def is_placeholder(names: Sequence[str]) -> bool:
    """Whether the names say no more than their positions do, as motor_0, motor_1 and so on."""
    found = [re.fullmatch(_GENERIC + r"[ _.-]?(\d{0,9})", name.lower()) for name in names]
    parts = [match.groups() for match in found if match]
    if len(parts) < len(names) or len({stem for stem, _ in parts}) > 1:
        return False
    counts = [int(digits) for _, digits in parts if digits]
    return not counts or counts in (list(range(len(names))), list(range(1, len(names) + 1)))


def joined_names(columns: Sequence[Column], source: Source, widths: Mapping[str, int]) -> list[str]:
    """One name for each number of the joined columns. A lone column without names of its own gives none."""
    own = {column.key: _own_names(column.key, source, widths[column.key]) for column in columns}
    if len(own) == 1 and not any(own.values()):
        return []
    entries = {key: source.entry_name(key) for key in own}
    shared = _repeated(list(entries.values()))
    entries = {key: key.replace("/", ".") if entry in shared else entry for key, entry in entries.items()}
    named = []
    for column in columns:
        entry, width = entries[column.key], widths[column.key]
        names = (own[column.key] or numbered(entry, width))[column.start : column.stop]
        if column.rotation:
            whole = len(names) == width and not own[column.key]
            names = numbered(f"{entry if whole else names[0]}.rot6d", 6)
        named += [(column.key, name) for name in names]
    shared = _repeated([name for _, name in set(named)])
    return [f"{entries[key]}.{name}" if name in shared and own[key] else name for key, name in named]


def placeholders(columns: Sequence[Column], source: Source, widths: Mapping[str, int]) -> list[str]:
    """What the file calls the numbers of a lone column that `joined_names` leaves unnamed."""
    first = columns[0]
    names = source.column_names.get(first.key, [])
    fits = len(columns) == 1 and not first.rotation and len(names) == widths[first.key]
    return names[first.start : first.stop] if fits else []


def _own_names(key: str, source: Source, width: int) -> list[str]:
    names = source.column_names.get(key, [])
    return names if len(names) == width and (key in source.named or not is_placeholder(names)) else []


def _repeated(names: Sequence[str]) -> set[str]:
    return {name for name, count in Counter(names).items() if count > 1}
