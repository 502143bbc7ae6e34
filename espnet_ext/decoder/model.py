"""The trainable decoder. Only what is trained is a parameter, so checkpoints hold nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.compute import Compute, upload
from espnet_ext.decoder import causal_lm, llama
from espnet_ext.decoder.backbone import IGNORED, Backbone, PackedBatch
from espnet_ext.decoder.ctc import compute_ctc_loss
from espnet_ext.decoder.draft import DraftedSpeech
from espnet_ext.decoder.embedding import SpeechEmbedding
from espnet_ext.decoder.examples import Example
from espnet_ext.decoder.lora import Adapter
from espnet_ext.decoder.options import DecoderOptions
from espnet_ext.decoder.spelling import Spelling
from espnet_ext.training.base import Model
from espnet_ext.views.view import Vocabulary

_MAX_TEXT_TOKENS = 1 << 21


class SpeechLlm(Model):
    def __init__(
        self,
        llm: Checkpoint,
        options: DecoderOptions,
        vocabulary: Vocabulary,
        vectors: Mapping[str, Tensor],
        output_ids: Tensor,
        spelling: Spelling,
        end: int,
        compute: Compute,
    ) -> None:
        super().__init__()
        self.compute, self.end, self.ctc_weight, self.output_ids = compute, end, options.ctc_weight, output_ids
        fast = llama.is_supported(llm.config, options.lora_targets)
        adapted = causal_lm.with_new_adapter(llm, options, "auto" if fast else compute.dtype)
        self.adapter = causal_lm.adapter_parameters(adapted)
        self.lora = nn.ParameterDict({name.replace(".", "/"): value for name, value in self.adapter.items()})
        self.backbone: Backbone
        if fast:
            del adapted
            adapter = Adapter(self.adapter, options.lora_alpha / options.lora_rank)
            self.backbone = llama.Llama(llm.config, llm.weights(), adapter, output_ids, compute, trainable=True)
        else:
            self.backbone = causal_lm.CausalLm(adapted, output_ids, compute)
        spread = float(self.backbone.embed(output_ids[:10_000].to(compute.device)).std())
        self.speech: SpeechEmbedding | DraftedSpeech
        if options.draft:
            self.speech = DraftedSpeech(vocabulary, self.backbone, spelling, options.draft, spread)
            if not options.draft.in_prompt:  # The prompt is one tag, which starts as the LLM's own start of a text.
                self.speech.tags.data[:] = self.backbone.embed(torch.tensor([end], device=compute.device))
        else:
            self.speech = SpeechEmbedding(vocabulary, vectors, self.backbone.hidden_size, spread)
        self.ctc = nn.Linear(self.backbone.hidden_size, len(spelling.symbols) + 1) if self.ctc_weight else None
        self.spelling, self.statistics = spelling, ["loss", "loss_text", "acc", *(["loss_ctc"] if self.ctc else [])]
        # Dev sets may hold tokens that the decoder can't write.
        self.output_index = np.full(_MAX_TEXT_TOKENS, IGNORED)
        self.output_index[output_ids.numpy()] = np.arange(len(output_ids))

    def enable_cuda_graphs(self) -> None:
        if isinstance(self.backbone, llama.Llama):
            self.backbone.enable_cuda_graphs()

    def _pack(self, examples: Sequence[Example]) -> PackedBatch:
        """Each example's prompt and then its text, end to end. Nothing here waits for the GPU but a CTC prompt."""
        device, (prompts, prompt_lengths) = self.compute.device, self.speech([example.prompt for example in examples])
        text_ids = np.concatenate(
            [part for size, e in zip(prompt_lengths, examples, strict=True) for part in (np.full(size, -1), e.text)]
        )
        is_text, lengths = text_ids >= 0, np.add(prompt_lengths, [len(example.text) for example in examples])
        texts = self.backbone.embed(upload(text_ids[is_text], device))
        order = np.where(is_text, len(prompts) + is_text.cumsum(), (~is_text).cumsum()) - 1
        embeddings = torch.cat([prompts, texts]).index_select(0, upload(order, device))
        next_ids = np.roll(text_ids, -1)
        next_ids[lengths.cumsum() - 1] = self.end
        rows = np.flatnonzero(next_ids >= 0)
        return PackedBatch(embeddings, lengths.tolist(), text_ids, rows, self.output_index[next_ids[rows]])

    def forward(self, examples: Sequence[Example], **_: Any) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Loss and statistics for each target token, and the number of those tokens. Prompts carry no text loss."""
        batch = self._pack(examples)
        text, count = self.backbone.compute_text_loss(batch, return_states=self.ctc is not None), len(batch.targets)
        loss, stats = text.total / count, {"loss_text": text.total.detach() / count, "acc": text.correct / count}
        if self.ctc is not None and text.states is not None:
            firsts = zip(np.cumsum([0, *batch.lengths]), examples, strict=False)
            starts, stops = np.concatenate([first + np.array(example.prompt.spans) for first, example in firsts]).T
            # With the token after a stream, a causal model knows that the speech has ended.
            log_probs = self.ctc(text.states).log_softmax(1)
            ctc = compute_ctc_loss(log_probs, starts, stops + 1 - starts, examples, self.spelling) / count
            loss, stats["loss_ctc"] = (1 - self.ctc_weight) * loss + self.ctc_weight * ctc, ctc.detach()
        return loss, stats | {"loss": loss.detach()}, torch.tensor(count)
