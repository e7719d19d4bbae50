"""Which runs are seeds of one method: those whose settings agree wherever a setting can change a result."""

import json
import re
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

from canter.cfgs.secrets import hidden
from canter.cluster.status import survey
from canter.cluster.sweep import Job

# These keys only name the run or the task, or repeat another key.
_IGNORED = re.compile(
    r"seed|run_dir|run_name|resume|trust|plugins|typed_keys|env_name|task_name|env\.(name|task)|agent\.(name|kind)"
    r"|action_repeat|max_episode_steps|agent\.(device|precision|compile|cuda_graphs|verbose)"
)
# The machine, the budget, logging and how an environment is read.
# These split a method only where the same seed was run with both values.
_MINOR = re.compile(
    r"device|threads|compile|cuda_graphs|buffer_device|prefetch|\w+_workers|num_episodes|num_steps|verbose|agent\.logging_freq"
    r"|(eval_every|eval_after|eval_batch|checkpoint|keep|capture|log|use|wandb)_\w+|dataset\.cache_\w+"
    r"|learner\.(listen|tls\w*|token\w*)|env\.(images|keep_wrappers)"
)
_FROZEN = re.compile(r"/[^\"]*/\.code/user-\w+/")
_UNSETTLED = {"precision": "auto", "compile": "auto", "threads": None}  # until a run starts
# Settings that older runs lack, with the defaults under which they ran.
_ADDED = {
    "num_envs": "null",
    "env_workers": "null",
    "buffer_device": "auto",
    "agent.critic_obs_types": "[]",
    "agent.normalize_observations": "false",
    "agent.recency": "0.0",
    "agent.saturation_penalty": "0.0",
    "env.action_names": "null",
    "env.exploration_limit": "0.1",
    "env.images": "hwc",
    "env.keep_wrappers": "true",
    "env.ramp_updates": "null",
    "env.separate": "[]",
    "env.state": "null",
    "env.state_names": "null",
    "env.timeout": "300.0",
    "dataset.pin": "null",
    "dataset.strict": "true",
    "dataset.use_stored_names": "true",
}


class Entry:
    """One run, started or not."""

    def __init__(self, job: Job, state: str, config: dict[str, Any]) -> None:
        config = hidden(config)
        self.job, self.state, self.config, self.settings = job, state, config, _flat(config)
        self.settings |= {key: value for key, value in _ADDED.items() if key not in self.settings}
        if not (config["dataset"]["path"] or config["dataset"]["mix"]):
            self.settings = {
                key: text for key, text in self.settings.items() if not key.startswith("dataset.")
            }
        self.agent = self.method = config["agent"]["name"]
        self.seed = job.config["seed"]
        self.task = job.status.get("env") or job.plan.get("task") or config["env_name"]
        if self.task == "custom":
            self.task = config["env"]["factory"].rpartition(":")[2]
        elif self.task == "none":
            self.task = Path(config["dataset"]["path"] or "+".join(config["dataset"]["mix"])).name
        self.metric = self.axis = ""  # the task's score, and the counter that measures its length
        self.rows: list[dict[str, float]] = []  # its scores, as far as the report goes
        self.reached = 0.0  # the step of its very last score

    @property
    def who(self) -> dict[str, Any]:
        return {"method": self.method, "task": self.task, "seed": self.seed}

    @property
    def length(self) -> float:
        return self.rows[-1][self.axis] if self.rows else -1


def _flat(data: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """The settings by dotted key, as text."""
    flat: dict[str, str] = {}
    for name, value in data.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            flat |= _flat(value, f"{key}.")
        elif not _IGNORED.fullmatch(key) and (key, value) not in _UNSETTLED.items():
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            flat[key] = _FROZEN.sub("", text)
    return flat


def entries(jobs: list[Job]) -> list[Entry]:
    # A run resolves `auto` and its dataset's cameras as it starts. Until then, take those of an equal job.
    settled = {_planned(job): job.config for job in jobs if job.plan and job.run}
    runs = [
        Entry(job, row["state"], job.config if job.run else settled.get(_planned(job), job.config))
        for job, row in zip(jobs, survey(jobs), strict=True)
    ]
    for own in group(runs, lambda run: run.agent):
        _name_methods(own)
    return runs


def _planned(job: Job) -> str:
    return json.dumps(
        [job.plan["task"], job.plan["config"]["agent"]["name"], _flat(hidden(job.plan["config"]))]
    )


def group(runs: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    groups: dict[Hashable, list[Entry]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def _varies(runs: list[Entry], key: str) -> bool:
    return len({run.settings.get(key) for run in runs if key in run.settings or key not in _UNSETTLED}) > 1


def varying(runs: list[Entry]) -> list[str]:
    return [key for key in dict.fromkeys(key for run in runs for key in run.settings) if _varies(runs, key)]


def _name_methods(runs: list[Entry]) -> None:
    """Name one agent's runs by the settings that vary within a task, and not by those tuned for each task."""
    typed = {key for run in runs for key in run.config["typed_keys"]}
    chosen: list[str] = []
    for key in sorted(varying(runs), key=lambda key: (bool(_MINOR.fullmatch(key)), key not in typed)):
        minor = bool(_MINOR.fullmatch(key))
        # A typed key is always named. Any other is named only if the keys so far do not account for it.
        known = [] if key in typed and not minor else chosen
        cells = group(runs, lambda run: (run.task, minor and run.seed, *map(run.settings.get, known)))  # noqa: B023
        if any(_varies(cell, key) for cell in cells):
            chosen.append(key)
    for run in runs:
        named = (f"{key.removeprefix('agent.')}={run.settings[key]}" for key in chosen if key in run.settings)
        run.method = " ".join([run.agent, *named])
