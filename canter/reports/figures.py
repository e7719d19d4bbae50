"""The figures of a report."""

import math
import textwrap
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from pandas import DataFrame

from canter.plots import Picture
from canter.reports.outside import task_key
from canter.reports.results import RETURN, SUCCESS, Results
from canter.reports.tables import marks, metric_name

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
# From Okabe and Ito's and Paul Tol's palettes, which colour-blind readers can tell apart.
COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#332288",
    "#882255",
    "#999933",
    "#000000",
)
_AXES = {"env_step": "environment steps", "update": "updates"}


def colours(results: Results) -> dict[str, str]:
    """The methods that figures show: all, or the best of too many."""
    scores = results.scores[results.scores["seeds"] > 0]
    sign = np.where(scores["metric"].str.contains("loss|error"), -1, 1)
    ranks = (scores["mean"] * sign).groupby(scores["task"]).rank(pct=True).groupby(scores["method"]).mean()
    best = ranks.nlargest(len(COLOURS)).index
    return dict(zip((name for name in scores["method"].unique() if name in best), COLOURS, strict=False))


def _panels(
    results: Results, figure: Picture, height: float, more: float
) -> Iterator[tuple[Axes, DataFrame]]:
    tasks = list(results.scores[results.scores["seeds"] > 0].groupby("task", sort=False))
    columns = len(tasks) if len(tasks) < 4 else 2 if len(tasks) == 4 else 3 if len(tasks) < 10 else 5
    rows = math.ceil(len(tasks) / columns)
    figure.set_size_inches(max(3.3 * columns, 5.5), height * rows + more)
    for index, (task, scores) in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(str(task))
        yield axes, scores


def _short(name: str) -> str:
    return textwrap.fill(name, 36)


def curves(results: Results, by_time: bool, outside: DataFrame | None = None) -> Picture:
    figure, shown = Picture(layout="constrained"), colours(results)
    legend = {_short(name): Line2D([], [], color=colour, lw=2) for name, colour in shown.items()}
    others = (
        {}
        if outside is None
        else dict(zip(outside["method"].unique(), cycle("os^vDPX*<>ph8dH"), strict=False))
    )
    for axes, scores in _panels(results, figure, 2.6, 0.3 + 0.1 * (len(shown) + len(others))):
        task, metric, axis = scores.iloc[0][["task", "metric", "axis"]]
        points = results.curves.query(
            "task == @task and axis == @x",
            local_dict={"task": task, "x": "elapsed_time" if by_time else axis},
        )
        seconds, unit = (
            (3600, "hours")
            if points["x"].max() > 7200
            else (60, "minutes")
            if points["x"].max() > 120
            else (1, "seconds")
        )
        for score in scores[scores["method"].isin(shown)].itertuples():
            line, colour = points[points["method"] == score.method], shown[score.method]
            x, whole = line["x"] / (seconds if by_time else 1), line["seeds"] == score.expected_seeds
            axes.plot(
                x, line["mean"].where(whole), color=colour, lw=1.8, marker="o" if whole.sum() == 1 else None
            )
            if not whole.all():
                axes.plot(
                    x, line["mean"], color=colour, lw=1.1, ls="--", marker="o" if len(line) == 1 else None
                )
                legend["some seeds absent"] = Line2D([], [], color="0.3", lw=1.1, ls="--")
        theirs = (
            outside[outside["task"] == task_key(task)]
            if outside is not None and (metric, axis) == (RETURN, "env_step")
            else None
        )
        for name, line in theirs.groupby("method") if theirs is not None else ():
            line = line.iloc[: (line["env_step"] < points["x"].max()).sum() + 1]  # as far as ours reach
            style: dict[str, Any] = {
                "color": "0.45",
                "lw": 0.8,
                "ls": ":",
                "marker": others[name],
                "ms": 4,
                "mfc": "white",
            }
            legend[f"{name} (outside)"] = axes.plot(
                line["env_step"], line["mean_return"], zorder=1.9, **style
            )[0]
        low, high = axes.get_ylim()
        for name, line in points[points["method"].isin(shown)].groupby("method"):
            line = line[
                line["seeds"] == line["seeds"].max()
            ]  # a band of the last two seeds would hide the rest
            x = line["x"] / (seconds if by_time else 1)
            axes.fill_between(x, line["low"], line["high"], color=shown[str(name)], alpha=0.16, lw=0)
        # The interval of two seeds can be many times the range of the means, which it must not flatten.
        bounds = (-0.03, 1.03) if metric == SUCCESS else (low - (high - low) / 6, high + (high - low) / 6)
        axes.set_ylim(bounds if metric == SUCCESS else np.clip(axes.get_ylim(), *bounds).tolist())
        axes.set(xlabel=f"wall-clock {unit}" if by_time else _AXES[axis], ylabel=metric_name(metric))
        if not by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    columns = max(int(figure.get_figwidth() / (0.65 + 0.07 * min(max(map(len, legend)), 36))), 1)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns)
    return figure


def _intervals(axes: Axes, rows: list[tuple[str, float, float, float, str]], shown: dict[str, str]) -> None:
    """Rows of (method, middle, low, high, marks)."""
    places = {name: place for place, name in enumerate(shown)}
    labels = dict.fromkeys(shown, "")
    for name, middle, low, high, note in rows:
        if name in shown:
            axes.plot(
                [low, high], [places[name]] * 2, color=shown[name], lw=7, alpha=0.35, solid_capstyle="butt"
            )
            axes.plot(middle, places[name], "|", color=shown[name], ms=13, mew=2.2)
            labels[name] = note
    first = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
    axes.set_yticks(range(len(shown)), [f"{_short(name) * first} {note}" for name, note in labels.items()])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.grid(False, axis="y")


def final_scores(results: Results) -> Picture:
    figure, shown = Picture(layout="constrained"), colours(results)
    for axes, scores in _panels(results, figure, 0.9 + 0.35 * len(shown), 0):
        rows = [
            (s.method, s.mean, s.low, s.high, marks(s.seeds, s.expected_seeds, s.unequal))
            for s in scores.itertuples()
        ]
        _intervals(axes, rows, shown)
        runs = results.runs[
            (results.runs["task"] == scores["task"].iloc[0]) & results.runs["method"].isin(shown)
        ]
        axes.plot(runs["score"], runs["method"].map(list(shown).index), ".", color="0.15", ms=3.5)
        axes.set_xlabel(metric_name(scores["metric"].iloc[0]))
    figure.set_figwidth(figure.get_figwidth() + 1)
    return figure


def iqm(results: Results) -> Picture:
    shown = colours(results)
    figure = Picture(figsize=(5.5, 0.8 + 0.35 * len(shown)), layout="constrained")
    axes = figure.add_subplot(xlabel="interquartile mean of scaled scores")
    rows = [
        (s.method, s.iqm, s.low, s.high, marks(s.runs, s.expected_runs, s.unequal))
        for s in results.iqm.itertuples()
    ]
    _intervals(axes, rows, shown)
    return figure
