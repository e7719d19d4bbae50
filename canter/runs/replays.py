"""Reading what a run has collected."""

from pathlib import Path

from canter.buffers.replay import Replay
from canter.runs.checkpoints import Checkpoints
from canter.runs.run import Run


def load_replays(run_dir: str | Path) -> dict[str, Replay]:
    """The replay buffers of a run's newest checkpoint, by name."""
    run = Run(run_dir)
    checkpoints = Checkpoints(run.dir)
    checkpoints.newest()
    replays = {name: Replay(run.spec, run.config["buffer_size"]) for name in checkpoints.segments}
    for name, replay in replays.items():
        checkpoints.fill(name, replay)
    return replays
