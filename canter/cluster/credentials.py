"""Keeping credentials out of a sweep's folder. Its jobs read them from the environment that they inherit."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import yaml

from canter.cfgs.secrets import REFERENCE, hidden, redacted, references, restored, storable
from canter.cluster.config import SlurmConfig
from canter.utils.errors import CanterError
from canter.utils.files import write_atomic


def _free_text(value: Any) -> dict[str, Any]:
    """Like an environment's arguments, a value in which a credential may be anywhere."""
    return {"kwargs": value}


def planned(overrides: list[str], environment: dict[str, str]) -> dict[str, Any]:
    """These parts of a job's plan. The supervisor sets `environment`, and the job itself `credentials`."""
    stored = storable(_free_text(environment))["kwargs"]
    return {
        "overrides": storable(_free_text(list(map(redacted, overrides))))["kwargs"],
        "environment": {name: value for name, value in stored.items() if value == environment[name]},
        "credentials": {name: value for name, value in stored.items() if value != environment[name]},
    }


def needed(plan: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A job's config and its secret variables, with the values that they have here."""
    return restored(plan["config"]), restored(_free_text(plan.get("credentials", {})))["kwargs"]


def keep_out_of_script(settings: SlurmConfig) -> None:
    """A `setup` line gets the shell's own reference to a credential. Elsewhere one is refused."""
    for key, stored in references(storable(_free_text(dataclasses.asdict(settings)))).items():
        _, setting, *place = key.split(".")
        for name in REFERENCE.findall(stored):
            secret = str(restored(_free_text([f"${{oc.env:{name}}}"]))["kwargs"][0])
            is_secret_variable = name in os.environ and hidden({name: secret}) != {name: secret}
            if not is_secret_variable and (len(secret) < 8 or re.search("[$`]", secret)):
                continue  # a switch such as USE_AUTH=1, or the shell's way to fetch a credential
            if setting == "setup" and name in os.environ and settings.setup and "'" not in stored:
                line = int(place[0])
                settings.setup[line] = settings.setup[line].replace(secret, f"${{{name}:?}}")
            else:
                raise CanterError(
                    f"hydra.launcher.{setting} would write a credential into the batch script. Export it in "
                    "the shell instead: the jobs inherit its variables."
                )


def hide_in(path: Path) -> None:
    """Hydra saves what was typed, and the values of `hydra.job.env_copy`."""
    if path.exists():
        data = yaml.load(text := path.read_text(), yaml.CSafeLoader)
        if (clean := hidden(data)) != data:
            text = yaml.safe_dump(clean, sort_keys=False, allow_unicode=True)
        write_atomic(path, redacted(text).encode())
