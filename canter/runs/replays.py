"""Reading what a run has collected."""

from pathlib import Path
from typing import Any

from canter.buffers.replay import Replay
from canter.buffers.replays import Replays
from canter.runs.checkpoints import Checkpoints
from canter.runs.run import Run


def load_replays(run_dir: str | Path) -> dict[str, Replay]:
    """The replay buffers of a run's newest checkpoint, by name, and all that a learner has acknowledged since."""
    run = Run(run_dir)
    checkpoints = Checkpoints(run.dir)
    newest = checkpoints.newest()
    replays = {name: Replay(run.spec, run.config["buffer_size"]) for name in ("online", "interventions")}
    for name in checkpoints.segments:
        checkpoints.fill(name, replays[name])
    if (run.dir / "inbox").is_dir():
        _add_inbox(run, newest[1].state if newest else {}, Replays(**replays))
    return replays


def _add_inbox(run: Run, state: dict[str, Any], replays: Replays) -> None:
    from canter.remote.inbox import waiting_pieces
    from canter.remote.streams import Streams

    learner = state.get("source", {}).get("Learner", {"taken": {}, "open": None})
    streams = Streams(learner["open"])
    replays.restore(state.get("experience", replays.state()))
    for header, piece in waiting_pieces(run.dir / "inbox", learner["taken"]):
        replays.add(streams.decode(header, piece, run.spec)[0])
