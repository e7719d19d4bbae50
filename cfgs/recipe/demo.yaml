# @package _global_
# `make demo`: swings the pole up on a laptop CPU.
defaults:
  - override /agent: sac-small
  - override /env: cartpole-swingup
env:
  action_repeat: 4
num_episodes: 40
random_episodes: 4
eval_every_episodes: 4
num_eval_episodes: 5
device: cpu
