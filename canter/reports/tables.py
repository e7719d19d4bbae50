"""The results table as Markdown, LaTeX and CSV. Names from users stay text in each."""

import math
import re
from collections import defaultdict
from typing import Any

from pandas import DataFrame

from canter.cluster.status import align
from canter.reports.results import Results

CAPTION = (
    "Each run's last score: the mean over seeds ± half of its 95% t-interval. "
    "IQM: the interquartile mean of scaled scores, with its 95% stratified bootstrap interval. "
    "In brackets: runs with a score, out of those expected. † includes runs that are shorter or unfinished."
)
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "†": r"$^\dagger$", "–": "--", "\n": " "},
}


def marks(row: dict[Any, Any], counted: str) -> str:
    """How many seeds or runs have a score, and whether their lengths differ."""
    count, expected = row[counted], row[f"expected_{counted}"]
    return (f"({count})" if count == expected else f"({count}/{expected})") + "†" * row["unequal"]


def metric_name(metric: str) -> str:
    return metric.removeprefix("eval/episodic_")


def grid(results: Results) -> list[list[str]]:
    """The header, then a row for each task and one for the IQM; or for each method, if that is narrower."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)  # by label, then by method
    sizes = results.scores["mean"].abs().groupby(results.scores["task"]).max()
    for row in results.scores.to_dict("records"):
        digits = max(2 - math.floor(math.log10(size)), 0) if (size := sizes[row["task"]]) > 0 else 2
        mean = f"{row['mean']:.{digits}f}" if row["seeds"] else "–"
        half = f" ± {row['high'] - row['mean']:.{digits}f}" * (row["seeds"] > 1)
        label = f"{row['task']} {metric_name(row['metric'])}"
        cells[label][row["method"]] = f"{mean}{half} {marks(row, 'seeds')}"
    for row in results.iqm.to_dict("records"):
        label = f"IQM of {row['tasks']} task{'s' * (row['tasks'] > 1)}"
        interval = f" [{row['low']:.3f}, {row['high']:.3f}]" * math.isfinite(row["low"])
        cells[label][row["method"]] = f"{row['iqm']:.3f}{interval} {marks(row, 'runs')}"
    methods = list(results.scores["method"].unique())
    rows = [["", *methods]]
    rows += [[label, *(own.get(name, "–") for name in methods)] for label, own in cells.items()]
    return rows if len(methods) <= max(len(cells), 3) else [list(row) for row in zip(*rows, strict=True)]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>$&~]|\b_|_\b|(?<=\])\()", r"\\\1", text).replace("\n", " ")


def markdown(results: Results) -> str:
    header, *body = align(map(_markdown_text, row) for row in grid(results))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["-" * len(cell) for cell in header], *body)]
    return "\n".join([*lines, "", CAPTION, "", *(f"- {_markdown_text(note)}" for note in results.notes), ""])


def latex(results: Results) -> str:
    rows = align((cell.translate(str.maketrans(_LATEX)) for cell in row) for row in grid(results))
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    comments = [f"% {' '.join(text.split())}" for text in (CAPTION, *results.notes)]
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    table = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *comments, *table, ""])


def csv(frame: DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so such text gets an apostrophe."""
    formula = re.compile(r"(?!-[\d.]+(e[-+]?\d+)?$)[-+=@\t\r]")
    text = frame.select_dtypes(exclude=["number", "bool"])
    safe = text.map(lambda value: f"'{value}" if isinstance(value, str) and formula.match(value) else value)
    return frame.assign(**safe).to_csv(index=False)
