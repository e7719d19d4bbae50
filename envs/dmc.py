"""The DeepMind Control suite (Tassa et al., 2018)."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from canter.envs.base import Diverged, EnvConfig, Observation, Outcome, Simulator
from canter.envs.observations import Layout
from canter.envs.rendering import require_opengl, without_opengl
from canter.utils.errors import unknown
from canter.utils.options import option

# Listed here, so that naming and checking a task does not wait for MuJoCo to load.
TASKS = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "cheetah": "run",
    "dog": "stand walk trot run fetch",
    "finger": "spin turn_easy turn_hard",
    "fish": "upright swim",
    "hopper": "stand hop",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run",
    "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "walk run escape fetch",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}
SHORT_DOMAINS = {"ball_in_cup": "cup"}
LQR_ACTION_LIMIT = 5.0  # lqr's controls are unbounded; every other task's lie within this

_preloaded: dict[str, Future[Any]] = {}


def short_name(domain: str, task: str) -> str:
    return f"{SHORT_DOMAINS.get(domain, domain)}-{task}".replace("_", "-").lower()


@dataclass
class DMControlConfig(EnvConfig):
    is_costly = True

    action_repeat: int = option(2, "Simulator steps per decision; their rewards are summed.", ge=1)
    max_episode_steps: int | None = option(1000, "Time limit in simulator steps.", ge=1)
    image_size: int = option(64, "Height and width of `pixels`.", ge=8, le=480)

    @property
    def domain(self) -> str:
        return {short: domain for domain, short in SHORT_DOMAINS.items()}.get(self.name, self.name)

    @property
    def label(self) -> str:
        return short_name(self.name, self.task)

    def check(self) -> None:
        if self.domain not in TASKS:
            raise unknown("env_name", self.name, TASKS)
        if self.task not in TASKS[self.domain].split():
            raise unknown(f"task_name of {self.name}", self.task, TASKS[self.domain].split())

    def preload(self) -> None:
        # MuJoCo takes over a second to compile the dog, and leaves Python free meanwhile.
        _preloaded[self.label] = ThreadPoolExecutor(1).submit(_loader(self))

    def make(self, pixels: bool) -> Simulator:
        return DMControl(self, pixels)


def _loader(cfg: DMControlConfig) -> Callable[[], Any]:
    with without_opengl():
        from dm_control import suite

    return partial(suite.load, cfg.domain, cfg.task, task_kwargs={"random": 0})


class DMControl(Simulator):
    """Steps the task and its physics directly, so that a repeated action builds only one observation."""

    gives_plain_images = True

    def __init__(self, cfg: DMControlConfig, pixels: bool) -> None:
        self.env = _preloaded.pop(cfg.label).result() if cfg.label in _preloaded else _loader(cfg)()
        from dm_control.rl.control import PhysicsError

        self._error = PhysicsError
        self.task, self.physics = self.env.task, self.env.physics
        self.substeps = round(self.env.control_timestep() / self.physics.timestep())
        self.fps = 1 / self.env.control_timestep()
        bounds = self.env.action_spec()
        self.action_low = np.maximum(bounds.minimum, -LQR_ACTION_LIMIT).astype(np.float32)
        self.action_high = np.minimum(bounds.maximum, LQR_ACTION_LIMIT).astype(np.float32)
        self.image_size = cfg.image_size if pixels else None
        self.camera = 2 if cfg.domain == "quadruped" else 0  # the camera that follows the body
        self.layout: Layout | None = None
        self._drawing = False
        # quadruped-escape asks for a render context at every reset, to upload its terrain if there is one.
        base = type(self.physics)
        contexts = property(lambda physics: base.contexts.fget(physics) if self._drawing else None)
        self.physics.__class__ = type(base.__name__, (base,), {"contexts": contexts})

    def reset(self, seed: int) -> None:
        self.task.random.seed(seed)
        self.env.reset()

    def step(self, action: np.ndarray) -> Outcome:
        task, physics = self.task, self.physics
        task.before_step(action, physics)
        try:
            physics.step(self.substeps)
        except self._error as error:
            raise Diverged from error
        task.after_step(physics)
        return Outcome(float(task.get_reward(physics)), terminated=task.get_termination(physics) is not None)

    def observe(self) -> Observation:
        raw = self.task.get_observation(self.physics)
        if self.layout is None:
            self.layout = Layout(raw, any_images=False)
            self.names = self.layout.names
        observation = self.layout(raw)
        if self.image_size:
            observation["pixels"] = self._draw(self.image_size, self.image_size).copy()
        return observation

    def render(self) -> np.ndarray:
        return self._draw(240, 320)

    def _draw(self, height: int, width: int) -> Any:
        if not self._drawing:
            require_opengl()
            self._drawing = True
        return self.physics.render(height, width, self.camera)

    def close(self) -> None:
        self.physics.free()  # otherwise dm_control prints tracebacks at exit
