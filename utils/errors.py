"""Errors that a user can act on."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class CanterError(Exception):
    """The message names the cause and the setting, so the command line shows it without a traceback."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> CanterError:
    """The error for a name that does not exist, with the nearest one that does."""
    names = {candidate.lower(): candidate for candidate in sorted(valid)}
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    if nearest:
        return CanterError(f"Unknown {kind} '{name}'. Did you mean '{names[nearest[0]]}'?")
    listed = ", ".join(list(names.values())[:20]) + (", ..." if len(names) > 20 else "")
    return CanterError(f"Unknown {kind} '{name}'. Choose from: {listed or 'none'}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CanterError(
            f"This needs {error.name}, which is not installed. "
            f"In canter's folder, run: pip install '.[{extra}]'"
        ) from error
