"""Reading a run folder. Nothing here loads torch or writes to the folder."""

import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from canter.runs.links import BEST_BY, LINKS, POLICY, follow
from canter.runs.metrics import read_rows
from canter.runs.status import read_status
from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.spec import Spec
from canter.utils.yaml_limits import read_limited

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT_VERSION = 2


def check_version(version: Any, path: Path) -> None:
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise CanterError(
            f"{path} has format version {version}; this canter reads up to {FORMAT_VERSION}. Upgrade it."
        )


def with_changes(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of nested settings, with `changes` by dotted key."""
    settings = copy.deepcopy(settings)
    for key, value in changes.items():
        *parents, name = key.split(".")
        holder = settings
        for parent in parents:
            holder = holder.setdefault(parent, {})
            if not isinstance(holder, dict):
                raise CanterError(f"Cannot set {key!r}: {parent!r} has no settings of its own.")
        holder[name] = value
    return settings


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.dir = Path(folder).expanduser().resolve()
        if not (self.dir / "config.yaml").is_file():
            raise CanterError(f"{self.dir} is not a run folder: it has no config.yaml.")

    def __repr__(self) -> str:
        return f"Run('{self.dir}', state={self.status.get('state')}, score={self.score})"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings with which the run began."""
        path = self.dir / "config.yaml"
        try:
            data = yaml.load(read_limited(path), yaml.CSafeLoader)
        except (yaml.YAMLError, ValueError) as error:
            raise CanterError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(data, dict) or "format_version" not in data:
            raise CanterError(f"{path} is not the config of a canter run.")
        check_version(data.pop("format_version"), path)
        if not all(isinstance(data.get(key), dict) for key in ("agent", "env")):
            raise CanterError(f"{path} is not the config of a canter run: it lacks the agent or the env.")
        return data

    @property
    def settings(self) -> dict[str, Any]:
        """`config`, with the changes that resumes have made since."""
        changes = {
            key: value for key, value in self.status.get("changes", {}).items() if key not in ("agent", "env")
        }
        return with_changes(self.config, changes)

    @cached_property
    def spec(self) -> Spec:
        """What the policy sees and does."""
        path = self.dir / "spec.json"
        try:
            return Spec.from_dict(read_json(path))
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CanterError(f"{path} is missing or damaged. Copy it again from the original run.") from None

    @property
    def status(self) -> dict[str, Any]:
        return read_status(self.dir)

    def rows(self, containing: str = "") -> list[dict[str, float]]:
        """The rows of metrics.jsonl, or only those that mention some text."""
        return read_rows(self.dir / "metrics.jsonl", containing)

    @property
    def metrics(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(self.rows())

    @property
    def score(self) -> float | None:
        """The newest evaluation's success rate, else its return, else its validation error."""
        metrics = [metric for metric, _ in BEST_BY.values()]
        for tail in (2**18, None):  # the whole file is large, and seldom needed
            for row in reversed(read_rows(self.dir / "metrics.jsonl", "val", tail)):  # eval/ and valid/
                if found := [metric for metric in metrics if metric in row]:
                    return row[found[0]]
        return None

    @property
    def videos(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.dir / "videos").glob("*.mp4"), key=lambda path: path.stem.rpartition("-")[2])

    def plot(self) -> "Figure":
        from canter.logs.plots import plot_run

        return plot_run(self)

    def checkpoint(self, which: str | int = "best") -> Path:
        """The folder of `best`, `last` or a numbered checkpoint. Before any evaluation, the best is the last."""
        folder = self.dir / "checkpoints"
        found = follow(folder, str(which))
        if found is None and which == "best":
            found = follow(folder, "last")
        if found is None or not (found / POLICY).is_file():
            names = sorted(path.parent.name for path in folder.glob(f"[!.]*/{POLICY}"))
            raise CanterError(
                f"{self.dir} has no checkpoint '{which}'. It has: {', '.join(names) or 'none'}."
            )
        return found.resolve()


def weights_at(path: Path) -> Path:
    """What `checkpoint=` names: a checkpoint's folder, for a run its last, or a policy file. Links may be missing."""
    if (path / "config.yaml").exists():
        return Run(path).checkpoint("last")
    if path.name == POLICY and not path.exists():
        return weights_at(path.parent) / path.name
    if path.name in LINKS and (path.parent.parent / "config.yaml").exists():
        return Run(path.parent.parent).checkpoint(path.name)
    return path
