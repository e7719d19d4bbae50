# @package _global_
# iQRL with a latent of 64 numbers and small networks, which a CPU trains in minutes.
defaults:
  - override /agent: iqrl
  - override /env: cartpole-swingup
agent:
  latent_dim: 32
  mlp_dims: [128, 128]
  enc_mlp_dims: [128]
  horizon: 3
  num_critics: 2
  batch_size: 128
  nstep: 3
  lr: 1e-3
  enc_lr: 3e-4
  tau: 0.02
  utd_ratio: 0.5
  exploration_noise_end: 0.2
env:
  action_repeat: 4
num_episodes: 80
eval_every_episodes: 10
num_eval_episodes: 5
compile: false
