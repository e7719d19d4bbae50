"""Naming the numbers of a vector, and matching two vectors by those names.

Wherever two sides meet, `order` decides how their numbers correspond.
"""

from collections.abc import Mapping, Sequence

from canter.utils.errors import CanterError

MOST_SHOWN = 64


def numbered(entry: str, size: int) -> list[str]:
    """The names of an entry's numbers, which have none of their own: `grip`, or `arm.0`, `arm.1` and so on."""
    return [entry] if size == 1 else [f"{entry}.{index}" for index in range(size)]


def joined(sizes: Mapping[str, int]) -> list[str]:
    """The names of entries laid side by side. One array alone has none, since its order is all there is."""
    if len(sizes) == 1:
        return []
    return [name for entry, size in sizes.items() for name in numbered(entry, size)]


def is_within(name: str, prefixes: Sequence[str]) -> bool:
    """Whether a dotted name is one of these, or lies below one."""
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)


def order(
    wanted: Sequence[str], given: Sequence[str], sides: tuple[str, str], advice: str, spare: bool = False
) -> list[int] | None:
    """Where each wanted number lies among the given ones, or None if they can be taken as they are.

    A side without names is matched by position, and the caller checks its size. `sides` says whose lists these
    are, such as ("the policy's state", "the environment's"). With `spare`, numbers that are not wanted are left out.
    """
    if not wanted or not given or list(wanted) == list(given):
        return None
    places = {name: place for place, name in enumerate(given)}
    distinct = len(places) == len(given) and len(set(wanted)) == len(wanted)
    if distinct and places.keys() >= set(wanted) and (spare or len(wanted) == len(given)):
        return [places[name] for name in wanted]
    raise CanterError(
        f"Cannot match by name: {sides[0]} has {shown(wanted)}, but {sides[1]} has {shown(given)}. {advice}"
    )


def shown(names: Sequence[str]) -> str:
    more = f", and {len(names) - MOST_SHOWN} more" if len(names) > MOST_SHOWN else ""
    return f"[{', '.join(names[:MOST_SHOWN])}{more}]"
