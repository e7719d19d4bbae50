"""Each loss against a plain computation of the paper's formula, and each agent on a task that terminates."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from steps import step
from support import REACH, TINY, train
from torch.nn import functional as F

from canter import load_config, load_policy
from canter.agents.base import observation_at
from canter.agents.common.building import build_agent
from canter.agents.common.dormancy import dormant_ratio
from canter.agents.networks.fsq import FSQ
from canter.agents.networks.mlp import MLP, mish
from canter.agents.optim import Adam
from canter.agents.returns import n_step_return
from canter.buffers.replay import Replay
from canter.buffers.windows import Draw
from canter.cfgs.resolve import resolve
from canter.runs.replays import load_replays
from canter.utils.spec import Feature, Spec

SPEC = Spec({"state": Feature((3,))}, [0.0, -4.0], [2.0, 4.0])
PLAIN = ["env=walker-walk", "device=cpu", "precision=fp32", "compile=false", "agent.batch_size=12"]


def make(name, *overrides, spec=SPEC):
    torch.manual_seed(0)
    return build_agent(resolve(load_config(*TINY[name], *PLAIN, *overrides)).agent, spec)


def replay_of(episodes, spec=SPEC):
    """Random episodes, each given as (length, whether it terminates)."""
    replay, rng = Replay(spec, 1000), np.random.default_rng(0)

    def observe():
        return {
            k: rng.integers(256, size=f.shape) if f.is_image else rng.normal(size=f.shape)
            for k, f in spec.observations.items()
        }

    for length, terminates in episodes:
        obs = observe()
        for t in range(length):
            action, reward = rng.uniform(spec.action_low, spec.action_high), rng.normal()
            replay.add(
                step(obs, action, reward, obs := observe(), t == 0, terminated=terminates and t == length - 1)
            )
    return replay


def windows(agent, update=0):
    replay = replay_of([(4, True), (7, False), (1, True)], agent.spec)
    return replay.sample(agent.window, Draw((0,), update, agent.cfg.batch_size, slice(None))).to(agent.device)


def every_window(agent):
    return replay_of([(4, True), (7, False), (1, True)]).windows(agent.window, np.arange(12))


def trained(agent):
    """So that targets differ from their sources, and statistics from their start."""
    for update in range(4):
        agent.observe_batch(step({}, [0], update, {}).set("warmup", [[False]]), 0)
        agent.update(windows(agent, update))
    return agent


def plain_mlp(mlp, x, member=..., activation=F.mish, batch_statistics=False):
    def normalise(norm, x):
        if norm is None:
            return x
        if norm.kind == "ln":
            x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        elif batch_statistics:
            x = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-3).sqrt()
        else:
            x = (x - norm.mean[member]) / (norm.variance[member] + 1e-3).sqrt()
        return x * norm.gain[member] + norm.shift[member]

    def affine(linear, x):
        return x @ linear.weight[member] + (0 if linear.bias is None else linear.bias[member])

    x = normalise(mlp.input_norm, x)
    for layer in mlp.hidden:
        x = activation(normalise(layer.norm, affine(layer.linear, x)))
    return affine(mlp.output, x)


def plain_fsq(x):
    h = 1.001 * 3.5
    return (h * torch.tanh(x + math.atanh(0.5 / h)) - 0.5).round() / 4


def plain_returns(batch, gamma, steps):
    """For each window: the reward sum, and the weight of the next value."""
    results = []
    for rewards, ends, valid in zip(
        batch["reward"].tolist(), batch["terminated"].tolist(), batch["valid"].tolist(), strict=True
    ):
        count = sum(valid[:steps])
        results.append(
            (sum(gamma**t * rewards[t] for t in range(count)), 0 if ends[count - 1] else gamma**count)
        )
    return torch.tensor(results).T


def unit(action):
    return (action - torch.tensor([1.0, 0.0])) / torch.tensor([1.0, 4.0])


def test_fsq_values_and_gradient():
    x = torch.tensor([[0, 0.75, -1, 10, -10, 0.3]], requires_grad=True)
    z = FSQ([8, 8], 3)(x)
    assert z[0, :5].tolist() == [0, 0.5, -0.75, 0.75, -1]
    h = 1.001 * 3.5
    expected = h / 4 * (1 - torch.tanh(x + math.atanh(0.5 / h)) ** 2)
    torch.testing.assert_close(torch.autograd.grad(z.sum(), x)[0], expected)
    assert FSQ([5], 2)(torch.tensor([[10.0, -10.0]])).tolist() == [[1, -1]]


def test_codes_in_use_are_counted_per_group():
    latents = torch.tensor([[0, 0, 0, 0], [0, 0.25, 0, 0], [0.25, 0, 0, 0]])
    assert FSQ([8, 8], 2).share_in_use(latents) == (3 + 1) / 2 / 64


def test_mish_and_its_gradient_match_torch():
    x = torch.linspace(-30, 30, 5000, requires_grad=True)
    torch.testing.assert_close(mish(x), F.mish(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (mish, F.mish)))


@pytest.mark.parametrize("recording", [False, True])
def test_adam_matches_torch(monkeypatch, recording):
    monkeypatch.setattr("canter.agents.optim.is_recording", lambda: recording)
    ours, theirs = (torch.nn.Parameter(torch.arange(6.0).view(2, 3)) for _ in range(2))
    optimiser = Adam(
        [ours], 0.1, (0.8, 0.9), weight_decay=0.1, clip_norm=20, schedule=lambda steps: 0.5**steps
    )
    reference = torch.optim.AdamW([theirs], 0.1, (0.8, 0.9), weight_decay=0.1)
    for number, scale in enumerate([1.0, 5.0, 0.2]):
        norm = optimiser.minimise((scale * ours.T.contiguous() ** 2).sum())
        theirs.grad = 2 * scale * theirs.detach()
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_([theirs], 20))
        reference.param_groups[0]["lr"] = 0.1 * 0.5**number
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["iqrl", "sac-classic", "sac"])
@pytest.mark.parametrize(("terminates", "target"), [(False, 10), (True, 1)])
def test_only_termination_stops_bootstrapping(name, terminates, target):
    agent = make(name, "agent.gamma=0.9", "agent.nstep=3")
    batch = replay_of([(1, terminates)]).windows(agent.window, np.arange(1))
    batch["reward"].fill_(1)
    reward, discount = n_step_return(batch, 0.9, 3)
    assert (reward + discount * 10).item() == pytest.approx(target)


@pytest.mark.parametrize("cosine", [True, False])
def test_iqrl_representation_loss(cosine):
    options = ["agent.horizon=3", "agent.use_rew_loss=true", "agent.enc_lr=0.01"]
    agent = trained(make("iqrl", *options, f"agent.use_cosine_similarity_dynamics={cosine}"))
    batch, consistency, reward_loss = every_window(agent), 0, 0
    observation = batch["observation", "state"][:, :, 0]
    z = plain_fsq(plain_mlp(agent.policy.encoder.mlp, observation[:, 0]))
    for t in range(3):
        inputs = torch.cat([z, unit(batch["action"][:, t])], 1)
        z = plain_fsq(z + plain_mlp(agent.dynamics, inputs))
        target = plain_fsq(plain_mlp(agent.target_encoder.copy[0].mlp, observation[:, t + 1]))
        error = -F.cosine_similarity(z, target, eps=1e-6) if cosine else (z - target).square().mean(1)
        consistency += 0.9**t * (error * (batch["valid"][:, t] & ~batch["terminated"][:, t])).mean() / 3
        reward_error = (plain_mlp(agent.reward_head, inputs)[:, 0] - batch["reward"][:, t]).square()
        reward_loss += 0.9**t * (reward_error * batch["valid"][:, t]).mean() / 3
    total, parts = agent.representation_loss(batch, {t: {"vector": observation[:, t]} for t in range(4)})
    torch.testing.assert_close(parts, {"consistency_loss": consistency, "reward_loss": reward_loss})
    torch.testing.assert_close(total, consistency + reward_loss)


def test_iqrl_critic_and_actor_losses():
    agent = trained(make("iqrl", "agent.nstep=3", "agent.lr=0.01", "agent.saturation_penalty=0.5"))
    batch, z, next_z = every_window(agent), torch.randn(12, 16), torch.randn(12, 16)
    torch.manual_seed(1)
    losses = agent.critic_loss(batch, z, next_z), agent.actor_loss(batch, z)

    torch.manual_seed(1)
    noise, pair, fresh_pair = torch.randn(12, 2), *(torch.rand(5).topk(2).indices for _ in range(2))
    next_action = (plain_mlp(agent.target_actor.copy, next_z).tanh() + (0.2 * noise).clamp(-0.3, 0.3)).clamp(
        -1, 1
    )
    next_q = torch.minimum(
        *(plain_mlp(agent.target_critics.copy, torch.cat([next_z, next_action], 1), i) for i in pair)
    )
    reward, discount = plain_returns(batch, 0.99, 3)
    q = [plain_mlp(agent.critics, torch.cat([z, unit(batch["action"][:, 0])], 1), i)[:, 0] for i in range(5)]
    critic = sum(F.mse_loss(each, reward + discount * next_q[:, 0]) for each in q) / 5
    inputs = torch.cat([z, plain_mlp(agent.policy.actor, z).tanh()], 1)
    actor = -sum(plain_mlp(agent.critics, inputs, i).mean() for i in fresh_pair) / 2
    actor += 0.5 * plain_mlp(agent.policy.actor, z).square().mean()
    torch.testing.assert_close(losses, (critic, actor))


def plain_sample(agent, features, batch_statistics=False):
    mean, spread = plain_mlp(agent.policy.actor, features, ..., F.relu, batch_statistics).chunk(2, 1)
    low = agent.cfg.log_std_min
    normal = torch.distributions.Normal(mean, (low + (2 - low) * (spread.tanh() + 1) / 2).exp())
    u = mean + normal.scale * torch.randn_like(mean)
    return u.tanh(), (normal.log_prob(u) - torch.log(1 - u.double().tanh() ** 2).float()).sum(1)


@pytest.mark.parametrize("backup", [True, False])
def test_classic_sac_losses(backup):
    agent = trained(
        make("sac-classic", "agent.nstep=2", "agent.num_critics=3", f"agent.entropy_backup={backup}")
    )
    batch, z, next_z = every_window(agent), torch.randn(12, 3), torch.randn(12, 3)
    torch.manual_seed(1)
    critic_loss, (actor_loss, metrics) = (
        agent.critic_loss(batch, z, next_z, next_z),
        agent.actor_loss(batch, z),
    )

    def q(critics, features, action, members):
        return torch.stack(
            [plain_mlp(critics, torch.cat([features, action], 1), i, F.relu)[:, 0] for i in members]
        )

    torch.manual_seed(1)
    alpha, (reward, discount) = agent.log_temperature.exp(), plain_returns(batch, 0.99, 2)
    (action, log_prob), pair = plain_sample(agent, next_z), torch.rand(3).topk(2).indices
    target = reward + discount * (
        q(agent.targets.copy["q"], next_z, action, pair).amin(0) - backup * alpha * log_prob
    )
    torch.testing.assert_close(
        critic_loss,
        sum(F.mse_loss(each, target) for each in q(agent.critics, z, unit(batch["action"][:, 0]), range(3))),
    )
    action, log_prob = plain_sample(agent, z)
    torch.testing.assert_close(
        metrics["actor_loss"], (alpha * log_prob - q(agent.critics, z, action, range(3)).amin(0)).mean()
    )
    torch.testing.assert_close(
        torch.autograd.grad(actor_loss, agent.log_temperature)[0], -alpha * (log_prob.mean() - 2)
    )


def test_xqc_critic_loss_and_weight_norms():
    agent = trained(make("sac", "agent=sac", "agent.nstep=3"))
    batch, z, next_z = every_window(agent), torch.randn(12, 3), torch.randn(12, 3)
    torch.manual_seed(1)
    loss = agent.critic_loss(batch, z, next_z, next_z)

    torch.manual_seed(1)
    action, log_prob = plain_sample(agent, next_z)
    joint = torch.cat([torch.cat([z, unit(batch["action"][:, 0])], 1), torch.cat([next_z, action], 1)])
    online, target = (
        [plain_mlp(c, joint, i, F.relu, True).softmax(1) for i in (0, 1)]
        for c in (agent.critics, agent.targets.copy["q"])
    )
    returns = np.array([0, 1, 0.99 + 2, 0.99 * 2.99 + 3])
    reward, discount = plain_returns(batch, 0.99, 3)
    reward = reward / max(returns.std(), returns.max() / 5)
    atoms, expected = torch.linspace(-5, 5, 101), 0
    for row in range(12):
        mass = min((each[12 + row] for each in target), key=lambda mass: mass @ atoms)
        moved = (reward[row] + discount[row] * (atoms - agent.log_temperature.exp() * log_prob[row])).clamp(
            -5, 5
        )
        projected = (1 - (atoms[:, None] - moved).abs() / 0.1).clamp(min=0) @ mass
        expected -= sum(projected @ each[row].log() for each in online) / 12
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    for linear in [*agent.critics.linears, *agent.policy.actor.linears]:
        assert linear.weight.norm(dim=-2).allclose(torch.tensor(1.0))


IQRL_OPTIONS = """mlp_dims=[16,16] lr=0.01 actor_update_freq=1 gamma=0.5 tau=0.5 num_critics=3 q_sample_size=5 nstep=7
q_dropout=0.5 policy_noise=0.01 noise_clip=0.01 latent_dim=4 horizon=1 rho=0.1 enc_mlp_dims=[8,8] enc_lr=0.001
enc_tau=0.9 enc_update_freq=2 grad_clip_norm=1e-9 use_tar_enc=false use_delta=false enc_norm_type=bn
enc_norm_type=null enc_dropout=0.5 use_rew_loss=true use_cosine_similarity_dynamics=false use_fsq=false
fsq_levels=[5,3] use_latent_projection=true precision=bf16""".split()  # noqa: SIM905


def test_every_iqrl_option_changes_what_is_learnt():
    base = make("iqrl", "agent.enc_lr=0.01").cfg

    def outcome(*options):
        torch.manual_seed(0)
        agent = trained(
            build_agent(replace(base, **OmegaConf.to_object(OmegaConf.from_dotlist(list(options)))), SPEC)
        )
        return agent.policy(observation_at(every_window(agent), 0)).sum().item()

    projecting = [
        ["use_latent_projection=true", option] for option in ("proj_dim=5", "projection_mlp_dims=[4]")
    ]
    settings = [
        [],
        *([option] for option in IQRL_OPTIONS),
        *projecting,
        ["use_rew_loss=true", "use_tc_loss=false"],
    ]
    outcomes = {" ".join(options): outcome(*options) for options in settings}
    assert all(map(math.isfinite, outcomes.values()))
    assert len(set(outcomes.values())) == len(outcomes), outcomes


def test_bf16_keeps_a_critics_values_apart():
    torch.manual_seed(0)
    critics, x = MLP([4, 32, 1], members=2), torch.randn(50, 4)
    critics.output.bias.data.fill_(200)
    with torch.autocast("cpu", torch.bfloat16):
        values = critics(x)
    torch.testing.assert_close(values, critics(x), atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["iqrl", "sac", "sac-classic"])
def test_bf16_losses_are_close_to_float32s(name):
    fp32, bf16 = (
        agent.update(windows(agent)) for p in ("fp32", "bf16") for agent in [make(name, f"precision={p}")]
    )
    assert fp32["critic_loss"] != bf16["critic_loss"]
    torch.testing.assert_close(fp32["critic_loss"], bf16["critic_loss"], rtol=0.1, atol=0)


def test_iqrl_noise_advances_once_per_training_episode():
    agent, seen = make("iqrl", "agent.exploration_noise_num_steps=4"), []
    for episodes in [0, 0, 1, 1, 1, 1, 1]:
        seen.append(agent.policy.noise.item())
        agent.observe_batch(step({}, [0], 0, {}), episodes)
    assert seen == pytest.approx([1, 1, 1, 0.7, 0.4, 0.1, 0.1])


def test_dormant_ratio_counts_silent_units():
    mlp = MLP([3, 8, 1], "none", "relu", members=2)
    with torch.no_grad():
        mlp.hidden[0].linear.bias.fill_(5)[0, :2] = -100
    assert dormant_ratio(mlp, lambda: mlp(torch.randn(20, 3))) == 2 / 16


TOY = ["agent.batch_size=64", "agent.lr=3e-3", "agent.tau=0.2", "agent.gamma=0.5", "eval_every_steps=9999"]
TOY += ["num_steps=900", "random_steps=600", "+env.kwargs.shaped=true"]
TOY_FOR = {
    "iqrl": [
        *("agent.lr=1e-3", "agent.latent_dim=32", "agent.mlp_dims=[32,32]", "agent.enc_mlp_dims=[32,32]"),
        *("agent.horizon=2", "agent.num_critics=2", "agent.exploration_noise_start=2"),
    ],
    "sac": [],
    "sac-classic": ["agent.init_temperature=0.02"],
}


@pytest.mark.parametrize("name", ["iqrl", "sac", "sac-classic"])
def test_the_agent_solves_a_task_that_terminates(tmp_path, name):
    run = train(tmp_path, *TINY[name], *REACH, *TOY, *TOY_FOR[name])
    final = run.rows("eval/")[-1]
    assert final["eval/episodic_success"] == 1
    assert final["eval/episode_length"] < 7  # full speed takes 3.6 steps on average
    policy = load_policy(tmp_path)
    assert policy(np.array([0.9]))[0] < -1 and policy({"state": [-0.9]})[0] > 1


def test_the_gripper_learns_by_double_dqn_and_the_other_critics_never_see_it():
    agent = trained(make("sac-classic", "agent.gripper_choices=3", "agent.lr=0.01"))
    whole, (z, next_z) = every_window(agent), torch.randn(2, 12, 3)
    batch, gripper = whole.exclude("observation").apply(lambda steps: steps[:, 1:]), agent.policy.gripper
    loss = agent.gripper_loss(batch, whole["action"][:, 0], z, next_z, next_z)

    online, target = (
        partial(plain_mlp, net.values, activation=F.relu) for net in (gripper, agent.targets.copy["gripper"])
    )
    before, choice = (whole["action"][:, :2, 1] / 4 + 1).round().long().T
    reward, discount = plain_returns(batch, 0.99, 1)
    reward = reward - 0.02 * ((choice != before) & (choice != 1))
    expected = reward + discount * target(next_z)[range(12), online(next_z).argmax(1)]
    torch.testing.assert_close(loss, F.mse_loss(online(z)[range(12), choice], expected))
    assert agent.critics.hidden[0].linear.weight.shape[1] == 3 + 1
    commands = agent.policy({"state": 9 * torch.randn(99, 1, 3)}, explore=True)[:, 0, 1].tolist()
    assert set(commands) <= set(agent.random_actions(30)[:, 1].tolist()) == {-4, 0, 4}


def test_a_datasets_returns_fit_the_atoms():
    agent, replay = make("sac"), replay_of([(400, False)])
    replay.storage[:]["reward"].fill_(10)
    agent.calibrate(lambda window: replay.sample(window, Draw((0,), 0, 256, slice(None))))
    assert 3 < agent.reward_scale(torch.tensor(10 * (1 - agent.cfg.gamma**300) / (1 - agent.cfg.gamma))) <= 5


CAMERAS = Spec({"pixels.top": Feature((16, 16, 3), "uint8"), "state": Feature((3,))}, [-1.0], [1.0])


@pytest.mark.parametrize("name", ["iqrl", "sac"])
def test_a_frozen_trunk_runs_once_per_observation_and_never_changes(tmp_path, name):
    from transformers import ResNetConfig

    ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic").save_pretrained(tmp_path)
    options = [f"agent.vision.trunk={tmp_path}", "agent.vision.frozen=true", "agent.frame_stack=2"]
    agent, calls = make(name, *options, spec=CAMERAS), []
    before = {key: value.clone() for key, value in agent.policy.state_dict().items()}
    agent.policy.inputs.trunk.register_forward_hook(lambda *_: calls.append(1))
    trained(agent)
    assert len(calls) == 4 * len(agent.window.observe_at)
    changed = {key for key, value in agent.policy.state_dict().items() if not value.equal(before[key])}
    assert any("kernels" in key for key in changed)
    assert not any("trunk" in key for key in changed)


@pytest.mark.parametrize("name", ["iqrl", "sac-classic"])
def test_the_agent_learns_from_pixels_alone(tmp_path, name):
    vision = [
        "agent.obs_types=[pixels]",
        "env.image_size=16",
        "agent.vision.widths=[8]",
        "agent.vision.shift=0",
    ]
    run = train(
        tmp_path,
        *TINY[name],
        *REACH,
        *TOY,
        *TOY_FOR[name],
        *vision,
        "agent.frame_stack=2",
        "agent.camera_features=8",
    )
    assert run.rows("eval/")[-1]["eval/episodic_success"] == 1
    assert load_replays(tmp_path)["online"].storage[:]["pixels"].shape[1:] == (16, 16, 3)  # each frame once
