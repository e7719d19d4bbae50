"""`canter status`: what has become of each job."""

import argparse
import json

from canter.cluster.status import survey, table
from canter.cluster.sweep import find_jobs


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter status", description="Show the jobs of a sweep.")
    parser.add_argument("paths", nargs="+", metavar="SWEEP", help="a sweep, a run, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    rows = survey(find_jobs(options.paths))
    print(json.dumps(rows, indent=1) if options.json else table(rows))
