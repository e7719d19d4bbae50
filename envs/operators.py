"""Operators: whoever may take over from the policy, or give a demonstration."""

import logging
import time
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from canter.envs.base import Observation, Outcome, Simulator
from canter.envs.env import Env
from canter.envs.slots import Slots
from canter.utils.errors import CanterError, unknown
from canter.utils.imports import import_object

log = logging.getLogger(__name__)

UNKNOWN_HZ = 10.0
BUILT_IN = {
    "keyboard": "canter.envs.teleoperation:Keyboard",
    "gamepad": "canter.envs.teleoperation:Gamepad",
    "scripted": "canter.envs.operators:Scripted",
}


class Command(NamedTuple):
    action: np.ndarray | None = None  # None leaves this decision to the policy
    success: bool | None = None  # True ends the episode with reward 1, and False gives it up


class Operator:
    """Asked before every decision is executed. This base never takes over."""

    is_person = False  # a person needs the simulator slowed to real time

    def __init__(self, simulator: Simulator, demonstrating: bool) -> None:
        """While `demonstrating` there is no policy, so every command must have an action."""
        self.simulator, self.demonstrating = simulator, demonstrating

    def reset(self) -> None:
        """A new episode has begun."""

    def command(self, observation: Observation, proposed: np.ndarray) -> Command:
        """Must not block. `proposed` is the policy's action."""
        return Command()

    def close(self) -> None:
        pass


class Scripted(Operator):
    """Takes over for a few decisions whenever the policy stalls or loses ground.

    The simulator needs a method `advise()`, which returns a good action and about how many decisions remain.
    """

    PATIENCE, SETBACK, TAKEOVER = 6, 4.0, 5  # all in decisions

    def __init__(self, simulator: Simulator, demonstrating: bool) -> None:
        super().__init__(simulator, demonstrating)
        if not hasattr(simulator, "advise"):
            raise CanterError("operator=scripted has no script for this env. Name your own: file.py:Class.")
        self._advise = simulator.advise

    def reset(self) -> None:
        self._best, self._stalled, self._holding = np.inf, 0, 0

    def command(self, observation: Observation, proposed: np.ndarray) -> Command:
        action, remaining = self._advise()
        self._stalled += 1
        if remaining < self._best - 0.25 or self._holding:
            self._best, self._stalled = remaining, 0
        if self._stalled >= self.PATIENCE or remaining > self._best + self.SETBACK:
            self._holding = self.TAKEOVER
        takes_over = self.demonstrating or self._holding > 0
        self._holding = max(self._holding - 1, 0)
        return Command(action if takes_over else None)


class Metronome:
    """Holds a fixed rate without drift. A step that overruns is never made up for by a burst."""

    def __init__(self, hz: float | None) -> None:
        self.period = 1 / hz if hz else 0.0
        self.delays: deque[float] = deque(maxlen=100_000)  # seconds by which the newest steps began late
        self._due = 0.0

    def restart(self) -> None:
        """The time that a reset took is no delay."""
        self._due = max(self._due, time.monotonic() + self.period)

    def wait(self) -> None:
        if self.period:
            time.sleep(max(self._due - time.monotonic(), 0))
            delay = time.monotonic() - self._due
            self.delays.append(delay)
            self._due += self.period + (delay if delay > self.period / 2 else 0)


class Operated(Simulator):
    """Executes the operator's action in place of the policy's, and says so in the outcome."""

    def __init__(self, operator: Operator, metronome: Metronome) -> None:
        self.operator, self.metronome, self.inner = operator, metronome, operator.simulator
        self.action_low, self.action_high = self.inner.action_low, self.inner.action_high
        self.gives_plain_images = self.inner.gives_plain_images
        self._command: Command | None = None  # it holds for all the repeats of one decision

    def reset(self, seed: int) -> None:
        self.inner.reset(seed)
        self.operator.reset()
        self.metronome.restart()

    def observe(self) -> Observation:
        self._observation, self._command = self.inner.observe(), None
        return self._observation

    def step(self, action: np.ndarray) -> Outcome:
        self.metronome.wait()
        if self._command is None:
            self._command = self._checked(self.operator.command(self._observation, action))
        taken, success = self._command
        outcome = self.inner.step(action if taken is None else taken)
        if outcome.intervention is None:
            outcome = outcome._replace(intervention=taken)
        if success:
            return outcome._replace(reward=1.0, terminated=True, success=True)
        return outcome if success is None else outcome._replace(truncated=True, success=bool(outcome.success))

    def _checked(self, command: Command) -> Command:
        if command.action is None and not self.operator.demonstrating:
            return command
        action = np.asarray(command.action, np.float32)
        if action.shape != self.action_low.shape or not np.isfinite(action).all():
            raise CanterError(
                f"The operator gave the action {command.action}, not {len(self.action_low)} finite numbers."
            )
        return command._replace(action=action.clip(self.action_low, self.action_high))

    def render(self) -> np.ndarray:
        return self.inner.render()

    def close(self) -> None:
        self.operator.close()
        self.inner.close()


def operate(env: Env, name: str | None, hz: float | None = None, demonstrating: bool = False) -> Metronome:
    """Put the operator `name` at the controls of `env`, and hold it to `hz` decisions per second.

    Without `hz`, a real robot and a simulator that a person controls keep to their own rate.
    """
    if name is not None and name not in BUILT_IN and ":" not in name:
        raise unknown("operator", name, [*BUILT_IN, "file.py:Class"])
    kind = Operator if name is None else import_object(BUILT_IN.get(name, name), "operator")
    if not (isinstance(kind, type) and issubclass(kind, Operator)):
        raise CanterError(f"operator={name} must be a subclass of canter.envs.operators.Operator.")
    rate = hz or (env.task_spec.fps if kind.is_person or env.cfg.real else None)
    if env.cfg.real and rate is None:
        log.warning(
            f"Nothing gives this robot's rate, so it gets {UNKNOWN_HZ} decisions a second. See learner.actor_hz."
        )
        rate = UNKNOWN_HZ
    metronome = Metronome(rate and rate * env.cfg.action_repeat)  # a repeated action is paced too
    operated = Operated(kind(env.simulator, demonstrating), metronome)
    assert isinstance(env.batch, Slots)
    env.batch.simulators[0] = operated
    if env.cfg.real:
        env.own_spec, env.task_spec = (replace(spec, fps=rate) for spec in (env.own_spec, env.task_spec))
    return metronome
