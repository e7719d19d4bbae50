# @package _global_
# The demo's SAC from 48x48 images alone.
defaults: [demo, _self_]
agent:
  obs_types: [pixels]
  batch_size: 64
  nstep: 3
  lr: 1e-3
  init_temperature: 0.1
  camera_features: 32
  vision:
    widths: [16, 32]
    shift: 2
env:
  image_size: 48
num_episodes: 64
random_episodes: 8
num_eval_episodes: 3
