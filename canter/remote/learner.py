"""Experience from actors in other processes."""

import logging
import time
from typing import Any

from canter.agents.common.attributes import Attributes
from canter.remote.inbox import Entry, Inbox
from canter.remote.protocol import messages
from canter.remote.server import Server
from canter.remote.streams import Streams
from canter.runs.weights import policy_tensors, tensor_bytes, without_attributes
from canter.training.experience import Experience, ExperienceSource

log = logging.getLogger(__name__)

STRETCH_SECONDS = 0.2  # of updates, or of waiting, between looks at the inbox and the timers
FAREWELL_SECONDS = 5


class Learner(ExperienceSource):
    """Moves pieces from the inbox to the buffers, where each actor has a stream of its own, and publishes weights."""

    def __init__(self, experience: Experience, server: Server) -> None:
        super().__init__(experience)
        self.server, self.cfg, self.progress = server, experience.cfg, experience.progress
        self._taken: dict[str, int] = {}
        self._streams, self._of_policy = Streams(), Attributes(experience.agent.policy)
        self._saved: tuple[int, dict[str, int]] = -1, {}
        self._published: tuple[int, int] | None = None
        self._stretch, self._staleness = 1, [0, 0]  # the latter's sum over steps, and their number

    def start(self) -> None:
        server, (done, total, unit) = self.server, self.experience.budget
        self._published_at = time.monotonic()
        self._looked = self._reported = self._published_at, self.progress.update
        limit = self.cfg.learner.inbox_mb * 2**20
        self.inbox = Inbox(server.run_dir / "inbox", self._taken, total - done, unit, limit)
        self._publish()
        server.spec, server.inbox = self.experience.agent.spec, self.inbox
        server.start()
        log.info(server.invitation)
        server.local_actors.start()
        server.local_actors.give_way()

    def allowed_updates(self) -> int:
        update, earned = self.progress.update, self.experience.earned_updates
        if update < self.cfg.offline_steps:
            return self.cfg.offline_steps
        if self.cfg.learner.run_freely and self.progress.learning_decisions:
            return update + self._stretch * (not self.experience.complete)
        return min(earned, update + self._stretch)

    def collect(self, idle: bool) -> None:
        start, (then, update) = time.monotonic(), self._looked
        if self.progress.update > update:
            self._stretch = max(int(STRETCH_SECONDS * (self.progress.update - update) / (start - then)), 1)
        self._publish()
        self.server.local_actors.check()
        seconds = STRETCH_SECONDS * idle
        # Whatever was acknowledged enters the buffers, also past the end of the budget.
        while self.progress.update >= self.cfg.offline_steps and (entry := self.inbox.take(seconds)):
            self._add(entry)
            seconds = 0
            if time.monotonic() - start > STRETCH_SECONDS and not self.experience.complete:
                break
        self._publish()
        self._looked = time.monotonic(), self.progress.update

    def _add(self, entry: Entry) -> None:
        header = entry.header
        self.experience.add(
            *self._streams.decode(header, entry.path.read_bytes(), self.experience.agent.spec)
        )
        self._staleness[0] += header.steps * max(self.progress.update - header.weights, 0)
        self._staleness[1] += header.steps

    def _publish(self) -> None:
        cfg, progress, experience, server = self.cfg, self.progress, self.experience, self.server
        server.uniform = experience.acts_uniformly
        owed = max(experience.earned_updates - progress.update, 0) * (not cfg.learner.run_freely)
        server.owed_decisions = int(owed / cfg.agent.utd_ratio)
        now, version = (
            time.monotonic(),
            (progress.update, progress.episode),
        )  # episodes move exploration noise
        due = self._published is None or now - self._published_at >= cfg.learner.publish_every_seconds
        if due and version != self._published and progress.update >= cfg.offline_steps:
            self._published, self._published_at = version, now
            weights = policy_tensors(self._of_policy)
            if all(
                tensor.isfinite().all() for tensor in without_attributes(weights).values()
            ):  # or the loop is about to stop
                policy = tensor_bytes(weights)
                server.weights = messages.Weights(name=time.time_ns(), update=progress.update, policy=policy)

    def metrics(self) -> dict[str, float]:
        (then, update), (total, steps) = self._reported, self._staleness
        self._reported, self._staleness = (time.monotonic(), self.progress.update), [0, 0]
        row = {
            "learner/updates_per_second": (self.progress.update - update) / (self._reported[0] - then),
            "learner/actors": len(self.server.present()),
            "learner/owed_updates": max(self.experience.earned_updates - self.progress.update, 0),
            "learner/refusals": self.server.refusals,
        }
        return row | ({"learner/weight_staleness": total / steps} if steps else {})

    def state(self) -> Any:
        return {"taken": dict(self._taken), "open": self._streams.open}

    def restore(self, state: Any) -> None:
        self._taken, self._streams = dict(state["taken"]), Streams(state["open"])
        self._saved = self.progress.update, state["taken"]

    def saved(self) -> None:
        """Pieces stay until the checkpoint before the newest has them too, since resuming may fall back to it."""
        if self._saved[0] != self.progress.update:
            self.inbox.forget(self._saved[1])
        self._saved = self.progress.update, dict(self._taken)

    def close(self) -> None:
        """Stay until the actors have heard that the run is over, or they would wait for a restart."""
        inbox, deadline = self.server.inbox, time.monotonic() + FAREWELL_SECONDS
        while inbox and inbox.wanted <= 0 and self.server.present() and time.monotonic() < deadline:
            time.sleep(0.05)
