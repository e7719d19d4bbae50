"""Which stream of the replay buffer each actor's pieces go to."""

from itertools import count
from typing import Any

from tensordict import TensorDict

from canter.envs.rollout import EpisodeStats
from canter.remote import pieces
from canter.utils.spec import Spec


class Streams:
    """An actor has a stream for as long as its episode is unfinished."""

    def __init__(self, saved: Any = None) -> None:
        # Each such actor's stream, and the steps of its episode so far. Format 1 has one actor and its steps.
        self.open: dict[str, list[int]] = (
            {saved[0]: [0, saved[1]]} if isinstance(saved, list) else dict(saved or {})
        )

    def decode(
        self, header: pieces.Header, piece: bytes, spec: Spec
    ) -> tuple[TensorDict, list[EpisodeStats]]:
        """A piece that does not follow on from its actor's last one begins a new episode."""
        stream, stored = self.open.pop(header.actor, (None, None))
        if stream is None:
            taken = {number for number, _ in self.open.values()}
            stream = next(number for number in count() if number not in taken)
        if not header.end:
            self.open[header.actor] = [stream, header.episode_steps]
        before = header.episode_steps - header.steps + (header.end == "diverged")
        return pieces.decode(piece, spec, stream, is_init=stored != before)
