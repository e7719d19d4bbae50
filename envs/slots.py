"""Simulators as an environment's slots. Nothing here loads torch, so worker processes start quickly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.envs.base import Diverged, EnvConfig, Observation, Outcome
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec


class Decision(NamedTuple):
    """The result of one action, repeats included. A physics blow-up has no observation."""

    observation: Observation | None
    outcome: Outcome
    env_steps: int


class Slot:
    """One simulator with action repeat, its time limit and checks on what it returns."""

    def __init__(self, cfg: EnvConfig, pixels: bool) -> None:
        self.cfg = cfg
        self.simulator = cfg.make(pixels)
        self.limit = cfg.max_episode_steps or self.simulator.max_episode_steps
        self.elapsed = 0
        if self.limit is None:
            self.simulator.close()
            raise CanterError(f"{cfg.label} has no time limit of its own. Set env.max_episode_steps.")

    def describe(self) -> tuple[Spec, int | None]:
        """The spec, and the time limit in simulator steps."""
        simulator = self.simulator
        first = self.begin(0)
        # An instruction is text, which the policy looks up. The spec has only the first episode's.
        texts = [str(first.pop("instruction"))] if "instruction" in first else []
        features = {key: Feature(value.shape, value.dtype.name) for key, value in first.items()}
        fps = simulator.fps and simulator.fps / self.cfg.action_repeat
        bounds = simulator.action_low.tolist(), simulator.action_high.tolist()
        return Spec(features, *bounds, instructions=texts, fps=fps), self.limit

    def begin(self, seed: int) -> Observation:
        self.simulator.reset(seed)
        self.elapsed = 0
        return self._observe()

    def advance(self, action: np.ndarray) -> Decision:
        start, reward, success, intervention = self.elapsed, 0.0, None, None
        for _ in range(self.cfg.action_repeat):
            self.elapsed += 1
            try:
                outcome = self.simulator.step(action)
            except Diverged:
                return Decision(None, Outcome(0.0, truncated=True), self.elapsed - start)
            reward += outcome.reward
            success = success or outcome.success
            if outcome.intervention is not None:
                intervention = outcome.intervention
            truncated = outcome.truncated or self.elapsed == self.limit
            if outcome.terminated or truncated:
                break
        if not np.isfinite(reward):
            raise CanterError(
                f"{self.cfg.label} gave the reward {reward} at step {self.elapsed} of an episode."
            )
        total = Outcome(
            reward, outcome.terminated, truncated and not outcome.terminated, success, intervention
        )
        return Decision(self._observe(), total, self.elapsed - start)

    def _observe(self) -> Observation:
        observation = self.simulator.observe()
        if self.cfg.instruction is not None:
            observation["instruction"] = np.array(self.cfg.instruction)
        for key, value in observation.items():
            if value.dtype.kind == "f" and not np.isfinite(value).all():
                raise CanterError(
                    f"{self.cfg.label} gave a non-finite observation '{key}' "
                    f"at step {self.elapsed} of an episode."
                )
        return observation

    def render(self) -> np.ndarray:
        return self.simulator.render()

    def close(self) -> None:
        self.simulator.close()


class Slots:
    """Slots in this process, called one after another."""

    def __init__(self, cfg: EnvConfig, count: int, pixels: bool) -> None:
        self.slots = [Slot(cfg, pixels) for _ in range(count)]

    def call(self, method: str, indices: Sequence[int], *arguments: Sequence[Any] | np.ndarray) -> list[Any]:
        """Call `method` of each listed slot, with its own item of every sequence in `arguments`."""
        return [getattr(self.slots[i], method)(*items) for i, *items in zip(indices, *arguments, strict=True)]

    def close(self) -> None:
        for slot in self.slots:
            slot.close()
