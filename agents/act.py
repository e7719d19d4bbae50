"""ACT (Zhao et al., 2023): a transformer, trained as a conditional VAE, predicts a chunk of actions.

The defaults are a smaller network than the paper's, whose settings are a recipe. Unlike there, each camera has
a learnt position of its own, and attention weights have no dropout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from canter.agents.base import Metrics, pure
from canter.agents.config import MAX_BATCH
from canter.agents.imitation import ChunkPolicy, ImitationConfig
from canter.agents.networks.coordinates import Observation
from canter.agents.networks.denoisers import sinusoids
from canter.agents.networks.noise import normal_like
from canter.agents.networks.transformer import Layer, grid_positions
from canter.utils.errors import CanterError
from canter.utils.options import option
from canter.utils.spec import Spec


@dataclass
class ACTConfig(ImitationConfig):
    batch_size: int = option(64, "Windows per update, over all processes.", ge=1, le=MAX_BATCH)
    history: int = option(1, "Observations that the policy sees, the newest included.", ge=1, le=64)
    width: int = option(64, "The size of each token.", ge=4)
    heads: int = option(4, "Attention heads.", ge=1)
    feedforward: int = option(256, "The inner width of each layer's MLP.", ge=1)
    encoder_layers: int = option(3, "Layers over the observations.", ge=1)
    decoder_layers: int = option(1, "Layers over the chunk.", ge=1)
    posterior_layers: int = option(1, "Layers that infer the latent in training; 0 is no latent.", ge=0)
    latent_dim: int = option(32, "The size of the latent, which is zero when acting.", ge=1)
    kl_weight: float = option(10.0, "The weight of the latent's KL divergence in the loss.", ge=0)
    dropout: float = option(0.0, "Dropout in every layer.", ge=0, lt=1)
    ensemble_decay: float | None = option(
        None,
        "Replaces `n_action_steps`: predict at every step, and weigh the i-th oldest by exp(-this * i).",
        ge=-1,
        le=10,
    )

    def check(self) -> None:
        super().check()
        if self.width % self.heads or self.width % 4:
            raise CanterError(
                f"agent.width={self.width} must be a multiple of 4 and of agent.heads={self.heads}."
            )

    def build_policy(self, spec: Spec) -> "ACTPolicy":
        return ACTPolicy(self, self.observed(spec))


def masked_l1(predicted: Tensor, action: Tensor, weight: Tensor) -> Tensor:
    return ((predicted - action).abs() * weight[..., None]).mean()


class Posterior(nn.Module):
    """The latent's mean and log variance, from a summary token that reads the state and the true actions."""

    positions: Tensor

    def __init__(self, cfg: ACTConfig, state: int, action_dim: int) -> None:
        super().__init__()
        self.summary = nn.Parameter(torch.randn(1, 1, cfg.width))
        self.state = nn.Linear(state, cfg.width) if state else None
        self.action, self.head = nn.Linear(action_dim, cfg.width), nn.Linear(cfg.width, 2 * cfg.latent_dim)
        self.layers = nn.ModuleList(
            Layer(cfg.width, cfg.heads, cfg.feedforward) for _ in range(cfg.posterior_layers)
        )
        tokens = torch.arange(1 + bool(state) + cfg.horizon)
        self.register_buffer("positions", sinusoids(tokens, cfg.width), persistent=False)

    def forward(
        self, vectors: dict[str, Tensor], action: Tensor, valid: Tensor, dropout_p: float
    ) -> list[Tensor]:
        first = [self.summary.expand(len(action), -1, -1)]
        first += [self.state(vectors["state"][:, -1:])] if self.state else []
        x = torch.cat([*first, self.action(action)], 1)
        mask = nn.functional.pad(valid, (len(first), 0), value=True)
        for layer in self.layers:
            x = layer(x, self.positions, dropout_p, mask, num_outputs=1 if layer is self.layers[-1] else None)
        return self.head(x[:, 0]).float().chunk(2, -1)


class ACTPolicy(ChunkPolicy):
    cells: Tensor

    def __init__(self, cfg: ACTConfig, spec: Spec) -> None:
        super().__init__(cfg, spec, by_range=False)
        self.ensemble_decay, inputs, width = cfg.ensemble_decay, self.inputs, cfg.width
        state = inputs.sizes.get("state", 0)
        self.posterior = Posterior(cfg, state, spec.action_dim) if cfg.posterior_layers else None
        self.latent = nn.Linear(cfg.latent_dim, width)
        self.vectors = nn.ModuleList(
            nn.Linear(inputs.steps(key) * size, width) for key, size in inputs.sizes.items()
        )
        # Each frame of each camera is a source of tokens, as are the latent and each vector.
        frames = [shape for key, shape in inputs.map_shapes.items() for _ in range(inputs.steps(key))]
        self.cell = nn.Linear(frames[0][0], width) if frames else None
        grids = [torch.zeros(1, width)] * (1 + len(self.vectors)) + [
            grid_positions(rows, columns, width) for _, rows, columns in frames
        ]
        self.counts = [len(grid) for grid in grids]
        self.sources = nn.Parameter(torch.randn(len(grids), width))
        self.register_buffer("cells", torch.cat(grids), persistent=False)

        sizes = width, cfg.heads, cfg.feedforward
        self.encoder = nn.ModuleList(Layer(*sizes) for _ in range(cfg.encoder_layers))
        self.decoder = nn.ModuleList(Layer(*sizes, decoder=True) for _ in range(cfg.decoder_layers))
        self.queries = nn.Parameter(torch.randn(cfg.horizon, width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, spec.action_dim))

    def _decode(
        self, vectors: dict[str, Tensor], maps: dict[str, Tensor], z: Tensor | None, dropout_p: float
    ) -> Tensor:
        tokens = [
            embed(x.flatten(1))[:, None] for embed, x in zip(self.vectors, vectors.values(), strict=True)
        ]
        if self.cell is not None:
            tokens += [self.cell(each.movedim(2, -1).flatten(1, 3)) for each in maps.values()]
        latent = self.latent.bias.expand(tokens[0].shape[0], -1) if z is None else self.latent(z)
        x = torch.cat([latent[:, None], *tokens], 1)
        sources = [source.expand(count, -1) for source, count in zip(self.sources, self.counts, strict=True)]
        positions = self.cells + torch.cat(sources)
        for layer in self.encoder:
            x = layer(x, positions, dropout_p)
        chunk, memory = torch.zeros_like(self.queries)[None], (x + positions, x)
        for layer in self.decoder:
            chunk = layer(chunk, self.queries, dropout_p, memory=memory)
        return self.head(chunk)

    def loss(self, observation: Observation, action: Tensor, weight: Tensor, augment: bool) -> Metrics:
        (vectors, maps), dropout_p = self.inputs(observation, augment), self.cfg.dropout * augment
        if self.posterior is None:
            return {"loss": masked_l1(self._decode(vectors, maps, None, dropout_p), action, weight)}
        mean, log_variance = self.posterior(vectors, action, weight > 0, dropout_p)
        z = mean + (log_variance / 2).exp() * normal_like(mean)
        l1 = masked_l1(self._decode(vectors, maps, z, dropout_p), action, weight)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(-1).mean() / 2
        return {"loss": l1 + self.cfg.kl_weight * kl, "l1_loss": l1, "kl": kl}

    @pure
    def predict(self, observation: Observation) -> Tensor:
        vectors, maps = self.inputs(observation, augment=False)
        return self._decode(vectors, maps, z=None, dropout_p=0.0)
