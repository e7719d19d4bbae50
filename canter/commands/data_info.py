"""What `canter data info` shows."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from canter.buffers.cache import progress
from canter.buffers.dataset import Dataset
from canter.buffers.dataset_config import advise
from canter.buffers.faults import blame
from canter.buffers.formats.files import load_json
from canter.buffers.frames import undecodable
from canter.buffers.part import Part
from canter.utils.errors import CanterError

SHEET_EPISODES, SHEET_STEPS = 6, 6


def summarise(dataset: Dataset, check: bool) -> dict[str, Any]:
    spec, first = dataset.spec, dataset.parts[0]
    spans = [span for part in dataset.parts for span in part.spans]
    lengths = [span.steps for span in spans]
    shaping = first.shaping
    origins = {name: [str(column) for column in joined] for name, joined in shaping.vectors.items()}
    origins |= {name: [camera.key] for name, camera in shaping.cameras.items()}
    origins["action"] = [str(column) for column in shaping.actions]
    features = {**spec.observations, "action": first.features["action"]}
    problems = dataset.problems + _stale_stats(first, spec.stats)
    if not spec.observations.keys() - {"instruction"}:
        problems.append("Nothing is observed. To train, set dataset.state from the columns.")
    for part in dataset.parts if check else ():
        if faults := undecodable(part, progress(part.spans, "Decoding"), list(part.shaping.cameras)):
            problems += advise(part.prefix, blame(faults, len(part.spans), whole=True)).splitlines()
    example = first.raw(first.spans[0].number)
    numbers = {span.number for span in first.spans}
    outcomes = [span.success for span in spans if span.success is not None]
    return {
        "format": "+".join(part.source.format for part in dataset.parts),
        "path": str(first.source.root),
        "episodes": len(spans),
        "frames": sum(lengths),
        "fps": spec.fps,
        "lengths": {"min": min(lengths), "median": float(np.median(lengths)), "max": max(lengths)},
        "splits": {name: len(numbers.intersection(listed)) for name, listed in first.source.splits.items()},
        "successful": sum(outcomes) if outcomes else None,
        "rewards": first.rewarded,
        "features": {
            name: {
                "shape": feature.shape,
                "dtype": feature.dtype,
                "from": origins.get(name, []),
                "names": spec.names_of(name) or None,
            }
            for name, feature in features.items()
        },
        "columns": [*example.columns, *example.cameras, *example.other],
        "instructions": spec.instructions,
        "env_args": dataset.env_args,
        "stats": spec.stats,
        "problems": problems,
    }


def _stale_stats(part: Part, stats: dict[str, Any]) -> list[str]:
    """LeRobot trains with the stored statistics, so its users want to know when those are off."""
    path = part.source.root / "meta/stats.json"
    if not path.exists() or len(part.spans) < len(part.source.numbers):
        return []
    compared = {camera.key: name for name, camera in part.shaping.cameras.items()}
    if [str(column) for column in part.shaping.actions] == ["action"] and not part.cfg.action_scale:
        compared["action"] = "action"
    try:
        stored = load_json(path)
        spreads = {key: float(np.mean(stored[key]["std"])) for key in compared if key in stored}
    except (CanterError, KeyError, TypeError, ValueError):
        return [f"{path} is malformed; it is not used."]
    found = {key: float(np.mean(stats[compared[key]]["std"])) for key in spreads}
    return [
        f"{path} gives {key} a deviation of {spread:.3g}, but it is {found[key]:.3g}; canter uses that."
        for key, spread in spreads.items()
        if not found[key] / 2 - 1e-3 <= spread <= found[key] * 2 + 1e-3
    ]


def describe(summary: dict[str, Any]) -> str:
    lengths = summary["lengths"]
    facts = {
        "path": summary["path"],
        "format": summary["format"],
        "episodes": f"{summary['episodes']}, of {lengths['min']} to {lengths['max']} steps",
        "frames": summary["frames"],
        "fps": f"{summary['fps']:g}" if summary["fps"] else "not stored",
        "splits": ", ".join(f"{name} {count}" for name, count in summary["splits"].items()) or "none",
        "successful": "not stored" if summary["successful"] is None else summary["successful"],
        "rewards": "yes" if summary["rewards"] else "no",
        "columns": ", ".join(summary["columns"]),
    }
    lines = [f"{name:<11}{value}" for name, value in facts.items()]
    for name, feature in summary["features"].items():
        if name == "instruction":
            lines += ["", f"instruction: {len(summary['instructions'])} distinct"]
            lines += [f"  {text!r}" for text in summary["instructions"][:5]]
            continue
        lines += [
            "",
            f"{name}: {feature['dtype']} {list(feature['shape'])} from {', '.join(feature['from'])}",
        ]
        if feature["names"]:
            lines.append(f"  names  {', '.join(feature['names'])}")
        for kind, values in summary["stats"][name].items():
            shown = "".join(f"{value:>11.4g}" for value in values[:8])
            lines.append(f"  {kind:<5}{shown}{' ...' if len(values) > 8 else ''}")
    lines += ["", "problems:" if summary["problems"] else "problems: none found"]
    return "\n".join(lines + [f"  {problem}" for problem in summary["problems"]])


def save_sheet(dataset: Dataset, path: Path) -> None:
    """A row per episode and camera, from first frame to last, with the episode's actions beside it."""
    from matplotlib.figure import Figure

    cameras = [key for key, feature in dataset.spec.observations.items() if feature.is_image]
    count = min(SHEET_EPISODES, dataset.count("train"))
    rows, columns = max(len(cameras), 1), SHEET_STEPS * bool(cameras)
    figure = Figure(figsize=(1.7 * columns + 5, count * (1.6 * rows + 0.3)), layout="constrained")
    panels = figure.subfigures(count, 1, squeeze=False)[:, 0]
    for panel, episode in zip(panels, islice(dataset.episodes(), count), strict=True):
        panel.suptitle(f"episode {episode.number}  {episode.task[:100]}", x=0.01, ha="left", parse_math=False)
        grid = panel.add_gridspec(rows, columns + 1, width_ratios=[1] * columns + [2.5])
        steps = np.linspace(0, len(episode.action) - 1, columns).round().astype(int)
        for row, camera in enumerate(cameras):
            for column, step in enumerate(steps):
                axes = panel.add_subplot(grid[row, column], xticks=[], yticks=[])
                axes.imshow(episode.observations[camera][step])
                axes.set(xlabel=f"step {step}" if row == rows - 1 else "", ylabel="" if column else camera)
        panel.add_subplot(grid[:, -1], ylabel="action").plot(episode.action, linewidth=1)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=80)
    except (OSError, ValueError) as error:
        raise CanterError(f"Cannot save the contact sheet as {path}: {error}.") from error
