"""Scoring a policy on held-out demonstrations, and pictures of what it sees and predicts."""

import io
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from canter.agents.base import Agent, Batch
from canter.agents.common.controller import Controller
from canter.agents.imitation import Imitator
from canter.agents.networks.noise import alone
from canter.buffers.episode import Episode
from canter.buffers.windows import Buffer, Draw
from canter.logs.logger import Logger
from canter.training.parts import Parts
from canter.utils.files import write_atomic
from canter.utils.spec import GOAL

ROWS = 64  # windows that are scored at a time
PLOTTED_STEPS, PLOTTED_ACTIONS, PICTURED_ROWS = 300, 16, 6


def validate(parts: Parts, logger: Logger) -> dict[str, float]:
    """Call without gradients, and with a random state of its own."""
    cfg, agent, dataset, update = parts.cfg, parts.agent, parts.dataset, parts.progress.update
    assert isinstance(agent, Imitator) and dataset is not None
    folder = Path(str(cfg.run_dir), "figures")
    with alone():
        if not (folder / "batch.png").exists():
            batch = Batch.of(parts.batches[update].to(agent.device))
            logger.media("train/batch", _save(picture_batch(agent, batch), folder / "batch.png"))
        if dataset.valid is None:
            return {}
        figure = plot_actions(agent, next(dataset.episodes("valid")))
        logger.media("valid/actions", _save(figure, folder / f"actions-{update:09d}.png"))
        for old in sorted(folder.glob("actions-*.png"))[: -cfg.keep_videos]:
            old.unlink()
        torch.manual_seed(cfg.eval_seed)  # the same noise at every evaluation
        return scores(agent, dataset.valid, cfg.valid_samples, cfg.eval_seed)


def scores(agent: Imitator, buffer: Buffer, samples: int, seed: int) -> dict[str, float]:
    """The losses, and the mean absolute error of the actions that would be executed, in the robot's units."""
    totals, error, count = defaultdict[str, float](float), 0.0, 0
    size = min(ROWS, agent.cfg.batch_size)
    for start in range(0, samples, size):
        draw = Draw((seed,), 0, samples, slice(start, start + size))
        batch = Batch.of(buffer.sample(agent.window, draw).to(agent.device))
        for name, value in agent.losses(
            agent.policy, batch, batch.valid.float().mean(), augment=False
        ).items():
            totals[f"valid/{name}"] += value.item() * len(batch.valid) / samples
        predicted, now = agent.policy(batch.observation_at(0)), agent.window.steps.index(0)
        steps = slice(now, now + predicted.shape[1])
        errors = (predicted - batch.action[:, steps])[batch.valid[:, steps]].abs()
        error, count = error + errors.sum().item(), count + errors.numel()
    return {**totals, "valid/action_error": error / count}


def plot_actions(agent: Agent, episode: Episode) -> Figure:
    """The policy acts as it would on the robot, but is shown the demonstration's observations."""
    seen, true, controller = episode.observations, episode.action[:PLOTTED_STEPS], Controller(agent)
    goal = {GOAL + key: values[-1] for key, values in seen.items()}
    predicted = np.concatenate(
        [controller.act([0], [{key: seen[key][t] for key in seen} | goal]) for t in range(len(true))]
    )
    count = min(true.shape[1], PLOTTED_ACTIONS)
    columns = math.ceil(count / 4)
    rows = math.ceil(count / columns)
    figure = Figure((2 + 4 * columns, 1 + 1.6 * rows), layout="constrained")
    figure.suptitle(f"Held-out episode {episode.number}")
    figure.supxlabel("step", fontsize="medium")
    for index in range(count):
        axes = figure.add_subplot(rows, columns, index + 1, ylabel=f"action {index}")
        axes.plot(true[:, index], color="#94a3b8", lw=2.5, label="demonstrated")
        axes.plot(predicted[:, index], color="#1d4ed8", lw=1.2, label="predicted")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    return figure


def picture_batch(agent: Imitator, batch: Batch) -> Figure:
    """Some training windows as the network gets them: augmented images, and normalised vectors and actions."""
    inputs = agent.policy.inputs
    observation = {key: value[:PICTURED_ROWS] for key, value in batch.observation_at(0).items()}
    panels = {
        key: torch.cat(inputs.trunk(key).view(observation[key][:, -1], True).unbind(), 1).byte()
        for key in inputs.map_shapes
    }
    numbers = inputs.coordinates.vectors(observation)
    numbers["action chunk"] = inputs.coordinates.to_unit(batch.action[:PICTURED_ROWS], observation)
    panels |= {f"{key}, normalised": value.flatten(1) for key, value in numbers.items()}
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
        texts = [agent.spec.instructions[index][:40] for index in observation["instruction"][:, -1]]
        figure.supxlabel(" | ".join(texts).replace("$", r"\$"), fontsize="small", wrap=True)
    return figure


def _save(figure: Figure, path: Path) -> Path:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, image.getvalue())
    return path
