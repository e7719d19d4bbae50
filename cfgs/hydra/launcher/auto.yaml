defaults:
  - slurm
  - _self_

or_local: true
