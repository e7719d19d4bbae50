"""The settings of a run whose experience comes from actors in other processes."""

from dataclasses import dataclass

from canter.utils.options import Config, option


@dataclass
class LearnerConfig(Config):
    listen: str | None = option(
        None, "Serve actors at HOST:PORT. A bare PORT is on loopback, and port 0 takes a free one."
    )
    local_actors: int = option(0, "Actors to start on this machine; they need no `listen`.", ge=0, le=256)
    publish_every_seconds: float = option(4.0, "Seconds between new weights for the actors.", gt=0)
    run_freely: bool = option(False, "Update without pause, whatever `agent.utd_ratio` says.")
    actor_hz: float | None = option(
        None, "Decisions per second of each actor; null is as fast as it can.", ge=0.01, le=10_000
    )
    max_lead: int = option(
        500, "Decisions that simulated actors with no fixed rate may be ahead of the updates.", ge=0
    )
    inbox_mb: float = option(
        1024.0, "Received steps that may wait to enter the replay buffer, for each actor.", gt=0
    )

    @property
    def serves(self) -> bool:
        return self.listen is not None or self.local_actors > 0
