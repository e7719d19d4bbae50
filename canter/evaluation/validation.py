"""Scoring a policy on held-out demonstrations, and pictures of what it sees and predicts."""

import io
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from tensordict import TensorDict

from canter.agents.base import Agent, Policy, observation_at
from canter.agents.common.controller import Controller
from canter.agents.networks.noise import alone
from canter.buffers.aligned import AlignedDataset
from canter.buffers.episode import Episode
from canter.buffers.windows import Buffer, Draw
from canter.cfgs.train import TrainConfig
from canter.utils.files import write_atomic
from canter.utils.spec import GOAL

ROWS = 64  # windows that are scored at a time
PLOTTED_STEPS, PLOTTED_ACTIONS, PICTURED_ROWS = 300, 32, 6


def validate(
    cfg: TrainConfig,
    agent: Agent,
    dataset: AlignedDataset,
    batch: TensorDict,
    update: int,
    on_figure: Callable[[str, Path], None],
) -> dict[str, float]:
    """Call without gradients, and with a random state of its own. `batch` is a training batch."""
    folder = Path(str(cfg.run_dir), "figures")
    with alone():
        if not (folder / "batch.png").exists() and (panels := agent.preview(batch[:PICTURED_ROWS])):
            figure = picture_batch(panels, batch[:PICTURED_ROWS], agent.spec.instructions)
            on_figure("train/batch", _save(figure, folder / "batch.png"))
        if dataset.valid is None:
            return {}
        torch.manual_seed(cfg.eval_seed)  # the same noise at every evaluation
        episode = next(dataset.episodes("valid"))
        true, predicted = play_along(agent.policy, episode)
        figure = plot_actions(true, predicted, agent.spec.names_of("action"), episode.number)
        on_figure("valid/actions", _save(figure, folder / f"actions-{update:09d}.png"))
        for old in sorted(folder.glob(f"actions-{'[0-9]' * 9}.png"))[: -cfg.keep_videos]:
            old.unlink()
        torch.manual_seed(cfg.eval_seed)
        motion = (float(np.abs(np.diff(actions, axis=0)).sum()) for actions in (predicted, true))
        played = _ratio("valid/episode_motion_ratio", *motion)
        return scores(agent, dataset.valid, cfg.valid_samples, cfg.eval_seed) | played


def scores(agent: Agent, buffer: Buffer, samples: int, seed: int) -> dict[str, float]:
    """The losses, and the error and step-to-step motion of the actions that would be executed."""
    totals, error, count = defaultdict[str, float](float), 0.0, 0
    motion = true_motion = 0.0
    size = min(ROWS, agent.cfg.batch_size)
    for start in range(0, samples, size):
        batch = buffer.sample(agent.window, Draw((seed,), 0, samples, slice(start, start + size))).to(
            agent.device
        )
        for name, value in agent.validation_losses(batch).items():
            totals[f"valid/{name}"] += float(value) * len(batch) / samples
        predicted, now = agent.policy(observation_at(batch, 0)), agent.window.steps.index(0)
        steps = slice(now, now + predicted.shape[1])
        true, valid = batch["action"][:, steps], batch["valid"][:, steps]
        errors = (predicted - true)[valid].abs()
        error, count = error + errors.sum().item(), count + errors.numel()
        motion += predicted.diff(dim=1)[valid[:, 1:]].abs().sum().item()
        true_motion += true.diff(dim=1)[valid[:, 1:]].abs().sum().item()
    return {
        **totals,
        "valid/action_error": error / count,
        **_ratio("valid/motion_ratio", motion, true_motion),
    }


def _ratio(name: str, motion: float, true_motion: float) -> dict[str, float]:
    """There is none where the demonstrations stand still, or a chunk has one action."""
    return {name: motion / true_motion} if true_motion else {}


def play_along(policy: Policy, episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    """The demonstrated actions, and the policy's when it acts as on a robot but sees the demonstration."""
    true, controller = episode.action[:PLOTTED_STEPS], Controller(policy)
    seen = {key: torch.tensor(values[: len(true)]) for key, values in episode.observations.items()}
    goal = {GOAL + key: torch.tensor(values[-1:]) for key, values in episode.observations.items()}
    steps = ({key: values[t : t + 1] for key, values in seen.items()} | goal for t in range(len(true)))
    return true, torch.cat([controller.act(observation) for observation in steps]).numpy(force=True)


def plot_actions(true: np.ndarray, predicted: np.ndarray, names: list[str], episode: int) -> Figure:
    """One panel for each dimension that moves in either, or for those that move most."""
    spans = np.maximum(np.ptp(true, axis=0), np.ptp(predicted, axis=0))
    spans[spans <= 1e-6 * np.abs(true).max(0)] = 0  # rounding
    moving = int(np.count_nonzero(spans))
    shown = sorted(np.argsort(-spans, kind="stable")[: min(moving or len(spans), PLOTTED_ACTIONS)])
    columns = min(math.ceil(len(shown) / 4), 4)
    rows = math.ceil(len(shown) / columns)
    figure = Figure((3 + 4 * columns, 1 + 1.6 * rows), layout="constrained")
    cut = f", and these {len(shown)} move most" if moving > len(shown) else ""
    figure.suptitle(f"Held-out episode {episode}: {moving} of {len(spans)} actions move{cut}")
    figure.supxlabel("step", fontsize="medium")
    for panel, index in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, panel)
        name = names[index] if names else f"action {index}"
        axes.set_title(name[:60], loc="left", fontsize="medium", parse_math=False)
        axes.plot(true[:, index], color="#94a3b8", lw=2.5, label="demonstrated")
        axes.plot(predicted[:, index], color="#1d4ed8", lw=1.2, label="predicted")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=figure.axes[0].lines, loc="outside lower right", ncols=2, frameon=False)
    return figure


def picture_batch(panels: dict[str, torch.Tensor], batch: TensorDict, instructions: list[str]) -> Figure:
    """Some training windows as the network gets them."""
    observation = observation_at(batch, 0)
    figure = Figure((10, 1.9 * len(panels)), layout="constrained")
    for index, (title, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(len(panels), 1, index + 1, title=title, xticks=[], yticks=[])
        if panel.dtype == torch.uint8:
            axes.imshow(panel.numpy(force=True)[..., :3].squeeze())
        else:
            axes.set_ylabel("window")
            figure.colorbar(
                axes.imshow(panel.numpy(force=True), cmap="RdBu_r", vmin=-3, vmax=3, aspect="auto"), aspect=8
            )
    if "instruction" in observation:
        texts = [instructions[index][:40] for index in observation["instruction"][:, -1]]
        figure.supxlabel(" | ".join(texts).replace("$", r"\$"), fontsize="small", wrap=True)
    return figure


def _save(figure: Figure, path: Path) -> Path:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, image.getvalue())
    return path
