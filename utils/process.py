"""Changes to the whole process, each of which is undone at the end of its block."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def command_line(arguments: Iterable[str]) -> Iterator[None]:
    before, sys.argv = sys.argv, [*sys.argv[:1], *arguments]
    try:
        yield
    finally:
        sys.argv = before


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


@contextmanager
def quick_imports() -> Iterator[Callable[[], None]]:
    """Spare the garbage collector from searching torch's many objects. Yields what to call once they are loaded."""
    thresholds, was_frozen = gc.get_threshold(), gc.get_freeze_count() > 0

    def loaded() -> None:
        if (
            gc.get_threshold() != thresholds and not was_frozen
        ):  # once, or an earlier run's garbage would stay
            gc.freeze()
        gc.set_threshold(*thresholds)

    gc.set_threshold(100_000)
    try:
        yield loaded
    finally:
        gc.set_threshold(*thresholds)
        if not was_frozen:
            gc.unfreeze()
