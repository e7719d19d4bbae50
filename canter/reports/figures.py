"""The figures of a report."""

import textwrap
from collections.abc import Iterator
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from pandas import DataFrame

from canter.logs.plots import Picture, label_counter, styled
from canter.reports.results import SUCCESS, Results
from canter.reports.tables import marks, metric_name

# From Okabe and Ito's and Paul Tol's palettes, which colour-blind readers can tell apart.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#882255", "#999933", "#000000"),
)
NAME_WIDTH = 36
_SECONDS = {"hours": 3600, "minutes": 60, "seconds": 1}


def colours(results: Results) -> dict[str, str]:
    """The methods that figures show: all, or the best of too many."""
    scores = results.scores.query("seeds > 0")
    sign = np.where(scores["metric"].str.contains("loss|error"), -1, 1)
    ranks = (scores["mean"] * sign).groupby(scores["task"]).rank(pct=True).groupby(scores["method"]).mean()
    best = ranks.nlargest(len(COLOURS)).index
    return dict(zip((name for name in scores["method"].unique() if name in best), COLOURS, strict=False))


def _panels(results: Results, figure: Picture, height: float) -> Iterator[tuple[Axes, DataFrame]]:
    """For each task, its panel and its scores."""
    tasks = {str(task): own for task, own in results.scores.query("seeds > 0").groupby("task", sort=False)}
    return zip(figure.panels(tasks, 3.3, height), tasks.values(), strict=True)


@styled
def curves(results: Results, by_time: bool) -> Picture:
    figure, shown = Picture(), colours(results)
    legend = {name: Line2D([], [], color=colour, lw=2) for name, colour in shown.items()}
    markers = dict(zip(results.outside["method"].unique(), cycle("os^vDPX*<>ph8dH"), strict=False))
    for axes, scores in _panels(results, figure, 2.6):
        task, metric, counter = scores.iloc[0][["task", "metric", "axis"]]
        axis = "elapsed_time" if by_time else counter
        cells = scores.loc[scores["method"].isin(shown), ["method", "task", "expected_seeds"]]
        points = cells.merge(results.curves[results.curves["axis"] == axis])
        seen, end = list(cells.merge(results.evaluations)["score"]), points["x"].max()
        if by_time:
            unit = "hours" if end > 7200 else "minutes" if end > 120 else "seconds"
            points["x"] /= _SECONDS[unit]
            axes.set_xlabel(f"wall-clock {unit}")
        else:
            label_counter(axes, counter)
        for name, line in points.groupby("method", sort=False):
            _mean_and_band(axes, line, shown[str(name)])
        if (points["seeds"] < points["expected_seeds"]).any():
            legend["some seeds absent"] = Line2D([], [], color="0.3", lw=1.1, ls="--")
        theirs = results.outside[results.outside["task"] == task]
        for name, line in () if by_time else theirs.groupby("method"):
            line = line.iloc[: (line["env_step"] < end).sum() + 1]  # as far as ours reach
            (drawn,) = axes.plot(line["env_step"], line["mean_return"], f":{markers[name]}", color="0.45")
            drawn.set(lw=0.8, ms=4, mfc="white", zorder=1.9)
            legend[f"{name} (outside)"] = drawn
            seen += list(line["mean_return"])
        axes.set_ylabel(metric_name(metric))
        if metric == SUCCESS:
            axes.set_ylim(-0.03, 1.03)
        elif seen and (margin := np.ptp(seen) / 2):
            # The interval of two seeds can be many times the range of their scores, which it must not flatten.
            axes.set_ylim(*np.clip(axes.get_ylim(), min(seen) - margin, max(seen) + margin))
    names = [textwrap.fill(name, NAME_WIDTH) for name in legend]
    columns = max(int(figure.get_figwidth() / (0.65 + 0.07 * min(max(map(len, names)), NAME_WIDTH))), 1)
    figure.set_figheight(figure.get_figheight() + 0.3 + 0.1 * len(legend))
    figure.legend(legend.values(), names, loc="outside lower center", ncols=columns)
    return figure


def _mean_and_band(axes: Axes, line: DataFrame, colour: str) -> None:
    whole = line["seeds"] == line["expected_seeds"]
    axes.plot(line["x"], line["mean"].where(whole), "o-" if whole.sum() == 1 else "-", color=colour, lw=1.8)
    if not whole.all():
        axes.plot(line["x"], line["mean"], "o--" if len(line) == 1 else "--", color=colour, lw=1.1)
    band = line[line["seeds"] == line["seeds"].max()]  # a band of the last two seeds would hide the rest
    axes.fill_between(band["x"], band["low"], band["high"], color=colour, alpha=0.16, lw=0)


def _intervals(axes: Axes, rows: DataFrame, middle: str, counted: str, shown: dict[str, str]) -> None:
    """A bar for each method. `middle` and `counted` name columns of `rows`."""
    named = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
    labels = [textwrap.fill(name, NAME_WIDTH) * named for name in shown]
    for row in rows[rows["method"].isin(shown)].to_dict("records"):
        place, colour = list(shown).index(row["method"]), shown[row["method"]]
        axes.plot(
            [row["low"], row["high"]], [place] * 2, color=colour, lw=7, alpha=0.35, solid_capstyle="butt"
        )
        axes.plot(row[middle], place, "|", color=colour, ms=13, mew=2.2)
        labels[place] += f" {marks(row, counted)}"
    axes.set_yticks(range(len(shown)), labels)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.grid(False, axis="y")


@styled
def final_scores(results: Results) -> Picture:
    figure, shown = Picture(), colours(results)
    for axes, scores in _panels(results, figure, 0.9 + 0.35 * len(shown)):
        _intervals(axes, scores, "mean", "seeds", shown)
        runs = scores.loc[scores["method"].isin(shown), ["method", "task"]].merge(results.runs)
        axes.plot(runs["score"], runs["method"].map(list(shown).index), ".", color="0.15", ms=3.5)
        axes.set_xlabel(metric_name(scores["metric"].iloc[0]))
    figure.set_figwidth(figure.get_figwidth() + 1)
    return figure


@styled
def iqm(results: Results) -> Picture:
    shown = colours(results)
    figure = Picture(figsize=(5.5, 0.8 + 0.35 * len(shown)))
    _intervals(
        figure.add_subplot(xlabel="interquartile mean of scaled scores"), results.iqm, "iqm", "runs", shown
    )
    return figure
