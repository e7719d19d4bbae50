"""Meta-World's manipulation tasks (Yu et al., 2019), with the goal in the observation."""

from dataclasses import dataclass

import numpy as np

from canter.envs.base import Diverged, Outcome, Simulator
from canter.envs.gym import Gym, GymConfig
from canter.envs.rendering import without_opengl
from canter.utils.errors import require, unknown
from canter.utils.options import option


@dataclass
class MetaWorldConfig(GymConfig):
    is_costly = True

    name: str = option("", "The name in run folders and reports.")
    task: str = option("reach", "The task, without its `-v3`.")
    action_repeat: int = option(2, "Simulator steps per decision; their rewards are summed.", ge=1)
    max_episode_steps: int | None = option(200, "Time limit in simulator steps.", ge=1, le=500)

    def make(self, pixels: bool) -> Simulator:
        with without_opengl():
            classes = require("metaworld.env_dict", "metaworld").ALL_V3_ENVIRONMENTS
        tasks = {name.removesuffix("-v3"): build for name, build in classes.items()}
        if (build := tasks.get(self.task.removesuffix("-v3"))) is None:
            raise unknown("Meta-World task", self.task, tasks)
        env = build(**{"camera_name": "corner", "height": 240, "width": 320, **self.kwargs})
        # What Meta-World's goal-observable classes set, except that each reset draws a new goal.
        env._partially_observable, env._freeze_rand_vec = False, False
        env._set_task_called = env.seeded_rand_vec = True
        env.__dict__.pop("sawyer_observation_space", None)  # cached with the goal hidden
        return MetaWorld(env, self, pixels, env.max_path_length)


class MetaWorld(Gym):
    def reset(self, seed: int) -> None:
        self.env.seed(seed)  # its `reset` ignores the seed
        super().reset(seed)

    def step(self, action: np.ndarray) -> Outcome:
        outcome = super().step(action)
        if self.env._did_see_sim_exception:
            raise Diverged
        return outcome

    def render(self) -> np.ndarray:
        return super().render()[::-1, ::-1]  # its corner cameras are mounted upside down
