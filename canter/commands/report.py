"""`canter report`: runs or sweeps as figures, tables and a web page."""

import argparse
from pathlib import Path

from canter.utils.errors import CanterError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter report", description="Pool runs over seeds, finished or not.")
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="RUN_OR_SWEEP", help="or a folder of them")
    add("--out", type=Path, metavar="DIR", help="default: report/ in the one path given, or here")
    add("--metric", help="a key of metrics.jsonl (default: success, else return, else valid error)")
    add("--at", type=int, metavar="STEP", help="use only scores up to this step; offline, update")
    add("--compare", type=Path, metavar="CSV", help="overlay method,task,env_step,mean_return")
    add("--methods", metavar="A,B", help="overlay only these methods of the CSV")
    options = parser.parse_intermixed_args(arguments)
    if options.methods and not options.compare:
        raise CanterError("--methods chooses among the methods of a CSV. Add --compare CSV.")

    from canter.reports import load_results, outside, page, tables

    out = options.out or (options.paths[0] if len(options.paths) == 1 else Path()) / "report"
    page.check_out(out)
    results = load_results(*options.paths, metric=options.metric, at=options.at)
    if options.compare:
        outside.overlay(results, options.compare, options.methods)
    title = ", ".join(path.resolve().name for path in options.paths[:3]) + ", …" * (len(options.paths) > 3)
    try:
        written = page.write_report(results, out, title)
    except OSError as error:
        raise CanterError(f"Cannot write the report: {error}. Change --out.") from None
    print(f"{tables.markdown(results)}\nThe page, with the figures and tables beside it: {written}")
