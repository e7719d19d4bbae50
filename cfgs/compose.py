"""From overrides to a composed config, with Hydra's complaints put in the user's terms."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, errors

from canter.cfgs.registry import AGENTS, ENVS, register_spellings
from canter.cfgs.sources import register_sources, with_search_path
from canter.cfgs.train import TrainConfig
from canter.utils.errors import CanterError, unknown
from canter.utils.imports import absolute, import_source
from canter.utils.options import walk


def load_config(*overrides: str) -> DictConfig:
    """Compose a config as the command line would. It can be changed further before `train`."""
    with explained():
        arguments = prepare(overrides)
        previous = GlobalHydra.instance().hydra  # a notebook or a running sweep may have its own
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_module("canter.cfgs", version_base="1.3"):
                cfg = hydra.compose("train", arguments)
        finally:
            GlobalHydra.instance().hydra = previous
    note_overrides(cfg, arguments)
    return cfg


def parse_settings(overrides: Sequence[str]) -> dict[str, Any]:
    """`key=value` arguments by dotted key, for changing a saved config. Code is named by its full path."""
    settings = {}
    with explained():
        for override in OverridesParser.create().parse_overrides(list(map(quoted, overrides))):
            if override.is_delete() or override.is_sweep_override():
                raise CanterError(
                    f"{override.input_line!r} is not a setting. Write key=value, with one value."
                )
            key, value = override.key_or_group, override.value()
            settings[key] = cast(Any, OmegaConf.to_container(OmegaConf.create([value]), resolve=True))[0]
    for key in settings.keys() & {"env.factory", "operator"}:
        settings[key] = absolute(settings[key]) if ":" in str(settings[key]) else settings[key]
    if "plugins" in settings:
        settings["plugins"] = list(map(absolute, _plugin_list(settings["plugins"])))
    return settings


def quoted(override: str) -> str:
    """Hydra takes accents, `=` and most punctuation only inside quotes, which a shell has already removed."""
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        key, _, value = override.partition("=")
        if not re.fullmatch(r"[+~]*[\w./@-]+", key, re.ASCII) or not value:
            raise CanterError(f"{override!r} is not a setting. Write key=value.") from None
        if re.search(r"""[,"\\]|^[\[{']|\$\{""", value):  # it may be a list, a sweep or an interpolation
            raise CanterError(
                f"Cannot read {override!r}. Close its brackets, and put text with commas or accents in inner "
                f"""quotes, as in '{key}="a, é"' or '{key}=["a b","é"]'."""
            ) from None
        return f'{key}="{value}"'
    return override


def prepare(overrides: Sequence[str], config_dir: str | None = None) -> list[str]:
    """Import the plugins and register the environments that `overrides` name. Returns them as Hydra needs them."""
    register_sources()
    parsed = OverridesParser.create().parse_overrides(list(map(quoted, overrides)))
    resumes = any(each.key_or_group == "resume" and each.value() is True for each in parsed)
    arguments, search_path = [], []
    for override in parsed:
        key, line = override.key_or_group, str(override.input_line)
        value: Any = override.value()
        if key == "plugins":
            for source in _plugin_list(value):
                import_source(source, "plugins")
        elif key == "env":
            register_spellings(map(str, getattr(value, "list", [value])))
        elif key == "hydra.searchpath" and isinstance(value, list):
            search_path = list(map(str, value))
            continue
        elif resumes and (part := re.fullmatch(r"dataset\.mix\.([\w-]+)\.path", key)):
            arguments.append(f"+dataset.mix={{{part[1]}:{{}}}}")  # only the saved config has this part
            line = line.lstrip("+")
        arguments.append(line)
    return with_search_path(arguments, config_dir, search_path)


def _plugin_list(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise CanterError("plugins must be a list, such as 'plugins=[my_agent.py]'.")
    return list(map(str, value))


def note_overrides(cfg: DictConfig, overrides: Sequence[str]) -> None:
    """Record which keys the user typed. A typed number of episodes wins over a recipe's number of steps."""
    cfg.typed_keys = [each.key_or_group for each in OverridesParser.create().parse_overrides(list(overrides))]
    for stem in ("num", "random", "eval_every"):
        if f"{stem}_episodes" in cfg.typed_keys and f"{stem}_steps" not in cfg.typed_keys:
            cfg[f"{stem}_steps"] = None


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors of Hydra and OmegaConf into one message, with the nearest valid name."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        raise (unknown(group, name, error.options) if error.options else CanterError(str(error))) from None
    except (HydraException, errors.OmegaConfBaseException) as error:
        raise _explain(error) from None
    except yaml.YAMLError as error:
        raise CanterError(f"A config file is not valid YAML: {error}") from None


def _explain(error: BaseException) -> CanterError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, errors.OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if "@recipe." in str(error) or getattr(cause, "full_key", None) == "recipe":
        return CanterError("A recipe's first line must be `# @package _global_`.")
    if cause is None:
        return CanterError(str(error))
    key = str(cause.full_key)
    if isinstance(cause, errors.InterpolationKeyError):
        hint = "Hydra takes ${NAME} for a setting. For a shell variable, write $NAME or ${oc.env:NAME}."
        return CanterError(f"{str(cause).splitlines()[0]}. {hint}")
    if "dict is not a subclass of PartConfig" in str(cause):
        return CanterError("Add a part to dataset.mix as a whole: '+dataset.mix={NAME:{path:DIR}}'.")
    if not isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
        return CanterError(f"Impossible value for {key}: {str(cause).splitlines()[0]}")
    if cause.object_type is None or cause.object_type is dict:
        return CanterError(f"{key} is a new entry. Write it with a plus: +{key}=...")
    if cause.object_type is not TrainConfig:
        prefix = key.removesuffix(str(cause.key))
        return unknown("key", key, (name for name, _, _ in walk(cause.object_type(), prefix)))
    parts = [
        ("", TrainConfig),
        *(("agent.", c) for c in AGENTS.values()),
        *(("env.", c) for c in ENVS.values()),
    ]
    names = [name for prefix, config in parts for name, _, _ in walk(config(), prefix)]
    return unknown("key", key, [name for name in names if name.endswith(f".{key}")][:1] or [*names, "recipe"])
