"""The one training loop: take in experience, run the updates that are owed, do what is due.

What happens next depends only on `Progress`, so a checkpoint taken between any two actions resumes exactly.
"""

import time
from contextlib import closing

import psutil
import torch

from canter.agents.common.graphs import Graphs
from canter.envs.env import IN_SIMULATOR
from canter.evaluation.evaluator import Evaluator
from canter.logs.logger import Logger
from canter.runs.state import TrainingState
from canter.training.batches import Batches
from canter.training.experience import ExperienceSource
from canter.utils import signals


class Loop:
    def __init__(
        self,
        source: ExperienceSource,
        batches: Batches,
        evaluator: Evaluator,
        state: TrainingState,
        logger: Logger | None,
    ) -> None:
        """Only rank 0 has a logger."""
        self.source, self.batches, self.evaluator, self.state, self.logger = (
            source,
            batches,
            evaluator,
            state,
            logger,
        )
        self.experience, self.ranks = source.experience, batches.ranks
        self.cfg, self.agent, self.progress = (
            self.experience.cfg,
            self.experience.agent,
            self.experience.progress,
        )
        self.graphs = Graphs(self.agent, self.cfg.agent.compile is True, self.cfg.agent.captures)
        self._saved_at = time.monotonic()
        self._seconds = dict.fromkeys(("update", "data", "collect"), 0.0)
        self._logged = self.progress.update, self.progress.env_step, time.perf_counter()

    def run(self) -> None:
        progress, source = self.progress, self.source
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
                elif not self.experience.complete:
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
        start, before = time.perf_counter(), self._evaluation_periods()
        self.source.collect(idle)
        self._seconds["collect"] += time.perf_counter() - start
        if self._evaluation_periods() > before and self.progress.evaluate_at is None:
            self.progress.evaluate_at = self.source.allowed_updates()
        self._do_what_is_due()

    def _evaluation_periods(self) -> int:
        if self.cfg.eval_every_steps is not None:
            return self.progress.env_step // self.cfg.eval_every_steps
        return self.experience.episodes // self.cfg.eval_every_episodes

    def _update(self, limit: int) -> None:
        cfg, agent, progress = self.cfg, self.agent, self.progress
        offline = progress.update < cfg.offline_steps
        if offline:
            next_evaluation = (progress.update // cfg.eval_every_updates + 1) * cfg.eval_every_updates
            limit = min(limit, next_evaluation, cfg.offline_steps)
        updates = range(progress.update, limit)
        prefetch = cfg.prefetch * (
            offline or self.experience.online.device.type == "cpu"
        )  # a GPU samples by itself
        with closing(self.batches.stream(updates, prefetch, cfg.data_workers * offline)) as batches:
            start = time.perf_counter()
            for batch in batches:
                self._seconds["data"] += time.perf_counter() - start
                if agent.device.type != "cpu":
                    batch = batch.to(agent.device, non_blocking=True)
                self.state.averages.add(self.graphs.call(agent.update, batch))
                self._seconds["update"] += time.perf_counter() - start
                agent.counters["updates"] = progress.update = progress.update + 1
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
        stop, save = self.ranks.highest(signals.received(), save or overdue)  # type: ignore[assignment]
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
        if not self.experience.online.written:
            row["train/epochs"] = row["train/samples"] / len(self.batches.buffer)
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
        self.log(row | self.source.metrics())

    def log(self, row: dict[str, float]) -> None:
        if self.logger is not None:
            self.logger.write(row)
            self.logger.show(*self.experience.completion)

    def _can_evaluate(self) -> bool:
        return not self.source.is_busy or self.experience.complete

    def _evaluate(self) -> None:
        progress, row = self.progress, {}
        self.state.check_finite()
        stopped = 0
        try:
            with signals.interruptible():
                row = self._measure() if self.logger is not None else {}
        except signals.Interrupted as stop:
            stopped = stop.signal
        if stopped := self.ranks.highest(stopped)[0]:  # the other ranks wait here
            raise signals.Interrupted(stopped)
        progress.evaluate_at, progress.evaluated = None, [progress.update, progress.env_step]
        if row:
            self.log(row)
        self.state.note_scores(row)
        self.save()

    def _measure(self) -> dict[str, float]:
        update, row = self.progress.update, dict[str, float]()
        is_last = self.experience.complete and update >= self.source.allowed_updates()
        if update >= self.cfg.eval_after_updates or is_last:
            row |= self.evaluator.play(update)
        if len(self.batches.buffer):
            row |= self.evaluator.inspect(update, self.batches[update].to(self.agent.device))
        return row

    def save(self) -> None:
        self.state.check_finite()
        self.graphs.check()
        if self.logger is not None:
            self.state.save(self.logger.sync())
        self._saved_at = time.monotonic()
