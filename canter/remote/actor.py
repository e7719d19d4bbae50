"""An actor: plays the learner's newest policy, and hands every step to the courier."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.agents.common.controller import Controller, Observation
from canter.envs.env import Env
from canter.envs.operators import operate
from canter.envs.rollout import rollout
from canter.remote.courier import Courier
from canter.remote.link import Absent, Link
from canter.remote.protocol import messages
from canter.remote.settings import Robot, accept
from canter.remote.spool import Spool
from canter.training.collector import episode_seed
from canter.training.parts import build_agent
from canter.utils.devices import pick_device
from canter.utils.errors import CanterError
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


class Actor(Controller):
    def __init__(self, link: Link, options: Options, stop: Callable[[], bool], cleanup: ExitStack) -> None:
        self.link, self.options, self.stop = link, options, stop
        cfg = self.cfg = accept(self._join("").config, options.settings)
        self.env = Env(cfg.env, pixels=cfg.agent.asks_for_pixels)
        cleanup.callback(self.env.close)
        own = self.env.task_spec.select(cfg.agent.obs_types)
        spec = _agreed(own, self._join(Robot(own, self.env.max_episode_steps).dump()).spec)
        self.metronome = operate(self.env, cfg.operator, options.hz or cfg.learner.actor_hz)
        cfg.agent.device = pick_device(options.device)
        self.agent = build_agent(cfg.agent, spec)
        super().__init__(self.agent, explore=True)
        self._low, self._high = np.array([own.action_low, own.action_high], np.float32)
        self.spool = Spool(options.spool / link.access.run, spec)
        cleanup.callback(self.spool.close)
        torch.manual_seed(int(self.spool.actor, 16))
        self.update: int | None = None  # of the weights in use
        self.courier = Courier(link, self.spool, self.policy.state_dict())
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

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> np.ndarray:
        if self.courier.weights:
            self.update, weights = self.courier.weights.pop()
            self.policy.load_state_dict(weights)
        if self.courier.status.uniform:
            self.remember(slots, observations)
            return self.agent.random_action().numpy()[None]
        return super().act(slots, observations).clip(self._low, self._high)

    def run(self) -> None:
        """Until the learner has its budget, or `stop` says so."""
        log.info(f"Acting in {self.cfg.env.label} for the learner at {self.link.address}.")
        reported = time.monotonic()
        for step in rollout(self.env, self, self._seeds()):
            self.spool.add(step, self.update or 0)
            if self._is_over():
                break
            if step.done and time.monotonic() - reported > REPORT_SECONDS:
                reported, episode = time.monotonic(), step.episode
                log.info(
                    f"episode {episode.number + 1}: return {episode.episodic_return:.4g}, {episode.interventions} of "
                    f"{episode.steps} steps taken over, weights of update {self.update}"
                )

    def _is_over(self) -> bool:
        if self.courier.error is not None:
            raise self.courier.error
        return self.courier.status.finished or self.stop()

    def _seeds(self) -> Iterator[int]:
        """Asked for before each episode, which is the only time at which an actor waits."""
        for number in count():
            told = False
            while not self._is_over() and self._must_wait():
                if not told and self.spool.megabytes >= self.options.spool_mb:
                    log.warning(
                        "The spool is full, so the next episode waits for the learner. See --spool-mb."
                    )
                    told = True
                time.sleep(0.02)
                if self.courier.connected:
                    self.courier.wake.set()
            if self._is_over():
                return
            yield episode_seed(int(self.spool.actor, 16), number)

    def _must_wait(self) -> bool:
        if self.update is None and not self.courier.weights:
            return True
        in_real_time = self.metronome.period or self.cfg.env.real
        ahead = self.courier.status.lead + len(self.spool) > self.cfg.learner.max_lead
        return self.spool.megabytes >= self.options.spool_mb or (ahead and not in_real_time)

    def summary(self) -> str:
        text = f"The learner acknowledged {self.courier.acknowledged:,} steps."
        if len(self.spool):
            text += f" {len(self.spool):,} more are kept in {self.spool.folder} for the next actor to send."
        if delays := self.metronome.delays:
            text += f" 99% of the steps began within {1000 * np.quantile(delays, 0.99):.1f} ms of their time."
        return text


def _agreed(own: Spec, text: str) -> Spec:
    """The learner's spec, if this actor's environment has the same shapes and bounds."""
    try:
        spec = Spec.from_dict(json.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CanterError("The learner's description of the robot is damaged.") from None
    for name in ("observations", "action_low", "action_high"):
        if getattr(own, name) != getattr(spec, name):
            raise CanterError(
                f"This actor's env has {name} {getattr(own, name)}, but the learner's has {getattr(spec, name)}."
            )
    return spec
