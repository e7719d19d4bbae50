"""`canter export`: write a run's policy to a folder that needs nothing else."""

import argparse
from pathlib import Path

from canter.runs.run import Run


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "canter export", description="Write a self-contained policy folder and a torch.export program."
    )
    parser.add_argument("run", help="a run folder")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--checkpoint", default="best", help="best (the default), last or a number")
    parser.add_argument("--trust", action="store_true", help="let a run from someone else import its code")
    options = parser.parse_args(arguments)
    run = Run(options.run)
    number = run.checkpoint(options.checkpoint).name

    from canter.deploy.export import PROGRAM, export

    out = export(run, options.out, number, options.trust)
    print(f"Exported checkpoint {number}. Load it with canter.load_policy({str(out)!r}),")
    print(f"or without canter with torch.export.load({str(out / PROGRAM)!r}).")
