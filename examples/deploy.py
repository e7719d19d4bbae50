"""Run an exported policy from a plain script: python examples/deploy.py FOLDER"""

import sys

import gymnasium

from canter import load_policy

policy, env = load_policy(sys.argv[1]), gymnasium.make("Pendulum-v1")
for seed in range(5):
    policy.reset()
    observation, _ = env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        total, over = total + reward, terminated or truncated
    print(f"episode {seed}: return {total:.0f}")
