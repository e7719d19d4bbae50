"""From a composed config to checked dataclasses, after which Hydra plays no part."""

import dataclasses
import re
from contextlib import chdir
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from canter.agents.config import AgentConfig
from canter.buffers.dataset_config import is_hub_id
from canter.cfgs.compose import explained
from canter.cfgs.registry import AGENTS, ENVS, SHARED_WITH_AGENT, outside_source
from canter.cfgs.train import IMITATION_UPDATES, TrainConfig
from canter.envs.base import EnvConfig
from canter.utils.errors import CanterError, unknown
from canter.utils.imports import absolute
from canter.utils.options import check_options, frozen, walk

DEBUG_UPDATES = 8
SHARED_WITH_ENV = {
    "env_name": "name",
    "task_name": "task",
    "action_repeat": "action_repeat",
    "max_episode_steps": "max_episode_steps",
}


def resolve(composed: DictConfig | TrainConfig, cwd: str = ".") -> TrainConfig:
    """A checked copy of `composed`, with relative paths pinned to `cwd`. Resolving twice changes nothing."""
    if isinstance(composed, TrainConfig):
        data: Any = dataclasses.asdict(composed)
    else:
        with explained():
            data = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    cfg = from_dict(data)
    for key, name in SHARED_WITH_ENV.items():
        setattr(cfg.env, name, getattr(cfg, key))
    for key in SHARED_WITH_AGENT:
        value = getattr(cfg.agent, key)
        if key in ("compile", "cuda_graphs") and isinstance(value, str):  # a quoted "true" stays text
            value = {"true": True, "false": False}.get(value.lower(), value)
        setattr(cfg, key, value)
        setattr(cfg.agent, key, value)
    if cfg.debug:
        _shrink(cfg)
    with chdir(cwd):
        _pin_paths(cfg)
    check_options(cfg)
    cfg.agent.check()
    cfg.env.check()
    _check_together(cfg)
    return cfg


def from_dict(data: dict[str, Any]) -> TrainConfig:
    """Typed dataclasses from plain data. Imports nothing, and takes no text for an interpolation."""
    kind, simulator = data["agent"].get("kind", ""), data["env"].get("simulator", "")
    if kind not in AGENTS:
        raise unknown("agent", kind, AGENTS)
    if simulator not in ENVS:
        raise unknown("env", simulator, ENVS)
    if "images" not in data["env"] and hasattr(ENVS[simulator], "images"):  # as format 1 read them
        data = {**data, "env": {**data["env"], "images": "hwc", "keep_wrappers": True}}
    with explained():
        schema = OmegaConf.structured(TrainConfig(agent=AGENTS[kind](), env=ENVS[simulator]()))
        return cast(TrainConfig, OmegaConf.to_object(OmegaConf.merge(schema, _literal(data))))


def agent_from_dict(settings: dict[str, Any]) -> AgentConfig:
    return from_dict({"agent": settings, "env": {"simulator": "none"}}).agent


def changed_env(cfg: TrainConfig, changes: dict[str, Any]) -> EnvConfig:
    """`cfg.env` with some of its settings changed."""
    data = dataclasses.asdict(cfg)
    with explained():
        merged = OmegaConf.merge(_literal(data["env"]), _literal(changes))
        env = from_dict({**data, "env": OmegaConf.to_container(merged, resolve=True)}).env
    check_options(env, "env.")
    env.check()
    return frozen(env)


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _shrink(cfg: TrainConfig) -> None:
    steps = 8 * cfg.action_repeat
    small = {
        "num_episodes": 3,
        "num_steps": None,
        "random_episodes": 1,
        "random_steps": None,
        "offline_steps": min(cfg.offline_steps, DEBUG_UPDATES),
        "max_episode_steps": steps,
        "env.max_episode_steps": steps,
        "eval_every_episodes": 2,
        "eval_every_steps": None,
        "eval_every_updates": 4,
        "eval_after_updates": 0,
        "num_eval_episodes": min(cfg.num_eval_episodes, 2),
        "agent.logging_freq": 4,
        "agent.batch_size": min(cfg.agent.batch_size, 16),
    }
    typed = {key.rpartition(".")[2] for key in cfg.typed_keys}
    for key, owner, field in walk(cfg):
        if key in small and field.name not in typed:
            setattr(owner, field.name, small[key])


def _pin_paths(cfg: TrainConfig) -> None:
    for key, owner, field in walk(cfg):
        value = getattr(owner, field.name)
        if field.metadata.get("path") and value and not (key.endswith(".path") and is_hub_id(value)):
            setattr(owner, field.name, str(Path(value).expanduser().resolve()))
    if hasattr(cfg.env, "factory"):
        cfg.env.factory = absolute(cfg.env.factory)
    cfg.operator = absolute(cfg.operator) if cfg.operator and ":" in cfg.operator else cfg.operator
    sources = [*cfg.plugins, outside_source(cfg.agent), outside_source(cfg.env)]
    cfg.plugins = list(dict.fromkeys(absolute(source) for source in sources if source))


def _check_together(cfg: TrainConfig) -> None:
    if cfg.resume and cfg.run_dir is None:
        raise CanterError("resume=true needs run_dir, the folder of the run to continue.")
    if cfg.resume:  # the saved config decides the rest
        return
    fill_budget(cfg)
    if cfg.checkpoint is None or "agent" in cfg.typed_keys:  # or the checkpoint may yet bring another agent
        check_plan(cfg)


def fill_budget(cfg: TrainConfig) -> None:
    """For a new run alone: a resumed one would take it for a request to change its own."""
    if not (cfg.agent.needs_rewards or cfg.offline_steps or "offline_steps" in cfg.typed_keys):
        cfg.offline_steps = DEBUG_UPDATES if cfg.debug else IMITATION_UPDATES


def check_plan(cfg: TrainConfig) -> None:
    """Refuse a run that would have nothing to learn from, or nothing to do."""
    name, has_env = f"agent={cfg.agent.name}", cfg.env.simulator != "none"
    if not cfg.agent.needs_rewards:
        if not cfg.dataset.given:
            raise CanterError(f"{name} learns from demonstrations. Set dataset.path.")
        if has_env and cfg.env.label == "dog-run" and not {"env", "env_name"} & set(cfg.typed_keys):
            raise CanterError(f"{name} needs the dataset's own environment: set env=..., or env=none.")
    elif not has_env and not cfg.dataset.given:
        raise CanterError(f"{name} with env=none has no experience. Choose an env, or set dataset.path.")
    if (cfg.learner.serves or (cfg.operator and not cfg.env.real)) and not (
        has_env and cfg.agent.needs_rewards
    ):
        raise CanterError("Actors and operators need an env, and an agent that learns from rewards.")
    alone = {"env.real": cfg.env.real, "operator": cfg.operator, "learner.actor_hz": cfg.learner.actor_hz}
    alone |= {"learner.listen": cfg.learner.listen, "learner.local_actors": cfg.learner.local_actors}
    for key in (
        key for key, value in alone.items() if value and ((cfg.num_envs or 1) > 1 or cfg.env_workers)
    ):
        raise CanterError(
            f"{key} needs one environment in the process that acts. Leave out num_envs and env_workers."
        )
    if (cfg.num_envs or 1) > 1 and not (has_env and cfg.agent.needs_rewards):
        raise CanterError(
            f"{name} collects nothing here, so num_envs does nothing. For evaluations, see eval_batch_size."
        )
    if cfg.offline_steps and not cfg.dataset.given:
        raise CanterError(f"offline_steps={cfg.offline_steps} needs a dataset. Set dataset.path.")
    if not cfg.offline_steps and not collects(cfg):
        raise CanterError("The run has nothing to do. Set offline_steps, or num_episodes with an env.")


def collects(cfg: TrainConfig) -> bool:
    """Whether the run gathers experience of its own."""
    budget = cfg.num_episodes if cfg.num_steps is None else cfg.num_steps
    return cfg.agent.needs_rewards and cfg.env.simulator != "none" and budget > 0
