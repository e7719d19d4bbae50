"""The config of a resumed run: the saved one wins, except for the budget, the device and logging."""

from typing import Any

from canter.cfgs.compose import load_config
from canter.cfgs.registry import AGENTS, ENVS, SHARED_WITH_AGENT
from canter.cfgs.resolve import from_dict, resolve
from canter.cfgs.train import TrainConfig
from canter.runs.run import Run
from canter.utils.errors import CanterError
from canter.utils.imports import import_source
from canter.utils.options import check_options, walk

# Keys that start with any of these may change on resume.
CHANGEABLE = (
    *("num_episodes", "num_steps", "offline_steps"),
    *("device", "agent.device", "cuda_graphs", "agent.cuda_graphs"),
    *("threads", "prefetch", "data_workers", "eval_workers"),
    *("learner.", "operator", "env.timeout"),
    *("verbose", "agent.verbose", "agent.logging_freq", "log_", "capture_", "keep_", "checkpoint_"),
    *("use_wandb", "wandb_", "use_tensorboard", "run_name", "eval_every_", "dataset.cache_dir"),
    "dataset.path",  # a dataset may move; its fingerprint shows whether it is the same
)
_NOT_SETTINGS = ("run_dir", "resume", "typed_keys", "plugins")


def saved_config(run: Run) -> TrainConfig:
    """The run's config, with the changes of earlier resumes. Imports the plugins that it needs."""
    data = run.config
    if data["agent"].get("kind") not in AGENTS or data["env"].get("simulator") not in ENVS:
        for source in data["plugins"]:
            import_source(source, f"plugins in {run.dir / 'config.yaml'}")
    cfg = from_dict(data)
    _apply(cfg, run.status.get("changes", {}))
    check_options(cfg)  # it may have been edited
    return cfg


def resumed_config(asked: TrainConfig, run: Run) -> tuple[TrainConfig, dict[str, Any], list[str]]:
    """The config to continue with, all its changes since the run began, and notes on the differences."""
    cfg = saved_config(run)
    saved, changes, notes = _values(cfg), {}, []
    for key, value in _requests(asked).items():
        if key in _NOT_SETTINGS or saved.get(key, value) == value:
            continue
        if key.startswith(CHANGEABLE):
            changes[key] = value
            notes.append(f"{key} changes from {saved[key]} to {value}")
        elif value != "auto":
            notes.append(f"{key} stays {saved[key]} as saved; {value} is ignored")
    if "num_episodes" in asked.typed_keys and asked.num_steps is None:
        changes["num_steps"] = None  # which would otherwise still replace it
    _apply(cfg, changes)
    cfg.run_dir, cfg.resume = str(run.dir), True
    return cfg, {**run.status.get("changes", {}), **changes}, notes


def check_can_start(asked: TrainConfig) -> None:
    """`resume=true` starts a run that does not exist yet, unless nothing says which run that would be."""
    if all(key.startswith(CHANGEABLE + _NOT_SETTINGS) for key in _requests(asked)):
        raise CanterError(f"There is no run to resume in run_dir={asked.run_dir}.")


def _requests(asked: TrainConfig) -> dict[str, Any]:
    """What the user set, as opposed to what the defaults filled in."""
    defaults, values = _values(resolve(load_config())), _values(asked)
    typed = {*asked.typed_keys, *(f"agent.{key}" for key in SHARED_WITH_AGENT if key in asked.typed_keys)}
    typed |= {"agent.name"} if "agent" in typed else set()
    typed |= {"env.name", "env.task"} if "env" in typed else set()
    return {key: value for key, value in values.items() if key in typed or defaults.get(key, ...) != value}


def _values(cfg: TrainConfig) -> dict[str, Any]:
    return {key: getattr(owner, field.name) for key, owner, field in walk(cfg)}


def _apply(cfg: TrainConfig, changes: dict[str, Any]) -> None:
    for key, owner, field in walk(cfg):
        if key in changes:
            setattr(owner, field.name, changes[key])
