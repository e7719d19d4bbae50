"""`canter train`: Hydra's command line in front of `train`."""

import atexit
import gc
import os
import sys
from unittest import mock

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

GC_THRESHOLD = gc.get_threshold()


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        from canter.cfgs.help import help_text

        print(help_text([argument for argument in arguments if "=" in argument]))
        return

    # torch's many objects all stay, so looking among them for garbage only delays the start and the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

    from canter.cfgs.compose import explained, prepare, quoted

    arguments = [quoted(each) if _is_override(each) else each for each in arguments]
    if "hydra/sweeper=optuna" in arguments and not any("sweeper.direction=" in each for each in arguments):
        # Beside the other overrides, since Hydra takes no flag between them.
        arguments.insert(arguments.index("hydra/sweeper=optuna"), "hydra.sweeper.direction=maximize")

    # Hydra composes everything once more only to read `hydra.mode`, which none of canter's own files set.
    is_plain = all(_is_override(each) and "hydra" not in each for each in arguments)
    get_mode = (lambda *_, **__: None) if is_plain else Hydra.get_mode

    # Hydra reads sys.argv, and prints errors in its own way unless this variable is set.
    with (
        mock.patch.object(sys, "argv", [sys.argv[0], *arguments]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        mock.patch.object(Hydra, "get_mode", get_mode),
        explained(),
    ):
        prepare(list(filter(_is_override, arguments)))
        hydra.main("pkg://canter.cfgs", "train", version_base="1.3")(job)()


def _is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


def job(composed: DictConfig) -> float | None:
    """One run. Returns its score, which Hydra's sweepers optimise."""
    from canter.cfgs.compose import note_overrides
    from canter.cfgs.resolve import resolve

    launch = HydraConfig.get()
    note_overrides(composed, launch.overrides.task)
    if launch.mode == RunMode.MULTIRUN or (composed.run_dir is None and launch.run.dir != "."):
        composed.run_dir = launch.runtime.output_dir
    cfg = resolve(composed, launch.runtime.cwd)
    if not cfg.resume:  # or the saved config decides the environment
        cfg.env.preload()

    from canter.training.train import train  # after the checks, which should not wait for TorchRL to load

    # Only before a sweep's first run, or an earlier run's garbage would stay for good.
    if gc.get_threshold() != GC_THRESHOLD:
        gc.freeze()
        gc.set_threshold(*GC_THRESHOLD)
    return train(cfg).score
