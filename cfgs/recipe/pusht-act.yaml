# @package _global_
# A small ACT on PushT from its state, seen as in `pusht-state`. docs/imitation.md has its score.
defaults:
  - override /agent: act
  - override /env: pusht
  - override /dataset: pusht
agent:
  history: 2
  obs_types: [state, goal.state]
  default_goal: [256, 400, 256, 256, 0.7853982]
  relative_to: [0, 1]
  object_pose: [2, 3, 4]
  mirror: true
  lr: 2e-3
offline_steps: 5000
precision: fp32
