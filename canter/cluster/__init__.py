"""Sweeps: planned and frozen once, then run on Slurm or on this machine."""
