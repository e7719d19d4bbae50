"""Simulators, the TorchRL environment around them, and the rollout."""
