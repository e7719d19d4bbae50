"""Everything that a run must remember, to and from checkpoints."""

import dataclasses
from pathlib import Path

from torch import Tensor

from canter.agents.common.attributes import Attributes
from canter.buffers.dataset import Dataset
from canter.logs.averages import Averages
from canter.runs.checkpoints import Checkpoints, Snapshot
from canter.runs.folder import RunFolder
from canter.runs.packing import pack, unpack
from canter.runs.run import BEST_BY
from canter.runs.weights import load_weights, policy_tensors, tensors_of, without_attributes
from canter.training.experience import Experience, ExperienceSource
from canter.training.ranks import Ranks
from canter.utils.devices import random_state, set_random_state
from canter.utils.errors import CanterError


class TrainingState:
    def __init__(
        self,
        experience: Experience,
        source: ExperienceSource,
        dataset: Dataset | None,
        ranks: Ranks,
    ) -> None:
        """The agent must be as it was built, since only what changes from now on is saved."""
        self.experience, self.source, self.dataset, self.ranks = experience, source, dataset, ranks
        self.folder: RunFolder | None = None  # only rank 0 gets one to write to
        self.cfg, self.agent, self.progress = experience.cfg, experience.agent, experience.progress
        self.checkpoints = Checkpoints(Path(str(self.cfg.run_dir)))
        self.attributes, self.averages = Attributes(self.agent), Averages(ranks)
        self._of_policy = Attributes(self.agent.policy)
        self.best: dict[str, list[float]] = {}
        self.links: dict[str, int] = {}
        self.metrics_size = 0

    def note_scores(self, row: dict[str, float]) -> None:
        """Make the next checkpoint the best by each metric in which `row` is as good as any before."""
        for name, (metric, more_is_better) in BEST_BY.items():
            if metric in row:  # the return breaks ties, which are common in success rates
                score = [
                    row[metric] if more_is_better else -row[metric],
                    row.get("eval/episodic_return", 0.0),
                ]
                if score >= self.best.get(name, score):
                    self.best[name], self.links[name] = score, self.progress.update
        if self.best:
            self.links["best"] = next(self.links[name] for name in BEST_BY if name in self.links)

    def check_finite(self) -> None:
        update = self.progress.update
        self.averages.fetch(update)
        for name, tensor in tensors_of(self.agent).items():
            if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
                raise CanterError(
                    f"{name} is not finite at update {update}, so training has diverged. The last good "
                    "checkpoint is kept. Try a lower learning rate, or precision=fp32."
                )

    def save(self, metrics_size: int) -> None:
        """`metrics_size` is how much of metrics.jsonl belongs to this checkpoint."""
        if self.folder is None:
            return
        agent, random = self.agent, random_state(self.agent.device)
        training = {key: value for key, value in tensors_of(agent).items() if not key.startswith("policy.")}
        training |= {f"random.{kind}": random.pop(kind) for kind in ("cpu", "cuda") if kind in random}
        packed: dict[str, Tensor] = {}
        state = {
            "metrics_size": metrics_size,
            "progress": dataclasses.asdict(self.progress),
            "agent": agent.counters,
            "attributes": self.attributes.state(),
            "random": random,
            "experience": self.experience.buffers.state(),
            "source": {type(self.source).__name__: self.source.state()},
            "averages": self.averages.totals,
            "best": self.best,
            "dataset": self.dataset and self.dataset.fingerprint,
        }
        try:
            state = pack(state, packed)
        except TypeError as error:
            raise CanterError(f"The agent's counters or optimisers cannot be saved: {error}.") from error
        snapshot = Snapshot(policy_tensors(self._of_policy), training | packed, state, self.links)
        self.checkpoints.save(self.progress.update, snapshot, self.experience.replays)
        self.source.saved()
        self.checkpoints.prune(self.cfg.keep_checkpoints, self.cfg.checkpoint_at)
        self.folder.update(progress=self.experience.completion._asdict())

    def restore(self) -> bool:
        """Load the newest whole checkpoint, if the run has got as far as saving one."""
        agent = self.agent
        if self.folder is not None:
            self.checkpoints.tidy()
        self.ranks.highest(0)
        found = self.checkpoints.newest()
        self.ranks.highest(0)  # every rank has read before rank 0 moves anything
        if found is None:
            return False
        number, snapshot = found
        state, tensors = unpack(snapshot.state, snapshot.training, agent.device), snapshot.training
        if not (self.dataset.matches(state["dataset"]) if self.dataset else state["dataset"] is None):
            paths = " and ".join(f"{part}.path" for part in self.cfg.dataset.parts)
            raise CanterError(f"The dataset has changed since this run began. Set {paths} to the original.")
        weights = {key: value for key, value in tensors.items() if not key.startswith(("random.", "packed."))}
        weights |= {f"policy.{key}": value for key, value in without_attributes(snapshot.policy).items()}
        load_weights(agent, weights, self.checkpoints.dir / str(number))
        self.attributes.restore(state.get("attributes", []))
        agent.counters.update(state["agent"])
        vars(self.progress).update(state["progress"])
        for name, replay in self.experience.replays.items():
            self.checkpoints.fill(name, replay)
        self.experience.buffers.restore(state["experience"])
        if (name := type(self.source).__name__) in state["source"]:
            self.source.restore(state["source"][name])
        random = {
            key.removeprefix("random."): value for key, value in tensors.items() if key.startswith("random.")
        }
        set_random_state(
            random | state.get("random", {}), agent.device
        )  # last, since a simulator may have drawn
        self.averages.totals, self.best, self.links = state["averages"], state["best"], snapshot.links
        self.metrics_size = state["metrics_size"]
        if self.folder is not None:
            self.checkpoints.set_aside_after(number)
            self.checkpoints.link(number, self.links)
        return True
