"""Short imitation runs on the task with two goals."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import imitation_toys as toys
from support import train

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def made(maker):
    """The folder that `maker` writes, once per process."""
    return maker(Path(_FOLDER.name, maker.__name__))


def settings(agent, *overrides):
    data = f"dataset.path={made(toys.demonstrate)}"
    text = [f"agent.text_encoder={made(toys.text_model)}"] * any("instruction" in each for each in overrides)
    env = [] if any(each.startswith("env=") for each in overrides) else toys.ENV
    return [*toys.TINY[agent], *toys.SHORT, data, *text, *env, *overrides]


def imitate(run_dir, agent, *overrides):
    """Without drawing its figures, which would take most of the time."""
    with mock.patch("matplotlib.figure.Figure.savefig"):
        return train(run_dir, *settings(agent, *overrides))


def column(run, name):
    return [row[name] for row in run.rows() if name in row]
