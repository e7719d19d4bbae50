import numpy as np
import pytest
import torch
from data_makers import diffusion_zarr, load
from imitation_support import column, imitate, settings
from matplotlib.image import imread
from support import assert_same_weights, train

from canter.agents.act import ACTConfig
from canter.cfgs.train import TrainConfig
from canter.evaluation.validation import play_along, plot_actions, scores, validate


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
    true, predicted = play_along(agent.policy, episode := next(dataset.episodes("valid")))
    assert true[:, 0].tolist() == episode.action[:, 0].tolist() == (predicted[:, 0] - 2).tolist()


def test_motion_is_compared_with_the_demonstrations_within_chunks_and_across_them(tmp_path):
    dataset = load(diffusion_zarr(tmp_path / "set.zarr"), state=["state"], cameras=[], valid_fraction=0.3)
    agent = ACTConfig(horizon=2, n_action_steps=2).build(dataset.spec)
    # Demonstrations move by 1 a step. This moves by 3 within a chunk, and then back by 1.
    agent.policy.forward = lambda seen, explore=False: seen["state"][..., :2].abs() + torch.tensor([[0], [3]])
    agent.preview = lambda batch: {}
    with torch.no_grad():
        logged = validate(
            TrainConfig(run_dir=str(tmp_path)), agent, dataset, torch.zeros(1), 0, lambda *_: None
        )
    moves = [3, 1] * 99
    assert logged["valid/motion_ratio"] == pytest.approx(3)
    steps = len(next(dataset.episodes("valid")).action)
    assert logged["valid/episode_motion_ratio"] == pytest.approx(np.mean(moves[: steps - 1]))

    agent.policy.forward = lambda seen: seen["state"][..., :2]
    assert "valid/motion_ratio" not in scores(agent, dataset.valid, 10, 0)


def test_the_plot_names_the_actions_that_move():
    true, names = np.ones((5, 40), np.float32), [f"joint ${index}^$" for index in range(40)]
    true[:, 37] = np.arange(5)
    predicted = true.copy()
    predicted[2, 20], predicted[2, 21] = 1.5, 1 + 1e-7
    figure = plot_actions(true, predicted, names, 3)
    assert [axes.get_title("left") for axes in figure.axes] == [names[20], names[37]]
    assert [line.get_ydata()[2] for line in figure.axes[0].lines] == [1, 1.5]
    figure.draw_without_rendering()  # a name is text, not a formula

    figure = plot_actions(true, true + np.arange(5)[:, None] * np.arange(40), [], 3)
    assert [axes.get_title("left") for axes in figure.axes] == [f"action {index}" for index in range(8, 40)]
    assert "39 of 40 actions move" in figure.get_suptitle()
