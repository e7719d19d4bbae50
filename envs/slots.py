"""Copies of a `Simulator` as a batch. Nothing here loads torch, so worker processes start quickly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.envs.base import Diverged, EnvConfig, Simulator
from canter.envs.batch import UNDEFINED, Batch, Outcomes
from canter.envs.observations import as_image
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec

MAX_INSTRUCTION = 1024  # characters
LARGEST_REWARD = float(np.finfo(np.float32).max)
_OUTCOME = {
    "reward": "f8",
    "terminated": "?",
    "truncated": "?",
    "success": "i1",
    "env_steps": "i8",
    "diverged": "?",
    "intervened": "?",
}


def record_type(spec: Spec) -> np.dtype:
    """All that a slot gives for a step. A batch of these crosses between processes as plain bytes."""
    observation: list[Any] = [
        (key, feature.dtype, feature.shape) for key, feature in spec.observations.items()
    ]
    observation += [("instruction", f"U{MAX_INSTRUCTION}")] * bool(spec.instructions)
    action = ("intervention", "f4", (spec.action_dim,))
    return np.dtype([("outcome", list(_OUTCOME.items())), action, ("observation", observation)], align=True)


def observations_of(records: np.ndarray) -> dict[str, np.ndarray]:
    seen = records["observation"]
    return {key: seen[key].copy() for key in seen.dtype.names or ()}


def outcomes_of(records: np.ndarray) -> Outcomes:
    outcome = records["outcome"]
    columns = {key: outcome[key].copy() for key in _OUTCOME}
    return Outcomes(observations_of(records), **columns, intervention=records["intervention"])


class Slots(Batch):
    """In this process, one after another. `first` is a simulator that is made already."""

    def __init__(self, cfg: EnvConfig, count: int, pixels: bool, first: Simulator | None = None) -> None:
        self.cfg, self.count, self.simulators = cfg, count, [first or cfg.make(pixels)]
        self._elapsed = [0] * count
        try:
            if (limit := cfg.max_episode_steps or self.simulators[0].max_episode_steps) is None:
                raise CanterError(f"{cfg.label} has no time limit of its own. Set env.max_episode_steps.")
            self.max_episode_steps, self.spec = limit, self._describe(self.simulators[0])
            while len(self.simulators) < count:
                self.simulators.append(cfg.make(pixels))
        except BaseException:
            self.close()
            raise
        self.records = np.zeros(count, record_type(self.spec))
        seen = self.records["observation"]
        self._columns = {key: seen[key] for key in seen.dtype.names or ()}
        self._outcomes = self.records["outcome"]

    def _describe(self, simulator: Simulator) -> Spec:
        simulator.reset(0)
        first = self._observe(simulator)
        # An instruction is text, which the policy looks up. The spec has only the first episode's.
        texts = [str(first.pop("instruction"))] if "instruction" in first else []
        features = {key: Feature(value.shape) for key, value in first.items()}
        for key, value in first.items():
            if key.removeprefix("goal.").startswith("pixels") or (
                value.dtype == np.uint8 and value.ndim == 3
            ):
                features[key] = Feature(value.shape, "uint8")
        fps = simulator.fps and simulator.fps / self.cfg.action_repeat
        bounds = simulator.action_low.tolist(), simulator.action_high.tolist()
        return Spec(features, *bounds, instructions=texts, fps=fps, names=dict(simulator.names))

    def _observe(self, simulator: Simulator) -> dict[str, np.ndarray]:
        observation = simulator.observe()
        if self.cfg.instruction is not None:
            observation["instruction"] = np.array(self.cfg.instruction)
        for key, value in observation.items():
            if key.startswith("pixels") and not simulator.gives_plain_images:
                observation[key] = as_image(np.asarray(value), key)
            elif type(value) is not np.ndarray:
                observation[key] = np.asarray(value)
        return observation

    def _store(self, index: int) -> None:
        observation = self._observe(self.simulators[index])
        for key, column in self._columns.items():
            value = observation.get(key)
            if value is None or value.shape != column.shape[1:] or value.dtype.kind == "O":
                raise CanterError(
                    f"{self.cfg.label} gave the observation '{key}' as {list(column.shape[1:])} numbers at first, "
                    f"and now gives {value!r:.60}."
                )
            if key == "instruction" and len(str(value)) > MAX_INSTRUCTION:
                raise CanterError(
                    f"{self.cfg.label} gave an instruction of over {MAX_INSTRUCTION} characters."
                )
            column[index] = value

    def _check_finite(self) -> None:
        for key, column in self._columns.items():
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                step = self._elapsed[np.argwhere(~np.isfinite(column))[0, 0]]
                raise CanterError(
                    f"{self.cfg.label} gave a non-finite observation '{key}' at step {step} of an episode."
                )

    def reset_records(self, mask: np.ndarray, seeds: Sequence[int] | np.ndarray) -> None:
        for index in np.flatnonzero(mask).tolist():
            self.simulators[index].reset(int(seeds[index]))
            self._elapsed[index] = 0
            self._store(index)
        self._check_finite()

    def step_records(self, action: np.ndarray, active: np.ndarray) -> None:
        for index, is_active in enumerate(active.tolist()):
            if is_active:
                self._outcomes[index] = self._repeat(index, action[index].copy())
        self._check_finite()

    def _repeat(self, index: int, action: np.ndarray) -> tuple[Any, ...]:
        simulator, start = self.simulators[index], self._elapsed[index]
        reward, success, intervened = 0.0, UNDEFINED, False
        for steps in range(1, self.cfg.action_repeat + 1):
            self._elapsed[index] += 1
            try:
                outcome = simulator.step(action)
            except Diverged:
                return 0.0, False, True, UNDEFINED, steps, True, False
            reward += scalar(outcome.reward, "reward")
            if outcome.success is not None:
                success = max(success, bool(outcome.success))
            if outcome.intervention is not None:
                self.records["intervention"][index], intervened = outcome.intervention, True
            terminated = bool(outcome.terminated)
            truncated = not terminated and (
                bool(outcome.truncated) or start + steps == self.max_episode_steps
            )
            if terminated or truncated:
                break
        if not abs(reward) <= LARGEST_REWARD:
            raise CanterError(
                f"{self.cfg.label} gave the reward {reward} at step {start + steps} of an episode."
            )
        self._store(index)
        return reward, terminated, truncated, success, steps, False, intervened

    def reset(
        self, mask: np.ndarray, seeds: np.ndarray, running: np.ndarray, anew: bool
    ) -> tuple[dict[str, Any], np.ndarray]:
        self.reset_records(mask, seeds)
        return observations_of(self.records), mask

    def step(self, action: Any, active: np.ndarray) -> Outcomes:
        self.step_records(action, active)
        return outcomes_of(self.records)

    def render(self, index: int) -> np.ndarray:
        return self.simulators[index].render()

    def close(self) -> None:
        for simulator in self.simulators:
            simulator.close()


def scalar(value: Any, name: str) -> Any:
    """One number, also from an array or a tensor that holds one."""
    if type(value) in (float, bool, int):
        return value
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.size != 1 or array.dtype.kind not in "fiub":
        raise CanterError(f"The environment's {name} is {value!r:.60}, not one number.")
    return array.item()
