"""Finding a dataset's files, and saying which one cannot be read."""

import fnmatch
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canter.utils.errors import CanterError

MAX_METADATA_MIB = 512
_LFS_POINTER = b"version https://git-lfs"


class Missing(CanterError):
    """A file that the dataset lists is not there."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class Inconsistent(CanterError):
    """A fault of the whole dataset, which leaving out the episode that revealed it would only hide."""


def natural(text: object) -> list[str | int]:
    """Sorts demo_2 before demo_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(text)))]


def files_in(folder: Path, pattern: str = "*") -> list[Path]:
    """Every matching file below `folder`, without the `._` companions that macOS adds to copies."""
    walk = os.walk(folder, followlinks=True)  # on clusters, large subfolders are often links
    found = (Path(top, name) for top, _, names in walk for name in fnmatch.filter(names, pattern))
    found = (path for path in found if not path.name.startswith(("._", ".DS_Store")))
    return sorted((path for path in found if path.is_file()), key=natural)


def some(items: Sequence[object]) -> str:
    """The first few, for a message."""
    return ", ".join(map(str, items[:3])) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def check_file(path: Path) -> None:
    if not path.exists():
        raise Missing(f"{path} is missing.", path)
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
        raise CanterError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for whatever goes wrong inside. Each library has its own errors for a damaged file."""
    try:
        yield
    except CanterError:
        raise
    except Exception as error:
        check_file(path)
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise CanterError(
            f"Cannot read {path}: {cause}. It may be cut off, unfinished or damaged; copy it again."
        ) from error


def load_json(path: Path) -> Any:
    """A JSON file, or the rows of a .jsonl one."""
    with reading(path):
        if path.stat().st_size > MAX_METADATA_MIB * 2**20:
            raise CanterError(f"{path} is too large for metadata: the limit is {MAX_METADATA_MIB} MiB.")
        data = path.read_bytes()
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in data.decode("utf-8-sig").split("\n") if line.strip()]
        return json.loads(data)
