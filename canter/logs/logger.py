"""What a run tells: metrics.jsonl, the trackers, and a progress bar or plain lines."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

import colorlog
from tqdm import tqdm

from canter.cfgs.secrets import redacted
from canter.cfgs.train import TrainConfig
from canter.logs.trackers import TensorBoard, Tracker, WandB
from canter.runs.metrics import size_at_checkpoint
from canter.training.experience import Progress

log = logging.getLogger(__name__)

PLAIN_LINE_SECONDS = 30
_SHOWN = {"rollout/episodic_return": "return", "train/loss": "loss", "eval/episodic_return": "eval"}


class _AboveBar(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stdout):
            super().emit(record)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


@contextmanager
def messages() -> Iterator[Callable[[Path], None]]:
    """Show canter's messages in colour. Yields a function that also puts them all in a folder's train.log."""
    root = logging.getLogger("canter")
    console, held = _AboveBar(sys.stdout), MemoryHandler(capacity=1)  # which keeps all until it has a target
    console.setFormatter(
        colorlog.ColoredFormatter("%(log_color)s%(asctime)s%(reset)s %(message)s", "%X", stream=sys.stdout)
    )
    console.addFilter(lambda record: not record.exc_info)  # whoever catches the exception shows it

    def keep_in(folder: Path) -> None:
        file = logging.FileHandler(folder / "train.log", encoding="utf-8")
        file.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
        files.callback(file.close)
        held.setTarget(file)
        held.flush()

    before = root.level, root.propagate, root.handlers
    root.propagate, root.handlers = False, [*root.handlers, console, held]
    root.setLevel(logging.INFO)
    with ExitStack() as files:
        try:
            yield keep_in
        finally:
            level, root.propagate, root.handlers = before
            root.setLevel(level)


class Logger:
    def __init__(self, cfg: TrainConfig, folder: Path, run_id: str, progress: Progress, size: int) -> None:
        """Rows past the first `size` bytes are from after the checkpoint, and will be made again."""
        self.progress, self.verbose = progress, cfg.verbose
        self._started = time.monotonic() - progress.elapsed_time
        self._file = (folder / "metrics.jsonl").open("ab")
        self._file.truncate(size_at_checkpoint(folder / "metrics.jsonl", size, progress.elapsed_time))
        self._trackers: list[Tracker] = []
        if cfg.use_wandb:
            self._guarded("W&B", lambda: self._trackers.append(WandB(cfg, folder, run_id)))
        if cfg.use_tensorboard:
            self._guarded(
                "TensorBoard", lambda: self._trackers.append(TensorBoard(cfg, folder, self.counters()))
            )
        self._bar: tqdm | None = None
        self._is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._latest: dict[str, str] = {}
        self._shown = time.monotonic()

    def counters(self) -> dict[str, float]:
        progress = self.progress
        progress.elapsed_time = round(time.monotonic() - self._started, 3)
        return {key: getattr(progress, key) for key in ("env_step", "update", "episode", "elapsed_time")}

    def write(self, metrics: dict[str, float]) -> None:
        row = self.counters() | {key: value for key, value in metrics.items() if math.isfinite(value)}
        self._file.write(f"{json.dumps(row)}\n".encode())
        self._file.flush()
        self._tell(lambda tracker: tracker.row(row))
        self._latest |= {label: f"{row[key]:.4g}" for key, label in _SHOWN.items() if key in row}
        headline = {k: v for k, v in row.items() if k.startswith(("eval", "valid")) and "length" not in k}
        if shown := (metrics if self.verbose else headline):
            values = ", ".join(f"{key} {value:.4g}" for key, value in shown.items())
            log.info(f"step {row['env_step']}, update {row['update']}: {values}")

    def media(self, name: str, path: Path) -> None:
        self._tell(lambda tracker: tracker.media(name, path, self.counters()))

    def show(self, done: int, total: int, unit: str) -> None:
        """Move the progress bar. Off a terminal, write it as a plain line now and then."""
        if self._bar is None or self._bar.unit != f" {unit}":
            self._close_bar()
            self._bar = tqdm(
                initial=done,
                total=total,
                unit=f" {unit}",
                dynamic_ncols=True,
                mininterval=0.5,
                smoothing=0.1,
                file=sys.stderr if self._is_live else _Nowhere(),
            )
        self._bar.set_postfix(self._latest, refresh=False)
        self._bar.update(done - self._bar.n)
        if not self._is_live and time.monotonic() - self._shown > PLAIN_LINE_SECONDS:
            self._shown = time.monotonic()
            log.info(tqdm.format_meter(**{**self._bar.format_dict, "ncols": 0}))

    def sync(self) -> int:
        """Put the rows on disk, and return their size in bytes."""
        self.counters()
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self, failed: bool) -> None:
        self._close_bar()
        with suppress(OSError):  # a full disk, which has stopped the run already
            self._file.close()
        self._tell(lambda tracker: tracker.close(failed))

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _tell(self, message: Callable[[Tracker], None]) -> None:
        for tracker in list(self._trackers):
            if not self._guarded(type(tracker).__name__, lambda tracker=tracker: message(tracker)):  # type: ignore[misc]
                self._trackers.remove(tracker)

    @staticmethod
    def _guarded(name: str, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            log.warning(f"{name} failed and is switched off; metrics.jsonl has everything. {error!r}")
            return False
        return True


class _Nowhere:
    def write(self, text: str) -> None:
        pass

    def flush(self) -> None:
        pass
