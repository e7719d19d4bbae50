# @package _global_
# Lifts the block from state, given 20 demonstrations in dataset.path and an operator. See docs/remote.md.
defaults:
  - override /agent: rlpd
  - override /env: hil-pick
agent:
  gripper_choices: 3
  critic_dims: [128, 128]
  actor_dims: [128, 128]
  batch_size: 128
  lr: 1e-3
  tau: 0.01
num_steps: 8000
random_steps: 0
eval_every_steps: 2000
learner:
  max_lead: 100
  publish_every_seconds: 1
