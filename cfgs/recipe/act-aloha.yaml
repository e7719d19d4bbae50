# @package _global_
# ACT's own settings (Zhao et al., 2023), on ALOHA's simulated cube transfer. Meant for a GPU.
defaults:
  - override /agent: act
  - override /env: aloha
agent:
  history: 1
  horizon: 100
  n_action_steps: 100
  width: 512
  heads: 8
  feedforward: 3200
  encoder_layers: 4
  decoder_layers: 1
  posterior_layers: 4
  dropout: 0.1
  vision:
    trunk: microsoft/resnet-18
    crop: 1.0
  batch_size: 8
  lr: 1e-5
  lr_schedule: constant
  warmup_steps: 0
  betas: [0.9, 0.999]
  weight_decay: 1e-4
  ema_decay: 0
offline_steps: 100000
eval_every_updates: 10000
