"""The interface of a format's reader, and the episodes that it yields."""

import heapq
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from canter.buffers.formats.files import Inconsistent, natural
from canter.buffers.formats.images import DROP_CAMERA
from canter.utils.errors import CanterError

MAX_DEPTH = 16  # of nested features
MAX_EPISODES = 10**7
VALID_NAMES = ("valid", "val", "validation", "test")
DROP_COLUMN = "Set dataset.state and dataset.actions without it."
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
    other: list[str] = field(default_factory=list)  # keys that hold neither numbers nor pictures
    unreadable: dict[str, str] = field(default_factory=dict)  # why each of these keys cannot be read
    linked: list[Path] = field(default_factory=list)  # other files that `file` takes arrays from

    def withhold(self, key: str, reason: str, camera: bool = False) -> None:
        """Offer a declared key that cannot be read, so that using it fails instead of going without it."""

        def refuse() -> NoReturn:
            advice = DROP_CAMERA if camera else DROP_COLUMN
            raise CanterError(f"{self.file}: '{key}' {reason}. {advice}")

        self.unreadable[key] = reason
        (self.cameras if camera else self.columns)[key] = refuse

    def drop_unreadable(self) -> None:
        for key, reason in self.unreadable.items():
            self.columns.pop(key, None)
            self.cameras.pop(key, None)
            self.problems.append(f"go without '{key}', which {reason}")

    def flat(self, *keys: str) -> np.ndarray | None:
        """The values of the first of these columns that exists."""
        return next((self.columns[key]().reshape(-1) for key in keys if key in self.columns), None)

    def append_final(self, after: "RawEpisode") -> None:
        """Continue columns and cameras with the one row that `after` has of them."""

        def joined(join: Callable[..., Any], *reads: Callable[[], Any]) -> Callable[[], Any]:
            return lambda: join([read() for read in reads])

        self.final = True
        self.linked += after.linked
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
    strict = True

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[Path] = []  # a change in any of these invalidates the cache
        self.numbers: list[int] = []
        self.splits: dict[str, list[int]] = {}
        self.problems: list[str] = []
        self.column_names: dict[str, list[str]] = {}  # what the metadata call each column's numbers
        # A dataset that canter wrote stores each observation's column, which columns have real names
        # rather than placeholders, and the order of its instructions.
        self.observations: dict[str, str] | None = None
        self.named: Collection[str] = ()
        self.instructions: list[str] = []

    @abstractmethod
    def read(self, number: int) -> RawEpisode: ...

    def check(self, numbers: Sequence[int], cameras: Collection[str]) -> Iterator[str]:
        """Compare the metadata with the files before these episodes are read, and yield what is odd."""
        return iter(())

    def disagree(self, message: str) -> str:
        """Refuse a fault of the whole dataset. Without `strict`, return it to be reported."""
        if self.strict:
            raise Inconsistent(f"{message} To use the data as it is, set dataset.strict=false.")
        return message

    def timed_out(self, episode: RawEpisode) -> bool:
        """Whether the episode ran out of time, for a format that flags this like a termination."""
        return False

    def frame_files(self, used: Collection[Path]) -> list[Path]:
        """The files that decide the frames of some episodes, given those that the episodes point to."""
        return self.files

    def entry_name(self, key: str) -> str:
        """A column as an environment would call it: `obs/arm/joints` is `arm.joints`."""
        return re.sub(r"^(obs|observations?|actions?|action_dict)[./]", "", key).replace("/", ".")

    def spare(self, columns: Iterable[str]) -> list[str]:
        """The columns that a conversion stores as further observations, if nothing else uses them."""
        return self.observed(columns)

    def observed(self, columns: Iterable[str]) -> list[str]:
        """The columns that were measured, as opposed to commanded or noted."""
        return sorted(key for key in columns if key.lower().startswith(self.observation_prefix))

    def default_state(self, columns: Iterable[str]) -> list[str]:
        """The robot's own measurements: a column called `state`, or else all those named like a robot's."""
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


def shared_maximum(lengths: Iterable[int]) -> int | None:
    """The greatest length, if several episodes have it. That is the mark of a time limit."""
    longest = heapq.nlargest(2, lengths)
    return longest[0] if len(longest) == 2 and longest[0] == longest[1] else None


def succeeded(path: str) -> bool | None:
    """DROID files each recording under success/ or failure/."""
    folders = [folder for folder in path.split("/") if folder in ("success", "failure")]
    return folders[-1] == "success" if folders else None
