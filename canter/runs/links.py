"""The names `last` and `best*` in checkpoints/. Nothing here loads torch.

A name is a symbolic link, or a small file with the checkpoint's number where the file system has no links. A zip
or a copy may drop a link, or turn it into such a file, an empty folder or a copy of the checkpoint. The newest
checkpoint's state.json has the numbers too, so none of that loses them.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from canter.utils.files import read_json, write_atomic

POLICY, TRAINING, STATE = "policy.safetensors", "training.safetensors", "state.json"
FILES = (POLICY, TRAINING, STATE)

# The metrics that have a best checkpoint of their own, and whether more is better. `best`, and a run's
# score, go by the first of them that the run has.
BEST_BY = {
    "best_success": ("eval/episodic_success", True),
    "best_return": ("eval/episodic_return", True),
    "best_action_error": ("valid/action_error", False),
    "best_valid_loss": ("valid/loss", False),
}
LINKS = ("last", "best", *BEST_BY)

_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


def numbers(folder: Path) -> list[int]:
    """Of the numbered checkpoints in `folder`."""
    named = (path for path in folder.glob("[0-9]*") if _NUMBER.fullmatch(path.name))
    return sorted(int(path.name) for path in named if any((path / name).exists() for name in FILES))


def copies(folder: Path) -> dict[Path, int | None]:
    """The links that have become folders, and the number of the checkpoint in each."""
    paths = [folder / name for name in LINKS]
    return {path: _own_number(path) for path in paths if path.is_dir() and not path.is_symlink()}


def follow(folder: Path, name: str) -> Path | None:
    """The checkpoint that a number or a name stands for, which may have been deleted. None if there never was one."""
    path = folder / name
    if name not in LINKS or (path.is_symlink() and (path / POLICY).is_file()):
        return path.resolve()
    if (path / POLICY).is_file():
        original = folder / str(_own_number(path))
        return original if (original / POLICY).is_file() and _state(original) == _state(path) else path
    if (number := pointed_at(path)) is not None and (folder / str(number) / POLICY).is_file():
        return folder / str(number)
    for newest in reversed(numbers(folder)):
        if name == "last":
            return folder / str(newest)
        if isinstance(links := _state(folder / str(newest)).get("links"), dict):
            number = links.get(name, number)
            break
    return folder / str(number) if isinstance(number, int) else None


def pointed_at(path: Path) -> int | None:
    """The number in a link, or in the small file that stands for one."""
    text = ""
    if path.is_symlink():
        text = path.readlink().name
    elif path.is_file() and path.stat().st_size < 32:
        text = path.read_text(errors="replace").strip()
    return int(text) if _NUMBER.fullmatch(text) else None


def write_link(path: Path, number: int) -> None:
    new = path.with_name(".link")
    new.unlink(missing_ok=True)
    try:
        new.symlink_to(str(number))
    except (OSError, NotImplementedError):  # file systems differ in how they say that they have no links
        write_atomic(path, f"{number}\n".encode())
    else:
        new.replace(path)


def _own_number(checkpoint: Path) -> int | None:
    contents = _state(checkpoint)
    with suppress(KeyError, TypeError, ValueError):
        return int(contents["number"] if "number" in contents else contents["state"]["progress"]["update"])
    return None


def _state(checkpoint: Path) -> dict[str, Any]:
    try:
        contents = read_json(checkpoint / STATE)
    except (OSError, ValueError, RecursionError):
        return {}
    return contents if isinstance(contents, dict) else {}
