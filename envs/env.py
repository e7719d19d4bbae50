"""A batch of simulators as one TorchRL environment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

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
        features = {key: Feature(value.shape, value.dtype.name) for key, value in self.begin(0).items()}
        fps = simulator.fps and simulator.fps / self.cfg.action_repeat
        return Spec(
            features, simulator.action_low.tolist(), simulator.action_high.tolist(), fps=fps
        ), self.limit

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


class Env(EnvBase):
    """Works with TorchRL's `step`, `rollout`, transforms and collectors.

    canter's own rollout calls `begin` and `advance`, the same code without a TensorDict around each step,
    which would cost more than the physics of most tasks.
    """

    def __init__(self, cfg: EnvConfig, count: int = 1, pixels: bool = False, workers: int = 0) -> None:
        super().__init__(batch_size=torch.Size([count]))
        self.cfg, self.count = cfg, count
        self.slots = Slots(cfg, count, pixels)
        self.task_spec, self.max_episode_steps = self.slots.call("describe", [0])[0]
        self._seeds = np.random.default_rng(0)
        self._latest: dict[int, Observation] = {}

        spec = self.task_spec
        observations = {
            key: Unbounded((count, *feature.shape), dtype=getattr(torch, feature.dtype))
            for key, feature in spec.observations.items()
        }
        self.observation_spec = Composite(observations, shape=(count,))
        low, high = (torch.tensor(bound).expand(count, -1) for bound in (spec.action_low, spec.action_high))
        self.action_spec = Bounded(low, high)
        self.reward_spec = Unbounded((count, 1))
        flags = {
            key: Categorical(2, (count, 1), dtype=torch.bool) for key in ("done", "terminated", "truncated")
        }
        self.done_spec = Composite(flags, shape=(count,))

    def begin(self, indices: Sequence[int], seeds: Sequence[int]) -> list[Observation]:
        return self.slots.call("begin", indices, seeds)

    def advance(self, indices: Sequence[int], actions: np.ndarray) -> list[Decision]:
        if not np.isfinite(actions).all():
            raise CanterError(
                "The agent chose a non-finite action, so its weights have diverged; the environment is not at "
                "fault. Try a lower agent.lr, or precision=fp32."
            )
        return self.slots.call("advance", indices, actions)

    def frame(self, index: int) -> np.ndarray:
        return self.slots.call("render", [index])[0]

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.slots.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = np.random.default_rng(seed)

    def _reset(self, tensordict: TensorDict | None, **kwargs: Any) -> TensorDict:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        indices = list(range(self.count)) if mask is None else np.flatnonzero(mask).tolist()
        seeds = self._seeds.integers(2**31, size=len(indices)).tolist()
        self._latest.update(zip(indices, self.begin(indices, seeds), strict=True))
        return self._observations()

    def _step(self, tensordict: TensorDict) -> TensorDict:
        decisions = self.advance(range(self.count), tensordict["action"].numpy(force=True))
        self._latest.update({i: d.observation for i, d in enumerate(decisions) if d.observation is not None})
        result = self._observations()
        result["reward"] = torch.tensor([[d.outcome.reward] for d in decisions], dtype=torch.float32)
        result["terminated"] = torch.tensor([[d.outcome.terminated] for d in decisions])
        result["truncated"] = torch.tensor([[d.outcome.truncated] for d in decisions])
        return result.set("done", result["terminated"] | result["truncated"])

    def _observations(self) -> TensorDict:
        latest = [self._latest[index] for index in range(self.count)]
        return TensorDict(
            {key: np.stack([each[key] for each in latest]) for key in latest[0]}, self.batch_size
        )
