"""A character-level transformer, as an example to copy.

Its text is Python's language reference, which every installation has for `help()`.
"""

from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import sgdlab


class Transformer(nn.Module):
    """A causal transformer with `layers` blocks of `width`, for rows of `context` tokens."""

    def __init__(self, vocabulary_size: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocabulary_size, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.05, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary_size))

    def forward(self, tokens: Tensor) -> Any:
        """Return the logits of the next token at each position of `tokens`."""
        x = self.token_embedding(tokens) + self.position_embedding.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


class Text(sgdlab.Problem):
    """Next-character prediction on `characters` of text; the rest goes to `Transformer`."""

    def __init__(self, characters: int, context: int, width: int, layers: int) -> None:
        self.characters, self.sizes = characters, (context, width, layers)

    def data(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Return (tokens, targets) for each split, from paragraphs that `rng` shuffles."""
        # Several topics quote one paragraph, which must not appear in two splits.
        paragraphs = {" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n")}
        text = "\n".join(rng.permutation(sorted(paragraphs)))[: self.characters]
        self.alphabet = sorted(set(text))
        tokens = torch.tensor([self.alphabet.index(character) for character in text])
        context = self.sizes[0]
        rows = tokens.unfold(0, context + 1, context)  # a row's last token is only a target
        parts = rows.tensor_split([len(rows) * 8 // 10, len(rows) * 9 // 10])
        names = "train", "validation", "test"
        return {name: (part[:, :-1], part[:, 1:]) for name, part in zip(names, parts, strict=True)}

    def model(self, data: Mapping[str, Any]) -> nn.Module:
        """Return a transformer for the alphabet of `data`."""
        return Transformer(len(self.alphabet), *self.sizes)

    def loss(self, model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy of `model` on `tokens`, against `targets`."""
        return cross_entropy(model(tokens).flatten(0, 1), targets.flatten())

    def metrics(self, model: nn.Module, tokens: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the fraction of `targets` that `model` mispredicts from `tokens`."""
        return {"error": (model(tokens).argmax(2) != targets).float().mean()}
