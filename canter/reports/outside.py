"""Curves from elsewhere, such as published results."""

import csv
import re
from pathlib import Path

from pandas import DataFrame

from canter.reports.results import RETURN, Results
from canter.utils.errors import CanterError, unknown

COLUMNS = ("method", "task", "env_step", "mean_return")
# 100.000 and 1,5 mean different things in different countries, so neither is taken.
_NUMBERS = {
    "env_step": r"\d+(\.0{1,2})?|\d(\.\d+)?e\+?\d\d?",
    "mean_return": r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?",
}


def overlay(results: Results, path: Path, methods: str | None = None) -> None:
    """Give `results` the file's curves for its tasks: all, or those of some comma-separated methods."""
    curves, scores = read_curves(path), results.scores
    if methods:
        names, wanted = curves["method"].str.lower(), [name.strip() for name in methods.split(",")]
        if absent := [name for name in wanted if name.lower() not in set(names)]:
            raise unknown(f"method in {path}", absent[0], curves["method"])
        curves = curves[names.isin(map(str.lower, wanted))]
    comparable = scores.loc[(scores["metric"] == RETURN) & (scores["axis"] == "env_step"), "task"]
    results.outside = curves.assign(
        task=curves["task"].map({_key(task): task for task in comparable})
    ).dropna()
    if results.outside.empty:
        raise CanterError(
            f"{path} has no curve for {', '.join(scores['task'].unique())}. The task names must match, "
            f"and the runs must be scored by their return against steps: --metric {RETURN}."
        )
    if bare := sorted(set(scores["task"]) - set(results.outside["task"])):
        results.notes.append(f"{path.name} gives no outside curve for {', '.join(bare)}.")


def read_curves(path: Path) -> DataFrame:
    """A CSV with the columns method, task, env_step and mean_return, in any order and among any others."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except OSError as error:
        raise CanterError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise CanterError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    header, separator, names = _header(lines, path)
    reader = csv.reader(lines[header:], delimiter=separator, skipinitialspace=True)
    points, spellings = dict[tuple, float](), dict[str, str]()
    for cells in reader:
        row = dict(zip(names, map(str.strip, cells), strict=False))
        where = f"{path}, line {header + reader.line_num}"
        if not any(row.values()) or row.get("mean_return") == "":
            continue
        if any(cells[len(names) :]) or not all(row.get(name) for name in COLUMNS):
            raise CanterError(
                f"{where} does not match the header: it needs one each of {', '.join(COLUMNS)}."
            )
        for name, pattern in _NUMBERS.items():
            if not re.fullmatch(pattern, row[name].lower()):
                raise CanterError(
                    f"{where}: {name} is '{row[name]}'. Write numbers plainly, as in 100000 or 770.5."
                )
        method = spellings.setdefault(row["method"].casefold(), row["method"])
        task, step, value = _key(row["task"]), int(float(row["env_step"])), float(row["mean_return"])
        if points.setdefault((method, task, step), value) != value:
            raise CanterError(
                f"{where} gives {method} a second return on {task} at step {step}. Keep the mean."
            )
    return DataFrame([(*key, value) for key, value in sorted(points.items())], columns=COLUMNS)


def _key(task: str) -> str:
    return re.sub(r"[\s_]+", "-", task.lower()).replace("ball-in-cup", "cup")


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Its line number, the separator, and the names of the columns."""
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip().lower().replace(" ", "_") for cell in cells]
            if all(names.count(name) == 1 for name in COLUMNS):
                return number, separator, names
    raise CanterError(f"{path} needs a header with the columns {', '.join(COLUMNS)}, each once.")
