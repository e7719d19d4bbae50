"""What a simulator must provide, and the settings that all environments share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from canter.envs.rendering import CannotRender
from canter.utils.options import Config, option
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from canter.envs.batch import Batch

Observation = dict[str, np.ndarray]


class Diverged(Exception):
    """The physics blew up. This ends the episode, not the run."""


class Outcome(NamedTuple):
    """The result of one simulator step."""

    reward: float
    terminated: bool = False  # the task itself ended: nothing is bootstrapped past this step
    truncated: bool = False  # a time limit
    success: bool | None = None  # None where the task does not define it
    intervention: np.ndarray | None = None  # the action that an operator executed instead


class Simulator(ABC):
    """One copy of a task, in NumPy. `envs.env.Env` adds action repeat, time limits, checks and batching."""

    action_low: np.ndarray
    action_high: np.ndarray
    fps: float | None = None  # simulator steps per second
    max_episode_steps: int | None = None  # the task's own limit, unless the config sets one
    gives_plain_images = False  # whether `pixels*` are uint8 [height, width, channels] already
    names: Mapping[
        str, list[str]
    ] = {}  # of the numbers of "action" and of vectors, known by the first `observe`

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start an episode that depends on `seed` alone."""

    @abstractmethod
    def step(self, action: np.ndarray) -> Outcome: ...

    @abstractmethod
    def observe(self) -> Observation:
        """New arrays, keyed as `utils.spec` describes. Called once per decision, however long the repeat."""

    def render(self) -> np.ndarray:
        """A uint8 [height, width, 3] frame for videos."""
        raise CannotRender(f"{type(self).__name__} has no `render` method.")

    def close(self) -> None:  # noqa: B027 (most simulators hold nothing)
        """Release windows, render contexts and connections."""


@dataclass
class EnvConfig(Config):
    is_costly: ClassVar[bool] = False  # whether a step takes longer than a message to a worker process

    simulator: str = option("none", "The kind of environment; set by the `env` group.")
    name: str = option("", "The domain, or the environment's id.")
    task: str = option("", "The task within the domain, if it has several.")
    action_repeat: int = option(1, "Simulator steps per decision; their rewards are summed.", ge=1)
    max_episode_steps: int | None = option(
        None, "Time limit in simulator steps; null takes the task's own.", ge=1
    )
    instruction: str | None = option(None, "What a policy that takes language is told to do.")
    state_names: list[str] | None = option(
        None, "Names for the numbers of `state`, in order; [] gives it none."
    )
    action_names: list[str] | None = option(None, "The same for the action.")
    real: bool = option(False, "A real robot: opened once, held to its rate, and moved gently at first.")
    exploration_limit: float | None = option(
        0.1,
        "How far chance may move a real robot's action, as a share of half its range; null is any way.",
        ge=0,
    )
    ramp_updates: int | None = option(
        None,
        "Updates over which a new policy gains that robot's whole range; null is 2000, or 0 from a checkpoint.",
        ge=0,
    )
    timeout: float | None = option(
        300.0, "Seconds after which a step or reset counts as hung. A real robot has no limit.", gt=0
    )

    @property
    def label(self) -> str:
        return f"{self.name}-{self.task}" if self.task else self.name

    def check(self) -> None:
        """Raise `CanterError` for settings that cannot work, without loading the simulator."""

    def adopt(self, dataset: Spec, env_args: dict[str, Any] | None) -> None:
        """Fill in the settings that a dataset recorded in this environment knows, such as its cameras.

        `env_args` is a robomimic file's, with the columns of the dataset's `state` added.
        """

    def keep_apart(self, keys: list[str]) -> None:
        """The agent names these observations, so they must not be joined into `state`."""

    def preload(self) -> None:
        """Begin slow loading in the background, while the command line imports TorchRL."""

    def make(self, pixels: bool) -> Simulator:
        """Build one simulator. With `pixels`, its observations include camera images."""
        raise NotImplementedError

    def make_batch(self, count: int | None, pixels: bool) -> "Simulator | Batch":
        """A simulator that is a batch by itself, of `count` if it can choose. Otherwise the first of the copies."""
        return self.make(pixels)
