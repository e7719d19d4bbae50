import numpy as np
import pytest
import torch
from imitation_toys import toy_agent, toy_batch

from canter.agents.act import ACTConfig
from canter.agents.base import observation_at
from canter.agents.common.controller import Controller
from canter.agents.networks.transformer import Layer

SMALL = {"width": 16, "feedforward": 16, "horizon": 4, "n_action_steps": 2, "posterior_layers": 2}


def losses(agent, batch):
    torch.manual_seed(0)
    return agent.losses(agent.policy, batch, batch["valid"].float().mean(), augment=False)


def test_padding_neither_dilutes_nor_changes_the_loss():
    agent = toy_agent(ACTConfig, **SMALL)
    batch = toy_batch(agent)
    batch["action"][:, 0], batch["valid"][:, 1:] = 1, False
    before = losses(agent, batch)
    batch["action"][:, 1:] = 77
    torch.testing.assert_close(losses(agent, batch), before)
    assert before["loss"] == pytest.approx(before["l1_loss"] + 10 * before["kl"])

    for weight in agent.policy.head.parameters():
        weight.data.zero_()
    assert losses(agent, batch)["l1_loss"] == 1

    batch["valid"][:] = False
    assert all(value.isfinite() for value in agent.update(batch).values())
    assert all(weight.isfinite().all() for weight in agent.parameters())


def test_the_kl_is_that_of_the_posterior_from_a_unit_normal():
    agent = toy_agent(ACTConfig, **SMALL)
    batch, policy = toy_batch(agent), agent.policy
    mean, log_variance = policy.posterior(
        policy.inputs(observation_at(batch, 0), augment=False)[0], batch["action"], batch["valid"], 0
    )
    posterior, prior = (
        torch.distributions.Normal(mean, (log_variance / 2).exp()),
        torch.distributions.Normal(0, 1),
    )
    expected = torch.distributions.kl_divergence(posterior, prior).sum(-1).mean()
    torch.testing.assert_close(losses(agent, batch)["kl"], expected)


def test_a_layer_equals_torchs_and_may_skip_unwanted_tokens():
    ours, theirs = Layer(16, 4, 32), torch.nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True)
    attend = ours.self_attention
    with torch.no_grad():
        parts = attend.query, attend.key, attend.value
        theirs.self_attn.in_proj_weight.copy_(torch.cat([part.weight.T for part in parts]))
        theirs.self_attn.in_proj_bias.copy_(torch.cat([part.bias for part in parts]))
        for own, other in (
            (attend.out, theirs.self_attn.out_proj),
            (ours.up, theirs.linear1),
            (ours.down, theirs.linear2),
        ):
            other.weight.copy_(own.weight.T)
            other.bias.copy_(own.bias)
    x, visible = torch.randn(3, 5, 16), torch.arange(5) < torch.tensor([[5], [2], [1]])
    expected = theirs(x, src_key_padding_mask=~visible)
    torch.testing.assert_close(ours(x, torch.zeros(5, 16), 0, visible), expected)
    torch.testing.assert_close(ours(x, torch.zeros(5, 16), 0, visible, num_outputs=1), expected[:, :1])


def test_temporal_ensembling_weighs_the_oldest_prediction_most_and_forgets_at_a_reset():
    agent = toy_agent(ACTConfig, **{**SMALL, "horizon": 3}, ensemble_decay=0.5)
    # The chunk predicted at time t holds t / 10 + (its place) / 100.
    agent.policy.predict = lambda seen: seen["state"][:, -1:, :1] / 10 + torch.arange(3)[:, None] / 100
    controller = Controller(agent.policy)
    actions = [controller.act({"state": torch.tensor([[t, 0.0]])}).item() for t in range(4)]
    weights = np.exp(-0.5 * np.arange(3))
    assert actions[1] == pytest.approx(np.average([0.01, 0.1], weights=weights[:2]))
    assert actions[3] == pytest.approx(np.average([0.12, 0.21, 0.3], weights=weights))
    controller.reset(0)
    assert controller.act({"state": torch.tensor([[9, 0.0]])}).item() == pytest.approx(0.9)
