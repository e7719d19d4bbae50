"""`train`: one run, from its config to its finished folder."""

import io
import logging
import shlex
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from canter.agents.networks.pretrained import fetch_pretrained
from canter.agents.optim import average_over_ranks
from canter.buffers.hub import pinned
from canter.cfgs.resolve import check_plan, collects, fill_budget, resolve
from canter.cfgs.train import TrainConfig
from canter.logs.logger import Logger, messages
from canter.logs.trackers import check_installed
from canter.runs.finetuning import inherited, start_from
from canter.runs.folder import RunFolder, check_unused, new_run_dir
from canter.runs.resume import check_can_start, resumed_config
from canter.runs.run import Run
from canter.runs.state import TrainingState
from canter.training.loop import Loop
from canter.training.ranks import Ranks
from canter.training.setup import Parts, set_up
from canter.utils import signals
from canter.utils.devices import own_randomness, pick_device, reusing_freed_memory, using_threads
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic

log = logging.getLogger(__name__)

MAX_AUTO_THREADS = 8  # more only slow down networks of this size


def train(config: DictConfig | TrainConfig) -> Run:
    """Train as `config` says, or resume. After a signal it saves and raises `Interrupted`, a KeyboardInterrupt."""
    cfg = resolve(config)
    with signals.deferred(), ExitStack() as cleanup:
        ranks = Ranks(pick_device(cfg.device))
        if ranks.is_main:
            keep_messages_in = cleanup.enter_context(messages())
        resuming, trained_on = cfg.resume and Path(str(cfg.run_dir), "config.yaml").exists(), None
        if cfg.checkpoint is not None and not resuming:
            cfg, trained_on = inherited(cfg)
        run_dir = Path(ranks.share(cfg.run_dir or new_run_dir(cfg)))
        cfg.run_dir = str(run_dir)
        folder, changes, notes = None, dict[str, Any](), list[str]()
        if resuming:
            cfg, changes, notes = resumed_config(cfg, Run(run_dir))
            folder = _claim(run_dir, ranks, cleanup)
        else:
            check_unused(run_dir)
            if cfg.resume:
                check_can_start(cfg)
                fill_budget(cfg)
        check_plan(cfg)
        check_installed(cfg)
        _use_machine(cfg, cleanup)
        trained_on = Run(run_dir).spec if resuming else trained_on
        if cfg.dataset.given and not resuming:
            cfg.dataset = pinned(cfg.dataset)

        with signals.interruptible():
            parts = set_up(cfg, ranks, cleanup, trained_on)
        state = TrainingState(
            parts.experience, parts.source, parts.dataset.source if parts.dataset else None, ranks
        )
        ranks.highest(0)  # every rank has looked at the folder before rank 0 fills it
        if not resuming:
            _start(parts)
            if (folder := _claim(run_dir, ranks, cleanup)) is not None:
                folder.create(parts.cfg, parts.agent.spec)
        if folder is not None:
            keep_messages_in(run_dir)
        state.folder = folder
        if resuming and not state.restore():
            _start(parts)
        for optimiser in state.attributes.optimisers() if ranks.count > 1 else ():
            average_over_ranks(optimiser)

        if folder is None:
            Loop(parts.source, parts.batches, parts.evaluator, state, None).run()
        else:
            folder.begin_attempt(parts.cfg, changes)
            _summarise(parts, ranks, notes)
            _run_and_record(parts, state, folder)
        ranks.finish()
    return Run(run_dir)


def _claim(run_dir: Path, ranks: Ranks, cleanup: ExitStack) -> RunFolder | None:
    if not ranks.is_main:
        return None
    folder = RunFolder(run_dir)
    cleanup.callback(folder.close)
    return folder


def _use_machine(cfg: TrainConfig, cleanup: ExitStack) -> None:
    """Whatever this changes in the process is undone when the run ends."""
    cfg.device = cfg.agent.device = pick_device(cfg.device)
    cfg.threads = cfg.threads or min(torch.get_num_threads(), MAX_AUTO_THREADS)
    cfg.run_name = cfg.run_name or f"{cfg.agent.name}-{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    if cfg.cuda_graphs is True and cfg.device == "cpu":
        raise CanterError("cuda_graphs=true needs a GPU, and this run is on the CPU.")
    cleanup.enter_context(using_threads(cfg.threads))
    cleanup.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
    torch.backends.cudnn.deterministic = True
    if cfg.device.startswith("cuda:"):
        cleanup.enter_context(torch.cuda.device(cfg.device))
    if cfg.device == "cpu":
        cleanup.enter_context(reusing_freed_memory())
    cleanup.enter_context(own_randomness(cfg.seed, torch.device(cfg.device)))


def _start(parts: Parts) -> None:
    """What a run does once, before its first step."""
    agent, checkpoint = parts.agent, parts.cfg.checkpoint
    if parts.dataset is not None:
        agent.calibrate(parts.batches.overview(agent.device))
    if checkpoint is not None:
        start_from(agent, checkpoint)
    fetch_pretrained(agent, resumed=checkpoint is not None)


def _summarise(parts: Parts, ranks: Ranks, notes: list[str]) -> None:
    cfg, agent, progress = parts.cfg, parts.agent, parts.experience.progress
    seen = ", ".join(f"{key} {list(feature.shape)}" for key, feature in agent.spec.observations.items())
    weights = sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)
    _, total, unit = parts.experience.budget
    budget = [f"{cfg.offline_steps:,} offline updates"] * bool(cfg.offline_steps) + [
        f"{total:,} {unit}"
    ] * collects(cfg)
    log.info(f"agent    {cfg.agent.name}, {weights:,} weights, batch {cfg.agent.batch_size}, seed {cfg.seed}")
    copies = f"{cfg.num_envs} x " if cfg.num_envs != 1 else ""
    log.info(
        f"env      {copies}{cfg.env.label}: {seen} -> {agent.spec.action_dim} actions, repeat {cfg.env.action_repeat}"
    )
    if parts.dataset is not None:
        held_out = len(parts.dataset.valid) if parts.dataset.valid is not None else 0
        log.info(f"dataset  {len(parts.dataset.train):,} steps to train on, {held_out:,} held out")
    log.info(f"budget   {', then '.join(budget)}")
    compiled = "compiled" if cfg.compile else "not compiled"
    log.info(f"machine  {ranks.count} x {cfg.device}, {cfg.threads} threads, {cfg.precision}, {compiled}")
    log.info(f"folder   {cfg.run_dir}")
    if progress.update or progress.env_step:
        log.info(f"Resuming at step {progress.env_step:,}, update {progress.update:,}.")
    for note in notes:
        log.warning(note)
    if cfg.agent.verbose:
        log.info(agent)


def _run_and_record(parts: Parts, state: TrainingState, folder: RunFolder) -> None:
    """Run the loop, and leave the folder saying how it ended."""
    logger = Logger(parts.cfg, folder.dir, folder.status["id"], parts.experience.progress, state.metrics_size)
    loop = Loop(parts.source, parts.batches, parts.evaluator, state, logger)
    parts.experience.log, parts.evaluator.on_figure = loop.log, logger.media
    parts.videos.on_video = lambda kind, path: logger.media(f"{kind}/video", path)
    again = f"To continue: canter train {shlex.quote(f'run_dir={_quoted(folder.dir)}')} resume=true"
    try:
        loop.run()
        folder.update(state="finished", progress=parts.experience.completion._asdict())
        _draw_curves(folder.dir, logger)
    except KeyboardInterrupt as stop:
        folder.update(state="interrupted", error=str(stop) or "stopped without a last checkpoint")
        log.warning(f"The run was {folder.status['error']}. {again}")
        raise
    except BaseException as error:
        with suppress(OSError):  # the disk may be the cause
            folder.update(
                state="failed",
                error=f"{error}" if isinstance(error, CanterError) else repr(error),
                traceback=traceback.format_exc(),
            )
            log.exception("The run failed.")
        if isinstance(error, OSError) and error.strerror:
            raise CanterError(f"{error}. The last checkpoint is kept. {again}") from error
        raise
    finally:
        logger.close(failed=folder.status["state"] == "failed")
    if not parts.experience.progress.update:
        log.warning("The warm-up took the whole budget, so nothing was learnt. Lower random_episodes.")
    log.info(f"curves   {folder.dir / 'curves.png'}")
    log.info(f"policy   {Run(folder.dir).checkpoint() / 'policy.safetensors'}")
    if parts.cfg.env.simulator == "none":
        log.info(f"Export it with: canter export {shlex.quote(str(folder.dir))} OUT")
    else:
        log.info(f"Score it with: canter eval {shlex.quote(str(folder.dir))}")


def _quoted(path: Path) -> str:
    """Hydra would take a comma for a sweep."""
    return f'"{path}"' if "," in str(path) else str(path)


def _draw_curves(run_dir: Path, logger: Logger) -> None:
    image = io.BytesIO()
    Run(run_dir).plot().savefig(image, format="png")
    write_atomic(run_dir / "curves.png", image.getvalue())
    logger.media("curves", run_dir / "curves.png")
