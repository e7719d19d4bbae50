"""Copying the code that a sweep runs, so that later edits reach none of its jobs."""

import importlib.util
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from importlib.machinery import PathFinder
from itertools import chain, islice
from pathlib import Path
from typing import Any

import canter
from canter.cluster.sweep import Sweep
from canter.logs.trackers import SOURCE_PACKAGES
from canter.runs.folder import git_commit
from canter.utils.errors import CanterError

COPIED = (".py", ".yaml", ".yml", ".xml")
MAX_FILES = 5000
_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")


def freeze_canter(sweep: Sweep) -> None:
    """Lay canter out as in a wheel. `python <sweep.code>` then supervises a launch, whatever is installed."""
    # Files keep their times, so that Python takes the compiled ones for current.
    shutil.copytree(canter.__path__[0], sweep.code / "canter", dirs_exist_ok=True)
    for name in SOURCE_PACKAGES:
        shutil.copytree(Path(canter.__path__[-1], name), sweep.code / "canter" / name, dirs_exist_ok=True)
    plugin = Path("hydra_plugins/canter_launcher.py")
    (sweep.code / plugin).parent.mkdir(exist_ok=True)
    shutil.copy2(Path(canter.__path__[0]).parent / plugin, sweep.code / plugin)
    (sweep.code / "canter" / "COMMIT").write_text(git_commit() or "")
    (sweep.code / "__main__.py").write_text("from canter.cluster.pool import main\n\nmain()\n")


class UserCode:
    """The folders of the user's own code that a config names, and the config as it reads from their copies."""

    def __init__(self, sweep: Sweep, config: dict[str, Any]) -> None:
        self.sweep, self.copies = sweep, dict[str, str]()
        self.config = self._redirect(config) | {"plugins": [self._source(s) for s in config["plugins"]]}

    def _redirect(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redirect(item) for key, item in value.items()}
        if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)):
            return self._source(match[1]) + value[match.end(1) :]
        return value

    def _source(self, source: str) -> str:
        is_file = source.endswith(".py")
        path = Path(source).resolve() if is_file else locate(source)
        if path is None or not path.exists() or {"site-packages", "dist-packages"} & set(path.parts):
            return source
        if path.parent == Path(re.__file__).parent.parent or (source.startswith("canter.") and not is_file):
            return source
        copy = self.sweep.code / f"user-{zlib.crc32(bytes(path.parent)):08x}"
        self.copies[str(path.parent)] = str(copy)
        return str(copy / path.name) if is_file else source

    def freeze(self) -> None:
        for folder, copy in self.copies.items():
            if Path(copy).exists():
                continue
            entries = list(islice(self._entries(Path(folder)), MAX_FILES + 1))
            if len(entries) > MAX_FILES:
                raise CanterError(
                    f"{folder} holds your code among more than {MAX_FILES} files, too many to copy for the "
                    "sweep. Move the code to a folder of its own."
                )
            for path in entries:
                target = Path(copy, path.relative_to(folder))
                target.parent.mkdir(parents=True, exist_ok=True)
                if path.suffix in COPIED and path.is_file():
                    shutil.copy2(path, target)
                else:  # meshes, weights and data stay where they are, and are still found beside the code
                    target.symlink_to(path)

    def _entries(self, folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            if path.name.startswith((".", "__pycache__")) or not os.access(path, os.R_OK):
                continue
            is_package = path.name.isidentifier() and not (path / "pyvenv.cfg").exists()
            if is_package and any(chain(path.glob("*.py"), path.glob("[!.]*/*.py"))):
                yield from self._entries(path)
            elif not self.sweep.dir.is_relative_to(path):
                yield path


def locate(module: str) -> Path | None:
    """The file or folder of a module's top-level package, without importing it."""
    name = module.partition(".")[0]
    spec = importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
    place = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]))
    return Path(place).resolve() if place else None
