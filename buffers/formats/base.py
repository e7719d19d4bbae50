"""What every reader is, and what it yields."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from canter.buffers.formats.files import natural

MAX_DEPTH = 16  # of nested features
MAX_EPISODES = 10**7
VALID_NAMES = ("valid", "val", "validation", "test")
T = TypeVar("T")

_ROBOT = re.compile(
    r"state|proprio|robot|agent_pos|joint|qpos|qvel|effort|gripper|cartesian|eef|tcp|effector|(^|[_/.])ee_"
)
_NOT_ROBOT = re.compile(r"object|env|sim|privileged|goal|target|desired|command|action|time|demo|_to_|prev_")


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

    def flat(self, *keys: str) -> np.ndarray | None:
        """The values of the first of these columns that exists."""
        return next((self.columns[key]().reshape(-1) for key in keys if key in self.columns), None)

    def append_final(self, after: "RawEpisode") -> None:
        """Continue columns and cameras with the one row that `after` has of them."""

        def joined(join: Callable[..., Any], *reads: Callable[[], Any]) -> Callable[[], Any]:
            return lambda: join([read() for read in reads])

        self.final = True
        for key in self.columns.keys() & after.columns.keys():
            self.columns[key] = joined(np.concatenate, self.columns[key], after.columns[key])
        for key in self.cameras.keys() & after.cameras.keys():
            self.cameras[key] = joined(chain.from_iterable, self.cameras[key], after.cameras[key])


class Source(ABC):
    """A dataset in one format. It keeps no file open, so threads and forked workers can share it."""

    format: str
    observation_prefix = ""
    # The columns of the state and the action, where the format fixes them. Otherwise names decide.
    state_keys: Sequence[str] | None = None
    action_keys: Sequence[str] | None = None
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
        if self.state_keys is not None:
            return [key for key in self.state_keys if key in columns]
        observed = self.observed(columns)
        whole = [key for key in observed if re.fullmatch(r"(obs\w*[./])?state", key.lower())]
        robots = [key for key in observed if _ROBOT.search(key.lower())]
        return whole[:1] or [key for key in robots if not _NOT_ROBOT.search(key.lower())]

    def default_actions(self, columns: Iterable[str]) -> list[str]:
        if self.action_keys is not None:
            return [key for key in self.action_keys if key in columns]
        whole = [key for key in columns if key.lower() in ("action", "actions")]
        parts = [key for key in columns if re.match(r"actions?[./]", key.lower())]
        return whole[:1] or sorted(key for key in parts if "terminate" not in key)


def short_name(key: str) -> str:
    """`observation.images.top` and `obs/top` are both `top`."""
    return re.sub(r"\W+", "_", re.sub(r"^(obs\w*[./])?(camera/)?(images?[./])?", "", key))


def number_by_name(names: Sequence[T]) -> dict[int, T]:
    """demo_7 and episode_7.hdf5 are episode 7. Where names do not give each its own number, positions do."""
    endings = [re.search(r"_(\d{1,12})(\.\w+)?$", str(name)) for name in names]
    numbered = {int(ending[1]): name for ending, name in zip(endings, names, strict=True) if ending}
    return numbered if len(numbered) == len(names) else dict(enumerate(sorted(names, key=natural)))


def succeeded(path: str) -> bool | None:
    """DROID files each recording under success/ or failure/."""
    folders = [folder for folder in path.split("/") if folder in ("success", "failure")]
    return folders[-1] == "success" if folders else None
