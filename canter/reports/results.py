"""The numbers of a report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pandas import DataFrame, concat

from canter.cluster.sweep import find_jobs
from canter.reports.grouping import Entry, entries, group, varying
from canter.reports.statistics import iqm_interval, mean_interval
from canter.runs.run import BEST_BY
from canter.utils.errors import CanterError, unknown

RETURN, SUCCESS = "eval/episodic_return", "eval/episodic_success"
CURVE_POINTS = 200
SAME_LENGTH = 0.98  # runs end with an episode, so equal budgets give nearly equal lengths
_STATES = {"running": "is running", "pending": "is pending", "interrupted": "was interrupted"}
_UNITS = {"env_step": "steps", "update": "updates"}


@dataclass
class Results:
    runs: DataFrame  # a row for each run, with the settings that vary
    evaluations: DataFrame  # a row for each score of each run
    curves: DataFrame  # the mean and its interval for each method and task, by steps and by seconds
    scores: DataFrame  # a row for each method and task
    iqm: DataFrame  # a row for each method
    notes: list[str]  # what is missing, unequal or left out
    outside: DataFrame = field(default_factory=lambda: DataFrame(columns=["method", "task"]))  # see `overlay`

    def _repr_html_(self) -> str:
        return self.scores.to_html()


def load_results(*paths: str | Path, metric: str | None = None, at: int | None = None) -> Results:
    """Pool the runs in or below `paths`. `metric` replaces each task's own score, and `at` cuts runs at a step."""
    found, runs, notes = entries(find_jobs(paths)), list[Entry](), list[str]()
    for own in group(found, lambda run: run.task):
        _read(own, metric, at)
    if not any(run.rows for run in found):
        started = [run.job.run for run in found if run.job.run]
        logged = {key for run in started[:3] for row in run.rows() for key in row if "/" in key}
        if metric and logged and metric not in logged:
            raise unknown("metric", metric, logged)
        when = "yet" if at is None else f"by step {at}"
        raise CanterError(f"None of the {len(found)} runs has a score {when}.")
    for same in group(found, lambda run: (run.method, run.task, run.seed)):  # a repeated seed counts once
        runs.append(kept := max(same, key=lambda run: run.length))
        notes += [f"{run.job.dir} is left out: it repeats {kept.job.dir}." for run in same if run is not kept]

    cells = group(runs, lambda run: (run.method, run.task))
    scores = DataFrame(_score(cell, cells, at) for cell in cells)
    notes += [f"{row.method} on {row.task}: {row.note}." for row in scores.itertuples() if row.note]
    scored = group((run for cell in cells for run in cell if run.rows), lambda run: (run.method, run.task))
    curves = [_curve(own, axis) for own in scored for axis in (own[0].axis, "elapsed_time")]
    keys = [key for own in group(runs, lambda run: run.agent) for key in sorted(varying(own))]
    return Results(
        runs=DataFrame(
            {**run.who, "state": run.state, **(run.rows[-1] if run.rows else {}), "dir": str(run.job.dir)}
            | {key: run.settings.get(key, np.nan) for key in keys}
            for run in runs
        ),
        evaluations=DataFrame(run.who | row for run in runs for row in run.rows),
        curves=concat(curves, ignore_index=True),
        scores=scores,
        iqm=_aggregate([run for run in runs if run.rows], scores, notes),
        notes=notes,
    )


def _read(runs: list[Entry], asked: str | None, at: int | None) -> None:
    """Choose the metric and the axis of one task, and fill in its runs' rows."""
    for family in [asked] if asked else ["eval/", "valid/"]:  # parsing every row would be slow
        logged = [run.job.run.rows(f'"{family}') if run.job.run else [] for run in runs]
        if any(logged):
            break
    keys = {key for rows in logged for row in rows for key in row}
    metric = asked or next((name for name, _ in BEST_BY.values() if name in keys), RETURN)
    axis = "env_step" if any(rows[-1]["env_step"] for rows in logged if rows) else "update"
    for run, rows in zip(runs, logged, strict=True):
        run.metric, run.axis, run.reached = metric, axis, rows[-1][axis] if rows else 0
        run.rows = [
            {key: row[key] for key in ("env_step", "update", "elapsed_time")} | {"score": row[metric]}
            for row in rows
            if metric in row and (at is None or row[axis] <= at)
        ]


def _score(cell: list[Entry], cells: list[list[Entry]], at: int | None) -> dict[str, Any]:
    """One method on one task, and how its runs fall short of the others."""
    first, scored, problems = cell[0], [run for run in cell if run.rows], []
    seeds, fullest = {run.seed for run in cell}, {run.seed for run in max(cells, key=len)}
    seeds = fullest if seeds < fullest else seeds  # a method with other seeds is not missing these
    if missing := sorted(seeds - {run.seed for run in scored}):
        problems.append(f"no score for seed {', '.join(map(str, missing))}")
    longest = max(run.length for other in cells for run in other if run.task == first.task)
    for run in scored:
        goal = at if at is not None and run.reached < SAME_LENGTH * at else longest
        problem = f"seed {run.seed} {_STATES.get(run.state, run.state)}"
        if run.length < SAME_LENGTH * goal:
            problems.append(f"{problem} with {run.length:,} {_UNITS[run.axis]}, short of {goal:,}")
        elif run.state != "finished" and at is None:
            problems.append(problem)
    return {
        **{"method": first.method, "task": first.task, "metric": first.metric},
        **mean_interval([run.rows[-1]["score"] for run in scored]),
        "expected_seeds": len(seeds),
        "axis": first.axis,
        "shortest": min((run.length for run in scored), default=None),
        "longest": max((run.length for run in scored), default=None),
        "unequal": len(problems) > bool(missing),
        "note": "; ".join(problems),
    }


def _curve(runs: list[Entry], axis: str) -> DataFrame:
    """Each run is interpolated between its own scores, and never beyond them."""
    lines = [np.array(sorted({row[axis]: row["score"] for row in run.rows}.items())).T for run in runs]
    grid = np.unique(np.concatenate([x for x, _ in lines]))
    if len(grid) > CURVE_POINTS:
        grid = np.union1d(np.linspace(grid[0], grid[-1], CURVE_POINTS), [x[[0, -1]] for x, _ in lines])
    pooled = mean_interval([np.interp(grid, x, y, np.nan, np.nan) for x, y in lines])
    curve = DataFrame({"method": runs[0].method, "task": runs[0].task, "axis": axis, "x": grid, **pooled})
    return curve[curve["seeds"] > 0]


def _aggregate(runs: list[Entry], scores: DataFrame, notes: list[str]) -> DataFrame:
    """Over the tasks that every method has, each on a scale from 0 to 1."""
    scaled: dict[str, dict[str, np.ndarray]] = {run.method: {} for run in runs}  # by method, then by task
    for own in group(runs, lambda run: run.task):
        if not own[0].metric.endswith(("episodic_return", "episodic_success")):
            continue
        if lacking := sorted(set(scaled) - {run.method for run in own}):
            notes.append(f"The IQM leaves out {own[0].task}, which has no score for {', '.join(lacking)}.")
            continue
        low, span = _scale(own, notes)
        for method, tasks in scaled.items():
            finals = np.array([run.rows[-1]["score"] for run in own if run.method == method])
            tasks[own[0].task] = (finals - low) / span
    rows = []
    for method, tasks in scaled.items():
        if tasks:
            cells = scores[(scores["method"] == method) & scores["task"].isin(tasks)]
            counts = len(tasks), cells["seeds"].sum(), cells["expected_seeds"].sum()
            rows.append([method, *iqm_interval(list(tasks.values())), *counts, cells["unequal"].any()])
    return DataFrame(
        rows, columns=["method", "iqm", "low", "high", "tasks", "runs", "expected_runs", "unequal"]
    )


def _scale(runs: list[Entry], notes: list[str]) -> tuple[float, float]:
    """The lowest score of one task, and the span from there to the highest."""
    if runs[0].metric.endswith("success"):
        return 0, 1
    if all(run.config["env"]["simulator"] == "dmc" for run in runs):
        return 0, max(run.config["env"]["max_episode_steps"] or 1000 for run in runs)
    seen = [row["score"] for run in runs for row in run.rows]
    notes.append(
        f"The IQM scales {runs[0].task} by the range of its scores here, {min(seen):g} to {max(seen):g}."
    )
    return min(seen), max(seen) - min(seen) or 1
