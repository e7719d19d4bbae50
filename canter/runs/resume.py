"""The config of a saved run. On resume it wins, except for the budget, the machine and logging."""

import logging
import re
from functools import cache
from pathlib import Path
from typing import Any

from canter.buffers.dataset_config import as_trained
from canter.cfgs.compose import load_config
from canter.cfgs.registry import AGENTS, ENVS, SHARED_WITH_AGENT, outside_source
from canter.cfgs.resolve import from_dict, resolve
from canter.cfgs.secrets import hidden, references, restored, storable
from canter.cfgs.train import TrainConfig
from canter.runs.links import numbers
from canter.runs.run import Run, with_changes
from canter.runs.trust import Settings, check_named, code_in, is_own
from canter.utils.errors import CanterError
from canter.utils.imports import absolute, import_source, module_name
from canter.utils.options import check_options, settings_of

log = logging.getLogger(__name__)

# Keys that start with any of these may change on resume.
CHANGEABLE = (
    *("num_episodes", "num_steps", "offline_steps"),
    *("device", "agent.device", "compile", "agent.compile", "cuda_graphs", "agent.cuda_graphs"),
    *("threads", "prefetch", "data_workers", "eval_workers", "env_workers", "buffer_device"),
    *("learner.", "operator", "env.timeout"),
    *("verbose", "agent.verbose", "agent.logging_freq", "log_", "capture_", "keep_", "checkpoint_"),
    *("use_wandb", "wandb_", "use_tensorboard", "run_name", "eval_every_", "dataset.cache_dir"),
    "dataset.path",  # also of a mix's parts. The dataset's fingerprint shows whether it is still the same.
)
_NOT_SETTINGS = ("run_dir", "resume", "trust", "typed_keys", "plugins")
_PART = re.compile(r"^dataset\.mix\.(.+)\.(?=\w+$)")


def saved_config(run: Run, trust: bool = False, overrides: dict[str, Any] | None = None) -> TrainConfig:
    """The run's config, with the changes of earlier resumes and then `overrides`, which are by dotted key.

    Imports its plugins. A run from someone else is refused if it names code, unless `trust` or `overrides` allows it.
    """
    overrides = storable(overrides or {})
    named = with_changes({}, overrides)
    settings = with_changes(
        run.settings, {key: value for key, value in overrides.items() if key != "plugins"}
    )
    for source in _plugins(named):
        import_source(source, "plugins")
    return _typed(_admitted(settings, named, run, trust), run)


def policy_settings(run: Run, trust: bool = False) -> Settings:
    """The settings of the run's agent. Imports a plugin only if the agent is not registered, and no environment."""
    agent = run.settings["agent"]
    plugins = [] if str(agent.get("kind")) in AGENTS else _plugins(run.settings)
    if not (trust or is_own(run)):
        check_named({"agent": agent, "plugins": plugins}, {}, run.dir)
    failures = []
    # The others may be environments, whose simulators a robot's computer does not have.
    for source in sorted(plugins, key=lambda source: not _mentions(source, b"register_agent")):
        try:
            import_source(source, f"plugins in {run.dir / 'config.yaml'}")
        except CanterError as error:
            failures.append(error)
        if str(agent.get("kind")) in AGENTS:
            break
    else:
        if failures:
            raise failures[0]
    return restored({"agent": agent})["agent"]


def resumed_config(asked: TrainConfig, run: Run) -> tuple[TrainConfig, dict[str, Any], list[str]]:
    """The config to continue with, all its changes since the run began, and notes on the differences."""
    requests, earlier = _requests(asked), run.settings
    named = with_changes({}, storable(requests))
    settings = earlier | {key: named[key] for key in named.keys() & {"operator"}}
    settings = _admitted(settings, named, run, asked.trust)
    cfg = _typed(settings, run)
    saved, notes = settings_of(cfg), []
    changes = {key: _at(settings, key) for key in saved if _at(settings, key) != _at(earlier, key)}
    for key, value in requests.items():
        if key not in saved and (part := _PART.match(key)) and key.endswith(".path"):
            parts = ", ".join(cfg.dataset.mix) or "none"
            raise CanterError(f"This run's dataset.mix has no part '{part[1]}'. It has: {parts}.")
        if key in _NOT_SETTINGS or saved.get(key, value) == value:
            continue
        if value == "auto" and key.endswith(("compile", "precision")):  # these were settled as the run began
            continue
        if _PART.sub("dataset.", key).startswith(CHANGEABLE):
            changes[key] = value
        elif value != "auto":
            notes.append(f"{key} stays {_shown(key, saved[key])} as saved; {_shown(key, value)} is ignored")
    if "checkpoint_at" in changes:  # what has been pinned stays pinned
        pinned = set(cfg.checkpoint_at) & set(numbers(run.dir / "checkpoints"))
        changes["checkpoint_at"] = sorted({*pinned, *changes["checkpoint_at"]})
    for key, value in changes.items():
        before = _at(earlier, key)
        notes.append(f"{key} changes from {_shown(key, before)} to {_shown(key, value)}")
    if "num_episodes" in asked.typed_keys and asked.num_steps is None:
        changes["num_steps"] = None  # or it would still replace num_episodes
    changes = storable(changes)
    cfg = _typed(with_changes(settings, changes), run)
    cfg.run_dir, cfg.resume = str(run.dir), True
    kept = {key: value for key, value in run.status.get("changes", {}).items() if key not in changes}
    return cfg, kept | changes, notes  # in the order in which they apply


def check_can_start(asked: TrainConfig) -> None:
    """`resume=true` starts a new run only if the command says what to train."""
    if all(_PART.sub("dataset.", key).startswith(CHANGEABLE + _NOT_SETTINGS) for key in _requests(asked)):
        raise CanterError(f"There is no run to resume in run_dir={asked.run_dir}.")


def _admitted(settings: Settings, named: Settings, run: Run, trust: bool) -> Settings:
    """The one place where a saved run's code is let in. Imports its plugins, and returns the settings to use."""
    trust = trust or is_own(run)
    agent, env = (
        AGENTS.get(str(settings["agent"].get("kind"))),
        ENVS.get(str(settings["env"].get("simulator"))),
    )
    sources = [absolute(source) for each in (agent, env) if each and (source := outside_source(each()))]
    named = {**named, "plugins": list(dict.fromkeys([*_plugins(named), *sources]))}
    settings = _with_named(settings, named)
    # A script or a notebook may have registered its own agent or environment, so that no plugin is needed.
    is_registered = agent and env and not all(each.__module__.startswith("canter.") for each in (agent, env))
    if is_registered and not trust:
        settings["plugins"] = named["plugins"]
    if not trust:
        check_named(settings, named, run.dir)
    for source in [] if is_registered else _plugins(settings):
        try:
            if source not in sources:
                import_source(source, f"plugins in {run.dir / 'config.yaml'}")
        except CanterError as error:
            if not (agent and env):
                raise
            log.warning(f"{error} Going on without it, since the agent and the env are canter's own.")
    return settings


def _typed(settings: Settings, run: Run) -> TrainConfig:
    spec = run.spec if (run.dir / "spec.json").exists() else None
    settings = {**settings, "dataset": as_trained(settings.get("dataset", {}), spec)}
    cfg = from_dict({**restored(settings), "trust": False})
    check_options(cfg)  # the file may have been edited
    return cfg


def _with_named(settings: Settings, named: Settings) -> Settings:
    """`settings` with the user's own credentials, and the user's own copies of code files that have moved."""
    places = {_unplaced(value): value for _, value in code_in(named)}
    moved = {value: places.get(_unplaced(value), value) for _, value in code_in(settings)}
    credentials = references(settings)

    def merged(value: Any, given: Any, key: str) -> Any:
        if isinstance(value, dict):
            given = given if isinstance(given, dict) else {}
            return {name: merged(item, given.get(name), f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            given = dict(enumerate(given)) if isinstance(given, list) else {}
            return [merged(item, given.get(index), f"{key}.{index}") for index, item in enumerate(value)]
        if key in credentials and given:
            return given
        return moved.get(value, value) if isinstance(value, str) else value

    return {key: merged(value, named.get(key), key) for key, value in settings.items()}


def _unplaced(reference: str) -> str:
    """`arm:Arm`, for both that and `/any/folder/arm.py:Arm`."""
    source, colon, name = reference.rpartition(":") if ":" in reference else (reference, "", "")
    return f"{module_name(source)}{colon}{name}"


def _plugins(settings: Settings) -> list[str]:
    return [value for key, value in code_in(settings) if key == "plugins"]


def _mentions(source: str, text: bytes) -> bool:
    return Path(source).is_file() and text in Path(source).read_bytes()


def _requests(asked: TrainConfig) -> dict[str, Any]:
    """What the user set, as opposed to what the defaults filled in."""
    defaults, values = _defaults(), settings_of(asked)
    typed = {*asked.typed_keys, *(f"agent.{key}" for key in SHARED_WITH_AGENT if key in asked.typed_keys)}
    typed |= {"agent.name"} if "agent" in typed else set()
    typed |= {"env.name", "env.task"} if "env" in typed else set()
    return {
        key: value
        for key, value in values.items()
        if key in typed or defaults.get(_PART.sub("dataset.", key), ...) != value
    }


@cache
def _defaults() -> dict[str, Any]:
    return settings_of(resolve(load_config()))


def _at(settings: Any, key: str) -> Any:
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def _shown(key: str, value: Any) -> Any:
    return hidden({key: value})[key]
