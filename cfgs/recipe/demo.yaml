# @package _global_
# `make demo`: a very small SAC swings the pole up, before a compiled one would have paid for its start.
defaults:
  - override /agent: sac-classic
  - override /env: cartpole-swingup
agent:
  critic_dims: [128, 128]
  actor_dims: [64, 64]
  batch_size: 128
  norm: ln
  activation: silu
  lr: 2e-3
  tau: 0.03
  actor_update_freq: 2
  init_temperature: 0.5
env:
  action_repeat: 4
num_episodes: 80
random_episodes: 16
eval_every_episodes: 8
num_eval_episodes: 5
device: cpu
threads: 1
compile: false
