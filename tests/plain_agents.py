"""Each method as its paper states it, in plain torch. They borrow an agent's weights, and none of its code.

`s` holds the settings. Random numbers are drawn in the agents' order, so that one seed serves both.
"""

import copy
import math

import torch
from test_agents import plain_returns, unit
from torch.nn import functional as F


def linear(layer, x):
    weight = layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight
    return x @ weight + (0 if layer.bias is None else layer.bias.unsqueeze(-2 if weight.dim() == 3 else 0))


def mlp(network, x, norm="ln", activation="mish", dropout=0.0):
    for index, layer in enumerate(network.hidden):
        x = F.dropout(linear(layer.linear, x), dropout * (index == 0))
        if norm == "ln":
            x = F.layer_norm(x, x.shape[-1:]) * layer.norm.gain.unsqueeze(-2) + layer.norm.shift.unsqueeze(-2)
        x = getattr(F, activation)(x)
    return linear(network.output, x)


def subset(s):
    return torch.rand(s.num_critics).topk(s.q_sample_size).indices


def descend(optimiser, loss, clip=None):
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    optimiser.zero_grad()
    loss.backward(inputs=weights)
    norm = torch.nn.utils.clip_grad_norm_(weights, clip or math.inf)
    optimiser.step()
    return norm


@torch.no_grad()
def soft_update(target, source, tau):
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.copy_((1 - tau) * slow + tau * fast)


def observed(s, batch, seen, key, index):
    """`seen` is all that was collected. The statistics start as those of one draw from a unit normal."""
    if key not in [*s.obs_types, *s.critic_obs_types]:
        return torch.zeros(len(batch), 0)
    x = batch["observation", key][:, index]
    assert x.shape[1] == (s.frame_stack or 1)
    if s.normalize_observations:
        mean = seen[key].sum(0) / (len(seen[key]) + 1)
        x = (x - mean) / ((seen[key].square().sum(0) + 1) / (len(seen[key]) + 1) - mean**2).sqrt()
    return x.flatten(1)


def sac(s, agent, batches, seen):
    """Trains `agent`, and returns its target critics. The rewards that it collected were all 2."""
    actor, critics, gripper = agent.policy.actor, agent.critics, getattr(agent.policy, "gripper", None)
    values = torch.nn.ModuleList(filter(None, [critics, gripper]))
    targets, log_alpha = copy.deepcopy(values), torch.tensor(math.log(s.init_temperature), requires_grad=True)
    for_values = torch.optim.Adam(values.parameters())
    for_actor = torch.optim.Adam([*actor.parameters(), log_alpha])
    atoms, returns = (
        torch.linspace(-5, 5, s.num_atoms),
        (2 * s.gamma ** torch.arange(len(seen["state"]))).cumsum(0),
    )

    def sample(state):
        mean, spread = mlp(actor, state, s.norm, s.activation).chunk(2, 1)
        std = (s.log_std_min + (2 - s.log_std_min) * (spread.tanh() + 1) / 2).exp()
        u = mean + std * torch.randn_like(mean)
        slope = torch.distributions.TanhTransform().log_abs_det_jacobian(u, u.tanh())
        return u.tanh(), (torch.distributions.Normal(mean, std).log_prob(u) - slope).sum(1)

    def q(network, *inputs):
        outputs = mlp(network, torch.cat(inputs, 1), s.norm, s.activation)
        return outputs, outputs[..., 0] if s.num_atoms == 1 else outputs.softmax(-1) @ atoms

    def step(optimiser, loss, updates_before, network):
        optimiser.param_groups[0]["lr"] = s.lr * (
            1 - (1 - s.lr_end_factor) * min(updates_before / s.lr_decay_updates, 1)
        )
        descend(optimiser, loss)
        for name, weight in network.named_parameters():
            if s.project_weights and name.endswith("weight"):
                weight.data = F.normalize(weight.data, dim=-2)

    for update, whole in enumerate(batches):
        (state, next_state), (hidden, next_hidden) = (
            [observed(s, whole, seen, key, index) for index in (0, 1)] for key in ("state", "hidden")
        )
        batch, rows = whole.exclude("observation").apply(lambda x: x[:, -s.nstep :]), range(len(whole))
        action, (reward, discount) = unit(batch["action"][:, 0]), plain_returns(batch, s.gamma, s.nstep)
        with torch.no_grad():
            next_action, log_prob = sample(next_state)
            bonus, members = -s.entropy_backup * log_alpha.exp() * log_prob, subset(s)
            next_logits, next_q = (x[members] for x in q(targets[0], next_state, next_hidden, next_action))
        logits, predicted = q(critics, state, hidden, action[:, :-1] if gripper else action)
        if s.num_atoms == 1:
            loss = sum(F.mse_loss(each, reward + discount * (next_q.amin(0) + bonus)) for each in predicted)
        else:
            scaled = reward / max(returns.std(correction=0), returns.max() / 5)
            moved = (scaled[:, None] + discount[:, None] * (atoms + bonus[:, None])).clamp(-5, 5)
            shares = (1 - (moved[..., None] - atoms).abs() / (atoms[1] - atoms[0])).clamp(min=0)
            target = (next_logits[next_q.argmin(0), rows].softmax(-1)[..., None] * shares).sum(1)
            loss = sum(F.cross_entropy(each, target) for each in logits)
        if gripper:
            before, choice = (
                ((unit(whole["action"][:, :2])[..., -1] + 1) / 2 * (s.gripper_choices - 1)).round().T
            )
            penalty = s.gripper_penalty * ((choice != before) & (choice != (s.gripper_choices - 1) / 2))
            best = mlp(gripper.values, next_state, "ln", s.activation).argmax(1)
            later = mlp(targets[1].values, next_state, "ln", s.activation)[rows, best].detach()
            chosen = mlp(gripper.values, state, "ln", s.activation)[rows, choice.long()]
            loss = loss + F.mse_loss(chosen, reward - penalty + discount * later)
        step(for_values, loss, update, critics)
        soft_update(targets, values, s.tau)

        if (update + 1) % s.actor_update_freq == 0:
            action, log_prob = sample(state)
            value = getattr(torch, {"min": "amin"}.get(s.actor_q, "mean"))(
                q(critics, state, hidden, action)[1], 0
            )
            loss = log_alpha.exp().detach() * log_prob - value
            loss = loss - log_alpha.exp() * (log_prob.detach() + s.target_entropy * 2)
            step(for_actor, loss.mean(), update + 1 - s.actor_update_freq, actor)
    agent.log_temperature.data = log_alpha.data
    return targets[0]


def quantise(s, x):
    if not s.use_fsq:
        return x
    levels = torch.tensor(s.fsq_levels)
    half, offset = 1.001 * (levels - 1) / 2, 0.5 * (levels % 2 == 0)
    bounded = half * (x.unflatten(1, (s.latent_dim, -1)) + (offset / half).atanh()).tanh() - offset
    return ((bounded + (bounded.round() - bounded).detach()) / (levels // 2)).flatten(1)


def iqrl(s, agent, batches, seen):
    """Trains `agent`, and returns its target critics."""
    actor, critics = agent.policy.actor, agent.critics
    online = torch.nn.ModuleList([agent.policy.encoder.mlp, agent.projection])
    model = torch.nn.ModuleList(filter(None, [online, agent.dynamics, agent.reward_head]))
    slow, slow_actor, slow_critics = copy.deepcopy([online, actor, critics])
    for_model = torch.optim.AdamW(model.parameters(), s.enc_lr, weight_decay=0.01)
    for_actor, for_critics = (torch.optim.Adam(network.parameters(), s.lr) for network in (actor, critics))

    def see(batch, t, key="state"):
        return observed(s, batch, seen, key, agent.window.observe_at.index(t))

    def encode(networks, state, dropout=0.0):
        return quantise(s, mlp(networks[0], state, s.enc_norm_type, dropout=dropout))

    def project(networks, z):
        return mlp(networks[1], z) if s.use_latent_projection else z

    for update, batch in enumerate(batches):
        action, valid = unit(batch["action"]), batch["valid"]
        if update % s.enc_update_freq == 0:
            z, loss, teacher = (
                encode(online, see(batch, 0), s.enc_dropout),
                0,
                slow if s.use_tar_enc else online,
            )
            for t in range(s.horizon):
                inputs, weight = torch.cat([z, action[:, t]], 1), s.rho**t * valid[:, t] / s.horizon
                z = quantise(s, s.use_delta * z + mlp(agent.dynamics, inputs))
                pair = project(online, z), project(teacher, encode(teacher, see(batch, t + 1))).detach()
                cosine = s.use_cosine_similarity_dynamics
                error = -F.cosine_similarity(*pair, eps=1e-6) if cosine else torch.sub(*pair).square().mean(1)
                loss = loss + s.use_tc_loss * (weight * ~batch["terminated"][:, t] * error).mean()
                if s.use_rew_loss:
                    error = (mlp(agent.reward_head, inputs)[:, 0] - batch["reward"][:, t]).square()
                    loss = loss + (weight * error).mean()
            descend(for_model, loss, s.grad_clip_norm)
            soft_update(slow, online, s.enc_tau)

        with torch.no_grad():
            z, next_z = (encode(online, see(batch, t)) for t in (0, s.nstep))
            noise = (s.policy_noise * torch.randn(len(batch), 2)).clamp(-s.noise_clip, s.noise_clip)
            next_action = (mlp(slow_actor, next_z).tanh() + noise).clamp(-1, 1)
            next_q = mlp(slow_critics, torch.cat([next_z, see(batch, s.nstep, "hidden"), next_action], 1))
            reward, discount = plain_returns(batch, s.gamma, s.nstep)
            target = reward + discount * next_q[subset(s), :, 0].amin(0)
        state = torch.cat([z, see(batch, 0, "hidden")], 1)
        q = mlp(critics, torch.cat([state, action[:, 0]], 1), dropout=s.q_dropout)[..., 0]
        descend(for_critics, (q - target).square().mean())
        soft_update(slow_critics, critics, s.tau)

        if (update + 1) % s.actor_update_freq == 0:
            u = mlp(actor, z)
            q = mlp(critics, torch.cat([state, u.tanh()], 1))[subset(s)]
            descend(for_actor, s.saturation_penalty * u.square().mean() - q.mean())
            soft_update(slow_actor, actor, s.tau)
    return slow_critics


def sinusoids(positions, width):
    angles = positions[..., None] * 10_000 ** (-torch.arange(width // 2) / (width // 2 - 1))
    return torch.cat([angles.sin(), angles.cos()], -1)


def denoiser(s, policy, state, maps):
    """The MLP as a function of a noisy chunk and its timestep. `maps` are the camera's."""
    camera, network = policy.cameras[0], policy.denoiser
    heat = linear(camera[0].heat, maps.flatten(-2).mT).softmax(-2).mT.unflatten(-1, maps.shape[-2:])
    points = [heat.sum(other) @ torch.linspace(-1, 1, maps.shape[own]) for own, other in ((-2, -1), (-1, -2))]
    features = torch.cat([state, linear(camera[1], torch.stack(points, -1).flatten(-2)).relu()], -1)
    for index in range(len(s.encoder_dims)):
        features = linear(policy.encoder[2 * index], features).relu()
    context = linear(network.context[2], F.silu(linear(network.context[0], features.flatten(1))))

    def denoise(chunk, timestep):
        embedded = sinusoids(timestep, s.level_width)
        for index in (0, 2):
            embedded = F.mish(linear(network.timestep_mlp[index], embedded))
        film = linear(network.timestep_film, embedded) + linear(network.context_film, F.silu(context))
        film, x = film.chunk(2 * len(s.widths), -1), linear(network.first, chunk.flatten(1))
        for block, scale, shift in zip(network.blocks, film[::2], film[1::2], strict=True):
            modulated = F.layer_norm(x, [s.widths[0]]) * (1 + scale) + shift
            x = x + linear(block[2], F.silu(linear(block[0], modulated)))
        return linear(network.last, x).view_as(chunk)

    return denoise


def act(s, policy, state, action=None, valid=None):
    """The chunk and the KL divergence. With `action`, as in training."""
    rate = s.dropout if action is not None else 0

    def drop(x):
        return x * (torch.rand(x.shape) >= rate) / (1 - rate) if rate else x

    def attend(attention, *inputs, mask=None):
        layers = attention.query, attention.key, attention.value
        q, k, v = (linear(a, x).unflatten(-1, (s.heads, -1)) for a, x in zip(layers, inputs, strict=True))
        scores = torch.einsum("bqhc,bkhc->bhqk", q, k) / math.sqrt(s.width / s.heads)
        scores = scores if mask is None else scores.masked_fill(~mask[:, None, None], -math.inf)
        return linear(attention.out, torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1), v).flatten(2))

    def transform(layer, x, positions, mask=None, memory=None, kept=None):
        attended = attend(layer.self_attention, x + positions, x + positions, x, mask=mask)
        x = layer.norms[0](x[:, :kept] + drop(attended[:, :kept]))
        if memory:
            x = layer.norms[1](x + drop(attend(layer.cross_attention, x + positions, *memory)))
        return layer.norms[-1](x + drop(linear(layer.down, drop(linear(layer.up, x).relu()))))

    z, kl, posterior = torch.zeros(len(state), s.latent_dim), 0, policy.posterior
    if action is not None:
        first = posterior.summary.expand(len(state), 1, -1), posterior.state(state[:, -1:])
        x, mask = torch.cat([*first, posterior.action(action)], 1), F.pad(valid, (2, 0), value=True)
        positions = sinusoids(torch.arange(2 + s.horizon), s.width)
        for index in range(s.posterior_layers):
            x = transform(
                posterior.layers[index],
                x,
                positions,
                mask,
                kept=1 if index == s.posterior_layers - 1 else None,
            )
        mean, log_variance = posterior.head(x[:, 0]).chunk(2, -1)
        normal = torch.distributions.Normal(mean, (log_variance / 2).exp())
        z, kl = normal.rsample(), torch.distributions.kl_divergence(normal, torch.distributions.Normal(0, 1))
    x = torch.stack([policy.latent(z), policy.vectors[0](state.flatten(1))], 1)
    for index in range(s.encoder_layers):
        x = transform(policy.encoder[index], x, policy.sources)
    chunk = torch.zeros(len(state), s.horizon, s.width)
    for index in range(s.decoder_layers):
        chunk = transform(policy.decoder[index], chunk, policy.queries, memory=(x + policy.sources, x))
    return policy.head(chunk), kl
