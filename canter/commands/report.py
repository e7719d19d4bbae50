"""`canter report`: runs or sweeps as figures, tables and a web page."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from canter.utils.errors import CanterError, unknown

if TYPE_CHECKING:
    from pandas import DataFrame

    from canter.reports import Results


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter report", description="Pool runs over seeds, finished or not.")
    parser.add_argument("paths", nargs="+", type=Path, metavar="RUN_OR_SWEEP", help="or a folder of them")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: report/ in the one path given, or here"
    )
    parser.add_argument(
        "--metric", help="a key of metrics.jsonl (default: success, else return, else valid error)"
    )
    parser.add_argument(
        "--at", type=int, metavar="STEP", help="use only scores up to this step; offline, update"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="CSV", help="overlay method,task,env_step,mean_return"
    )
    parser.add_argument("--methods", metavar="A,B", help="overlay only these methods of the CSV")
    options = parser.parse_intermixed_args(arguments)
    if options.methods and not options.compare:
        raise CanterError("--methods chooses among the methods of a CSV. Add --compare CSV.")

    from canter.reports import load_results, page, tables

    out = options.out or (options.paths[0] if len(options.paths) == 1 else Path()) / "report"
    page.check_out(out)
    results = load_results(*options.paths, metric=options.metric, at=options.at)
    outside = _outside(options.compare, options.methods, results) if options.compare else None
    title = ", ".join(path.resolve().name for path in options.paths[:3]) + ", …" * (len(options.paths) > 3)
    try:
        written = page.write_report(results, out, title, outside)
    except OSError as error:
        raise CanterError(f"Cannot write the report: {error}. Change --out.") from None
    print(f"{tables.markdown(results)}\nThe page, with the figures and tables beside it: {written}")


def _outside(path: Path, methods: str | None, results: "Results") -> "DataFrame":
    from canter.reports.outside import read_curves, task_key
    from canter.reports.results import RETURN

    curves = read_curves(path)
    if methods:
        names, wanted = curves["method"].str.lower(), [name.strip() for name in methods.split(",")]
        if absent := [name for name in wanted if name.lower() not in set(names)]:
            raise unknown(f"method in {path}", absent[0], curves["method"])
        curves = curves[names.isin(map(str.lower, wanted))]
    scores = results.scores
    comparable = scores[(scores["metric"] == RETURN) & (scores["axis"] == "env_step")]
    curves = curves[curves["task"].isin(comparable["task"].map(task_key))]
    if curves.empty:
        raise CanterError(
            f"{path} has no curve for {', '.join(scores['task'].unique())}. The task names must match, "
            f"and the runs must be scored by their return against steps: --metric {RETURN}."
        )
    if bare := sorted({task for task in scores["task"] if task_key(task) not in set(curves["task"])}):
        results.notes.append(f"{path.name} gives no outside curve for {', '.join(bare)}.")
    return curves
