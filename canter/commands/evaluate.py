"""`canter eval`: score a run's policy."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from canter.runs.run import Run
from canter.utils.errors import CanterError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("canter eval", description="Score a run's policy, with 95% intervals.")
    parser.add_argument("run", help="a run folder")
    parser.add_argument("settings", nargs="*", help="your own env.KEY=, operator= and plugins=")
    parser.add_argument("--trust", action="store_true", help="let a run from someone else import its code")
    parser.add_argument("--episodes", type=int, default=20, help="how many to play (default: 20)")
    parser.add_argument(
        "--seed", type=int, default=1000, help="episode i starts from this plus i (default: 1000)"
    )
    parser.add_argument("--checkpoint", default="best", help="best (the default), last or a number")
    parser.add_argument("--device", default="cuda", help="cpu, or cuda where there is a GPU (the default)")
    parser.add_argument("--record", type=Path, metavar="DIR", help="write the episodes as a LeRobot dataset")
    parser.add_argument("--video", type=Path, metavar="DIR", help="film the first episode")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_intermixed_args(arguments)
    if options.episodes < 1 or not 0 <= options.seed < 2**30:
        raise CanterError("--episodes must be at least 1, and --seed between 0 and 2**30.")
    with redirect_stdout(sys.stderr):  # some simulators print as they load
        result = _evaluate(options)
    if options.json:
        print(json.dumps(result))
        return
    print(f"checkpoint {result['checkpoint']}, {options.episodes} episodes from seed {options.seed}")
    for name, (low, high) in result["intervals"].items():
        print(f"{name:17}{result[name]:10.3f}   95% interval {low:.3f} to {high:.3f}")


def _evaluate(options: argparse.Namespace) -> dict[str, Any]:
    run = Run(options.run)
    number = run.checkpoint(options.checkpoint).name

    from canter.cfgs.compose import parse_settings
    from canter.deploy.loading import load_trained
    from canter.evaluation.scoring import score
    from canter.runs.resume import saved_config

    overrides = parse_settings(options.settings)
    if others := [
        key for key in overrides if key not in ("operator", "plugins") and not key.startswith("env.")
    ]:
        raise CanterError(f"canter eval takes env.KEY=, operator= and plugins=, but not {others[0]}=.")
    cfg = saved_config(run, options.trust, overrides)
    cfg.env.check()
    if cfg.env.simulator == "none":
        raise CanterError(f"{run.dir} was trained with env=none, so it has no environment to be scored in.")
    # The config has passed the check of whose code it names.
    policy = load_trained(run, number, options.device, trust=True).policy
    seeds = range(options.seed, options.seed + options.episodes)
    update = int(number) if number.isdecimal() else 0
    scores = score(cfg, policy, seeds, options.record, options.video, update)
    return {**scores, "checkpoint": number, "episodes": options.episodes, "seed": options.seed}
