# @package _global_
# Diffusion Policy on PushT from its 5-number state, in minutes on a CPU. docs/imitation.md has its score.
defaults:
  - override /agent: diffusion
  - override /env: pusht
  - override /dataset: pusht
agent:
  # The demonstrations stop short of the outline, so each teaches how to reach the pose that it did reach.
  obs_types: [state, goal.state]
  goal_steps: [6, 10, 14, 20, 28, 40]
  default_goal: [256, 400, 256, 256, 0.7853982]  # the outline, as the environment gives it
  relative_to: [0, 1]
  object_pose: [2, 3, 4]
  mirror: true
  prediction: v
  lr: 2e-3
offline_steps: 25000
eval_every_updates: 25000
num_eval_episodes: 50
eval_batch_size: 50
precision: fp32
prefetch: 0
