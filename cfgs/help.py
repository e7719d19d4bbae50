"""`--help` and the reference page, both made from the dataclasses."""

import json
import shutil
import textwrap
from pathlib import Path
from typing import Any

from canter.cfgs.train import TrainConfig
from canter.utils.options import walk

USAGE = """\
Train a control policy. Every setting is a Hydra override: key=value.

  python train.py agent=sac env=dog-run
  python train.py agent=iqrl env=walker-walk agent.batch_size=512 use_wandb=true
  python train.py agent=diffusion env=pusht dataset.path=DIR offline_steps=30000
  python train.py run_dir=output/mine resume=true
  python train.py -m agent=iqrl,sac env=walker-run,dog-run seed=1,2,3

agent    iqrl (the default), sac, diffusion, act, {agent}
env      DeepMind Control tasks as <domain>-<task> (dog-run is the default), Gymnasium ids such as
         Pendulum-v1, metaworld-<task>, pusht, aloha, robosuite, hil-pick, custom, none
dataset  {dataset}
recipe   {recipe}

To see the settings of an agent, environment or dataset, name it: python train.py agent=sac --help
`--cfg job` prints the composed config, and `--hydra-help` Hydra's own flags.
"""

REFERENCE_INTRO = """\
# Configuration

<!-- Made from the dataclasses by `make docs`. -->

Every key is a Hydra override: `python train.py agent=sac agent.lr=1e-3 'agent.critic_dims=[256,256]'`.
Later layers win: these defaults, the `agent` and `env` choices, one agent's settings for one task
(`cfgs/tuned.py`), the `dataset` preset, the `recipe`, and the command line. `--cfg job` prints the result.
Relative paths are taken from the folder in which you typed the command.
"""


def settings(config: Any, prefix: str = "") -> list[tuple[str, str, str]]:
    """(key, value, meaning) of each option."""
    rows = []
    for key, owner, field in walk(config, prefix):
        if "meaning" in field.metadata and key != "typed_keys":
            choices = "|".join(str(choice).lower() for choice in field.metadata["choices"])
            value = json.dumps(getattr(owner, field.name), separators=(",", ":")).replace('"', "")
            rows.append((key, value, field.metadata["meaning"] + (f" ({choices})" if choices else "")))
    return rows


def help_text(overrides: list[str]) -> str:
    if groups := {override.split("=")[0].split(".")[0] for override in overrides} & {
        "agent",
        "env",
        "dataset",
    }:
        from omegaconf import OmegaConf

        from canter.cfgs.compose import load_config  # loads torch, which plain --help does not wait for

        cfg = OmegaConf.to_object(load_config(*overrides))
        intro, rows = "", [row for row in settings(cfg) if row[0].split(".")[0] in groups]
    else:
        files = {
            group: Path(__file__).parent.glob(f"{group}/*.yaml") for group in ("agent", "dataset", "recipe")
        }
        intro = USAGE.format(
            **{group: ", ".join(sorted(f.stem for f in found)) for group, found in files.items()}
        )
        rows = [row for row in settings(TrainConfig()) if not row[0].startswith("dataset.")]
    width = max(shutil.get_terminal_size((120, 0)).columns, 80)
    lines = [
        textwrap.fill(f"{f'{key}={value}':39} {meaning}", width, subsequent_indent=" " * 40)
        for key, value, meaning in rows
    ]
    return "\n".join([intro, *lines]).lstrip()


def reference_page() -> str:
    """docs/configuration.md."""
    from canter.agents.config import AgentConfig
    from canter.cfgs.registry import AGENTS, ENVS
    from canter.envs.base import EnvConfig

    def table(title: str, rows: list[tuple[str, str, str]]) -> str:
        lines = [f"| `{key}` | `{value}` | {meaning.replace('|', ', ')} |" for key, value, meaning in rows]
        return "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *lines, ""])

    top = settings(TrainConfig())
    tables = [table("Top level", [row for row in top if "." not in row[0]])]
    tables += [
        table(f"`{part}`", [r for r in top if r[0].startswith(f"{part}.")]) for part in ("dataset", "learner")
    ]
    for group, configs, base in (("agent", AGENTS, AgentConfig), ("env", ENVS, EnvConfig)):
        shared = settings(base(), f"{group}.")
        tables.append(table(f"Every `{group}`", shared))
        for name, config in configs.items():
            own = [row for row in settings(config(), f"{group}.") if row not in shared]
            if own and config.__module__.startswith("canter."):
                tables.append(table(f"`{group}={name}`", own))
    return "\n".join([REFERENCE_INTRO, *tables])
