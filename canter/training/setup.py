"""Building the parts of a run from its config, and refusing what cannot work before any of it starts.

What depends on the machine, the dataset or the environment is resolved here. Each part gets a frozen config.
"""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from canter.agents.base import Agent
from canter.agents.common.building import build_agent, check_can_learn
from canter.agents.common.purity import is_recordable
from canter.buffers.aligned import AlignedDataset
from canter.buffers.dataset import open_dataset
from canter.buffers.mix import Mix
from canter.buffers.replay import Replay, row_bytes
from canter.buffers.windows import Buffer
from canter.cfgs.resolve import collects
from canter.cfgs.train import TrainConfig
from canter.envs.env import Env
from canter.envs.operators import operate
from canter.evaluation.evaluator import Evaluator
from canter.logs.videos import VideoRecorder
from canter.runs.finetuning import continued
from canter.training.acting import RAMP_UPDATES
from canter.training.batches import Batches
from canter.training.collector import Collector
from canter.training.experience import Experience, ExperienceSource, Progress
from canter.training.ranks import Ranks
from canter.utils.devices import has_compiler, has_fast_bf16, memory_limit
from canter.utils.errors import CanterError
from canter.utils.matching import check_match
from canter.utils.options import frozen, thawed
from canter.utils.spec import Spec

if TYPE_CHECKING:
    from canter.remote.server import Server
    from canter.remote.settings import Robot

log = logging.getLogger(__name__)

# `auto` goes by the work of a run: its updates times the agent's weights times the batch size, where an
# update of small networks counts as SMALL_UPDATE, because its time goes to overhead that compiling removes.
SMALL_UPDATE = 2e8
WORTH_COMPILING = 4e12
# Casting to bf16 costs a smaller update more than its products gain. Compiling fuses the casts away.
WORTH_CASTING, WORTH_CASTING_COMPILED = 2e8, 6e7
ROWS_PER_ENV = 16  # the least that the replay buffer must hold


class Parts(NamedTuple):
    cfg: TrainConfig  # resolved and frozen
    agent: Agent
    dataset: AlignedDataset | None
    experience: Experience
    source: ExperienceSource
    batches: Batches
    evaluator: Evaluator
    videos: VideoRecorder


def set_up(asked: TrainConfig, ranks: Ranks, cleanup: ExitStack, trained_on: Spec | None = None) -> Parts:
    """`trained_on` is the spec of the weights that will be loaded. Everything else takes the order of its names."""
    cfg = thawed(asked)
    _check_ranks(cfg, ranks.count)
    dataset = _open_dataset(cfg, trained_on)
    if (
        dataset is not None and trained_on is not None
    ):  # where the weights have no names, the dataset's decide
        trained_on = replace(trained_on, names=dataset.spec.names | trained_on.names)
    _resolve_env(cfg, dataset)
    server = _open_server(cfg, cleanup)
    env = None if server and cfg.env.real else _open_env(cfg, dataset, trained_on, ranks, cleanup)
    task: Env | Robot | None = env
    if server and cfg.env.real:
        task = server.meet_robot().aligned(trained_on or (dataset.spec if dataset else None))
    cfg.num_envs = env.count if env is not None and collects(cfg) else cfg.num_envs or 1
    spec = _spec(cfg, dataset, task and task.task_spec, trained_on, ranks)
    decisions = _planned_decisions(cfg, task and task.max_episode_steps)

    cfg.agent.adopt(spec)
    torch.manual_seed(cfg.seed)
    agent = build_agent(frozen(cfg.agent), spec)
    check_can_learn(agent)
    _resolve_speed(cfg, agent, decisions, ranks)
    cfg = frozen(cfg)
    agent.cfg, agent.planned_updates = cfg.agent, cfg.offline_steps
    _check_batch_fits(cfg, agent)

    online = _replay(cfg, agent.spec, decisions, env)
    experience = Experience(cfg, agent, Progress(), online, task and task.max_episode_steps)
    batches = Batches(_buffer(cfg, experience, dataset), agent.window, cfg.agent.batch_size, cfg.seed, ranks)
    videos = VideoRecorder(Path(str(cfg.run_dir), "videos"), cfg.keep_videos)
    source = ExperienceSource(experience)
    if server is not None:
        from canter.remote.learner import Learner

        source = Learner(experience, server)
    elif env is not None and collects(cfg):
        source = Collector(experience, env, videos)
    evaluator = Evaluator(cfg, agent, dataset, videos, env if cfg.env.real else None)
    for part in (videos, source, evaluator):
        cleanup.callback(part.close)
    return Parts(cfg, agent, dataset, experience, source, batches, evaluator, videos)


def _check_ranks(cfg: TrainConfig, count: int) -> None:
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
        raise CanterError(f"agent.batch_size={cfg.agent.batch_size} does not divide among {count} processes.")


def _open_dataset(cfg: TrainConfig, trained_on: Spec | None) -> AlignedDataset | None:
    if not cfg.dataset.given:
        return None
    dataset = open_dataset(frozen(cfg.dataset), cfg.agent.needs_rewards, cfg.agent.all_obs_types)
    return AlignedDataset(dataset, trained_on, "the saved policy")


def _resolve_env(cfg: TrainConfig, dataset: AlignedDataset | None) -> None:
    cfg.env.keep_apart(cfg.agent.all_obs_types or [])
    if cfg.env.real and cfg.env.ramp_updates is None:
        cfg.env.ramp_updates = RAMP_UPDATES if cfg.checkpoint is None and cfg.agent.needs_rewards else 0
    if dataset is not None and cfg.env.simulator != "none":
        state = [str(column) for column in dataset.source.parts[0].shaping.vectors.get("state", [])]
        env_args = dataset.source.env_args
        cfg.env.adopt(cfg.agent.observed(dataset.spec), env_args and {**env_args, "state": state})


def _open_server(cfg: TrainConfig, cleanup: ExitStack) -> "Server | None":
    if not (cfg.learner.serves and collects(cfg)):
        return None
    from canter.remote.server import Server

    server = Server(frozen(cfg))
    cleanup.callback(server.close)
    return server


def _open_env(
    cfg: TrainConfig,
    dataset: AlignedDataset | None,
    trained_on: Spec | None,
    ranks: Ranks,
    cleanup: ExitStack,
) -> Env | None:
    if cfg.env.simulator == "none" or not ranks.is_main:
        return None
    seen = dataset and cfg.agent.observed(dataset.spec)
    pixels = any(each.is_image for each in seen.observations.values()) if seen else cfg.agent.asks_for_pixels
    acts_here = collects(cfg) and not cfg.learner.serves
    count, workers = (cfg.num_envs, cfg.env_workers) if acts_here else (1, 0)
    env = Env(frozen(cfg.env), count, pixels, workers)
    cleanup.callback(env.close)
    if collects(cfg) and count not in (None, env.count):
        raise CanterError(
            f"{cfg.env.label} is a batch of {env.count} environments, but {count} is wanted. Give env.factory a "
            "parameter `num_envs`, or leave out the setting num_envs. An actor has one environment."
        )
    if wanted := trained_on or seen:
        env.align(wanted, "the dataset" if trained_on is None else "the saved policy")
    if cfg.env.real or (acts_here and (cfg.operator or cfg.learner.actor_hz)):
        operate(env, cfg.operator, cfg.learner.actor_hz or (wanted.fps if wanted and cfg.env.real else None))
    return env


def _spec(
    cfg: TrainConfig, dataset: AlignedDataset | None, task: Spec | None, trained_on: Spec | None, ranks: Ranks
) -> Spec:
    if dataset is not None and task is not None:
        check_match(cfg.agent.observed(dataset.spec), task, cfg.env.label)
    if task is not None and cfg.agent.needs_rewards and ranks.count == 1:
        spec = task.select(cfg.agent.all_obs_types)
        if dataset is not None:
            spec = replace(spec, stats=dataset.spec.stats, names=dataset.spec.names | spec.names)
        return continued(spec, trained_on, has_hard_bounds=True)
    assert dataset is not None
    # Where only the environment has names, they go for the dataset's numbers too, which matched it by position.
    spec = replace(dataset.spec, names=(task.names if task and ranks.count == 1 else {}) | dataset.spec.names)
    return continued(spec, trained_on, has_hard_bounds=False)


def _planned_decisions(cfg: TrainConfig, episode_steps: int | None) -> int:
    """The most that the budget can come to."""
    if episode_steps is None or not collects(cfg):
        return 0
    others = (cfg.num_envs or 1) - 1  # which are on their way when the budget is met
    if cfg.num_steps is not None:
        return math.ceil(cfg.num_steps / cfg.env.action_repeat) + others
    return (cfg.num_episodes + others) * math.ceil(episode_steps / cfg.env.action_repeat)


def _resolve_speed(cfg: TrainConfig, agent: Agent, decisions: int, ranks: Ranks) -> None:
    per_update = cfg.agent.batch_size * sum(weight.numel() for weight in agent.parameters())
    if cfg.compile is True and not is_recordable(type(agent)):
        log.warning(
            f"{type(agent).__name__} marks no step `@pure`, so compile=true leaves its update as it is."
        )
    if cfg.env.real and collects(cfg) and not cfg.learner.serves:
        if cfg.compile is True:
            log.warning(
                "Nothing is compiled beside a real robot, which would stall. Give it an actor of its own."
            )
        cfg.compile = cfg.agent.compile = False
    if cfg.compile == "auto":
        updates = cfg.offline_steps + (decisions and decisions * cfg.agent.utd_ratio)
        pays = updates * max(per_update, SMALL_UPDATE) >= WORTH_COMPILING and agent.gains_from_compiling
        possible = has_compiler() and cfg.device == "cpu" and ranks.count == 1 and is_recordable(type(agent))
        cfg.compile = cfg.agent.compile = pays and possible
    if cfg.precision == "auto":
        faster = per_update > (WORTH_CASTING_COMPILED if cfg.compile else WORTH_CASTING)
        cfg.precision = cfg.agent.precision = "bf16" if faster and has_fast_bf16(cfg.device) else "fp32"


def _check_batch_fits(cfg: TrainConfig, agent: Agent) -> None:
    window, size = agent.window, cfg.agent.batch_size
    if (needed := size * len(window.observe_at) * window.history * row_bytes(agent.spec)) > memory_limit():
        raise CanterError(
            f"A batch of agent.batch_size={size} takes {needed / 1e9:.0f} GB, more than this machine has."
        )


def _replay(cfg: TrainConfig, spec: Spec, decisions: int, env: Env | None) -> Replay:
    count = cfg.num_envs or 1
    if cfg.buffer_size < ROWS_PER_ENV * count:
        raise CanterError(f"num_envs={count} needs a buffer_size of at least {ROWS_PER_ENV * count}.")
    simulates_there = env is not None and env.batch.device != "cpu"
    device = (
        cfg.device
        if cfg.buffer_device == "learner" or (cfg.buffer_device == "auto" and simulates_there)
        else "cpu"
    )
    rows, size = min(cfg.buffer_size, decisions), row_bytes(spec)
    on_gpu = device.startswith("cuda")
    memory = torch.cuda.mem_get_info(device)[0] if on_gpu else memory_limit()
    if rows * size > 0.9 * memory:
        raise CanterError(
            f"The replay buffer would grow to {rows * size / 1e9:.1f} GB ({rows:,} observations), but there are "
            f"{memory / 1e9:.1f} GB of memory. Set buffer_size={int(0.7 * memory / size)} or less"
            + (", or buffer_device=cpu." if on_gpu else ".")
        )
    return Replay(
        spec, cfg.buffer_size, int(1.05 * decisions) + 2 * count, device, getattr(cfg.agent, "recency", 0)
    )


def _buffer(cfg: TrainConfig, experience: Experience, dataset: AlignedDataset | None) -> Buffer:
    if dataset is not None and not collects(cfg):
        return dataset.train
    demonstrations = (
        experience.interventions if dataset is None else Mix([dataset.train, experience.interventions])
    )
    return Mix([experience.online, demonstrations], [1 - cfg.demo_share, cfg.demo_share])
