"""A run's two replay buffers: every step, and the steps that an operator took."""

from typing import Any

import torch
from tensordict import TensorDict

from canter.buffers.replay import Replay


class Replays:
    def __init__(self, online: Replay, interventions: Replay) -> None:
        self.online, self.interventions = online, interventions
        self._intervening: set[int] = set()  # the streams whose newest step was an operator's

    def add(self, steps: TensorDict) -> None:
        """A step in which the physics blew up is left out."""
        diverged = steps["next", "diverged"].numpy()
        if diverged.any() and not len(steps := steps[torch.from_numpy(~diverged)]):
            return
        self.online.add(steps)
        intervened = steps["next", "intervened"].numpy()
        if not (self._intervening or intervened.any()):
            return
        begins = steps["is_init"].clone()  # each takeover is an episode of its own
        for index, stream in enumerate(steps["stream"].tolist()):
            begins[index] |= stream not in self._intervening
            (self._intervening.add if intervened[index] else self._intervening.discard)(stream)
        if intervened.any():
            self.interventions.add(steps.copy().set("is_init", begins)[torch.from_numpy(intervened)])

    def state(self) -> dict[str, Any]:
        return {"intervening": sorted(self._intervening)}

    def restore(self, state: Any) -> None:
        """Format 1 has whether its one stream is in an episode, and in a takeover."""
        self._intervening = set([0] * state[1] if isinstance(state, list) else state["intervening"])
