"""An actor: plays the learner's newest policy, and hands every step to the courier."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from canter.agents.common.building import build_agent
from canter.cfgs.train import TrainConfig
from canter.envs.env import Env
from canter.envs.operators import operate
from canter.envs.rollout import Rollout
from canter.remote.courier import Courier
from canter.remote.link import Absent, Link
from canter.remote.protocol import messages
from canter.remote.settings import Robot, accept
from canter.remote.spool import Spool
from canter.runs.weights import load_weights, tensors_of
from canter.training.acting import controller_for, episode_seed
from canter.utils.devices import pick_device
from canter.utils.errors import CanterError
from canter.utils.options import frozen
from canter.utils.spec import Spec

log = logging.getLogger(__name__)

REPORT_SECONDS = 10


@dataclasses.dataclass
class Options:
    spool: Path
    spool_mb: float
    wait: float
    hz: float | None = None
    device: str = "cpu"
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


class Actor:
    def __init__(self, link: Link, options: Options, stop: Callable[[], bool], cleanup: ExitStack) -> None:
        self.link, self.options, self.stop = link, options, stop
        cfg = accept(self._join("").config, options.settings)
        cfg.agent.device = pick_device(options.device)
        self.cfg = cfg = frozen(cfg)
        self.env = env = Env(cfg.env, pixels=cfg.agent.asks_for_pixels)
        cleanup.callback(env.close)
        own = env.task_spec.select(cfg.agent.all_obs_types)
        own = (
            dataclasses.replace(own, fps=options.hz or cfg.learner.actor_hz or own.fps)
            if cfg.env.real
            else own
        )
        spec = _agreed(env, cfg, self._join(Robot(own, env.max_episode_steps).dump()).spec)
        rate = options.hz or cfg.learner.actor_hz or (spec.fps if cfg.env.real else None)
        self.metronome = operate(env, cfg.operator, rate)
        self.agent = build_agent(cfg.agent, spec)
        self.controller = controller_for(env, self.agent.policy, explore=True)
        self.spool = Spool(options.spool / link.access.run, spec)
        cleanup.callback(self.spool.close)
        torch.manual_seed(int(self.spool.actor, 16))
        self.update: int | None = None  # of the weights in use
        self.courier = Courier(link, self.spool, tensors_of(self.agent.policy))
        self.courier.start()
        cleanup.callback(self.courier.close)

    def _join(self, robot: str) -> Any:
        """With a `robot`, waits until the learner has built its agent."""
        deadline, told = time.monotonic() + self.options.wait, False
        while not self.stop():
            try:
                settings = self.link.call("Join", messages.Offer(robot=robot), seconds=10)
                if settings.spec or not robot:
                    return settings
            except Absent as reason:
                if not robot and time.monotonic() > deadline:
                    raise CanterError(
                        f"No learner answers at {self.link.address}; see --wait. {reason}"
                    ) from None
                if not told:
                    log.info(f"Waiting for the learner at {self.link.address}.")
                told = True
            time.sleep(0.2)
        raise KeyboardInterrupt

    def run(self) -> None:
        """Until the learner has its budget, or `stop` says so."""
        log.info(f"Acting in {self.cfg.env.label} for the learner at {self.link.address}.")
        rollout = Rollout(self.env, self.controller, partial(episode_seed, int(self.spool.actor, 16)))
        reported = time.monotonic()
        while not self._is_over() and (rollout.running.any() or self._wait_for_a_turn()):
            rollout.begin()
            step = rollout.step(self._decide(rollout.observation))
            self.spool.add(step, rollout.stats(0), self.update or 0)
            if rollout.ended and time.monotonic() - reported > REPORT_SECONDS:
                reported, episode = time.monotonic(), rollout.ended[0]
                log.info(
                    f"episode {episode.number + 1}: return {episode.episodic_return:.4g}, {episode.interventions} of "
                    f"{episode.steps} steps taken over, weights of update {self.update}"
                )

    def _decide(self, observation: TensorDict) -> torch.Tensor:
        if self.courier.weights:
            self.update, weights = self.courier.weights.pop()
            self.controller.updates = self.update
            load_weights(self.agent.policy, weights, "the learner's message")
        if not self.courier.status.uniform:
            return self.controller.act(observation)
        self.controller.remember(observation)
        return self.controller.tame(self.agent.random_actions(1))

    def _is_over(self) -> bool:
        if self.courier.error is not None:
            raise self.courier.error
        return self.courier.status.finished or self.stop()

    def _wait_for_a_turn(self) -> bool:
        """Between episodes, the only time at which an actor waits. Returns whether another is wanted."""
        told = None
        while not self._is_over() and self._must_wait():
            if (reason := self._reason_to_warn()) not in (None, told):
                log.warning(told := reason)
            time.sleep(0.02)
            if self.courier.connected:
                self.courier.wake.set()
        return not self._is_over()

    def _reason_to_warn(self) -> str | None:
        if self.spool.megabytes >= self.options.spool_mb:
            return "The spool is full, so the next episode waits for the learner. See --spool-mb."
        if self.cfg.env.real and not self.courier.connected:
            return "Nobody is learning from the robot, so it stands still until the learner is back."
        return None

    def _must_wait(self) -> bool:
        if self.update is None and not self.courier.weights:
            return True
        in_real_time = self.metronome.period or self.cfg.env.real
        ahead = self.courier.status.lead + len(self.spool) > self.cfg.learner.max_lead
        return self._reason_to_warn() is not None or (ahead and not in_real_time)

    def summary(self) -> str:
        text = f"The learner acknowledged {self.courier.acknowledged:,} steps."
        if len(self.spool):
            text += f" {len(self.spool):,} more are kept in {self.spool.folder} for the next actor to send."
        if delays := self.metronome.delays:
            text += f" 99% of the steps began within {1000 * np.quantile(delays, 0.99):.1f} ms of their time."
        return text


def _agreed(env: Env, cfg: TrainConfig, text: str) -> Spec:
    """The learner's spec, if this actor's environment has the same shapes and bounds once aligned with it."""
    try:
        spec = Spec.from_dict(json.loads(text))
        env.align(spec, "the learner")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CanterError("The learner's description of the robot is damaged.") from None
    own = env.task_spec.select(cfg.agent.all_obs_types)
    for name in ("observations", "action_low", "action_high"):
        if getattr(own, name) != getattr(spec, name):
            raise CanterError(
                f"This actor's env has {name} {getattr(own, name)}, but the learner's has {getattr(spec, name)}."
            )
    return spec
