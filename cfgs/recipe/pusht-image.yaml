# @package _global_
defaults:
  - override /agent: diffusion
  - override /env: pusht
  - override /dataset: pusht-image
offline_steps: 6000
