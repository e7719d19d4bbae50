"""The one training loop: take in experience, run the updates that are owed, do what is due.

What happens next depends only on `Progress`, so a checkpoint taken between any two actions resumes exactly.
"""

import time
from contextlib import closing

import psutil
import torch

from canter.agents.base import Batch
from canter.agents.common.dormancy import dormant_ratio
from canter.agents.imitation import Imitator
from canter.envs.env import IN_SIMULATOR
from canter.evaluation.rollouts import own_randomness
from canter.logs.logger import Logger
from canter.runs.state import TrainingState
from canter.training.parts import Parts
from canter.utils import signals


class Loop:
    def __init__(self, parts: Parts, state: TrainingState, logger: Logger | None) -> None:
        """Only rank 0 has a logger."""
        self.parts, self.state, self.logger = parts, state, logger
        self.cfg, self.agent, self.progress = parts.cfg, parts.agent, parts.progress
        self._saved_at = time.monotonic()
        self._seconds = dict.fromkeys(("update", "data", "collect"), 0.0)
        self._logged = self.progress.update, self.progress.env_step, time.perf_counter()

    def run(self) -> None:
        progress, source = self.progress, self.parts.source
        source.start()
        try:
            while True:
                limit = source.allowed_updates()
                if progress.evaluate_at is not None and self._can_evaluate():
                    limit = min(limit, progress.evaluate_at)
                    if progress.update >= progress.evaluate_at:
                        self._evaluate()
                        continue
                if progress.update < limit:
                    self._update(limit)
                    self._collect(idle=False)
                elif not self.parts.experience.complete:
                    self._collect(idle=True)
                elif progress.evaluated != [progress.update, progress.env_step]:
                    progress.evaluate_at = progress.update
                else:
                    return
        except signals.Interrupted:
            self.save()
            raise
        except Exception as error:
            if IN_SIMULATOR in getattr(error, "__notes__", ()):  # which leaves the training state whole
                self.save()
            raise

    def _collect(self, idle: bool) -> None:
        cfg, progress, start = self.cfg, self.progress, time.perf_counter()
        counter, period = ("episode", cfg.eval_every_episodes)
        if cfg.eval_every_steps is not None:
            counter, period = ("env_step", cfg.eval_every_steps)
        before = getattr(progress, counter)
        self.parts.source.collect(idle)
        self._seconds["collect"] += time.perf_counter() - start
        if getattr(progress, counter) // period > before // period and progress.evaluate_at is None:
            progress.evaluate_at = self.parts.source.allowed_updates()
        self._do_what_is_due()

    def _update(self, limit: int) -> None:
        cfg, progress = self.cfg, self.progress
        offline = progress.update < cfg.offline_steps
        if offline:
            next_evaluation = (progress.update // cfg.eval_every_updates + 1) * cfg.eval_every_updates
            limit = min(limit, next_evaluation, cfg.offline_steps)
        updates = range(progress.update, limit)
        with closing(self.parts.batches.stream(updates, cfg.prefetch, cfg.data_workers * offline)) as batches:
            start = time.perf_counter()
            for batch in batches:
                self._seconds["data"] += time.perf_counter() - start
                self.state.averages.add(self.agent.update(batch))
                self._seconds["update"] += time.perf_counter() - start
                progress.update += 1
                if offline and (
                    progress.update % cfg.eval_every_updates == 0 or progress.update == cfg.offline_steps
                ):
                    progress.evaluate_at = progress.update
                if progress.update % cfg.agent.logging_freq == 0:
                    self._log_training()
                every = cfg.checkpoint_every_updates
                self._do_what_is_due(
                    progress.update in cfg.checkpoint_at or bool(every and progress.update % every == 0)
                )
                start = time.perf_counter()

    def _do_what_is_due(self, save: bool = False) -> None:
        overdue = time.monotonic() - self._saved_at >= self.cfg.checkpoint_every_seconds
        stop, save = self.parts.ranks.highest(signals.received(), save or overdue)  # type: ignore[assignment]
        if stop:
            raise signals.Interrupted(stop)
        if save:
            self.save()

    def _log_training(self) -> None:
        progress, start = self.progress, time.perf_counter()
        row = self.state.averages.take(progress.update)
        now = time.perf_counter()
        self._seconds["update"] += now - start  # a GPU finishes its queue here
        updates, steps = progress.update - self._logged[0], progress.env_step - self._logged[1]
        row["train/samples"] = progress.update * self.cfg.agent.batch_size
        if not self.parts.experience.online.written:
            row["train/epochs"] = row["train/samples"] / len(self.parts.batches.buffer)
        row["time/update_ms"] = 1000 * self._seconds["update"] / updates
        row["time/data_ms"] = 1000 * self._seconds["data"] / updates
        if steps:
            row["time/env_step_ms"] = 1000 * self._seconds["collect"] / steps
        if progress.env_step:
            row["time/SPS"] = progress.env_step / max(progress.elapsed_time, 1e-3)
        row["time/memory_gb"] = psutil.Process().memory_info().rss / 1e9
        if self.agent.device.type == "cuda":
            row["time/gpu_memory_gb"] = torch.cuda.max_memory_allocated(self.agent.device) / 1e9
        self._seconds = dict.fromkeys(self._seconds, 0.0)
        self._logged = progress.update, progress.env_step, now
        self.log(row | self.parts.source.metrics())

    def log(self, row: dict[str, float]) -> None:
        if self.logger is not None:
            self.logger.write(row)
            self.logger.show(*self.parts.completion)

    def _can_evaluate(self) -> bool:
        """A real robot has to finish its training episode first."""
        experience = self.parts.experience
        return not (self.cfg.env.real and experience.in_episode) or experience.complete

    def _evaluate(self) -> None:
        progress, row = self.progress, {}
        self.state.check_finite()
        stopped = 0
        try:
            with signals.interruptible():
                row = self._measure(self.logger) if self.logger is not None else {}
        except signals.Interrupted as stop:
            stopped = stop.signal
        if stopped := self.parts.ranks.highest(stopped)[0]:  # the other ranks wait here
            raise signals.Interrupted(stopped)
        progress.evaluate_at, progress.evaluated = None, [progress.update, progress.env_step]
        if row:
            self.log(row)
        self.state.note_scores(row)
        self.save()

    def _measure(self, logger: Logger) -> dict[str, float]:
        cfg, agent, parts, update = self.cfg, self.agent, self.parts, self.progress.update
        row: dict[str, float] = {}
        if update >= cfg.eval_after_updates or parts.is_spent:
            row |= parts.evaluator(update)
        with own_randomness(cfg.eval_seed, agent.device), torch.no_grad():
            if isinstance(agent, Imitator):
                from canter.evaluation.validation import validate  # matplotlib would delay the first step

                row |= validate(parts, logger)
            if len(parts.batches.buffer):
                batch = Batch.of(parts.batches[update].to(agent.device))
                row |= {f"train/{name}": value for name, value in agent.diagnose(batch).items()}
                if cfg.log_dormant_neuron_ratio:
                    row["train/dormant_neuron_ratio"] = dormant_ratio(agent, lambda: agent.diagnose(batch))
        return row

    def save(self) -> None:
        self.state.save(self.logger)
        self._saved_at = time.monotonic()
