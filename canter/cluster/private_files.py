"""The files beside someone's code that a sweep must not take along."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import pathspec

_WORDS = re.compile(
    r"(^|[^a-z])(secrets?|credentials?|creds|passwords?|passwd|token|auth|netrc|service.?account"
    r"|(api|access|private|secret|wandb).?keys?)([^a-z]|$)"
)
_TEXT = ("", ".cfg", ".conf", ".csv", ".ini", ".json", ".pickle", ".sh", ".toml", ".txt", ".yaml", ".yml")
_KEYS = re.compile(r".*\.(env|jks|kdbx|key|keytab|p12|pem|pfx|ppk|secret|token)|id_(rsa|dsa|ecdsa|ed25519).*")
_WHOLE = re.compile(r"(local_|my_)?(secrets?|credentials?|passwords?|api_?keys?)")
# Git ignores these because a build makes them, and a package does not import without them.
_BUILT = re.compile(r".*\.so|_?_version(__)?\.py|.*_pb2(_grpc)?\.py")


def is_credential(path: Path) -> bool:
    """By its name, or that of what it links to. Code and folders such as `secret_door` are not."""
    for each in path, Path(os.path.realpath(path)):
        name, suffix = each.name.lower(), each.suffix.lower()
        if _WHOLE.fullmatch(name.partition(".")[0]):
            return True
        if (_KEYS.fullmatch(name) or (suffix in _TEXT and _WORDS.search(name))) and not each.is_dir():
            return True
    return False


def ignored_in(root: Path) -> Callable[[Path], bool]:
    """Whether git ignores a path below `root`, given that it does not ignore the path's folder."""
    listed = cache(_ask_git)

    def is_ignored(path: Path) -> bool:
        if _BUILT.fullmatch(path.name):
            return False
        inside = [folder for folder in path.parents if folder.is_relative_to(root)]
        repository = _repository(inside) or root
        found = listed(repository)
        if found is None:
            return _by_rules(path)
        if repository in found:  # code in a scratch folder still needs its modules
            return not (path.suffix == ".py" or path.is_dir())
        return path in found

    @cache
    def rules(folder: Path) -> pathspec.GitIgnoreSpec:
        with suppress(OSError):
            text = (folder / ".gitignore").read_text("utf-8-sig", "replace")
            return pathspec.GitIgnoreSpec.from_lines(text.splitlines())
        return pathspec.GitIgnoreSpec([])

    def _by_rules(path: Path) -> bool:
        top = _repository(list(root.parents)) if not (root / ".git").exists() else root
        for folder in path.parents:  # the nearest rule decides
            verdict = rules(folder).check_file(f"{path.relative_to(folder)}{'/' * path.is_dir()}").include
            if verdict is not None or folder == (top or root):
                return bool(verdict)
        return False

    return is_ignored


def _repository(folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if (folder / ".git").exists()), None)


def _ask_git(folder: Path) -> set[Path] | None:
    """What git ignores in `folder`. None outside a repository, or without git."""

    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)

    with suppress(OSError):
        if git("check-ignore", "--quiet", str(folder)).returncode == 0:
            return {folder}
        done = git("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        if done.returncode == 0:
            return {folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}
    return None
