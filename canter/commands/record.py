"""`canter record`: an operator's demonstrations, as a LeRobot dataset."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from canter.utils import signals
from canter.utils.errors import CanterError

MAX_FAILURES = 50  # in a row


class _NoPolicy:
    """The operator replaces every one of these actions."""

    def __init__(self, action: Any) -> None:
        self.action = action

    def act(self, observation: Any, active: Any) -> Any:
        return self.action

    def reset(self, which: Any) -> None:
        pass

    def replan(self, which: Any) -> None:
        pass


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "canter record", description="Record demonstrations as a LeRobot dataset."
    )
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("settings", nargs="*", help="as for training, such as env=hil-pick operator=gamepad")
    parser.add_argument("--episodes", type=int, default=20, help="how many to keep (default: 20)")
    parser.add_argument(
        "--hz", type=float, help="decisions per second (default: real time for a person or a robot)"
    )
    parser.add_argument("--pixels", action="store_true", help="also record a simulator's cameras")
    parser.add_argument("--keep-failures", action="store_true", help="also keep episodes that fail")
    options = parser.parse_intermixed_args(arguments)
    if options.episodes < 1 or not (options.hz is None or 0.01 <= options.hz <= 10_000):
        raise CanterError("--episodes must be at least 1, and --hz between 0.01 and 10000.")

    import torch

    from canter.cfgs.compose import load_config
    from canter.cfgs.resolve import resolve
    from canter.envs.env import Env
    from canter.envs.operators import operate
    from canter.envs.rollout import Rollout
    from canter.evaluation.recording import Recorder
    from canter.training.acting import episode_seed

    cfg = resolve(load_config(*options.settings))
    if cfg.operator is None:
        raise CanterError("Set operator to keyboard, gamepad, scripted or file.py:Class.")
    with signals.deferred(), closing(Env(cfg.env, pixels=options.pixels)) as env:
        operate(env, cfg.operator, options.hz or cfg.learner.actor_hz, demonstrating=True)
        recorder = Recorder(options.out, env.task_spec, cfg.env.label, env.texts)
        idle = _NoPolicy(torch.zeros(1, env.task_spec.action_dim))
        rollout = Rollout(env, idle, lambda number: episode_seed(cfg.seed, number, 1))
        steps, kept, failures = [], 0, 0
        for step in rollout:
            steps.append(step)
            for episode in rollout.ended:
                keep = options.keep_failures or episode.success is not False
                for each in steps if keep else ():
                    recorder.add(each)
                kept, failures = kept + keep, 0 if keep else failures + 1
                verdict = "kept" if keep else "failed, so left out"
                print(
                    f"{len(steps)} steps, {verdict}; {kept} of {options.episodes} in {options.out}",
                    flush=True,
                )
                steps = []
            if kept == options.episodes:
                return
            if signals.received():
                raise signals.Interrupted(signals.received())
            if failures == MAX_FAILURES:
                raise CanterError(f"{failures} episodes in a row failed. To keep them, add --keep-failures.")
