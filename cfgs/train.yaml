defaults:
  - schema
  - agent: iqrl
  - env: dog-run
  - optional tuned: ${agent}/${env}
  - dataset: null
  - recipe: null
  - override hydra/launcher: auto
  - override hydra/hydra_logging: colorlog
  - override hydra/job_logging: none
  - _self_

# canter makes the run folder and its log itself, so that Hydra never writes into an existing run.
hydra:
  job:
    name: train
    chdir: false
  run:
    dir: .
  output_subdir: null
  hydra_logging:  # Hydra's own messages, without the simulators' chatter
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
  sweep:
    dir: output/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
