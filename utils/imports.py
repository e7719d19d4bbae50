"""Importing a user's code by module name or file path."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from canter.utils.errors import CanterError, unknown

NAMES_CODE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")  # file.py:name or module:name


def module_name(source: str) -> str:
    return Path(source).stem if source.endswith(".py") else source


def import_source(source: str, setting: str) -> ModuleType:
    """Import `package.module` or `path/to/file.py`, which may import its neighbours."""
    folder, name = Path.cwd(), source
    if source.endswith(".py"):
        path = Path(source).resolve()
        if not path.is_file():
            raise CanterError(f"{setting} names {path}, which does not exist.")
        folder, name = path.parent, path.stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise CanterError(f"Cannot import {source}, named by {setting}: {error}.") from error
    if source.endswith(".py") and Path(module.__file__ or "").resolve() != path:
        raise CanterError(f"{setting} names {path}, but the module name '{name}' is taken. Rename the file.")
    return module


def import_object(reference: str, setting: str) -> Any:
    """Import `source:name`."""
    source, _, name = reference.rpartition(":")
    module = import_source(source, setting)
    if not hasattr(module, name):
        raise unknown(f"name in {setting}", name, vars(module))
    return getattr(module, name)


def absolute(reference: str) -> str:
    """Pin a `file.py` or `file.py:name`, or a module that lies in the working directory, to its full path."""
    source, colon, name = reference.rpartition(":") if ":" in reference else (reference, "", "")
    file = Path(source if source.endswith(".py") else f"{source}.py").expanduser()
    return f"{file.resolve()}{colon}{name}" if file.is_file() else reference
