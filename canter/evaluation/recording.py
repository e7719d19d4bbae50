"""Record rollouts as a LeRobot dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from canter.buffers.episode import STEP_KEYS, Episode
from canter.buffers.formats.lerobot_writer import LeRobotWriter
from canter.envs.rollout import Step
from canter.utils.spec import GOAL, Feature, Spec


class Recorder:
    """Each episode is on disk, and the dataset complete, as soon as the episode ends."""

    def __init__(self, out: Path, spec: Spec, task: str) -> None:
        self._texts = list(spec.instructions)  # grows, since an environment's spec has only its first one
        if self._texts:
            observations = {**spec.observations, "instruction": Feature((), "int64")}
            spec = replace(spec, observations=observations, instructions=self._texts)
        self.writer = LeRobotWriter(out, spec, task)
        out.mkdir(parents=True, exist_ok=True)  # fails now, and not after someone's first demonstration
        self._keys = [key for key in spec.observations if not key.startswith(GOAL)]
        self._open: dict[int, list[Step]] = {}

    def add(self, step: Step) -> None:
        slot = step.episode.slot
        if self._open.get(slot) and self._open[slot][-1].episode.number != step.episode.number:
            self._finish(slot)  # its rollout was abandoned
        if step.next_observation is not None:
            self._open.setdefault(slot, []).append(step._replace(action=np.array(step.action)))
        if step.done or step.next_observation is None:
            self._finish(slot)

    def close(self) -> None:
        """Keep unfinished episodes too, as truncated ones."""
        for slot in list(self._open):
            self._finish(slot)

    def _finish(self, slot: int) -> None:
        if not (steps := self._open.pop(slot, None)):
            return
        seen = [*(step.observation for step in steps), steps[-1].next_observation or {}]
        observations = {key: np.stack([observation[key] for observation in seen]) for key in self._keys}
        if self._texts and observations["instruction"].dtype.kind == "U":
            said = observations["instruction"].tolist()
            self._texts += [text for text in dict.fromkeys(said) if text not in self._texts]
            observations["instruction"] = np.array([self._texts.index(text) for text in said])
        action, reward, terminated, intervened = (
            np.array([getattr(s, key) for s in steps]) for key in STEP_KEYS
        )
        success = steps[-1].episode.success
        success = None if success is None else bool(success)
        try:
            self.writer.add(Episode(observations, action, reward, terminated, intervened, success))
            self.writer.commit()
        except OSError:
            self._open.clear()  # the writer can take no more
            raise
