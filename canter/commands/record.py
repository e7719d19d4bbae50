"""`canter record`: an operator's demonstrations, as a LeRobot dataset."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from canter.utils import signals
from canter.utils.errors import CanterError

MAX_FAILURES = 50  # in a row


class _NoPolicy:
    """The operator replaces every one of these actions."""

    def __init__(self, action_dim: int) -> None:
        self.action = np.zeros((1, action_dim), np.float32)

    def act(self, slots: Sequence[int], observations: Sequence[object]) -> np.ndarray:
        return self.action

    def reset(self, slot: int) -> None:
        pass

    def replan(self, slot: int) -> None:
        pass


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "canter record", description="Record demonstrations as a LeRobot dataset."
    )
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("settings", nargs="*", help="as for training, such as env=hil-pick operator=gamepad")
    parser.add_argument("--episodes", type=int, default=20, help="how many to keep (default: 20)")
    parser.add_argument("--hz", type=float, help="decisions per second (default: real time for a person)")
    parser.add_argument("--pixels", action="store_true", help="also record a simulator's cameras")
    parser.add_argument("--keep-failures", action="store_true", help="also keep episodes that fail")
    options = parser.parse_intermixed_args(arguments)
    if options.episodes < 1 or not (options.hz is None or 0.01 <= options.hz <= 10_000):
        raise CanterError("--episodes must be at least 1, and --hz between 0.01 and 10000.")

    from canter.cfgs.compose import load_config
    from canter.cfgs.resolve import resolve
    from canter.envs.env import Env
    from canter.envs.operators import operate
    from canter.envs.rollout import rollout
    from canter.evaluation.recording import Recorder
    from canter.training.collector import episode_seed

    cfg = resolve(load_config(*options.settings))
    if cfg.operator is None:
        raise CanterError("Set operator to keyboard, gamepad, scripted or file.py:Class.")
    with signals.deferred(), closing(Env(cfg.env, pixels=options.pixels)) as env:
        operate(env, cfg.operator, options.hz, demonstrating=True)
        fps = options.hz if options.hz and cfg.env.real else env.task_spec.fps
        recorder = Recorder(options.out, replace(env.task_spec, fps=fps), cfg.env.label)
        seeds = (episode_seed(cfg.seed, number, 1) for number in count())
        steps, kept, failures = [], 0, 0
        for step in rollout(env, _NoPolicy(env.task_spec.action_dim), seeds):
            steps.append(step)
            if step.done:
                keep = options.keep_failures or step.episode.success is not False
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
