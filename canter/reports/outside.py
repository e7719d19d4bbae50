"""Curves from elsewhere, such as published results."""

import csv
import re
from pathlib import Path

from pandas import DataFrame

from canter.utils.errors import CanterError

COLUMNS = ("method", "task", "env_step", "mean_return")
# 100.000 and 1,5 mean different things in different countries, so neither is taken.
_NUMBERS = {
    "env_step": r"\d+(\.0{1,2})?|\d(\.\d+)?e\+?\d\d?",
    "mean_return": r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d\d?)?",
}


def read_curves(path: Path) -> DataFrame:
    """A CSV with the columns method, task, env_step and mean_return, in any order and among any others."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except OSError as error:
        raise CanterError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise CanterError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    start, separator, names = _header(lines, path)
    reader, points = (
        csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True),
        dict[tuple, float](),
    )
    spellings: dict[str, str] = {}
    for cells in reader:
        row, where = (
            dict(zip(names, map(str.strip, cells), strict=False)),
            f"{path}, line {start + 1 + reader.line_num}",
        )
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
        key = method, task_key(row["task"]), int(float(row["env_step"]))
        if points.setdefault(key, float(row["mean_return"])) != float(row["mean_return"]):
            raise CanterError(
                f"{where} gives {key[0]} a second return on {key[1]} at step {key[2]}. Keep the mean."
            )
    return DataFrame([(*key, value) for key, value in sorted(points.items())], columns=COLUMNS)


def task_key(task: str) -> str:
    return re.sub(r"[\s_]+", "-", task.lower()).replace("ball-in-cup", "cup")


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20]):
        for separator in ",;\t":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip().lower().replace(" ", "_") for cell in cells]
            if all(names.count(name) == 1 for name in COLUMNS):
                return number, separator, names
    raise CanterError(f"{path} needs a header with the columns {', '.join(COLUMNS)}, each once.")
