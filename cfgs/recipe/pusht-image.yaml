# @package _global_
# A small Diffusion Policy on PushT from the camera, for a CPU. docs/imitation.md has its score.
defaults:
  - override /agent: diffusion
  - override /env: pusht
  - override /dataset: pusht-image
agent:
  history: 1
  relative_to: [0, 1]
  vision:
    widths: [16, 32, 32]
    crop: 0.92
  keypoints: 16
  noise_draws: 4
  batch_size: 48
  prediction: v
  lr: 2e-3
offline_steps: 6000
eval_every_updates: 6000
precision: fp32
