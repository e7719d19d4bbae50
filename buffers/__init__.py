"""Replay, datasets and the window sampler that serves both."""
