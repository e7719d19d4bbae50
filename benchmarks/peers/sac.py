"""Train Stable-Baselines3's or SBX's SAC on a DeepMind Control task. Runs in the peers' venv.

Prints one JSON row per `--every` steps, with the mean return on canter's evaluation seeds.
"""

import argparse
import json
import os
import time

os.environ["MUJOCO_GL"] = "disable"

import gymnasium as gym
import numpy as np
from dm_control import suite

REPEAT, EVAL_SEED = 2, 100_000
# Those of `recipe=sac-quick` that SBX can express, which is all but the recency of replay.
TUNED = {
    **{"learning_rate": 3e-3, "tau": 0.1, "gamma": 0.98, "batch_size": 128, "ent_coef": "auto_0.1"},
    **{"train_freq": 4, "gradient_steps": 8, "policy_delay": 2, "learning_starts": 2000},
    "policy_kwargs": {"net_arch": {"pi": [128] * 2, "qf": [128] * 3}, "layer_norm": True, "n_critics": 1},
}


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
        seen, scaler = np.array(observations), model.get_vec_normalize_env()
        actions = model.predict(scaler.normalize_obs(seen) if scaler else seen, deterministic=True)[0]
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
    parser.add_argument("--tuned", action="store_true", help="SBX with `TUNED`, in place of its defaults.")
    args = parser.parse_args()
    if args.peer == "sbx":
        from sbx import SAC
    else:
        from stable_baselines3 import SAC

    if args.tuned:
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

        env = VecNormalize(DummyVecEnv([lambda: Task(args.task)] * 4), norm_reward=False)
        model = SAC("MlpPolicy", env, seed=args.seed, device="cpu", **TUNED)
    else:
        model = SAC("MlpPolicy", Task(args.task), seed=args.seed, device="cpu")
    tasks = []
    for step in range(args.every, args.steps + 1, args.every):
        model.learn(args.every // REPEAT, reset_num_timesteps=False)
        row, start = {"env_step": step, "return": 0.0}, time.perf_counter()
        if args.episodes:
            tasks = tasks or [Task(args.task) for _ in range(args.episodes)]
            row["return"] = score(model, tasks)
        print(json.dumps(row | {"eval_s": time.perf_counter() - start}), flush=True)
        if row["return"] >= args.until:
            break


if __name__ == "__main__":
    main()
