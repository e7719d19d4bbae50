# @package _global_
# Diffusion Policy's own settings for PushT from keypoints (Chi et al., 2023). Meant for a GPU.
defaults:
  - override /agent: diffusion
  - override /env: pusht
  - override /dataset: pusht-keypoints
agent:
  denoiser: unet
  widths: [256, 512, 1024]
  level_width: 256
  prediction: epsilon
  noise_draws: 1
  sampler: ddpm
  sampling_steps: 100
  temperature: 1.0
  batch_size: 256
  lr: 1e-4
  betas: [0.95, 0.999]
  weight_decay: 1e-6
  warmup_steps: 500
  ema_decay: 0.9999
offline_steps: 200000
num_eval_episodes: 50
eval_batch_size: 50
