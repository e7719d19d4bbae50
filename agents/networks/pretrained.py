"""Parts that come from the Hugging Face hub, or from a folder in its format.

Building one needs only its architecture, which the run's config records. Its weights are fetched once, when a
run starts, and are saved with the policy from then on. So resuming and deploying need no network.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter.utils.errors import CanterError, require


class Pretrained(nn.Module):
    def fetch(self, resumed: bool) -> None:
        """Load the published weights. With `resumed`, those of a checkpoint are there already and stay."""
        raise NotImplementedError


def fetch_pretrained(network: nn.Module, resumed: bool = False) -> None:
    for module in list(network.modules()):
        if isinstance(module, Pretrained):
            module.fetch(resumed)


@contextmanager
def hub(setting: str, name: str) -> Iterator[Any]:
    """Yields `transformers`, turns its errors into one line, and leaves torch's random state as it was."""
    transformers = require("transformers", "pretrained")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list the unused weights of each model's head
    try:
        with torch.random.fork_rng([]), torch.device("cpu"):
            yield transformers
    except (OSError, ValueError) as error:
        raise CanterError(f"Cannot load {setting}={name}: {str(error).splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)


@torch.no_grad()
def encode_texts(model: str, texts: Sequence[str]) -> Tensor:
    """The mean of each text's last hidden states, without its padding, as [texts, width]."""
    with hub("agent.text_encoder", model) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        encoder = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
        vectors = []
        for start in range(0, len(texts), 64):
            tokens = tokenizer(
                list(texts[start : start + 64]), padding=True, truncation=True, return_tensors="pt"
            )
            mask = tokens["attention_mask"][..., None]
            vectors.append((encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(vectors)


class Instructions(Pretrained):
    """One embedding per instruction of the dataset, encoded once. The text model is no part of the policy."""

    table: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, model: str, width: int, texts: Sequence[str]) -> None:
        super().__init__()
        self.model, self.texts, self.width = model, list(texts), width
        self._rows = {text: row for row, text in enumerate(texts)}
        self._new: dict[str, Tensor] = {}
        self.register_buffer("table", torch.zeros(len(texts), width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def fetch(self, resumed: bool) -> None:
        self.table = encode_texts(self.model, self.texts).to(self.table.device)
        # One robot's instructions have similar embeddings, so they are centred. They are scaled to length 1
        # rather than standardised, because hundreds of numbers of size 1 would outweigh the state.
        if not resumed and len(self.texts) > 1:
            self.mean.copy_(self.table.mean(0))
            self.spread.copy_((self.table - self.mean).norm(dim=1).mean().clamp(min=1e-3))

    def vector(self, text: str) -> Tensor:
        """The text's embedding. One that the dataset did not have is encoded by the text model, and cached."""
        if text in self._rows:
            return self.table[self._rows[text]]
        if text not in self._new:
            self._new[text] = encode_texts(self.model, [text])[0].to(self.table.device)
        return self._new[text]

    def forward(self, instruction: Tensor) -> Tensor:
        """Normalised embeddings, from indices into `texts` or from the embeddings that `vector` gives."""
        vectors = instruction if instruction.is_floating_point() else self.table[instruction]
        return (vectors - self.mean) / self.spread

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # When fine-tuning, the saved table has the old dataset's instructions. `fetch` then replaces it.
        if (saved := state.get(f"{prefix}table")) is not None and len(saved) != len(self.table):
            self.table = self.table.new_empty(len(saved), self.width)
        super()._load_from_state_dict(state, prefix, *rest)
