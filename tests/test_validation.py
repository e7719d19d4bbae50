import numpy as np
import pytest
import torch
from data_makers import diffusion_zarr, load
from imitation_support import column, imitate, settings
from matplotlib.image import imread
from support import assert_same_weights, train

from canter.agents.act import ACTConfig
from canter.evaluation.validation import plot_actions, scores


def test_held_out_scores_choose_the_best_checkpoint_and_leave_training_alone(tmp_path):
    options = ["env=none", "dataset.valid_fraction=0.2", "agent.obs_types=[state,pixels,instruction]"]
    options += ["offline_steps=60", "agent.lr=6e-3"]
    run = train(tmp_path / "a", *settings("diffusion", *options, "eval_every_updates=20", "keep_videos=2"))
    for link, name in ("best_valid_loss", "valid/loss"), ("best", "valid/action_error"):
        values = column(run, name)
        assert values[-1] < values[0]
        assert run.checkpoint(link).name == str(20 + 20 * np.argmin(values))
    figures = sorted((run.dir / "figures").iterdir())
    assert [path.name for path in figures] == ["actions-000000040.png", "actions-000000060.png", "batch.png"]
    assert all(imread(path).std() > 0.05 for path in figures)
    seldom = imitate(tmp_path / "b", "diffusion", *options)
    assert_same_weights(run.dir, seldom.dir)
    assert column(seldom, "valid/loss") == column(run, "valid/loss")[-1:]


def test_the_action_error_is_in_the_robots_units_and_ignores_padding(tmp_path):
    # There, an action is the state plus [0.5, 0] and grows by 1 per step.
    dataset = load(diffusion_zarr(tmp_path / "set.zarr"), state=["state"], cameras=[], valid_fraction=0.3)
    agent = ACTConfig(horizon=3, n_action_steps=3).build(dataset.spec)

    def off_by_two(seen, explore=False):
        return (seen["state"][..., :2].abs() + torch.tensor([0.5, 0])) + torch.arange(3)[:, None] + 2

    agent.policy.forward = off_by_two
    assert scores(agent, dataset.valid, 100, 0)["valid/action_error"] == pytest.approx(2)
    episode = next(dataset.episodes("valid"))
    true, predicted = (line.get_ydata() for line in plot_actions(agent.policy, episode).axes[0].lines)
    assert true.tolist() == episode.action[:, 0].tolist() == (predicted - 2).tolist()
