"""What a simulator must provide, and the settings that all environments share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from canter.envs.rendering import CannotRender
from canter.utils.options import option
from canter.utils.spec import Spec

Observation = dict[str, np.ndarray]


def gather(raw: Any) -> Observation:
    """Turn an array, or nested dicts and tuples of arrays, into canter's observation keys.

    Images become `pixels`, or `pixels.<name>` if there are several. The rest is joined into `state` in the
    order of its sorted keys. Text is the `instruction`, and `goal.state` and `goal.pixels*` keep their names.
    """
    vectors, images, task = [], {}, {}
    for name, value in _leaves(raw, ""):
        if value.dtype.kind == "U":
            task["instruction"] = value
        elif name.startswith(("goal.state", "goal.pixels")):
            task[name] = value.copy() if value.dtype == np.uint8 else value.astype(np.float32).ravel()
        elif value.ndim == 3 and value.dtype == np.uint8:
            images[name] = value.copy()
        else:
            vectors.append(value.ravel())
    observation = {
        "pixels" if len(images) == 1 else f"pixels.{name}": image for name, image in images.items()
    }
    if vectors:
        observation["state"] = np.concatenate(vectors, dtype=np.float32)
    return observation | task


def _leaves(raw: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(raw, dict | tuple):
        for key, value in enumerate(raw) if isinstance(raw, tuple) else sorted(raw.items()):
            yield from _leaves(value, f"{path}.{key}" if path not in ("", "pixels") else str(key))
    else:
        yield path, np.asarray(raw)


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
class EnvConfig:
    simulator: str = option("none", "The kind of environment; set by the `env` group.")
    name: str = option("", "The domain, or the environment's id.")
    task: str = option("", "The task within the domain, if it has several.")
    action_repeat: int = option(1, "Simulator steps per decision; their rewards are summed.", ge=1)
    max_episode_steps: int | None = option(
        None, "Time limit in simulator steps; null takes the task's own.", ge=1
    )
    instruction: str | None = option(None, "What a policy that takes language is told to do.")
    real: bool = option(
        False, "A real robot: never open it twice, and never repeat its past actions to resume an episode."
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

    def preload(self) -> None:
        """Begin slow loading in the background, while the command line imports TorchRL."""

    def make(self, pixels: bool) -> Simulator:
        """Build one simulator. With `pixels`, its observations include camera images."""
        raise NotImplementedError
