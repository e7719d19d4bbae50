"""The evaluations during a run."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDict

from canter.agents.base import Agent
from canter.agents.common.controller import evaluating
from canter.agents.common.dormancy import dormant_ratio
from canter.buffers.aligned import AlignedDataset
from canter.cfgs.resolve import changed_env
from canter.cfgs.train import TrainConfig
from canter.envs.env import Env
from canter.evaluation.rollouts import open_env, play, scores
from canter.logs.videos import VideoRecorder
from canter.utils.devices import own_randomness
from canter.utils.errors import CanterError


class Evaluator:
    """Its environments open on first use, so that training starts sooner. `robot` is the real one, if it is here."""

    def __init__(
        self,
        cfg: TrainConfig,
        agent: Agent,
        dataset: AlignedDataset | None,
        videos: VideoRecorder,
        robot: Env | None,
    ) -> None:
        self.cfg, self.agent, self.dataset, self.videos, self._robot = cfg, agent, dataset, videos, robot
        self.on_figure: Callable[[str, Path], None] = lambda name, path: None
        self.configs = {f"eval_{name}": changed_env(cfg, changes) for name, changes in cfg.eval_envs.items()}
        if cfg.env.simulator == "none" or not cfg.num_eval_episodes:
            self.configs = {}
        for name, env_cfg in self.configs.items():
            setting = f"eval_envs.{name.removeprefix('eval_')}"
            if env_cfg.real:
                raise CanterError(
                    f"{setting} is a real robot, which is opened only once. Only `env` may be one."
                )
            open_env(cfg, env_cfg, agent.policy.input_spec, 1, setting).close()  # so that it fails now
        if cfg.env.simulator != "none" and cfg.num_eval_episodes and (robot is not None or not cfg.env.real):
            self.configs = {"eval": cfg.env, **self.configs}
        self._envs: dict[str, Env] = {} if robot is None else {"eval": robot}

    def play(self, update: int) -> dict[str, float]:
        cfg, policy, row = self.cfg, self.agent.policy, dict[str, float]()
        for name, env_cfg in self.configs.items():
            if name not in self._envs:
                with own_randomness(cfg.eval_seed, self.agent.device):  # a simulator may draw as it is made
                    self._envs[name] = open_env(cfg, env_cfg, policy.input_spec, cfg.num_eval_episodes)
            env, start = self._envs[name], time.perf_counter()
            if cfg.capture_eval_video:
                self.videos.start(name, update, env)
            seeds = range(cfg.eval_seed, cfg.eval_seed + cfg.num_eval_episodes)
            episodes = play(
                policy, env, seeds, cfg.eval_stop_on_success, update, [partial(self.videos.film, name)]
            )
            row |= {f"{name}/{measure}": float(values.mean()) for measure, values in scores(episodes).items()}
            row[f"time/{name}_s"] = time.perf_counter() - start
        return row

    def inspect(self, update: int, batch: TensorDict) -> dict[str, float]:
        """Validation and the agent's own diagnostics. `batch` is one that it might train on."""
        cfg, agent, row = self.cfg, self.agent, dict[str, float]()
        with own_randomness(cfg.eval_seed, agent.device), torch.no_grad(), evaluating(agent.policy):
            if agent.validates and self.dataset is not None:
                from canter.evaluation.validation import validate  # matplotlib would delay the first step

                row |= validate(cfg, agent, self.dataset, batch, update, self.on_figure)
            row |= {f"train/{name}": float(value) for name, value in agent.diagnose(batch).items()}
            if cfg.log_dormant_neuron_ratio:
                row["train/dormant_neuron_ratio"] = dormant_ratio(agent, lambda: agent.diagnose(batch))
        return row

    def close(self) -> None:
        for env in self._envs.values():
            if env is not self._robot:
                env.close()
