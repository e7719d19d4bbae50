import numpy as np
import pytest
import torch
from imitation_support import column, imitate
from imitation_toys import toy_agent, toy_batch
from torch.nn import functional as F

from canter import load_policy
from canter.agents.base import observation_at
from canter.agents.diffusion import DiffusionConfig
from canter.agents.networks.denoisers import Conv, Doubling, UNet, Unit
from canter.agents.networks.sampling import NoiseSchedule


@pytest.mark.parametrize("prediction", ["sample", "epsilon", "v"])
@pytest.mark.parametrize(("sampler", "steps"), [("DDIM", 10), ("DDIM", 100), ("DDPM", 100), ("DDPM", 20)])
def test_samplers_and_targets_equal_those_of_diffusers(prediction, sampler, steps):
    import diffusers

    theirs = getattr(diffusers, f"{sampler}Scheduler")(
        100,
        beta_schedule="squaredcos_cap_v2",
        prediction_type={"v": "v_prediction"}.get(prediction, prediction),
        timestep_spacing="leading" if prediction == "epsilon" else "trailing",
    )
    theirs.set_timesteps(steps)
    ours = NoiseSchedule(100, prediction)
    assert ours.timesteps(steps) == theirs.timesteps.tolist()

    torch.manual_seed(0)
    (start, clean), timestep = torch.randn(2, 3, 4, 2), torch.tensor([0, 50, 99])
    noisy, target = ours.add_noise(clean, start, timestep)
    torch.testing.assert_close(noisy, theirs.add_noise(clean, start, timestep))
    targets = {"sample": clean, "epsilon": start, "v": theirs.get_velocity(clean, start, timestep)}
    torch.testing.assert_close(target, targets[prediction])

    def network(x, step):
        return torch.tanh(x + clean) * (1 - step / steps / 2)

    torch.manual_seed(1)
    x = start
    for step, timestep in enumerate(theirs.timesteps):
        x = theirs.step(network(x, step), timestep, x).prev_sample
    torch.manual_seed(1)
    sampled = ours.sample(network, start, steps, sampler == "DDPM", torch.tensor(-1.0), torch.tensor(1.0))
    torch.testing.assert_close(sampled, x, atol=2e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 3])
@torch.no_grad()
def test_the_unets_matrix_products_are_convolutions(rows):
    x = torch.randn(rows, 16, 8).mT
    for kernel, stride in (5, 1), (3, 2):
        conv = Conv(16, 24, kernel, stride)
        weight = conv.weight.view(kernel, 16, 24).permute(2, 1, 0)
        torch.testing.assert_close(conv(x), F.conv1d(x.mT, weight, conv.bias, stride, kernel // 2).mT)
    double = Doubling(16)
    weight = double.weight.view(16, 4, 16).mT
    torch.testing.assert_close(double(x), F.conv_transpose1d(x.mT, weight, double.shift, 2, 1).mT)
    unit = Unit(16, 24, 5)
    torch.testing.assert_close(unit(x), F.mish(F.group_norm(Conv.forward(unit, x).mT, 8)).mT)


def test_the_unet_has_the_size_of_the_papers():
    with torch.device("meta"):
        network = UNet(2, 40, 256, [256, 512, 1024], 5)
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(65.8e6, rel=0.01)


def test_it_keeps_both_modes(tmp_path):
    run = imitate(
        tmp_path,
        "diffusion",
        *("offline_steps=500", "agent.batch_size=32", "agent.lr=5e-3", "agent.sampling_steps=10"),
        *("num_eval_episodes=40", "eval_batch_size=40", "agent.logging_freq=100", "agent.relative_to=[0]"),
    )
    policy, firsts = load_policy(run), []
    torch.manual_seed(0)
    for _ in range(200):
        policy.reset()
        firsts.append([policy({"state": [0.0]})[0] for _ in range(2)][1])
    left, right = (np.mean(abs(np.array(firsts) - mode) < 0.15) for mode in (-0.4, 0.4))
    assert min(left, right) > 0.25
    assert left + right > 0.85
    # It always commits to a side, and cannot know which is wanted.
    assert 0.25 < column(run, "eval/episodic_success")[-1] < 0.75


def test_noise_draws_share_one_encoder_pass():
    agent = toy_agent(DiffusionConfig, noise_draws=5, widths=[8], ema_decay=0)
    rows = {}
    for name in ("encoder", "denoiser"):
        getattr(agent.policy, name).register_forward_pre_hook(
            lambda _, x, name=name: rows.update({name: len(x[0])})
        )
    agent.update(toy_batch(agent, 8))
    assert rows == {"encoder": 8, "denoiser": 40}


def test_the_executed_actions_start_at_the_present():
    agent = toy_agent(DiffusionConfig, history=3, horizon=8, n_action_steps=4, widths=[8])
    assert agent.window.steps == range(-2, 6)
    agent.policy.predict = lambda observation: torch.tensor(list(agent.window.steps))[None, :, None] / 10
    chunk = agent.policy(observation_at(toy_batch(agent, 1), 0))
    assert chunk.flatten().tolist() == pytest.approx([0, 0.1, 0.2, 0.3])


def test_the_acting_weights_are_an_average_of_the_trained_ones():
    agent = toy_agent(DiffusionConfig, widths=[8], ema_decay=0.8, warmup_steps=0)
    expected = agent.policy.denoiser.last.weight.clone()
    for step in range(1, 15):
        agent.update(toy_batch(agent))
        expected = expected.lerp(agent.trained.denoiser.last.weight, max(step**-0.75, 0.2))
    torch.testing.assert_close(agent.policy.denoiser.last.weight, expected)
    assert not torch.allclose(expected, agent.trained.denoiser.last.weight)


def test_a_chunk_far_wider_than_the_network_is_as_smooth_as_the_demonstrations():
    agent = toy_agent(DiffusionConfig, actions=10, horizon=32, n_action_steps=31, lr=0.01, widths=[32])
    agent.planned_updates, batch = 150, toy_batch(agent, 16)
    phase = 3 * batch["observation", "state"][:, 0, -1:, :1] + torch.arange(10)
    batch["action"] = 0.9 * (phase + torch.arange(32)[:, None] / 20).sin()
    for _ in range(150):
        agent.update(batch)
    predicted, true = agent.policy(observation_at(batch, 0)), batch["action"][:, 1:]
    assert 0.5 < predicted.diff(dim=1).abs().mean() / true.diff(dim=1).abs().mean() < 1.5
    assert (predicted - true).abs().mean() < 0.2
