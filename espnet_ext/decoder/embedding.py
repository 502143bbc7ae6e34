"""Speech tokens as vectors."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from espnet_ext.common.compute import upload_concatenated
from espnet_ext.views.view import Prompt, Vocabulary


class SpeechEmbedding(nn.Module):
    """A row for each speech token, plus, where a stream has token vectors, a trained linear map of them."""

    vectors: Tensor
    owners: Tensor

    def __init__(self, vocabulary: Vocabulary, vectors: Mapping[str, Tensor], width: int, spread: float) -> None:
        super().__init__()
        size = max((block.shape[1] for block in vectors.values()), default=0)
        rows, table = torch.randn(vocabulary.size, width) * spread, torch.zeros(vocabulary.size, size)
        owners = torch.zeros(vocabulary.size, len(vectors))
        for index, (stream, block) in enumerate(vectors.items()):
            place = slice(vocabulary.offsets[stream], vocabulary.offsets[stream] + len(block))
            rows[place], table[place], owners[place, index] = 0, block / size**0.5, 1
        self.rows = nn.Parameter(rows)
        self.maps = nn.Parameter(torch.randn(len(vectors) * size, width) * spread) if vectors else None
        self.register_buffer("vectors", table, persistent=False)
        self.register_buffer("owners", owners, persistent=False)

    def look_up(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.rows)
        if self.maps is None:
            return rows
        return rows + (self.owners[ids, :, None] * self.vectors[ids, None]).flatten(1) @ self.maps

    def forward(self, prompts: Sequence[Prompt]) -> tuple[Tensor, list[int]]:
        """The packed embeddings (tokens, width) of `prompts`, and each one's length."""
        ids = upload_concatenated([prompt.ids for prompt in prompts], self.rows.device)
        return self.look_up(ids), [len(prompt.ids) for prompt in prompts]

    @torch.no_grad()
    def exported(self) -> dict[str, Tensor]:
        """The state of an embedding without token vectors that gives the same results."""
        return {"rows": self.look_up(torch.arange(len(self.rows), device=self.rows.device))}
