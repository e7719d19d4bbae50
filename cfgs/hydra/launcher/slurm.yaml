defaults:
  - canter_slurm
