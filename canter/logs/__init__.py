"""The logger, W&B and TensorBoard, videos and plots."""
