# @package _global_
# DROID's Diffusion Policy (Khazatsky et al., 2024): two cameras, the arm's pose and language. Meant for GPUs.
defaults:
  - override /agent: diffusion
  - override /env: none
  - override /dataset: droid
agent:
  denoiser: unet
  widths: [256, 512, 1024]
  level_width: 256
  prediction: epsilon
  noise_draws: 8
  temperature: 1.0
  camera_width: 512
  encoder_dims: [1024, 512, 512]
  share_trunk: false
  vision:
    trunk: microsoft/resnet-50
    crop: 0.906
    colour: 0.3
  batch_size: 128
  lr: 1e-4
  trunk_lr: 1e-4
  lr_schedule: constant
  warmup_steps: 0
  betas: [0.9, 0.999]
  weight_decay: 0
  ema_decay: 0.9999
offline_steps: 25000
data_workers: 4
