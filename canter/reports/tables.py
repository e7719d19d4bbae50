"""The results table as Markdown, LaTeX and CSV. Names from users stay text in each."""

import math
import re
from collections.abc import Callable

from pandas import DataFrame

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


def marks(count: int, expected: int, unequal: bool) -> str:
    return (f"({count})" if count == expected else f"({count}/{expected})") + "†" * bool(unequal)


def metric_name(metric: str) -> str:
    return metric.removeprefix("eval/episodic_")


def grid(results: Results) -> list[list[str]]:
    """The header, then a row for each task and one for the IQM; or for each method, if that is narrower."""
    scores, iqm = results.scores, results.iqm
    methods = list(scores["method"].unique())
    rows = [["", *methods]]
    for task, own in scores.groupby("task", sort=False):
        size = own["mean"].abs().max()
        digits = max(2 - math.floor(math.log10(size)), 0) if size > 0 else 2
        cells = {
            row.method: (f"{row.mean:.{digits}f}" if row.seeds else "–")
            + f" ± {row.high - row.mean:.{digits}f}" * (row.seeds > 1)
            + f" {marks(row.seeds, row.expected_seeds, row.unequal)}"
            for row in own.itertuples()
        }
        rows.append(
            [f"{task} {metric_name(own['metric'].iloc[0])}", *(cells.get(name, "–") for name in methods)]
        )
    if len(iqm):
        cells = {
            row.method: f"{row.iqm:.3f}"
            + f" [{row.low:.3f}, {row.high:.3f}]" * math.isfinite(row.low)
            + f" {marks(row.runs, row.expected_runs, row.unequal)}"
            for row in iqm.itertuples()
        }
        count = iqm["tasks"].iloc[0]
        rows.append(
            [f"IQM of {count} task{'s' * int(count > 1)}", *(cells.get(name, "–") for name in methods)]
        )
    return rows if len(methods) <= max(len(rows) - 1, 3) else [list(row) for row in zip(*rows, strict=True)]


def _aligned(results: Results, escape: Callable[[str], str]) -> list[list[str]]:
    rows = [[escape(cell) for cell in row] for row in grid(results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>$&~]|\b_|_\b|(?<=\])\()", r"\\\1", text).replace("\n", " ")


def markdown(results: Results) -> str:
    header, *body = _aligned(results, _markdown_text)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["-" * len(cell) for cell in header], *body)]
    return "\n".join([*lines, "", CAPTION, "", *(f"- {_markdown_text(note)}" for note in results.notes), ""])


def latex(results: Results) -> str:
    header, *body = _aligned(results, lambda text: "".join(_LATEX.get(c, c) for c in text))
    lines = [" & ".join(row) + r" \\" for row in (header, *body)]
    comments = [
        f"% {' '.join(text.split())}" for text in (r"Needs \usepackage{booktabs}.", CAPTION, *results.notes)
    ]
    begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join(
        [*comments, begin, r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule", "\\end{tabular}\n"]
    )


def csv(frame: DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so such text gets an apostrophe."""
    formula = re.compile(r"(?!-[\d.]+(e[-+]?\d+)?$)[-+=@\t\r]")
    text = frame.select_dtypes(exclude=["number", "bool"])
    safe = text.map(lambda value: f"'{value}" if isinstance(value, str) and formula.match(value) else value)
    return frame.assign(**safe).to_csv(index=False)
