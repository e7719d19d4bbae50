"""The look of canter's figures, and the learning curves of one run."""

import io
import math
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from canter.runs.run import Run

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
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
styled = matplotlib.rc_context(_STYLE)  # decorates whatever draws


class Picture(Figure):
    """A figure that a notebook shows by itself, with no pyplot state or backend involved."""

    savefig = styled(Figure.savefig)

    def render(self, kind: str = "png", dpi: int = 110) -> bytes:
        self.savefig(buffer := io.BytesIO(), format=kind, dpi=dpi)
        return buffer.getvalue()

    _repr_png_ = render

    def panels(self, titles: Iterable[str], width: float, height: float) -> list[Axes]:
        """Lay out a panel of `width` by `height` inches for each title."""
        count = len(titles := list(titles))
        columns = 2 if count == 4 else min(count, 3 if count < 10 else 5)
        rows = math.ceil(count / columns)
        self.set_size_inches(max(width * columns, 5.5), height * rows)
        return [self.add_subplot(rows, columns, n, title=title) for n, title in enumerate(titles, 1)]


def label_counter(axes: Axes, counter: str) -> None:
    axes.set_xlabel({"env_step": "environment steps", "update": "updates"}[counter])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


@styled
def plot_run(run: Run) -> Picture:
    rows, figure = run.rows(), Picture(dpi=110)
    logged = {key for row in rows for key in row}
    panels = {title: lines for title, lines in PANELS.items() if logged & set(lines)} or {"Return": {}}
    figure.suptitle(f"{run.config['agent']['name']} on {run.status.get('env', run.config['env_name'])}")
    for axes, (title, lines) in zip(figure.panels(panels, 4.6, 3.4), panels.items(), strict=True):
        counter = "env_step" if rows and rows[-1]["env_step"] and "loss" not in title.lower() else "update"
        for metric in filter(logged.__contains__, lines):
            points = np.array([(row[counter], row[metric]) for row in rows if metric in row])
            x, y = np.array([part.mean(0) for part in np.array_split(points, min(len(points), MAX_POINTS))]).T
            colour, width, few = ("#94a3b8", 1, 3) if lines[metric] == "training" else ("#1d4ed8", 2, 40)
            axes.plot(x, y, "o-" if len(x) < few else "-", color=colour, lw=width, ms=4, label=lines[metric])
        label_counter(axes, counter)
        if len(axes.lines) > 1:
            axes.legend()
    return figure
