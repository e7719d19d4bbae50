# @package _global_
# A walker that walks within a minute, on one CPU core. docs/benchmarks.md has its race.
defaults:
  - override /agent: sac-small
  - override /env: walker-walk
agent:
  norm: ln
  project_weights: false
  num_atoms: 1
  normalize_observations: true
  init_temperature: 0.1
  utd_ratio: 0.5
  recency: 1
num_envs: 4
env_workers: 0
random_steps: 4000
num_steps: 100_000
eval_every_steps: 10_000
num_eval_episodes: 5
device: cpu
threads: 1
compile: false  # the run is over before compiling would have paid
