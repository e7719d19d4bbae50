"""A batch of simulators as one TorchRL environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from canter.envs.base import EnvConfig, Observation
from canter.envs.slots import Decision, Slots
from canter.envs.workers import Workers
from canter.utils import signals
from canter.utils.errors import CanterError

IN_SIMULATOR = "This happened in the simulator."  # a note on its exceptions


class Env(EnvBase):
    """Works with TorchRL's `step`, `rollout`, transforms and collectors.

    canter's own rollout calls `begin` and `advance`, the same code without a TensorDict around each step,
    which would cost more than the physics of most tasks.
    """

    def __init__(self, cfg: EnvConfig, count: int = 1, pixels: bool = False, workers: int = 0) -> None:
        super().__init__(batch_size=torch.Size([count]))
        self.cfg, self.count = cfg, count
        self.slots: Any = Workers(cfg, count, pixels, workers) if workers else Slots(cfg, count, pixels)
        try:
            self.task_spec, self.max_episode_steps = self.slots.call("describe", [0])[0]
        except BaseException:
            self.slots.close()
            raise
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
        return self._call("begin", indices, seeds)

    def advance(self, indices: Sequence[int], actions: np.ndarray) -> list[Decision]:
        if not np.isfinite(actions).all():
            raise CanterError(
                "The agent chose a non-finite action, so its weights have diverged; the environment is not at "
                "fault. Try a lower agent.lr, or precision=fp32."
            )
        return self._call("advance", indices, actions)

    def frame(self, index: int) -> np.ndarray:
        return self._call("render", [index])[0]

    def _call(self, *request: Any) -> list[Any]:
        try:
            try:
                with signals.deadline(None if self.cfg.real else self.cfg.timeout):
                    return self.slots.call(*request)
            except signals.Hung as hung:
                waited = f"env.timeout={self.cfg.timeout:g} seconds"
                raise CanterError(f"{self.cfg.label} has not answered for {waited}.") from hung
        except Exception as error:
            error.add_note(IN_SIMULATOR)
            raise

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
            {key: np.stack([each[key] for each in latest]) for key in self.task_spec.observations},
            self.batch_size,
        )
