"""Which runs are seeds of one method: those whose settings agree wherever a setting can change a result."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.cluster.sweep import Job
from canter.run import Run

# Say which run or task it is, or repeat another key.
_IGNORED = re.compile(
    r"seed|run_dir|run_name|resume|plugins|typed_keys|env_name|task_name|env\.(name|task)|agent\.(name|kind)"
    r"|action_repeat|max_episode_steps|agent\.(device|precision|compile|cuda_graphs|verbose)"
)
# The machine, the budget and logging. These split a method only where the same seed was run with both values.
_MINOR = re.compile(
    r"device|threads|compile|cuda_graphs|prefetch|\w+_workers|num_episodes|num_steps|verbose|agent\.logging_freq"
    r"|(eval_every|eval_after|eval_batch|checkpoint|keep|capture|log|use|wandb)_\w+|dataset\.cache_\w+"
    r"|learner\.(listen|tls\w*|token\w*)"
)
_FROZEN = re.compile(r"/[^\"]*/\.code/user-\w+/")


@dataclass
class Entry:
    """One run, started or not."""

    dir: Path
    state: str
    task: str
    agent: str
    seed: int
    config: dict[str, Any]
    settings: dict[str, str]  # by dotted key, as text
    method: str = ""
    reached: float = 0  # the step of its last score, whatever `at` cuts off
    rows: list[dict[str, float]] = field(default_factory=list)


def _flat(data: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif not _IGNORED.fullmatch(f"{prefix}{key}"):
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            flat[f"{prefix}{key}"] = _FROZEN.sub("", text)
    return flat


def entries(jobs: list[Job], states: list[str]) -> list[Entry]:
    started = {job.dir: Run(job.dir).config for job in jobs if (job.dir / "config.yaml").exists()}
    # A run settles `auto` and its dataset's cameras as it starts. One that has not will do as its siblings did.
    plans = {
        job.dir: json.dumps(
            [job.plan["task"], job.plan["config"]["agent"]["name"], _flat(job.plan["config"])]
        )
        for job in jobs
        if job.plan
    }
    sibling = {plan: started[folder] for folder, plan in plans.items() if folder in started}
    found = []
    for job, state in zip(jobs, states, strict=True):
        own = started.get(job.dir) or job.plan["config"]
        config = started.get(job.dir) or sibling.get(plans[job.dir], own)
        settings = {key: value for key, value in _flat(config).items() if (key, value) not in _UNSETTLED}
        task = job.status.get("env") or job.plan.get("task") or config["env_name"]
        if task == "custom":
            task = config["env"]["factory"].rpartition(":")[2]
        elif task == "none":
            task = Path(config["dataset"]["path"] or "+".join(config["dataset"]["mix"])).name
        found.append(Entry(job.dir, state, task, config["agent"]["name"], own["seed"], config, settings))
    for runs in group(found, lambda entry: entry.agent).values():
        _name_methods(runs)
    return found


_UNSETTLED = {("precision", "auto"), ("compile", "auto"), ("threads", "null")}


def group(runs: Iterable[Entry], key: Callable[[Entry], Hashable]) -> dict[Any, list[Entry]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def varies(runs: list[Entry], key: str) -> bool:
    unknown = any(key == name for name, _ in _UNSETTLED)
    return len({run.settings.get(key) for run in runs if key in run.settings or not unknown}) > 1


def _name_methods(runs: list[Entry]) -> None:
    """Name one agent's runs by what varies within a task. What only follows the task, as tuned settings do,
    leaves them one method."""
    typed = {key for run in runs for key in run.config["typed_keys"]}
    keys = [key for key in dict.fromkeys(key for run in runs for key in run.settings) if varies(runs, key)]
    chosen: list[str] = []
    for key in sorted(keys, key=lambda key: (bool(_MINOR.fullmatch(key)), key not in typed)):
        minor = bool(_MINOR.fullmatch(key))
        # A typed key is always named. Any other is named only if the keys so far do not account for it.
        known = [] if key in typed and not minor else chosen
        cells = group(runs, lambda run: (run.task, minor and run.seed, *map(run.settings.get, known)))  # noqa: B023
        if any(varies(cell, key) for cell in cells.values()):
            chosen.append(key)
    for run in runs:
        named = (f"{key.removeprefix('agent.')}={run.settings[key]}" for key in chosen if key in run.settings)
        run.method = " ".join([run.agent, *named])
