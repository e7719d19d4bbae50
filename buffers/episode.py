"""A whole episode in an agent's terms: what datasets yield and the writer takes."""

from dataclasses import dataclass

import numpy as np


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
