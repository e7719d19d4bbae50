"""Settings that one agent uses on one task. They apply to that pair alone, and the command line wins."""

from typing import Any

_MEDIUM = {"exploration_noise_num_steps": 150}
_HARD = {"exploration_noise_num_steps": 500}

# As iQRL's authors set them.
_IQRL: dict[str, dict[str, Any]] = {
    "acrobot-swingup": {**_MEDIUM, "nstep": 3, "enc_tau": 0.0005},
    "cartpole-swingup-sparse": _HARD,
    "cheetah-run finger-turn-easy finger-turn-hard hopper-hop": _MEDIUM,
    "quadruped-run quadruped-walk walker-run": _MEDIUM,
    "dog-run dog-stand dog-trot dog-walk": {**_HARD, "nstep": 3, "latent_dim": 1024},
    "fish-swim fish-upright": {**_MEDIUM, "nstep": 3, "use_latent_projection": True},
    "humanoid-run humanoid-stand humanoid-walk": {**_HARD, "latent_dim": 1024},
    "reacher-easy reacher-hard": {**_MEDIUM, "nstep": 3},
}

# The defaults, which learn other tasks sooner, end a third lower on dog-run.
_SAC_SMALL: dict[str, dict[str, Any]] = {
    "dog-run dog-stand dog-trot dog-walk": {
        **{"num_critics": 2, "q_sample_size": 2, "num_atoms": 101},
        **{"gamma": 0.99, "nstep": 3, "lr": 1e-3, "tau": 0.01},
    }
}

TUNED = {
    agent: {task: settings for tasks, settings in table.items() for task in tasks.split()}
    for agent, table in {"iqrl": _IQRL, "sac-small": _SAC_SMALL}.items()
}
