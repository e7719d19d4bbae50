"""Any batch of simulators as the one TorchRL environment that canter steps."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from canter.envs.base import EnvConfig, Simulator
from canter.envs.batch import UNDEFINED, Batch
from canter.envs.slots import Slots
from canter.envs.workers import Workers
from canter.utils import signals
from canter.utils.errors import CanterError
from canter.utils.matching import Alignment
from canter.utils.spec import ENV_STATE, Spec

IN_SIMULATOR = "This happened in the simulator."  # a note on its exceptions
# What a step tells besides the observation, the reward and the end flags, with its value after a reset.
INFO: dict[str, np.generic] = {
    "success": np.int8(UNDEFINED),
    "env_steps": np.int64(0),  # simulator steps, action repeat included
    "diverged": np.False_,  # the physics blew up, so the step must not be learnt from
    "intervened": np.False_,  # an operator acted instead; `action` is then replaced by theirs
    "started": np.False_,  # true after a reset
}


class Env(EnvBase):
    """Works with TorchRL's `step`, `reset`, `rollout`, transforms and collectors.

    No action leaves it outside the simulator's bounds. An `instruction` is an index into `texts`. Observations stay
    on the simulator's device, and everything else is on the CPU.

    `count` None takes one simulator, or a batch as it comes. `workers` processes step copies of a simulator;
    None shares costly ones among the cores, this process included.
    """

    def __init__(
        self, cfg: EnvConfig, count: int | None = 1, pixels: bool = False, workers: int | None = 0
    ) -> None:
        batch = _open(cfg, count, pixels, workers)
        super().__init__(batch_size=torch.Size([batch.count]))
        self.cfg, self.batch, self.count, self.max_episode_steps = (
            cfg,
            batch,
            batch.count,
            batch.max_episode_steps,
        )
        self.texts: list[str] = []
        self._text_indices: dict[str, int] = {}
        self._seeds, self._everyone = np.random.default_rng(0), np.ones(self.count, bool)
        try:
            self.own_spec = _named(batch.spec, cfg)
            self.align(self.own_spec, "")
        except BaseException:
            batch.close()
            raise

    def align(self, wanted: Spec, whose: str) -> None:
        """From now on, give observations and take actions with their numbers in the order of `wanted`'s names."""
        advice = "Name the environment's numbers with env.state_names and env.action_names; [] matches by position."
        self.alignment = Alignment(wanted, self.own_spec, (whose, self.cfg.label), advice)
        self.task_spec = spec = self.alignment.spec
        count, device = self.count, self.batch.device
        self._low, self._high = np.array([spec.action_low, spec.action_high], np.float32)
        self._bounds = [torch.from_numpy(bound).to(device) for bound in (self._low, self._high)]
        entries = {
            key: Unbounded((count, *feature.shape), device, getattr(torch, feature.dtype))
            for key, feature in spec.observations.items()
        }
        entries |= {"instruction": Unbounded((count,), dtype=torch.int64)} if spec.instructions else {}
        self.observed_keys = list(entries)
        for key, value in INFO.items():
            dtype = getattr(torch, value.dtype.name)
            entries[key] = (
                Categorical(2, (count,), dtype=dtype)
                if dtype == torch.bool
                else Unbounded((count,), dtype=dtype)
            )
        self.observation_spec = Composite(entries, shape=(count,))
        self.action_spec = Bounded(*(bound.expand(count, -1) for bound in self._bounds), device=device)
        self.reward_spec = Unbounded((count, 1))
        flags = {
            key: Categorical(2, (count, 1), dtype=torch.bool) for key in ("done", "terminated", "truncated")
        }
        self.done_spec = Composite(flags, shape=(count,))

    @property
    def simulator(self) -> Simulator:
        """The only simulator, for whoever takes its controls."""
        if not isinstance(self.batch, Slots) or self.count > 1:
            raise CanterError(
                "An operator, a fixed rate and an actor need a single environment, not a batch."
            )
        return self.batch.simulators[0]

    def frame(self, index: int) -> np.ndarray:
        return self._call(self.batch.render, index)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.batch.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = np.random.default_rng(seed)

    def _reset(self, tensordict: TensorDict | None, **given: Any) -> TensorDict:
        """`Rollout` gives the arguments of `Batch.reset`, and reads from `started` which episodes did start."""
        if not (chosen := "mask" in given):
            asked = None if tensordict is None else tensordict.get("_reset", None)
            mask = self._everyone if asked is None else asked.numpy(force=True).reshape(-1)
            seeds = self._seeds.integers(2**31, size=self.count)
            given = {"mask": mask, "seeds": seeds, "running": ~mask, "anew": asked is None}
        observation, started = self._call(lambda: self.batch.reset(**given))
        if not chosen and (started != given["mask"]).any():
            raise CanterError(f"{self.cfg.label} cannot reset some of its environments alone.")
        info = {key: np.full(self.count, value) for key, value in INFO.items()} | {"started": started.copy()}
        return self._tensordict(observation, info)

    def _step(self, tensordict: TensorDict) -> TensorDict:
        asked = tensordict.pop("_step", None)
        active = self._everyone if asked is None else asked.numpy(force=True).reshape(-1)
        action = self._bounded(tensordict["action"])
        result = self._call(self.batch.step, self.alignment.to_given(action), active)
        if result.intervention is not None and result.intervened.any():
            taken = self.alignment.to_wanted(result.intervention).clip(self._low, self._high)
            action = np.where(result.intervened[:, None], taken, action)
        tensordict.set("action", torch.as_tensor(action))
        terminated, truncated = result.terminated[:, None], result.truncated[:, None]
        info = {
            "reward": result.reward.astype(np.float32)[:, None],
            "terminated": terminated,
            "truncated": truncated,
            "done": terminated | truncated,
            **{key: getattr(result, key) for key in INFO if key != "started"},
            "started": ~self._everyone,
        }
        return self._tensordict(result.observation, info)

    def _step_proc_data(self, next_tensordict_out: TensorDict) -> TensorDict:
        """`_step` gives every entry in its final shape, so TorchRL need not look for those to complete."""
        return next_tensordict_out

    def _bounded(self, action: torch.Tensor) -> Any:
        """An array for simulators on the CPU, and a tensor for the others."""
        if self.batch.device == "cpu":
            values = action.numpy(force=True).astype(np.float32, copy=False)
            is_finite, bounded = (
                np.isfinite(values).all(),
                np.minimum(np.maximum(values, self._low), self._high),
            )
        else:
            is_finite, bounded = (
                np.bool_(action.isfinite().all().item()),
                action.to(self.batch.device).clamp(*self._bounds),
            )
        if not is_finite:
            raise CanterError(
                "The agent chose a non-finite action, so its weights have diverged; the environment is not at "
                "fault. Try a lower agent.lr, or precision=fp32."
            )
        return bounded

    def _tensordict(self, observation: dict[str, Any], info: dict[str, np.ndarray]) -> TensorDict:
        entries = self.alignment.observation(observation) | info
        if "instruction" in entries:
            entries["instruction"] = np.array(
                [self._index_of(text) for text in entries["instruction"].tolist()]
            )
        tensors = {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in entries.items()}
        return TensorDict(tensors, self.batch_size)

    def _index_of(self, text: str) -> int:
        if text not in self._text_indices:
            self._text_indices[text] = len(self.texts)
            self.texts.append(text)
        return self._text_indices[text]

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            try:
                with signals.deadline(None if self.cfg.real else self.cfg.timeout):
                    return method(*arguments)
            except signals.Hung as hung:
                waited = f"env.timeout={self.cfg.timeout:g} seconds"
                raise CanterError(f"{self.cfg.label} has not answered for {waited}.") from hung
        except Exception as error:
            error.add_note(IN_SIMULATOR)
            raise


def _open(cfg: EnvConfig, count: int | None, pixels: bool, workers: int | None) -> Batch:
    if workers and type(cfg).make_batch is EnvConfig.make_batch:  # this process need not load the simulator
        return Workers(cfg, count or 1, pixels, workers, None)
    first = cfg.make_batch(count, pixels)
    if isinstance(first, Batch):
        return first
    if workers:
        first.close()
        return Workers(cfg, count or 1, pixels, workers, None)
    others = min(count or 1, _cores()) - 1 if workers is None and cfg.is_costly else 0
    return (
        Workers(cfg, count or 1, pixels, others, first) if others else Slots(cfg, count or 1, pixels, first)
    )


def _cores() -> int:
    with suppress(AttributeError):  # which macOS lacks
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _named(spec: Spec, cfg: EnvConfig) -> Spec:
    names = spec.names | ({} if cfg.state_names is None else {ENV_STATE: spec.names_of("state")})
    state = spec.observations["state"].size if "state" in spec.observations else 0
    for key, given, size in ("state", cfg.state_names, state), ("action", cfg.action_names, spec.action_dim):
        if given and (len(given) != size or len(set(given)) != size):
            raise CanterError(
                f"env.{key}_names needs {size} different names, one for each number of the {key}."
            )
        if given is not None:
            names[key] = list(given)
    return replace(spec, names={key: each for key, each in names.items() if each})
