"""Config dataclasses and YAML groups, composed by Hydra."""
