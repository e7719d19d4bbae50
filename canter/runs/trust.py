"""Which code a run's settings name, and whether the user has agreed to import it.

Training signs those settings with a key from the user's private folder. The signature goes wherever the run goes,
but nobody else can make one, and it fits no settings that name other code.
"""

import json
import logging
import re
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from canter.cfgs.secrets import references
from canter.runs.run import Run
from canter.utils.errors import CanterError
from canter.utils.imports import NAMES_CODE
from canter.utils.private import is_signed, sign

log = logging.getLogger(__name__)

Settings = dict[str, Any]  # a config as plain data, with references for its credentials


def code_in(settings: Settings) -> list[tuple[str, str]]:
    """(key, value) of each setting that would import code."""
    found = []
    for keys, text in _texts(settings):
        is_env = keys[0] in ("env", "env_name", "eval_envs")
        if (
            keys[0] == "plugins"
            or (
                ":" in text
                and (keys[0] in ("operator", "env_name") or (is_env and keys[-1] in ("factory", "name")))
            )
            or (is_env and NAMES_CODE.fullmatch(text))  # an environment may pass it to `gymnasium.make`
        ):
            found.append((".".join(keys), text))
        elif keys[0] == "agent" and keys[-1] == "architecture":
            found += [(".".join(keys), name) for name in _hub_code(text)]
    return found


def signature(settings: Settings, run_dir: Path) -> str | None:
    """What marks a run with these settings as the user's own. None if that cannot be done, or is not needed."""
    if not (code_in(settings) or references(settings)):
        return None
    try:
        return sign(_signed_part(settings, run_dir))
    except OSError as error:
        log.warning(f"The run cannot be marked as yours ({error}), so opening it will need --trust.")
        return None


def is_own(run: Run) -> bool:
    return is_signed(_signed_part(run.settings, run.dir), run.status.get("signatures", []))


def check_named(settings: Settings, named: Settings, folder: Path) -> None:
    """Refuse the code and the credentials in `settings` that the user has not `named` too."""
    agreed, given = {value for _, value in code_in(named)}, references(named).items()
    asked = [(key, value) for key, value in code_in(settings) if value not in agreed]
    asked += [each for each in references(settings).items() if each not in given]
    if asked:
        listed = ", ".join(repr(f"{key}={value}"[:200]) for key, value in asked[:10])
        raise CanterError(
            f"{folder} would import code or read credentials: {listed}. It is someone else's run, or was edited, "
            "or was trained on another machine or in format 1. If you trust it, add --trust (trust=true when "
            "training, trust=True in Python). Or give these settings yourself."
        )


def _signed_part(settings: Settings, run_dir: Path) -> list[Any]:
    """The code, and the text that is passed to it. Numbers may be edited."""
    passed = ("env", "eval_envs", "agent") if settings.get("plugins") else ("env", "eval_envs")
    texts = [(keys, text) for keys, text in _texts(settings) if keys[0] in passed]
    code = code_in(settings)
    # From inside the folder, a module's name would import the module that came with the run.
    modules = {re.split("[.:]", value)[0] for _, value in code}
    inside = [name for name in modules if name.isidentifier() and PathFinder.find_spec(name, [str(run_dir)])]
    places = [str(run_dir / name) for name in inside]
    return ["run", sorted(code), sorted(texts), sorted(references(settings).items()), sorted(places)]


def _texts(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each value that is not a number, as text. The items of a list have the list's keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, (*keys, str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, keys)
    elif not isinstance(value, int | float | None):
        yield keys, str(value)


def _hub_code(architecture: str) -> list[str]:
    """The classes and kernels that transformers would fetch for a model with this config."""
    try:
        return [
            text
            for keys, text in _texts(json.loads(architecture))
            if "auto_map" in keys or ("/" in text and any("implementation" in key for key in keys))
        ]
    except (ValueError, RecursionError):
        return [architecture]
