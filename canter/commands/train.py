"""`canter train`: Hydra's command line in front of `train`."""

import argparse
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from canter.utils.process import command_line, quick_imports, variable


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        from canter.cfgs.help import help_text

        print(help_text([argument for argument in arguments if "=" in argument]))
        return

    with quick_imports() as loaded:
        _launch(arguments, lambda composed: job(composed, loaded))


def _launch(arguments: list[str], task: Callable[[DictConfig], float | None]) -> None:
    from canter.cfgs.compose import explained, prepare

    parser = argparse.ArgumentParser("canter train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    options, flags = parser.parse_known_args([each for each in arguments if not _is_override(each)])
    overrides = list(filter(_is_override, arguments))
    if "hydra/sweeper=optuna" in overrides and not any("sweeper.direction=" in each for each in overrides):
        overrides.append("hydra.sweeper.direction=maximize")

    # Hydra reads sys.argv, and prints errors in its own way unless this variable is set.
    with (
        explained(),
        command_line([*prepare(overrides, options.config_dir), *flags]),
        variable("HYDRA_FULL_ERROR", "1"),
    ):
        hydra.main("pkg://canter.cfgs", "train", version_base="1.3")(task)()


def _is_override(argument: str) -> bool:
    return ("=" in argument or argument.startswith("~")) and not argument.startswith("-")


def job(composed: DictConfig, loaded: Callable[[], None]) -> float | None:
    """One run. Returns its score, which Hydra's sweepers optimise."""
    from canter.cfgs.compose import note_overrides
    from canter.cfgs.resolve import resolve

    launch = HydraConfig.get()
    note_overrides(composed, launch.overrides.task)
    if launch.mode == RunMode.MULTIRUN or (composed.run_dir is None and launch.run.dir != "."):
        composed.run_dir = launch.runtime.output_dir
    cfg = resolve(composed, launch.runtime.cwd)
    if launch.mode == RunMode.MULTIRUN:
        from canter.cluster.credentials import hide_in

        hide_in(Path(launch.runtime.cwd, launch.sweep.dir, "multirun.yaml"))
    if not cfg.resume:  # on resume, the saved config decides the environment
        cfg.env.preload()

    from canter.training.train import train  # loads TorchRL, so it comes after the checks

    loaded()
    return train(cfg).score
