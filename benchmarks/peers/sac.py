"""Train Stable-Baselines3's or SBX's SAC, at its defaults, on a DeepMind Control task. Runs in the peers' venv.

Prints one JSON row per `--every` steps, with the mean return on canter's evaluation seeds.
"""

import argparse
import json
import os

os.environ["MUJOCO_GL"] = "disable"

import gymnasium as gym
import numpy as np
from dm_control import suite

REPEAT, EVAL_SEED = 2, 100_000


class Task(gym.Env):
    """As thin a wrapper as a peer's user could write."""

    def __init__(self, name):
        self.env = suite.load(*name.split("-"), environment_kwargs={"flat_observation": True})
        bounds, size = self.env.action_spec(), self.env.observation_spec()["observations"].shape
        self.action_space = gym.spaces.Box(bounds.minimum.astype("f"), bounds.maximum.astype("f"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, size)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed)
        return self.env.reset().observation["observations"].astype("f"), {}

    def step(self, action):
        reward = 0.0
        for _ in range(REPEAT):
            result = self.env.step(action)
            reward += result.reward
        return result.observation["observations"].astype("f"), reward, False, result.last(), {}


def score(model, tasks):
    observations = [task.reset(EVAL_SEED + index)[0] for index, task in enumerate(tasks)]
    total, over = 0.0, [False]
    while not over[0]:
        actions = model.predict(np.array(observations), deterministic=True)[0]
        observations, rewards, _, over, _ = zip(*map(Task.step, tasks, actions), strict=True)
        total += np.mean(rewards)
    return float(total)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=["sb3", "sbx"])
    parser.add_argument("task")
    for name, default in {"seed": 1, "steps": 100_000, "every": 10_000, "episodes": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--until", type=float, default=np.inf, help="Stop at this return.")
    args = parser.parse_args()
    if args.peer == "sbx":
        from sbx import SAC
    else:
        from stable_baselines3 import SAC

    model = SAC("MlpPolicy", Task(args.task), seed=args.seed, device="cpu")
    tasks = []
    for step in range(args.every, args.steps + 1, args.every):
        model.learn(args.every // REPEAT, reset_num_timesteps=False)
        row = {"env_step": step, "return": 0.0}
        if args.episodes:
            tasks = tasks or [Task(args.task) for _ in range(args.episodes)]
            row["return"] = score(model, tasks)
        print(json.dumps(row), flush=True)
        if row["return"] >= args.until:
            break


if __name__ == "__main__":
    main()
