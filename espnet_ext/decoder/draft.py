"""The draft: a light CTC branch, shared by all streams, whose guesses take the place of the speech tokens.

On hours of speech an LLM never learns to align speech tokens with text. It can already judge and correct text.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from espnet_ext.common.compute import round_up, upload
from espnet_ext.common.parallel import iter_batches
from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.backbone import Backbone
from espnet_ext.decoder.best_path import LogProbs, ctc_greedy_search
from espnet_ext.decoder.options import DraftOptions
from espnet_ext.decoder.search import require_finite
from espnet_ext.decoder.spelling import Probabilities, Spelling
from espnet_ext.views.view import Prompt, Vocabulary, is_tag

KERNEL = 5
_CANDIDATES = 4
_LENGTH_STEP = 32  # Few distinct lengths spare building a convolution kernel for each.
_GPU_BATCH_TOKENS, _GPU_BATCH_LOG_PROBS = 1 << 16, 1 << 25


class Drafter(nn.Module):
    """Residual convolutions over a stream's tokens."""

    def __init__(self, classes: int, options: DraftOptions) -> None:
        super().__init__()
        self.dropout, self.classes = options.dropout, classes + 1
        self.convolutions: Any = nn.ModuleList(
            nn.Linear(KERNEL * options.width, options.width) for _ in range(options.layers)
        )
        self.head = nn.Linear(options.width, options.outputs * self.classes)

    @staticmethod
    def pack(spans: Sequence[Ints], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Token ids end to end with gaps that no kernel reaches across, a mask of the tokens, and their indices."""
        ids = np.concatenate([part for span in spans for part in (span, np.full(KERNEL // 2, -1))]).astype(np.int64)
        step = max(_LENGTH_STEP, 1 << max(0, len(ids).bit_length() - (3 if device.type == "cuda" else 5)))
        ids = np.pad(ids, (0, round_up(len(ids), step) - len(ids)), constant_values=-1)
        return upload(np.maximum(ids, 0), device), upload(ids >= 0, device), upload(np.flatnonzero(ids >= 0), device)

    def forward(self, x: Tensor, mask: Tensor, indices: Tensor) -> Tensor:
        """From `x` (positions, width), log probabilities (tokens * outputs, classes) at the tokens."""
        for convolution in self.convolutions:
            normal = F.dropout(F.layer_norm(x, x.shape[1:]), self.dropout, self.training) * mask[:, None]
            # As an image with its channels last, it needs no copy.
            image, kernel = normal[None, None], convolution.weight.view(x.shape[1], 1, KERNEL, -1)
            y = F.conv2d(image.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), convolution.bias, 1, (0, KERNEL // 2))
            x = x + F.gelu(y.permute(0, 2, 3, 1)[0, 0])
        logits = self.head(F.layer_norm(x.index_select(0, indices), x.shape[1:]))
        return logits.float().view(-1, self.classes).log_softmax(1)


class DraftedSpeech(nn.Module):
    """A prompt's tags, and for each stream one position a drafted token: its candidates' text embeddings, mixed."""

    table: Tensor

    def __init__(
        self, vocabulary: Vocabulary, backbone: Backbone, spelling: Spelling, options: DraftOptions, spread: float
    ) -> None:
        super().__init__()
        self.tag_rows = {vocabulary.offsets[tag]: row for row, tag in enumerate(filter(is_tag, vocabulary.blocks))}
        self.tags = nn.Parameter(torch.randn(len(self.tag_rows), backbone.hidden_size) * spread)
        self.marks = nn.Parameter(torch.zeros(2, backbone.hidden_size))  # "This is a draft", and "this is in doubt".
        self.drafter = Drafter(len(spelling.symbols), options).requires_grad_(False)
        self.register_buffer("table", torch.zeros(vocabulary.size, options.width))
        self.backbone, self.spelling, self.outputs = backbone, spelling, options.outputs

    def iter_log_probs(self, spans: Iterable[Ints]) -> Iterator[LogProbs]:
        """The CTC log probabilities of each stream's tokens.

        A CPU takes one span at a time, so that no result's rounding depends on its neighbours.
        """
        device = self.table.device
        max_tokens = min(_GPU_BATCH_TOKENS, _GPU_BATCH_LOG_PROBS // self.drafter.head.out_features)
        for batch in iter_batches(spans, lambda span: len(span) + KERNEL // 2, max_tokens * (device.type == "cuda")):
            ids, mask, indices = self.drafter.pack(batch, device)
            with torch.no_grad():
                log_probs = self.drafter.eval()(F.embedding(ids, self.table), mask, indices).cpu().numpy()
            yield from np.split(require_finite(log_probs), self.outputs * np.cumsum(list(map(len, batch)))[:-1])

    def _get_top_k_tokens(self, log_probs: LogProbs) -> tuple[Ints, Probabilities]:
        """For each token on the best CTC path, the likeliest text tokens at its peak and their probabilities."""
        peaks = torch.from_numpy(log_probs[ctc_greedy_search(log_probs).get_peak_frames(), 1:])
        top, candidates = peaks.topk(min(_CANDIDATES, len(self.spelling.symbols)))
        return self.spelling.tokens(candidates.numpy(), top.exp().numpy())

    def forward(self, prompts: Sequence[Prompt]) -> tuple[Tensor, list[int]]:
        """The packed embeddings (tokens, hidden_size) of `prompts`, and each one's length."""
        spans = (prompt.ids[start:stop] for prompt in prompts for start, stop in prompt.spans)
        drafts = list(map(self._get_top_k_tokens, self.iter_log_probs(spans)))
        # `rows` index the tags, followed by the drafted tokens of all prompts.
        rows, lengths, draft_lengths = list[int](), list[int](), iter(len(candidates) for candidates, _ in drafts)
        next_row = len(self.tags)
        for prompt in prompts:
            first, done = len(rows), 0
            for start, stop in prompt.spans:
                rows += map(self.tag_rows.__getitem__, prompt.ids[done:start].tolist())
                rows += range(next_row, next_row := next_row + next(draft_lengths))
                done = stop
            rows += map(self.tag_rows.__getitem__, prompt.ids[done:].tolist())
            lengths.append(len(rows) - first)
        table, device = self.tags[:], self.tags.device
        if drafts:
            candidates, probabilities = (upload(np.concatenate(column), device) for column in zip(*drafts, strict=True))
            mixed = (self.backbone.embed(candidates) * F.normalize(probabilities, p=1)[:, :, None]).sum(1)
            table = torch.cat([table, mixed + self.marks[0] + (1 - probabilities[:, :1]) * self.marks[1]])
        return F.embedding(upload(rows, device), table), lengths

    def exported(self) -> dict[str, Tensor]:
        return self.state_dict()
