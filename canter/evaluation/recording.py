"""Record rollouts as a LeRobot dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from canter.buffers.episode import STEP_KEYS, Episode
from canter.buffers.formats.lerobot_writer import LeRobotWriter
from canter.envs.batch import UNDEFINED
from canter.utils.spec import GOAL, Feature, Spec


class Recorder:
    """Each episode is on disk, and the dataset complete, as soon as the episode ends."""

    def __init__(self, out: Path, spec: Spec, task: str, texts: Sequence[str] = ()) -> None:
        """`texts` are the environment's instructions, a list that grows as it gives new ones."""
        self._texts, self._spoken = list(spec.instructions), texts
        if self._texts:
            observations = {**spec.observations, "instruction": Feature((), "int64")}
            spec = replace(spec, observations=observations, instructions=self._texts)
        self.writer = LeRobotWriter(out, spec, task)
        out.mkdir(parents=True, exist_ok=True)  # fails now, and not after someone's first demonstration
        self._keys = [key for key in spec.observations if not key.startswith(GOAL)]
        self._open: dict[int, list[TensorDict]] = {}

    def add(self, steps: TensorDict) -> None:
        for step in steps.cpu().unbind(0):
            stream, after = int(step["stream"]), step["next"]
            if step["is_init"]:
                self._finish(stream)  # its rollout may have been abandoned
            if not after["diverged"]:
                self._open.setdefault(stream, []).append(step)
            if after["done"]:
                self._finish(stream)

    def close(self) -> None:
        """Keep unfinished episodes too, as truncated ones."""
        for stream in list(self._open):
            self._finish(stream)

    def _finish(self, stream: int) -> None:
        if not (listed := self._open.pop(stream, None)):
            return
        steps = TensorDict.stack(listed)
        after = steps["next"]
        observations = {key: torch.cat([steps[key], after[key][-1:]]).numpy() for key in self._keys}
        if self._texts:
            said = [self._spoken[index] for index in observations["instruction"]]
            self._texts += [text for text in dict.fromkeys(said) if text not in self._texts]
            observations["instruction"] = np.array([self._texts.index(text) for text in said])
        reward, terminated, intervened = (after[key].numpy().ravel() for key in STEP_KEYS[1:])
        success = None if (best := after["success"].max()) == UNDEFINED else bool(best)
        try:
            self.writer.add(
                Episode(observations, steps["action"].numpy(), reward, terminated, intervened, success)
            )
            self.writer.commit()
        except OSError:
            self._open.clear()  # the writer can take no more
            raise
