"""The agents and environments that Hydra can compose. Importing this registers canter's own."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import II

from canter.agents.act import ACTConfig
from canter.agents.config import AgentConfig
from canter.agents.diffusion import DiffusionConfig
from canter.agents.iqrl import IQRLConfig
from canter.agents.sac import SACConfig
from canter.cfgs.train import TrainConfig
from canter.cfgs.tuned import TUNED
from canter.envs.aloha import AlohaConfig
from canter.envs.base import EnvConfig
from canter.envs.dmc import TASKS, DMControlConfig, short_name
from canter.envs.envpool import EnvPoolConfig
from canter.envs.gym import CustomConfig, GymConfig
from canter.envs.hil import HilPickConfig
from canter.envs.metaworld import MetaWorldConfig
from canter.envs.pusht import PushTConfig
from canter.envs.robosuite import RobosuiteConfig

AGENTS: dict[str, type[AgentConfig]] = {}
ENVS: dict[str, type[EnvConfig]] = {}
SHARED_WITH_AGENT = ("device", "precision", "compile", "cuda_graphs", "verbose")

_store = ConfigStore.instance()


def register_agent(name: str, config: type[AgentConfig]) -> None:
    """Make `agent=<name>` compose the dataclass `config`."""
    AGENTS[name] = config
    shared = {key: II(key) for key in SHARED_WITH_AGENT}
    _store.store(name, config(kind=name, name=name, **shared), group="agent")


def register_env(name: str, config: type[EnvConfig]) -> None:
    """Make `env=<name>` compose the dataclass `config`."""
    ENVS[name] = config
    _store.store(name, config(simulator=name, name=config.name or name), group="env")


def register_spellings(choices: Iterable[str]) -> None:
    """Register the `env=` choices that cannot be listed ahead: Gymnasium ids, Meta-World tasks, respellings."""
    for choice in choices:
        spelling = choice.lower().replace("_", "-").replace("ball-in-cup", "cup")
        if spelling in _DMC_TASKS:
            _register_dmc(choice, *_DMC_TASKS[spelling])
        elif choice.startswith("metaworld-"):
            _register_variant(choice, "metaworld", task=choice.removeprefix("metaworld-"))
        elif re.fullmatch(r"[\w.:-]+-v\d+", choice):
            _register_variant(choice, "gym", name=choice)


def outside_source(config: Any) -> str | None:
    """The file or module that defines a config class from outside canter, if it can be imported again."""
    name = type(config).__module__
    if name.startswith("canter."):
        return None
    return name if "." in name else getattr(sys.modules.get(name), "__file__", None)


def _register_variant(choice: str, kind: str, **settings: str) -> None:
    _store.store(choice, {"defaults": [kind, "_self_"], **settings}, group="env")


def _register_dmc(choice: str, domain: str, task: str) -> None:
    _register_variant(choice, "dmc", name=domain, task=task)
    for agent, tasks in TUNED.items():
        if settings := tasks.get(short_name(domain, task)):
            _store.store(choice, settings, group=f"tuned/{agent}", package="agent")


_store.store("schema", TrainConfig)
register_agent("iqrl", IQRLConfig)
register_agent("sac", SACConfig)
register_agent("diffusion", DiffusionConfig)
register_agent("act", ACTConfig)
register_env("none", EnvConfig)
register_env("dmc", DMControlConfig)
register_env("gym", GymConfig)
register_env("custom", CustomConfig)
register_env("envpool", EnvPoolConfig)
register_env("hil-pick", HilPickConfig)
register_env("metaworld", MetaWorldConfig)
register_env("pusht", PushTConfig)
register_env("aloha", AlohaConfig)
register_env("robosuite", RobosuiteConfig)
_DMC_TASKS = {short_name(domain, task): (domain, task) for domain in TASKS for task in TASKS[domain].split()}
register_spellings(_DMC_TASKS)
