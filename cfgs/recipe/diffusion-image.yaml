# @package _global_
# Diffusion Policy's own settings for PushT from images (Chi et al., 2023). Meant for a GPU.
defaults:
  - diffusion-keypoints
  - override /dataset: pusht-image
agent:
  widths: [512, 1024, 2048]
  level_width: 128
  batch_size: 64
  vision:
    trunk: microsoft/resnet-18
    pretrained: false
    crop: 0.875
