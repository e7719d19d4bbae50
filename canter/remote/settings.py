"""What a learner tells its actors, and how much of it an actor believes."""

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import yaml

from canter.cfgs.registry import AGENTS, ENVS
from canter.cfgs.resolve import from_dict
from canter.cfgs.secrets import restored, storable
from canter.cfgs.train import TrainConfig
from canter.remote.pieces import Refused
from canter.remote.protocol import MAX_MESSAGE_BYTES
from canter.utils.errors import CanterError
from canter.utils.imports import import_source
from canter.utils.matching import Alignment
from canter.utils.options import check_options, walk
from canter.utils.spec import Spec

# Text may name code, a file or a device. An actor takes it from a learner only if it is the default, one of
# the option's choices, or a plain name under one of these keys, which look it up among what is installed.
_NAMES = (
    *("agent.kind", "agent.name", "agent.obs_types", "agent.critic_obs_types", "operator"),
    *(
        "env.simulator",
        "env.name",
        "env.task",
        "env.state",
        "env.separate",
        "env.state_names",
        "env.action_names",
    ),
)
_OWN = {"device": "cpu", "precision": "fp32", "compile": False, "cuda_graphs": False}


class Robot(NamedTuple):
    """What a learner needs to know of an environment that it cannot open."""

    task_spec: Spec
    max_episode_steps: int

    def aligned(self, wanted: Spec | None) -> "Robot":
        """In the order that its actors will be asked for."""
        if wanted is None:
            return self
        advice = "Name the robot's numbers with env.state_names and env.action_names; [] matches by position."
        spec = Alignment(
            wanted, self.task_spec, ("the dataset or the saved policy", "the robot"), advice
        ).spec
        return self._replace(task_spec=dataclasses.replace(spec, fps=wanted.fps or spec.fps))

    def dump(self) -> str:
        return json.dumps({"spec": dataclasses.asdict(self.task_spec), "limit": self.max_episode_steps})

    @classmethod
    def parse(cls, text: str, obs_types: list[str] | None) -> "Robot":
        try:
            data = json.loads(text)
            spec, limit = Spec.from_dict(data["spec"]).select(obs_types), data["limit"]
            bounds, features = (
                np.array([spec.action_low, spec.action_high], np.float32),
                spec.observations.values(),
            )
            sizes = [limit, *(size for feature in features for size in feature.shape)]
            counts = {key: feature.size for key, feature in spec.observations.items()} | {
                "action": spec.action_dim
            }
            names = {key: list(listed) for key, listed in spec.names.items() if key in counts}
            possible = (
                all(type(size) is int and size > 0 for size in sizes)
                and all(feature.is_image or feature.dtype == "float32" for feature in features)
                and 0 < sum(feature.size for feature in features) < MAX_MESSAGE_BYTES / 8
                and bounds.ndim == 2
                and bounds.size > 0
                and np.isfinite(bounds).all()
                and (bounds[0] <= bounds[1]).all()
                and (spec.fps is None or 0 < spec.fps < 1e6)
                and all(isinstance(name, str) for listed in names.values() for name in listed)
                and all(len(listed) == counts[key] for key, listed in names.items())
            )
        except CanterError as error:
            raise Refused(str(error)) from None
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            possible = False
        if not possible:
            raise Refused("The robot's description is damaged, or has impossible shapes or action bounds.")
        return cls(
            Spec(spec.observations, bounds[0].tolist(), bounds[1].tolist(), fps=spec.fps, names=names), limit
        )


def for_actors(cfg: TrainConfig) -> dict[str, Any]:
    agent: dict[str, Any] = dataclasses.asdict(cfg.agent) | _OWN
    if "vision" in agent:  # a model's config can name code to fetch, so an actor reads its own trunk's
        agent["vision"]["architecture"] = None
    settings = {
        "agent": agent,
        "env": dataclasses.asdict(cfg.env),
        "learner": {"actor_hz": cfg.learner.actor_hz, "max_lead": cfg.learner.max_lead},
        "operator": cfg.operator,
    }
    return storable(settings)  # an actor has to bring its own credentials


def needing_consent(cfg: TrainConfig) -> dict[str, Any]:
    """The settings that an actor takes only from its own command line."""
    defaults = TrainConfig(agent=type(cfg.agent)(), env=type(cfg.env)())
    default_values = {key: getattr(owner, field.name) for key, owner, field in walk(defaults)}
    found = {}
    for key, owner, field in walk(cfg):
        value = getattr(owner, field.name)
        if not key.startswith(("agent.", "env.", "operator")) or key.removeprefix("agent.") in _OWN:
            continue
        if field.metadata.get("choices") or value == default_values.get(key):
            continue
        for name, leaf in _leaves(key, value):
            texts = [
                item
                for item in (leaf if isinstance(leaf, list) else [leaf])
                if isinstance(item, str | list | dict)
            ]
            if not all(key in _NAMES and re.fullmatch(r"[\w./-]*", str(text)) for text in texts):
                found[name] = leaf
    return found


def as_arguments(settings: dict[str, Any]) -> list[str]:
    return [
        f"{key}={value if isinstance(value, str) and _value(value) == value else json.dumps(value)}"
        for key, value in settings.items()
    ]


def own_settings(arguments: Sequence[str]) -> dict[str, Any]:
    """An actor's `key=value` arguments. Imports the plugins among them."""
    own = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals or not (key in ("plugins", "operator") or key.startswith(("env.", "agent."))):
            raise CanterError(
                f"An actor takes env.KEY=, agent.KEY=, operator= and plugins=, but not '{argument}'."
            )
        own[key] = _value(text)
    plugins = own.pop("plugins", [])
    for source in plugins if isinstance(plugins, list) else [plugins]:
        import_source(str(source), "plugins")
    return restored(own)


def accept(config: str, own: dict[str, Any]) -> TrainConfig:
    """The learner's config with the actor's `own` settings, if it names nothing that those do not."""
    try:
        sent = json.loads(config)
        data = {key: sent[key] for key in ("agent", "env", "learner", "operator")}
        for key, value in {**own, **{f"agent.{name}": value for name, value in _OWN.items()}}.items():
            *parents, name = key.split(".")
            holder = data
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[name] = value
        outside = data["agent"]["kind"] not in AGENTS or data["env"]["simulator"] not in ENVS
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CanterError("The learner's config is damaged, or does not fit this actor's settings.") from None
    if outside:
        raise CanterError(
            f"The learner uses agent {data['agent']['kind']!r} and env {data['env'].get('simulator')!r}, and this "
            "actor lacks one of them. Name your own copy of its file: 'plugins=[FILE.py]'."
        )
    cfg = from_dict(data)
    check_options(cfg)
    named = tuple(f"{key}." for key in own)
    if missing := {
        key: value for key, value in needing_consent(cfg).items() if not f"{key}.".startswith(named)
    }:
        asked = shlex.join(as_arguments(missing)).encode("unicode_escape").decode()
        raise CanterError(
            "The learner's config names code, files or devices, which an actor takes only from its own command "
            f"line. Add this machine's values for these: {asked}"
        )
    cfg.agent.check()
    cfg.env.check()
    return cfg


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and all(re.fullmatch(r"\w+", name) for name in value):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value


def _value(text: str) -> Any:
    for parse in (json.loads, yaml.safe_load):  # YAML alone would read 1e-3 as text
        with suppress(ValueError, yaml.YAMLError):
            return parse(text)
    return text
