"""What the simulators that are a batch by themselves have in common. They step all together, or not at all."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from canter.envs.batch import UNDEFINED, Batch, Outcomes
from canter.utils.devices import generators
from canter.utils.errors import CanterError
from canter.utils.spec import Feature, Spec

if TYPE_CHECKING:
    from canter.envs.gym import GymConfig

Observation = dict[str, Any]


class OwnRandomness:
    """A simulator's own state of torch's global generators, which it may draw from and seed as it likes."""

    def __init__(self) -> None:
        self._states: dict[torch.Generator, torch.Tensor] = {}

    @contextmanager
    def __call__(self, seed: int | None = None) -> Iterator[None]:
        used = list(generators(torch.device("cuda" if torch.cuda.is_initialized() else "cpu")).values())
        outside = [generator.get_state() for generator in used]
        for generator in used:
            if seed is not None:
                generator.manual_seed(seed)
            elif generator in self._states:
                generator.set_state(self._states[generator])
        try:
            yield
        finally:
            for generator, state in zip(used, outside, strict=True):
                self._states[generator] = generator.get_state()
                generator.set_state(state)


class Transition(NamedTuple):
    """One simulator step of the whole batch. The scalars are arrays or tensors of [count] or [count, 1]."""

    observation: Observation  # the true last one where an episode ended
    reward: Any
    terminated: Any
    truncated: Any
    success: Any = None
    restarted: Observation | None = (
        None  # the observations after the ended episodes were reset in the same step
    )


class NativeBatch(Batch):
    """Adds action repeat, the time limit and resets by mask. Observations and actions never leave its device."""

    seeds = "batch"
    resets_by_mask = False  # whether `_reset_some` works
    resets_next_step = False  # whether the step after an ending is a reset, which is then never passed on

    def __init__(
        self,
        cfg: "GymConfig",
        count: int,
        example: Any,
        bounds: Any,
        limit: int | None,
        fps: float | None = None,
    ) -> None:
        """`example` is an observation of the whole batch, and `limit` the simulator's own time limit."""
        self.cfg, self.count, self.layout = cfg, count, cfg.layout(example, batched=True)
        if (longest := cfg.max_episode_steps or limit) is None:
            raise CanterError(
                f"{cfg.label} has no time limit that canter can find. Set env.max_episode_steps."
            )
        if limit is not None and longest > limit:
            raise CanterError(
                f"{cfg.label} ends its episodes after {limit} steps, so env.max_episode_steps={longest} cannot "
                "hold. Raise the limit where the environments are made."
            )
        if cfg.action_repeat > 1 and not self.resets_by_mask:
            raise CanterError(
                f"{cfg.label} cannot reset one of its environments alone, which action_repeat={cfg.action_repeat} "
                "needs. Repeat the actions inside it, and set action_repeat=1."
            )
        self.max_episode_steps, self.randomness = longest, OwnRandomness()
        self._latest = self.read(example)
        tensors = {key: value for key, value in self._latest.items() if key != "instruction"}
        if not tensors:
            raise CanterError(f"{cfg.label} gives no numbers and no images to observe.")
        self.device = str(next(iter(tensors.values())).device)
        features = {
            key: Feature(tuple(value.shape[1:]), str(value.dtype).removeprefix("torch."))
            for key, value in tensors.items()
        }
        texts = [str(self._latest["instruction"][0])] if "instruction" in self._latest else []
        low, high = (np.asarray(bound, np.float32).ravel().tolist() for bound in bounds)
        rate = fps and fps / cfg.action_repeat
        self.spec = Spec(features, low, high, instructions=texts, fps=rate, names=self.layout.names)
        self._elapsed = np.zeros(count, np.int64)
        self._fresh = np.zeros(count, bool)  # at the first observation of an episode
        self._ended = np.zeros(count, bool)  # by its own account, and not reset since

    @abstractmethod
    def _reset_all(self, seeds: np.ndarray, anew: bool) -> Observation: ...

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray) -> Observation:
        """Every environment's observation, of which only those in `mask` are read."""
        raise NotImplementedError

    @abstractmethod
    def _step(self, action: Any) -> Transition: ...

    def read(self, raw: Any) -> Observation:
        observation = self.layout(raw)
        if self.cfg.instruction is not None:
            observation["instruction"] = np.full(self.count, self.cfg.instruction)
        return observation

    def reset(
        self, mask: np.ndarray, seeds: np.ndarray, running: np.ndarray, anew: bool
    ) -> tuple[Observation, np.ndarray]:
        if not running.any():
            seeds = np.where(mask, seeds, seeds[mask][0])
            with self.randomness(int(seeds[0])):
                self._fresh[:] = True
                self._latest = self._reset_all(seeds, anew)
                self._ended &= ~self._fresh
        elif self.resets_by_mask:
            self._restart(mask if self.seeds == "episode" else mask & ~self._fresh, seeds)
        started = mask & self._fresh
        self._elapsed[started] = 0
        self._check(_finite(self._latest).numpy(force=True) | ~started)
        return self._latest, started

    def _restart(self, mask: np.ndarray, seeds: np.ndarray) -> None:
        if mask.any():
            with self.randomness():
                self._latest = where(mask, self._reset_some(mask, seeds), self._latest)
            self._fresh |= mask
            self._ended &= ~mask

    def step(self, action: Any, active: np.ndarray) -> Outcomes:
        none = np.zeros(self.count, bool)
        going, start, observation = active.copy(), self._elapsed.copy(), None
        reward, success = np.zeros(self.count), np.full(self.count, UNDEFINED, np.int8)
        terminated, truncated = none.copy(), none.copy()
        for _ in range(self.cfg.action_repeat):
            if self.resets_by_mask:  # those that take no part are stepped too, and must not be past their end
                self._restart(self._ended.copy(), np.zeros(self.count, np.int64))
            with self.randomness():
                step = self._step(action)
            gained, stopped, cut, solved, finite = self._scalars(step)
            self._elapsed += going
            self._check((finite.astype(bool) & np.isfinite(gained)) | ~going)
            ended, resetting = (stopped + cut) > 0, self._ended & self.resets_next_step
            self._fresh = ended if step.restarted is not None else resetting
            self._ended = ended & ~self._fresh
            self._latest = step.restarted or step.observation
            observation = (
                step.observation if observation is None else where(going, step.observation, observation)
            )
            reward += np.where(going, gained, 0)
            success = np.where(going, np.maximum(success, solved), success).astype(np.int8)
            terminated |= going & (stopped > 0)
            truncated |= going & (stopped == 0) & ((cut > 0) | (self._elapsed >= self.max_episode_steps))
            going &= ~(terminated | truncated)
            if not going.any():
                break
        assert observation is not None
        return Outcomes(
            observation, reward, terminated, truncated, success, self._elapsed - start, none, none
        )

    def _scalars(self, step: Transition) -> np.ndarray:
        """All that the host needs of a step, in one small copy."""
        finite = _finite(step.observation)
        success = (
            torch.full_like(finite, UNDEFINED, dtype=torch.int8) if step.success is None else step.success
        )
        columns = []
        for name, value in zip(Transition._fields[1:], (*step[1:4], success), strict=False):
            column = torch.as_tensor(value).to(finite.device, torch.float32).flatten()
            if len(column) != self.count:
                raise CanterError(
                    f"{self.cfg.label} gave {len(column)} numbers as the {name} of {self.count} envs."
                )
            columns.append(column)
        return torch.stack([*columns, finite.float()]).numpy(force=True)

    def _check(self, is_finite: np.ndarray) -> None:
        if not is_finite.all():
            index = np.flatnonzero(~is_finite)[0]
            raise CanterError(
                f"{self.cfg.label} gave a non-finite observation or reward in environment {index}, at step "
                f"{self._elapsed[index]} of an episode."
            )


def where(mask: np.ndarray, chosen: Observation, other: Observation) -> Observation:
    """The rows of `chosen` in `mask`, and those of `other` elsewhere."""
    if mask.all():
        return chosen
    merged = {}
    for key, value in chosen.items():
        if isinstance(value, np.ndarray):
            merged[key] = np.where(mask, value, other[key])
        else:
            rows = torch.from_numpy(mask).to(value.device, non_blocking=True)
            merged[key] = value.where(rows.view(-1, *[1] * (value.dim() - 1)), other[key])
    return merged


def _finite(observation: Observation) -> torch.Tensor:
    tensors = [value for value in observation.values() if isinstance(value, torch.Tensor)]
    # Zero times a number is zero, unless the number is not finite. This is much faster than `isfinite`.
    sums = [(0 * value).sum(1) for value in tensors if value.is_floating_point()]
    return sum(sums, tensors[0].new_zeros(len(tensors[0]), dtype=torch.float32)) == 0
