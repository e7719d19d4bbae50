# @package _global_
defaults:
  - override /agent: act
  - override /env: pusht
  - override /dataset: pusht
agent:
  obs_types: [state, goal.state]
  relative_to: [0, 1]
  object_pose: [2, 3, 4]
  mirror: true
offline_steps: 6000
