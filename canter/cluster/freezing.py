"""Copying the code that a sweep runs, so that later edits reach none of its jobs."""

import importlib.util
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import chain
from pathlib import Path
from typing import Any

import canter
from canter.cluster.private_files import ignored_in, is_credential
from canter.cluster.sweep import Sweep
from canter.logs.trackers import SOURCE_PACKAGES
from canter.runs.folder import git_commit
from canter.utils.errors import CanterError
from canter.utils.imports import NAMES_CODE

COPIED = (".py", ".yaml", ".yml", ".xml")
MAX_FILES = 5000
MAX_SEARCHED = 20_000  # entries of a folder of data, which is linked only once it is known to hide nothing
MAX_COPIED_BYTES = 100e6  # of a file or folder that cannot be linked
_HARMLESS = re.compile(r"\.(z(array|attrs|group|metadata)|DS_Store|git(attributes|ignore|keep))")


def freeze_canter(sweep: Sweep) -> None:
    """Lay canter out as in a wheel. `python <sweep.code>` then supervises a launch, whatever is installed."""
    root = Path(canter.__path__[0]).parent
    # Another project's rules, which may well ignore `runs` or `logs`, say nothing about canter's files.
    is_ignored = ignored_in(root) if (root / ".git").exists() else lambda path: False

    def is_private(path: Path) -> bool:
        if path.name.startswith(".") or not path.exists():
            return True
        if path.suffix == ".pyc":
            return is_private(path.parent.with_name(path.name.partition(".")[0] + ".py"))
        if path.suffix == ".py" or any(path.glob("*.py*")):  # canter may import it
            return is_credential(path) and is_ignored(path)
        return is_credential(path) or is_ignored(path)

    def private(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_private(Path(folder, name))]

    # Files keep their times, so that Python takes the compiled ones for current.
    shutil.copytree(canter.__path__[0], sweep.code / "canter", ignore=private)
    for name in SOURCE_PACKAGES if len(canter.__path__) > 1 else ():
        shutil.copytree(root / name, sweep.code / "canter" / name, ignore=private)
    plugin = Path("hydra_plugins/canter_launcher.py")
    (sweep.code / plugin).parent.mkdir()
    shutil.copy2(root / plugin, sweep.code / plugin)
    (sweep.code / "canter" / "COMMIT").write_text(git_commit() or "")
    (sweep.code / "__main__.py").write_text("from canter.cluster.pool import main\n\nmain()\n")


class UserCode:
    """The folders of the user's own code that a config names, and the config as it reads from their copies."""

    def __init__(self, sweep: Sweep, config: dict[str, Any]) -> None:
        self.sweep, self.copies, self.named = sweep, dict[str, str](), set[str]()
        settings = {key: value for key, value in config.items() if key != "typed_keys"}
        plugins = [self._source(source) for source in config["plugins"]]
        self.config = config | self._redirect(settings) | {"plugins": plugins}

    def _redirect(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redirect(item) for key, item in value.items()}
        if isinstance(value, str) and (match := NAMES_CODE.fullmatch(value)):
            return self._source(match[1]) + value[match.end(1) :]
        for text in value if isinstance(value, list) else [value]:
            # A dataset or a run is read where it is, by its full path.
            if isinstance(text, str) and text and (not text.startswith("/") or os.path.isfile(text)):  # noqa: PTH113
                self.named.add(text)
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
        self.named.add(str(path if is_file else path.parent / f"{source.replace('.', '/')}.py"))
        return str(copy / path.name) if is_file else source


def freeze_user_code(sweep: Sweep, code: Sequence[UserCode], included: Sequence[str]) -> None:
    """Copy the code of some jobs, and say what is left out. Files that an earlier batch froze stay."""
    whole = [_normal(Path(path).expanduser().absolute()) for path in included]
    if missing := [path for path in whole if not path.exists()]:
        raise CanterError(f"hydra.launcher.include names {missing[0]}, which does not exist.")
    copies = {Path(folder): Path(copy) for each in code for folder, copy in each.copies.items()}
    named = {text for each in code for text in each.named}
    for folder, copy in copies.items():
        paths = {_normal(base / text) for text in named for base in (folder, Path.cwd())}
        is_first, chosen = not copy.exists(), _Selection(sweep, folder, paths, whole)
        for path in chosen.entries:
            if not _place(path, copy / path.relative_to(folder)):
                chosen.left_out.append(path)
        names = sorted(path.relative_to(folder) for path in chosen.left_out)
        names = [name for name in names if not sweep.dir.is_relative_to(folder / name.parts[0])]
        if is_first and names:
            print(
                f"Not frozen with the code in {folder}, being private, git-ignored or too large: "
                f"{', '.join(map(str, names[:10]))}{', ...' * (len(names) > 10)}. "
                "If the code reads one, add 'hydra.launcher.include=[PATH]'."
            )


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _has(folder: Path, *names: str) -> bool:
    return all(os.access(folder / name, os.F_OK) for name in names)


def _place(path: Path, target: Path) -> bool:
    """Copy code. Meshes, weights and data are linked, so that they are still found beside it."""
    if os.path.lexists(target):
        return True
    target.parent.mkdir(parents=True, exist_ok=True)
    if not (path.suffix in COPIED and path.is_file()):
        try:
            target.symlink_to(path)
            return True
        except OSError:  # a file system without links
            files = path.rglob("*") if path.is_dir() else [path]
            if sum(file.stat().st_size for file in files if file.is_file()) > MAX_COPIED_BYTES:
                return False
    if path.is_dir():
        shutil.copytree(path, target, ignore_dangling_symlinks=True)
    else:
        shutil.copy2(path, target)
    return True


class _Selection:
    """What goes along from a folder of code: `entries`, each a file or a folder that hides nothing."""

    def __init__(self, sweep: Sweep, root: Path, named: set[Path], included: Collection[Path]) -> None:
        self.sweep, self.included, self.is_ignored = sweep, included, ignored_in(root)
        self.named = named | set(included)
        self.leading_to_named = {folder for path in self.named for folder in path.parents}
        self.left_out, self.entries, self.searched = list[Path](), list[Path](), 0
        for path in self._code(root, False):
            self.entries.append(path)
            if len(self.entries) > MAX_FILES:
                raise CanterError(
                    f"{root} holds your code among more than {MAX_FILES} files, too many to copy for the "
                    "sweep. Move the code to a folder of its own."
                )

    def _children(self, folder: Path, in_ignored: bool) -> tuple[dict[Path, bool], bool]:
        """Those that go along, each with whether only named files below it do, and whether that is all."""
        paths, kept = sorted(folder.iterdir()), {}
        self.searched += len(paths)
        for path in paths:
            if not (os.access(path, os.R_OK) and (path.is_file() or path.is_dir())):
                continue
            is_tooling = path.name.startswith((".", "__pycache__")) or _has(path, "pyvenv.cfg")
            is_output = _has(path, "sweep.json", ".code") or _has(path, "config.yaml", "metrics.jsonl")
            if (
                path in self.named
                or any(map(path.is_relative_to, self.included))
                or _HARMLESS.fullmatch(path.name)
                or not (in_ignored or is_tooling or is_output or is_credential(path) or self.is_ignored(path))
            ):
                kept[path] = False
            elif path in self.leading_to_named:
                kept[path] = True
            elif not (in_ignored or is_tooling):
                self.left_out.append(path)
        kept.pop(self.sweep.dir, None)
        return kept, len(kept) == len(paths) and not any(kept.values())

    def _code(self, folder: Path, in_ignored: bool) -> Iterator[Path]:
        for path, ignored in self._children(folder, in_ignored)[0].items():
            if path.is_file():
                yield path
            elif path.name.isidentifier() and any(chain(path.glob("*.py"), path.glob("[!.]*/*.py"))):
                yield from self._code(path, ignored)
            else:
                self.searched = 0
                entries = self._data(path, ignored)
                if self.searched > MAX_SEARCHED or len(entries) > MAX_FILES:
                    self.left_out.append(path)
                else:
                    yield from entries

    def _data(self, path: Path, in_ignored: bool) -> list[Path]:
        if path.is_file() or self.searched > MAX_SEARCHED or any(map(path.is_relative_to, self.included)):
            return [path]
        children, is_whole = self._children(path, in_ignored)
        entries = [entry for child, ignored in children.items() for entry in self._data(child, ignored)]
        return [path] if is_whole and entries == list(children) else entries


def locate(module: str) -> Path | None:
    """The file or folder of a module's top-level package, without importing it."""
    name = module.partition(".")[0]
    spec = importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
    place = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]))
    return Path(place).resolve() if place else None
