"""The learning curves of one run."""

import io
import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from canter.run import Run

# Panel title: {metric: legend label}. Panels whose metrics a run lacks are left out.
PANELS = {
    "Return": {"rollout/episodic_return": "training", "eval/episodic_return": "evaluation"},
    "Success": {"rollout/episodic_success": "training", "eval/episodic_success": "evaluation"},
    "Intervention rate": {"rollout/intervention_rate": "training"},
    "Loss": {"train/loss": "training", "valid/loss": "validation"},
    "Action error": {"valid/action_error": "validation"},
    "Critic loss": {"train/critic_loss": "training"},
    "Consistency loss": {"train/consistency_loss": "training"},
}
MAX_POINTS = 400


class Picture(Figure):
    """A figure that a notebook shows by itself, with no pyplot state or backend involved."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def plot_run(run: Run) -> Picture:
    rows = run.rows()
    logged = {key for row in rows for key in row}
    panels = {title: lines for title, lines in PANELS.items() if logged & set(lines)} or {"Return": {}}
    columns = min(len(panels), 3)
    height = math.ceil(len(panels) / columns)
    figure = Picture(figsize=(4.6 * columns, 3.4 * height), dpi=110, layout="constrained")
    figure.suptitle(f"{run.config['agent']['name']} on {run.status.get('env', run.config['env_name'])}")
    collected = bool(rows and rows[-1]["env_step"])
    for index, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(height, columns, index + 1)
        by_steps = collected and "oss" not in title
        for metric, label in lines.items():
            points = np.array(
                [(r["env_step" if by_steps else "update"], r[metric]) for r in rows if metric in r]
            )
            if len(points) > MAX_POINTS:
                points = np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS)])
            if len(points):
                style = (
                    {"color": "#94a3b8", "lw": 1} if label == "training" else {"color": "#1d4ed8", "lw": 2}
                )
                marker = "o" if len(points) < (3 if label == "training" else 40) else None
                axes.plot(*points.T, label=label, marker=marker, markersize=4, **style)  # type: ignore[arg-type]
        axes.set(title=title, xlabel="environment steps" if by_steps else "updates")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    return figure
