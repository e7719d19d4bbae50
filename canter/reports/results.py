"""The numbers of a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pandas import DataFrame

from canter.cluster.status import survey
from canter.cluster.sweep import find_jobs
from canter.reports.grouping import Entry, entries, group, varies
from canter.reports.statistics import iqm_interval, mean_interval
from canter.run import BEST_BY, Run
from canter.utils.errors import CanterError, unknown

RETURN, SUCCESS = "eval/episodic_return", "eval/episodic_success"
_VERBS = {"running": "is ", "pending": "is ", "interrupted": "was "}
CURVE_POINTS = 200
SAME_LENGTH = 0.98  # runs end with an episode, so equal budgets give nearly equal lengths


@dataclass
class Results:
    runs: DataFrame  # a row for each run, with the settings that vary
    evaluations: DataFrame  # a row for each score of each run
    curves: DataFrame  # the mean and its interval for each method and task, by steps and by seconds
    scores: DataFrame  # a row for each method and task
    iqm: DataFrame  # a row for each method
    notes: list[str]  # what is missing, unequal or left out

    def _repr_html_(self) -> str:
        return self.scores.to_html()


def load_results(*paths: str | Path, metric: str | None = None, at: int | None = None) -> Results:
    """Pool the runs in or below `paths`. `metric` replaces each task's own score, and `at` cuts runs at a step."""
    jobs = find_jobs(paths)
    runs = entries(jobs, [row["state"] for row in survey(jobs)])
    metrics, axes, notes = {}, {}, list[str]()
    for task, own in group(runs, lambda run: run.task).items():
        metrics[task], axes[task] = _read(own, metric, at)
    if not any(run.rows for run in runs):
        started = [Run(run.dir) for run in runs if (run.dir / "config.yaml").exists()]
        logged = {key for run in started[:3] for row in run.rows() for key in row if "/" in key}
        if metric and logged and metric not in logged:
            raise unknown("metric", metric, logged)
        raise CanterError(
            f"None of the {len(runs)} runs has a score {'yet' if at is None else f'by step {at}'}."
        )
    runs = _without_repeats(runs, axes, notes)
    cells = group(runs, lambda run: (run.method, run.task))
    scores = [_score(own, runs, metrics[task], axes[task], at) for (_, task), own in cells.items()]
    notes += [f"{row['method']} on {row['task']}: {row['note']}." for row in scores if row["note"]]
    curves = [
        {"method": method, "task": task, "axis": axis} | point
        for (method, task), own in cells.items()
        for axis in (axes[task], "elapsed_time")
        for point in _curve([run for run in own if run.rows], axis)
    ]
    by_agent = group(runs, lambda run: run.agent).values()
    keys = [
        key
        for own in by_agent
        for key in sorted({k for run in own for k in run.settings})
        if varies(own, key)
    ]
    return Results(
        runs=DataFrame(
            _who(run)
            | {"state": run.state, **(run.rows[-1] if run.rows else {}), "dir": str(run.dir)}
            | {key: run.settings.get(key) for key in keys}
            for run in runs
        ),
        evaluations=DataFrame(_who(run) | row for run in runs for row in run.rows),
        curves=DataFrame(curves),
        scores=DataFrame(scores),
        iqm=_aggregate(
            [run for run in runs if run.rows], metrics, {(s["method"], s["task"]): s for s in scores}, notes
        ),
        notes=notes,
    )


def _who(run: Entry) -> dict[str, Any]:
    return {"method": run.method, "task": run.task, "seed": run.seed}


def _read(runs: list[Entry], asked: str | None, at: int | None) -> tuple[str, str]:
    """Fill in the rows of one task's runs. Returns the task's metric, and the counter that measures its length."""
    wanted = [asked] if asked else [name for name, _ in BEST_BY.values()]
    logged: list[list[dict[str, float]]] = [[] for _ in runs]
    for family in dict.fromkeys(asked or name.partition("/")[0] + "/" for name in wanted):
        if not any(logged):
            logged = [
                Run(run.dir).rows(f'"{family}') if (run.dir / "config.yaml").exists() else [] for run in runs
            ]
    metric = next(
        (name for name in wanted if any(name in row for rows in logged for row in rows)), asked or RETURN
    )
    axis = "env_step" if any(rows[-1]["env_step"] for rows in logged if rows) else "update"
    for run, rows in zip(runs, logged, strict=True):
        run.reached = rows[-1][axis] if rows else 0
        run.rows = [
            {
                "env_step": row["env_step"],
                "update": row["update"],
                "elapsed_time": row["elapsed_time"],
                "score": row[metric],
            }
            for row in rows
            if metric in row and (at is None or row[axis] <= at)
        ]
    return metric, axis


def _length(run: Entry, axis: str) -> float:
    return run.rows[-1][axis] if run.rows else -1


def _without_repeats(runs: list[Entry], axes: dict[str, str], notes: list[str]) -> list[Entry]:
    """A seed that was run twice is one sample, not two."""
    kept = []
    for same in group(runs, lambda run: (run.method, run.task, run.seed)).values():
        kept.append(max(same, key=lambda run: _length(run, axes[run.task])))
        notes += [f"{run.dir} is left out: it repeats {kept[-1].dir}." for run in same if run is not kept[-1]]
    return kept


def _score(
    cell: list[Entry], everyone: list[Entry], metric: str, axis: str, at: int | None
) -> dict[str, Any]:
    scored, problems = [run for run in cell if run.rows], []
    seeds = {run.seed for run in cell}
    cells = group(everyone, lambda run: (run.method, run.task)).values()
    fullest = {run.seed for run in max(cells, key=len)}
    seeds = fullest if seeds < fullest else seeds  # a method with seeds of its own lacks nobody else's
    if missing := sorted(seeds - {run.seed for run in scored}):
        problems.append(f"no score for seed {', '.join(map(str, missing))}")
    lengths = [_length(run, axis) for run in scored]
    longest = max(_length(run, axis) for run in everyone if run.task == cell[0].task)
    for run in scored:
        goal = at if at is not None and run.reached < SAME_LENGTH * at else longest
        short = _length(run, axis) < SAME_LENGTH * goal
        if short or (run.state != "finished" and at is None):
            unit = "steps" if axis == "env_step" else "updates"
            reached = f" with {_length(run, axis):,} {unit}, short of {goal:,}" * short
            problems.append(f"seed {run.seed} {_VERBS.get(run.state, '')}{run.state}{reached}")
    mean, half, count = mean_interval(np.array([run.rows[-1]["score"] for run in scored], float))
    return {
        "method": cell[0].method,
        "task": cell[0].task,
        "metric": metric,
        "mean": float(mean),
        "low": float(mean - half),
        "high": float(mean + half),
        "seeds": int(count),
        "expected_seeds": len(seeds),
        "axis": axis,
        "shortest": min(lengths, default=None),
        "longest": max(lengths, default=None),
        "unequal": len(problems) > bool(missing),
        "note": "; ".join(problems),
    }


def _curve(runs: list[Entry], axis: str) -> list[dict[str, float]]:
    """Each run is interpolated between its own scores, and never beyond them."""
    if not runs:
        return []
    lines = [np.array(sorted({row[axis]: row["score"] for row in run.rows}.items())).T for run in runs]
    grid = np.unique(np.concatenate([x for x, _ in lines]))
    if len(grid) > CURVE_POINTS:
        grid = np.union1d(np.linspace(grid[0], grid[-1], CURVE_POINTS), [x[[0, -1]] for x, _ in lines])
    mean, half, count = mean_interval(np.array([np.interp(grid, x, y, np.nan, np.nan) for x, y in lines]))
    points = zip(grid, mean, mean - half, mean + half, count, strict=True)
    return [
        dict(zip(("x", "mean", "low", "high", "seeds"), point, strict=True)) for point in points if point[-1]
    ]


def _aggregate(
    runs: list[Entry], metrics: dict[str, str], scores: dict[Any, Any], notes: list[str]
) -> DataFrame:
    """Over the tasks that every method has, each on a scale from 0 to 1."""
    methods, scales = group(runs, lambda run: run.method), {}
    for task, own in group(runs, lambda run: run.task).items():
        if not metrics[task].endswith(("episodic_return", "episodic_success")):
            continue
        if lacking := sorted(set(methods) - {run.method for run in own}):
            notes.append(f"The IQM leaves out {task}, which has no score for {', '.join(lacking)}.")
        elif metrics[task].endswith("success"):
            scales[task] = 0.0, 1.0
        elif all(run.config["env"]["simulator"] == "dmc" for run in own):
            scales[task] = 0.0, max(run.config["env"]["max_episode_steps"] or 1000 for run in own)
        else:
            seen = [row["score"] for run in own for row in run.rows]
            scales[task] = min(seen), max(seen) - min(seen) or 1.0
            notes.append(
                f"The IQM scales {task} by the range of its scores here, {min(seen):g} to {max(seen):g}."
            )
    rows = []
    for method, own in methods.items() if scales else ():
        finals = [
            (np.array([run.rows[-1]["score"] for run in own if run.task == task]) - low) / span
            for task, (low, span) in scales.items()
        ]
        cells = [scores[method, task] for task in scales]
        expected, unequal = (
            sum(cell["expected_seeds"] for cell in cells),
            any(cell["unequal"] for cell in cells),
        )
        rows.append([method, *iqm_interval(finals), len(scales), sum(map(len, finals)), expected, unequal])
    return DataFrame(
        rows, columns=["method", "iqm", "low", "high", "tasks", "runs", "expected_runs", "unequal"]
    )
