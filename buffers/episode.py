"""A whole episode in an agent's terms: what datasets yield and the writer takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from canter.buffers.replay import Replay

STEP_KEYS = ("action", "reward", "terminated", "intervened")


@dataclass
class Episode:
    observations: dict[str, np.ndarray]  # one row per step, and one more if the final observation is known
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    intervened: np.ndarray
    success: bool | None = None
    task: str = ""  # what it was about, for an episode with no `instruction` among its observations
    number: int = 0  # in its file


def replay_episodes(replay: "Replay") -> Iterator[Episode]:
    for rows in replay.episodes():
        action, reward, terminated, intervened = (rows[key][:-1] for key in STEP_KEYS)
        yield Episode(
            {key: rows[key] for key in replay.spec.observations}, action, reward, terminated, intervened
        )
