"""Building the parts of a run from its config, and refusing what cannot work before any of it starts."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from canter.agents.base import Agent
from canter.agents.config import AgentConfig, RLConfig
from canter.buffers.dataset import Dataset, open_dataset
from canter.buffers.mix import Mix
from canter.buffers.replay import row_bytes
from canter.buffers.windows import Buffer
from canter.cfgs.resolve import collects
from canter.cfgs.train import TrainConfig
from canter.envs.env import Env
from canter.envs.operators import operate
from canter.evaluation.rollouts import Evaluator
from canter.logs.videos import VideoRecorder
from canter.training.batches import Batches
from canter.training.collector import Collector
from canter.training.experience import Budget, Experience, ExperienceSource, Progress
from canter.training.matching import check_match
from canter.training.ranks import Ranks
from canter.utils.devices import has_compiler, has_fast_bf16, memory_limit, reuse_freed_memory
from canter.utils.errors import CanterError
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from canter.remote.server import Server
    from canter.remote.settings import Robot

# `auto` goes by the work of a run: its updates times the agent's weights times the batch size, where an
# update of small networks counts as SMALL_UPDATE, because its time goes to overhead that compiling removes.
SMALL_UPDATE = 2e8
WORTH_COMPILING = 4e12
# Casting to bf16 costs a smaller update more than its products gain. Compiling fuses the casts away.
WORTH_CASTING, WORTH_CASTING_COMPILED = 2e8, 6e7


def build_agent(cfg: AgentConfig, spec: Spec) -> Agent:
    with torch.device(cfg.device):
        return cfg.build(spec)


class Parts:
    def __init__(self, cfg: TrainConfig, ranks: Ranks, cleanup: ExitStack) -> None:
        """Also replaces the `auto` settings of `cfg` by what they mean here."""
        self.cfg, self.ranks, self.progress = cfg, ranks, Progress()
        self._check_ranks()
        self.dataset: Dataset | None = None
        if cfg.dataset.given:
            self.dataset = open_dataset(cfg.dataset, isinstance(cfg.agent, RLConfig), cfg.agent.obs_types)
        server = self._open_server(cleanup)
        self.env = None if server and cfg.env.real else self._open_env(cleanup)
        self._task: Env | Robot | None = server.meet_robot() if server and cfg.env.real else self.env
        spec = self._spec()
        decisions = self._planned_decisions()
        self._check_memory(spec, decisions)

        torch.manual_seed(cfg.seed)
        self.agent = build_agent(cfg.agent, spec)
        self.agent.planned_updates = cfg.offline_steps
        self._resolve_auto(decisions)
        if cfg.device == "cpu":
            reuse_freed_memory()

        self.experience = Experience(cfg, self.agent, self.progress, expected_rows=int(1.05 * decisions) + 2)
        self.batches = Batches(self._buffer(), self.agent.window, cfg.agent.batch_size, cfg.seed, ranks)
        self.videos = VideoRecorder(Path(str(cfg.run_dir), "videos"), cfg.keep_videos)
        self.source = ExperienceSource(self.experience)
        if server is not None:
            from canter.remote.learner import Learner

            self.source = Learner(self.experience, server)
        elif self.env is not None and collects(cfg):
            if cfg.operator is not None:
                operate(self.env, cfg.operator)
            self.source = Collector(self.experience, self.env, self.videos)
        self.evaluator = Evaluator(cfg, self.agent, self.videos, self.env if cfg.env.real else None)
        for part in (self.videos, self.source, self.evaluator):
            cleanup.callback(part.close)

    @property
    def completion(self) -> Budget:
        """Of the current phase."""
        if self.progress.update < self.cfg.offline_steps or not collects(self.cfg):
            return Budget(self.progress.update, self.cfg.offline_steps, "updates")
        return self.experience.budget

    @property
    def is_spent(self) -> bool:
        return self.experience.complete and self.progress.update >= self.source.allowed_updates()

    def _check_ranks(self) -> None:
        cfg, count = self.cfg, self.ranks.count
        if count > 1 and collects(cfg):
            raise CanterError(
                "Several processes can share only offline training. Start one, or set num_episodes=0."
            )
        if count > 1 and cfg.compile is True:
            raise CanterError("compile=true works only in a single process. Set compile=false.")
        if cfg.agent.batch_size % (count * (parts := getattr(cfg.agent, "accumulate", 1))) and parts > 1:
            raise CanterError(
                f"agent.batch_size={cfg.agent.batch_size} does not divide into agent.accumulate={parts} parts "
                f"on each of {count} processes."
            )
        if cfg.agent.batch_size % count:
            raise CanterError(
                f"agent.batch_size={cfg.agent.batch_size} does not divide among {count} processes."
            )

    def _open_server(self, cleanup: ExitStack) -> "Server | None":
        if not (self.cfg.learner.serves and collects(self.cfg)):
            return None
        from canter.remote.server import Server

        server = Server(self.cfg)
        cleanup.callback(server.close)
        return server

    def _open_env(self, cleanup: ExitStack) -> Env | None:
        cfg = self.cfg
        if cfg.env.simulator == "none" or not self.ranks.is_main:
            return None
        if self.dataset is not None:
            seen = cfg.agent.observed(self.dataset.spec)
            state = [str(column) for column in self.dataset.parts[0].shaping.vectors.get("state", [])]
            cfg.env.adopt(seen, self.dataset.env_args and {**self.dataset.env_args, "state": state})
            pixels = any(feature.is_image for feature in seen.observations.values())
        else:
            pixels = cfg.agent.asks_for_pixels
        env = Env(cfg.env, pixels=pixels)
        cleanup.callback(env.close)
        return env

    def _spec(self) -> Spec:
        cfg = self.cfg
        if self.dataset is not None and self._task is not None:
            check_match(cfg.agent.observed(self.dataset.spec), self._task.task_spec, cfg.env.label)
        if self._task is not None and isinstance(cfg.agent, RLConfig) and self.ranks.count == 1:
            stats = {} if self.dataset is None else self.dataset.spec.stats
            return replace(self._task.task_spec.select(cfg.agent.obs_types), stats=stats)
        assert self.dataset is not None
        return self.dataset.spec

    def _planned_decisions(self) -> int:
        """The most that the budget can come to."""
        cfg = self.cfg
        if self._task is None or not collects(cfg):
            return 0
        if cfg.num_steps is not None:
            return -(-cfg.num_steps // cfg.env.action_repeat)
        return cfg.num_episodes * -(-self._task.max_episode_steps // cfg.env.action_repeat)

    def _check_memory(self, spec: Spec, decisions: int) -> None:
        rows, size, memory = min(self.cfg.buffer_size, decisions), row_bytes(spec), memory_limit()
        if rows * size > 0.9 * memory:
            raise CanterError(
                f"The replay buffer would grow to {rows * size / 1e9:.1f} GB ({rows:,} observations), but there "
                f"are {memory / 1e9:.1f} GB of memory. Set buffer_size={int(0.7 * memory / size)} or less."
            )

    def _resolve_auto(self, decisions: int) -> None:
        cfg = self.cfg
        per_update = cfg.agent.batch_size * sum(weight.numel() for weight in self.agent.parameters())
        if cfg.compile == "auto":
            updates = cfg.offline_steps + (decisions and decisions * cfg.agent.utd_ratio)
            pays = updates * max(per_update, SMALL_UPDATE) >= WORTH_COMPILING
            possible = has_compiler() and cfg.device == "cpu" and self.ranks.count == 1
            cfg.compile = cfg.agent.compile = pays and possible and self.agent.gains_from_compiling
        if cfg.precision == "auto":
            faster = per_update > (WORTH_CASTING_COMPILED if cfg.compile else WORTH_CASTING)
            cfg.precision = cfg.agent.precision = "bf16" if faster and has_fast_bf16(cfg.device) else "fp32"

    def _buffer(self) -> Buffer:
        online, interventions = self.experience.online, self.experience.interventions
        if self.dataset is not None and not collects(self.cfg):
            return self.dataset.train
        demonstrations = interventions if self.dataset is None else Mix([self.dataset.train, interventions])
        return Mix([online, demonstrations], [1 - self.cfg.demo_share, self.cfg.demo_share])
