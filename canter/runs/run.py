"""Reading a run folder. Nothing here loads torch or writes to the folder."""

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from canter.utils.errors import CanterError
from canter.utils.files import read_json
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT_VERSION = 2

# The metrics that have a best checkpoint of their own, and whether more is better. `best`, and a run's
# score, go by the first of them that the run has.
BEST_BY = {
    "best_success": ("eval/episodic_success", True),
    "best_return": ("eval/episodic_return", True),
    "best_action_error": ("valid/action_error", False),
    "best_valid_loss": ("valid/loss", False),
}


def check_version(version: Any, path: Path) -> None:
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise CanterError(
            f"{path} has format version {version}; this canter reads up to {FORMAT_VERSION}. Upgrade it."
        )


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.dir = Path(folder).expanduser().resolve()
        if not (self.dir / "config.yaml").is_file():
            raise CanterError(f"{self.dir} is not a run folder: it has no config.yaml.")

    def __repr__(self) -> str:
        return f"Run('{self.dir}', state={self.status.get('state')}, score={self.score})"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings with which the run began. Later changes of budget are in `status["changes"]`."""
        path = self.dir / "config.yaml"
        try:
            data = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError as error:
            raise CanterError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(data, dict) or not {"format_version", "agent", "env"} <= set(data):
            raise CanterError(f"{path} is not the config of a canter run.")
        check_version(data.pop("format_version"), path)
        return data

    @cached_property
    def spec(self) -> Spec:
        """What the policy sees and does."""
        return Spec.from_dict(read_json(self.dir / "spec.json"))

    @property
    def status(self) -> dict[str, Any]:
        path = self.dir / "status.json"
        return read_json(path) if path.exists() else {}

    def rows(self, containing: str = "") -> list[dict[str, float]]:
        """The rows of metrics.jsonl, or only those that mention some text. A line still being written is left."""
        path = self.dir / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if line.strip() and containing in line]

    @property
    def metrics(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(self.rows())

    @property
    def score(self) -> float | None:
        """The newest evaluation's success rate, else its return, else its validation error."""
        metrics = [metric for metric, _ in BEST_BY.values()]
        path = self.dir / "metrics.jsonl"
        size = path.stat().st_size if path.exists() else 0
        for tail in (2**18, size) if size else ():  # the whole file is large, and seldom needed
            with path.open("rb") as file:
                file.seek(max(size - tail, 0))
                lines = file.read().decode().split("\n")[tail < size : -1]
            for line in reversed(lines):
                if found := [metric for metric in metrics if f'"{metric}"' in line]:
                    return json.loads(line)[found[0]]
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
        if which == "best" and not (folder / "best").exists():
            which = "last"
        if not (folder / str(which) / "policy.safetensors").exists():
            found = sorted(path.parent.name for path in folder.glob("[!.]*/policy.safetensors"))
            raise CanterError(
                f"{self.dir} has no checkpoint '{which}'. It has: {', '.join(found) or 'none'}."
            )
        return (folder / str(which)).resolve()
