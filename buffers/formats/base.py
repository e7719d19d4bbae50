"""What every reader yields, and how it reports a file that it cannot read."""

import fnmatch
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from canter.utils.errors import CanterError

MAX_METADATA_BYTES = 2**29
MAX_DEPTH = 16  # of nested features
MAX_EPISODES = 10**7
VALID_NAMES = ("valid", "val", "validation", "test")
T = TypeVar("T")

_ROBOT = re.compile(
    r"state|proprio|robot|agent_pos|joint|qpos|qvel|effort|gripper|cartesian|eef|tcp|effector|(^|[_/.])ee_"
)
_NOT_ROBOT = re.compile(r"object|env|sim|privileged|goal|target|desired|command|action|time|demo|_to_|prev_")


class Missing(CanterError):
    """A file that the dataset lists is not there."""


@dataclass
class RawEpisode:
    """One episode under the file's own keys. Columns and cameras are read when they are called."""

    file: Path
    steps: int
    columns: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    cameras: dict[str, Callable[[], Iterable[np.ndarray]]] = field(default_factory=dict)
    videos: dict[str, Path] = field(default_factory=dict)  # of the cameras that have a file of their own
    final: bool = False  # observations have one more row: what the last action led to
    reward: np.ndarray | None = None
    terminated: np.ndarray | None = None
    intervened: np.ndarray | None = None
    instruction: str | Sequence[str] = ""  # for the episode, or for each step
    success: bool | None = None
    problems: list[str] = field(default_factory=list)  # oddities that do not stop it from being used

    def append_final(self, after: "RawEpisode") -> None:
        """Continue columns and cameras with the one row that `after` has of them."""
        self.final = True
        for key in self.columns.keys() & after.columns.keys():
            self.columns[key] = partial(
                lambda a, b: np.concatenate([a(), b()]), self.columns[key], after.columns[key]
            )
        for key in self.cameras.keys() & after.cameras.keys():
            self.cameras[key] = partial(lambda a, b: chain(a(), b()), self.cameras[key], after.cameras[key])


class Source(ABC):
    """A dataset in one format. It keeps no file open, so threads and forked workers can share it."""

    format: str
    observation_prefix: str | tuple[str, ...] = ""
    fps: float | None = None
    env_args: dict[str, Any] | None = None
    allow_missing = False

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[Path] = []  # all that it may read; a change in one invalidates the cache
        self.numbers: list[int] = []
        self.splits: dict[str, list[int]] = {}
        self.problems: list[str] = []
        # A dataset that canter wrote knows its observations' names and the order of its instructions.
        self.names: dict[str, str] | None = None
        self.instructions: list[str] = []

    @abstractmethod
    def read(self, number: int) -> RawEpisode: ...

    def observed(self, columns: Iterable[str]) -> list[str]:
        """The columns that were measured, as opposed to commanded or noted."""
        return sorted(key for key in columns if key.lower().startswith(self.observation_prefix))

    def default_state(self, columns: Iterable[str]) -> list[str]:
        """What the robot knows of itself: the author's own `state`, or else every column named like it."""
        observed = self.observed(columns)
        whole = [key for key in observed if re.fullmatch(r"(obs\w*[./])?state", key.lower())]
        return whole[:1] or [
            k for k in observed if _ROBOT.search(k.lower()) and not _NOT_ROBOT.search(k.lower())
        ]

    def default_actions(self, columns: Iterable[str]) -> list[str]:
        whole = [key for key in columns if key.lower() in ("action", "actions")]
        parts = [key for key in columns if re.match(r"actions?[./]", key.lower())]
        return whole[:1] or sorted(key for key in parts if "terminate" not in key)


def short_name(key: str) -> str:
    """`observation.images.top` and `obs/top` are both `top`."""
    return re.sub(r"\W+", "_", re.sub(r"^(obs\w*[./])?(camera/)?(images?[./])?", "", key))


def natural(text: object) -> list[str | int]:
    """Sorts demo_2 before demo_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(text)))]


def number_by_name(names: Sequence[T]) -> dict[int, T]:
    """demo_7 and episode_7.hdf5 are episode 7. Where names do not give each its own number, positions do."""
    endings = [re.search(r"_(\d{1,12})(\.\w+)?$", str(name)) for name in names]
    numbered = {int(ending[1]): name for ending, name in zip(endings, names, strict=True) if ending}
    return numbered if len(numbered) == len(names) else dict(enumerate(sorted(names, key=natural)))


def succeeded(path: str) -> bool | None:
    """DROID files each recording under success/ or failure/."""
    folders = [folder for folder in path.split("/") if folder in ("success", "failure")]
    return folders[-1] == "success" if folders else None


def files_in(folder: Path, pattern: str = "*") -> list[Path]:
    """Every matching file below `folder`, without the `._` companions that macOS adds to copies."""
    walk = os.walk(folder, followlinks=True)  # on clusters, large subfolders are often links
    found = (Path(top, name) for top, _, names in walk for name in fnmatch.filter(names, pattern))
    found = (path for path in found if not path.name.startswith(("._", ".DS_Store")))
    return sorted((path for path in found if path.is_file()), key=natural)


def check_file(path: Path) -> None:
    if not path.exists():
        raise Missing(f"{path} is missing.")
    if (
        path.is_file()
        and path.stat().st_size < 1024
        and path.read_bytes().startswith(b"version https://git-lfs")
    ):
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


def load_json(path: Path, lines: bool = False) -> Any:
    with reading(path):
        if path.stat().st_size > MAX_METADATA_BYTES:
            raise CanterError(
                f"{path} is too large for metadata: the limit is {MAX_METADATA_BYTES >> 20} MiB."
            )
        data = path.read_bytes()
        if lines:
            return [json.loads(line) for line in data.decode("utf-8-sig").split("\n") if line.strip()]
        return json.loads(data)
