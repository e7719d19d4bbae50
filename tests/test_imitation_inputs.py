"""What a policy sees, and the coordinates of what it does."""

import itertools
import math

import imitation_toys as toys
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from imitation_support import made
from imitation_toys import toy_agent, toy_batch
from steps import rollout, step
from test_envs import make

from canter.agents.act import ACTConfig
from canter.agents.base import observation_at
from canter.agents.common.controller import Controller
from canter.agents.diffusion import DiffusionConfig
from canter.agents.networks.pretrained import encode_texts, fetch_pretrained
from canter.agents.networks.vision import SpatialSoftmax, Vision, VisionConfig, jitter_colour, random_crop
from canter.buffers.dataset import open_dataset
from canter.buffers.dataset_config import DatasetConfig
from canter.buffers.replay import Replay
from canter.evaluation.recording import Recorder

PLANAR = {
    "obs_types": ["state", "goal.state"],
    "relative_to": [0, 1],
    "object_pose": [2, 3, 4],
    "mirror": True,
}


def spied(agent):
    calls = []
    agent.policy.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0]["state"]))
    return calls


@pytest.mark.parametrize("config", [DiffusionConfig, ACTConfig])
@pytest.mark.parametrize(("history", "actions", "slots"), list(itertools.product([1, 2], [1, 3], [1, 2])))
def test_the_input_when_acting_is_the_input_when_learning(config, history, actions, slots):
    agent = toy_agent(config, actions=actions, history=history, horizon=4, n_action_steps=1)
    seen, replay = np.random.default_rng(0).random((4, 2), np.float32), Replay(agent.spec, 64)
    calls, controller = spied(agent), Controller(agent.policy, slots)
    for t in range(3):
        chosen = controller.act({"state": torch.tensor(seen[t]).expand(slots, 2)})
        assert chosen.shape == (slots, actions)
        replay.add(step({"state": seen[t]}, chosen[0].numpy(), 0, {"state": seen[t + 1]}, is_init=t == 0))
    learnt = replay.windows(agent.window, np.arange(3))["observation", "state"][:, 0]
    assert torch.equal(torch.stack(calls), learnt[:, None].expand(3, slots, history, 2))


@pytest.mark.parametrize("event", ["reset", "replan"])
def test_a_chunk_outlives_neither_its_episode_nor_a_takeover(event):
    agent = toy_agent(ACTConfig, horizon=8, n_action_steps=8)
    agent.policy.predict = lambda seen: seen["state"][:, -1:, :1] + torch.arange(8)[:, None] / 100
    controller = Controller(agent.policy, 2)
    for _ in range(3):
        controller.act({"state": torch.tensor([[0.1, 0]] * 2)})
    getattr(controller, event)(1)
    assert controller.act({"state": torch.tensor([[0.5, 0]] * 2)})[:, 0].tolist() == pytest.approx(
        [0.13, 0.5]
    )


def test_relative_actions_follow_the_state_except_where_they_stay_absolute():
    agent = toy_agent(DiffusionConfig, actions=2, relative_to=[1, -1], widths=[8])
    batch, coordinates = toy_batch(agent, 64), agent.policy.inputs.coordinates
    agent.calibrate(lambda window: batch)
    seen = observation_at(batch, 0)
    unit = coordinates.to_unit(batch["action"], seen)
    torch.testing.assert_close(unit.std(0), torch.ones(16, 2))
    moved = coordinates.to_robot(unit, {"state": seen["state"] - torch.tensor([0.1, 0.3])})
    torch.testing.assert_close(moved, batch["action"] - torch.tensor([0.3, 0.0]))


@given(st.floats(-math.pi, math.pi), st.floats(-0.3, 0.3), st.booleans())
def test_in_the_objects_frame_a_moved_turned_or_mirrored_scene_is_the_same(angle, shift, flip):
    agent = toy_agent(DiffusionConfig, state=5, actions=2, widths=[8], **PLANAR)
    batch, coordinates = toy_batch(agent), agent.policy.inputs.coordinates
    sign, cos, sin = -1 if flip else 1, math.cos(angle), math.sin(angle)

    def place(points):
        return points @ torch.tensor([[sign * cos, sign * sin], [-sin, cos]]) + shift

    seen, action = observation_at(batch, 0), batch["action"] / 3
    other = {
        key: torch.cat([place(x[..., :2]), place(x[..., 2:4]), (sign * x[..., 4:] + angle) % math.tau], -1)
        for key, x in seen.items()
    }
    torch.testing.assert_close(coordinates.vectors(other), coordinates.vectors(seen), atol=1e-4, rtol=0)
    torch.testing.assert_close(coordinates.to_robot(coordinates.to_unit(action, seen), other), place(action))


def test_a_nearer_goal_ends_the_window_at_the_action_that_reaches_it():
    agent = toy_agent(
        DiffusionConfig, obs_types=["state", "goal.state"], goal_steps=[2, 5], horizon=8, n_action_steps=1
    )
    batch = toy_batch(agent, 200)
    batch["observation", "state"][:] = torch.tensor([0, 2, 5])[:, None, None]
    batch["observation", "goal.state"][:], batch["action"][:] = 99, torch.arange(-1, 7)[:, None]
    relabelled = agent._with_nearer_goals(batch)
    goals = relabelled["observation", "goal.state"][:, 0, 0, :1]
    assert [(goals == goal).float().mean() for goal in (2, 5, 99)] == pytest.approx(
        [0.25, 0.25, 0.5], abs=0.1
    )
    assert torch.equal(relabelled["action"][..., 0], torch.arange(-1, 7).minimum(goals - 1))
    assert torch.equal(relabelled["valid"], torch.arange(-1, 7) < goals)


def test_accumulation_gives_the_whole_batchs_gradient():
    results = []
    for parts in 1, 4:
        agent = toy_agent(ACTConfig, posterior_layers=0, accumulate=parts)
        batch = toy_batch(agent)
        batch["valid"][:3, 2:] = False
        results.append(agent.update(batch))
    torch.testing.assert_close(*results)


@given(st.integers(1, 6), st.integers(1, 8), st.integers(0, 2))
def test_a_random_crop_is_one_window_of_the_padded_frames(height, width, shift):
    torch.manual_seed(0)
    images = torch.randint(256, (3, 2, 6, 8, 3), dtype=torch.uint8)
    padded = np.pad(images, [(0, 0), (0, 0), (shift, shift), (shift, shift), (0, 0)], "edge")
    for frames, crop in zip(padded, random_crop(images, height, width, shift), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(frames, crop.shape)
        assert (windows == crop.numpy()).all((-1, -2, -3, -4)).any()


def test_only_training_images_are_augmented():
    vision = Vision(VisionConfig(crop=0.5))
    images = torch.arange(64, dtype=torch.uint8).view(1, 8, 8, 1).expand(400, 8, 8, 3)
    assert vision.view(images, augment=False)[:, 0, 0].unique().tolist() == [18]
    assert len(vision.view(images, augment=True)[:, 0, 0].unique()) == 25
    grey = jitter_colour(torch.full((400, 2, 2, 3), 100, dtype=torch.uint8), 0.3)
    assert [grey.min(), grey.max()] == pytest.approx([70, 130], abs=2)


def test_keypoints_are_where_the_map_peaks():
    keypoints, maps = SpatialSoftmax(torch.Size([1, 3, 5]), 1), torch.zeros(1, 1, 3, 5)
    keypoints.heat.weight.data.fill_(1)
    maps[0, 0, 2, 1] = 50
    assert keypoints(maps)[0].tolist() == pytest.approx([1, -0.5])


def test_a_vision_transformer_gives_a_map_and_an_architecture_alone_has_no_batch_norm(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    ViTModel(ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(tmp_path)
    vision = Vision(VisionConfig(str(tmp_path), crop=1))
    fetch_pretrained(vision)
    assert vision.map_shape((12, 16, 3)) == (8, 3, 4)
    scratch = Vision(VisionConfig(str(made(toys.image_model)), pretrained=False))
    assert {type(m).__name__ for m in scratch.modules() if "Norm" in type(m).__name__} == {"GroupNorm"}


def test_an_instructions_vector_does_not_depend_on_its_neighbours():
    model = str(made(toys.text_model))
    together = encode_texts(model, ["go left", "now now now go right"])
    torch.testing.assert_close(together[:1], encode_texts(model, ["go left"]))


def test_a_recording_keeps_each_episodes_instruction(tmp_path):
    env = make(*toys.ENV)
    recorder, told = Recorder(tmp_path / "out", env.task_spec, "toy", env.texts), {}
    for steps in (playing := rollout(env, range(6))):
        told[playing.numbers[0]] = env.texts[steps["instruction"]]
        recorder.add(steps)
    dataset = open_dataset(DatasetConfig(path=str(tmp_path / "out")))
    read = [dataset.spec.instructions[e.observations["instruction"][0]] for e in dataset.episodes()]
    assert read == list(told.values())
    assert len(set(read)) == 2
