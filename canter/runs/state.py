"""Everything that a run must remember, to and from checkpoints."""

import dataclasses
from pathlib import Path

from canter.logs.averages import Averages
from canter.logs.logger import Logger
from canter.runs.checkpoints import Checkpoints, Snapshot
from canter.runs.folder import RunFolder
from canter.runs.run import BEST_BY
from canter.runs.weights import load_weights
from canter.training.parts import Parts
from canter.utils.devices import generators
from canter.utils.errors import CanterError


class TrainingState:
    def __init__(self, parts: Parts, run_dir: Path, folder: RunFolder | None) -> None:
        """Only rank 0 has a folder to write to."""
        self.parts, self.folder = parts, folder
        self.checkpoints = Checkpoints(run_dir)
        self.averages = Averages(parts.ranks)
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
                    self.best[name], self.links[name] = score, self.parts.progress.update
        if self.best:
            self.links["best"] = next(self.links[name] for name in BEST_BY if name in self.links)

    def check_finite(self) -> None:
        update = self.parts.progress.update
        self.averages.fetch(update)
        for name, tensor in self.parts.agent.state_dict().items():
            if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
                raise CanterError(
                    f"{name} is not finite at update {update}, so training has diverged. The last good "
                    "checkpoint is kept. Try a lower learning rate, or precision=fp32."
                )

    def save(self, logger: Logger | None) -> None:
        self.check_finite()
        if self.folder is None or logger is None:
            return
        parts, agent = self.parts, self.parts.agent
        training = {key: value for key, value in agent.state_dict().items() if not key.startswith("policy.")}
        training |= {f"random.{kind}": each.get_state() for kind, each in generators(agent.device).items()}
        state = {
            "metrics_size": logger.sync(),
            "progress": dataclasses.asdict(parts.progress),
            "agent": agent.counters,
            "experience": parts.experience.state(),
            "source": {type(parts.source).__name__: parts.source.state()},
            "averages": self.averages.totals,
            "best": self.best,
            "dataset": parts.dataset and parts.dataset.fingerprint,
        }
        snapshot = Snapshot(agent.policy.state_dict(), training, state, self.links)
        self.checkpoints.save(parts.progress.update, snapshot, parts.experience.replays)
        parts.source.saved()
        self.checkpoints.prune(parts.cfg.keep_checkpoints, parts.cfg.checkpoint_at)
        self.folder.update(progress=parts.completion._asdict())

    def restore(self) -> bool:
        """Load the newest whole checkpoint, if the run has got as far as saving one."""
        parts, agent = self.parts, self.parts.agent
        if self.folder is not None:
            self.checkpoints.tidy()
        parts.ranks.highest(0)
        found = self.checkpoints.newest()
        parts.ranks.highest(0)  # every rank has read before rank 0 moves anything
        if found is None:
            return False
        number, snapshot = found
        state, training = snapshot.state, snapshot.training
        if state["dataset"] != (parts.dataset and parts.dataset.fingerprint):
            raise CanterError(
                "The dataset has changed since this run began. Set dataset.path to the original."
            )
        for kind in ("cpu", "cuda"):  # the run may have moved to or from a GPU
            saved, generator = training.pop(f"random.{kind}", None), generators(agent.device).get(kind)
            if saved is not None and generator is not None:
                generator.set_state(saved)
        policy = {f"policy.{key}": value for key, value in snapshot.policy.items()}
        load_weights(agent, training | policy, self.checkpoints.dir / str(number))
        agent.counters.update(state["agent"])
        vars(parts.progress).update(state["progress"])
        for name, replay in parts.experience.replays.items():
            self.checkpoints.fill(name, replay)
        parts.experience.restore(state["experience"])
        if (name := type(parts.source).__name__) in state["source"]:
            parts.source.restore(state["source"][name])
        else:
            parts.experience.cut()
        self.averages.totals, self.best, self.links = state["averages"], state["best"], snapshot.links
        self.metrics_size = state["metrics_size"]
        if self.folder is not None:
            self.checkpoints.set_aside_after(number)
            self.checkpoints.link(number, self.links)
        return True
