"""A dataset with its numbers in the order of another spec, such as that of the checkpoint that it tunes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensordict import TensorDict

from canter.buffers.dataset import Dataset
from canter.buffers.episode import Episode
from canter.buffers.windows import Buffer, Draw
from canter.utils.matching import Alignment
from canter.utils.spec import Spec, Window

ADVICE = "Choose the same numbers with dataset.state and dataset.actions."


@dataclass
class _Reordered:
    buffer: Buffer
    alignment: Alignment

    def __len__(self) -> int:
        return len(self.buffer)

    def sample(self, window: Window, draw: Draw) -> TensorDict:
        batch = self.buffer.sample(window, draw)
        observation = self.alignment.observation(dict(batch["observation"].items()))
        return batch.set("observation", observation).set("action", self.alignment.to_wanted(batch["action"]))


class AlignedDataset:
    def __init__(self, dataset: Dataset, wanted: Spec | None, whose: str) -> None:
        self.source = dataset
        self.alignment = Alignment(wanted or dataset.spec, dataset.spec, (whose, "the dataset"), ADVICE)
        self.spec, self.train, self.valid = self.alignment.spec, dataset.train, dataset.valid
        if self.alignment.orders:
            self.train = _Reordered(dataset.train, self.alignment)
            self.valid = None if dataset.valid is None else _Reordered(dataset.valid, self.alignment)

    def episodes(self, split: str) -> Iterator[Episode]:
        for episode in self.source.episodes(split):
            observations = self.alignment.observation(episode.observations)
            yield replace(episode, observations=observations, action=self.alignment.to_wanted(episode.action))
