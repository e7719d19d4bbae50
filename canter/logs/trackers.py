"""W&B and TensorBoard. They get copies of what the run folder holds, so their failures never stop a run."""

import logging
import sys
from pathlib import Path
from typing import Any, Protocol

import canter
from canter.cfgs.resolve import collects
from canter.cfgs.secrets import redacted, storable
from canter.cfgs.train import TrainConfig
from canter.utils.errors import require
from canter.utils.process import command_line

log = logging.getLogger(__name__)

SOURCE_PACKAGES = ("agents", "buffers", "cfgs", "envs", "utils")
WANDB_PATIENCE_SECONDS = 20


class Tracker(Protocol):
    def row(self, row: dict[str, float]) -> None: ...

    def media(self, name: str, path: Path, counters: dict[str, float]) -> None:
        """An .mp4 or a .png."""

    def close(self, failed: bool) -> None: ...


def check_installed(cfg: TrainConfig) -> None:
    for name, wanted in (("wandb", cfg.use_wandb), ("tensorboard", cfg.use_tensorboard)):
        if wanted:
            require(name, name)


class WandB:
    def __init__(self, cfg: TrainConfig, folder: Path, run_id: str) -> None:
        import wandb

        self.wandb = wandb
        settings = storable(cfg)
        arguments: dict[str, Any] = {
            "project": cfg.wandb_project_name,
            "entity": cfg.wandb_entity,
            "group": cfg.wandb_group or f"{cfg.env.label}-{cfg.agent.name}",
            "name": settings["run_name"],
            "tags": settings["wandb_tags"],
            "notes": settings["wandb_notes"],
            "config": settings,
            "dir": folder,
            "id": run_id,
            "resume": "allow",
            "reinit": "create_new",
            "settings": wandb.Settings(
                console="off",
                init_timeout=WANDB_PATIENCE_SECONDS,
                finish_timeout=WANDB_PATIENCE_SECONDS,
            ),
        }
        with command_line(map(redacted, sys.argv[1:])):  # W&B records the command
            try:
                self.run = wandb.init(mode=self._mode(cfg.wandb_mode), **arguments)
            except wandb.Error as error:
                log.warning(
                    f"W&B is not reachable ({error}). Logging offline; upload later with `wandb sync`."
                )
                if wandb.run is None:  # or this would also end a run of the user's own
                    wandb.teardown()  # its service still holds the id of the start that failed
                self.run = wandb.init(mode="offline", **arguments)
        # W&B's own step can only rise, so it would drop the steps that a resumed run makes again.
        self.run.define_metric("*", step_metric="env_step" if collects(cfg) else "update")
        self._log_code(cfg)

    def _mode(self, asked: str | None) -> str:
        """Offline if there is no key, for which `wandb.init` would ask in a terminal and wait for ever."""
        session = self.wandb.setup().settings
        mode = asked or session.mode
        if mode in ("offline", "dryrun", "disabled") or self.wandb.run is not None:
            return mode
        before, session.mode = session.mode, mode  # `login` goes by the session's mode
        try:
            if self.wandb.login(prompt=False, verify=False):
                return mode
        finally:
            session.mode = before
        log.warning("W&B has no key. Logging offline; upload later with `wandb login` and `wandb sync`.")
        return "offline"

    def _log_code(self, cfg: TrainConfig) -> None:
        code = self.wandb.Artifact("canter-source", type="code")
        roots = [Path(canter.__path__[0]), *(Path(canter.__path__[-1], name) for name in SOURCE_PACKAGES)]
        files = {path for root in roots for path in root.rglob("*") if path.suffix in (".py", ".yaml")}
        for path in sorted(files):
            code.add_file(
                str(path), str(path.relative_to(roots[0].parent)), policy="immutable", skip_cache=True
            )
        for source in cfg.plugins:
            if source.endswith(".py") and Path(source).is_file():
                code.add_file(source, f"plugins/{Path(source).name}")
        self.run.log_artifact(code)

    def row(self, row: dict[str, float]) -> None:
        self.run.log(row)

    def media(self, name: str, path: Path, counters: dict[str, float]) -> None:
        item = (
            self.wandb.Video(str(path), format="mp4")
            if path.suffix == ".mp4"
            else self.wandb.Image(str(path))
        )
        self.run.log({name: item, **counters})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, cfg: TrainConfig, folder: Path, counters: dict[str, float]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.step = "env_step" if collects(cfg) else "update"
        # purge_step hides what was logged between the last checkpoint and a crash.
        self.writer = SummaryWriter(folder / "tensorboard", purge_step=int(counters[self.step]) + 1)

    def row(self, row: dict[str, float]) -> None:
        for key, value in row.items():
            if "/" in key:
                self.writer.add_scalar(key, value, row[self.step])

    def media(self, name: str, path: Path, counters: dict[str, float]) -> None:
        if path.suffix == ".png":
            from matplotlib.image import imread

            self.writer.add_image(name, imread(path), counters[self.step], dataformats="HWC")

    def close(self, failed: bool) -> None:
        self.writer.close()
