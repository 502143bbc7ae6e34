"""Any other causal LM, run by transformers and peft themselves."""

import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.compute import Compute, upload
from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.attention import get_packed_positions
from espnet_ext.decoder.backbone import IGNORED, PackedBatch, TextLoss, get_batch_tokens
from espnet_ext.decoder.options import DecoderOptions


def _load(llm: Checkpoint, dtype: torch.dtype | str) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained(llm.folder, dtype=dtype, trust_remote_code=False)
    except ValueError as error:
        raise UserError(
            f"'{llm.name}' is not a causal LM that transformers has: {str(error).splitlines()[0]}"
        ) from error


def with_new_adapter(llm: Checkpoint, options: DecoderOptions, dtype: torch.dtype | str) -> Any:
    from peft import LoraConfig, get_peft_model

    model = _load(llm, dtype)
    modules = {name.rsplit(".", 1)[-1] for name, module in model.named_modules() if hasattr(module, "weight")}
    if absent := set(options.lora_targets) - modules:
        raise UserError(
            f"decoder.lora_targets: '{llm.name}' has no {', '.join(sorted(absent))}. "
            f"It has {', '.join(sorted(modules))}"
        )
    config = LoraConfig(
        r=options.lora_rank, lora_alpha=options.lora_alpha, target_modules=options.lora_targets, task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config)


def adapter_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name.replace(".default.", "."): value for name, value in model.named_parameters() if value.requires_grad}


def require_adapter(trained: Iterable[str], wanted: Iterable[str], source: Path) -> None:
    if set(trained) != set(wanted):
        raise UserError(f"{source} does not hold the LoRA weights that its settings call for")


def with_trained_adapter(llm: Checkpoint, options: DecoderOptions, trained: dict[str, Tensor], source: Path) -> Any:
    model = with_new_adapter(llm, options, torch.float32)
    parameters = adapter_parameters(model)
    require_adapter(trained, parameters, source)
    for name, parameter in parameters.items():
        parameter.data.copy_(trained[name])
    return model.merge_and_unload()


class CausalLm:
    """A `Backbone`. It pads on the right in training, and on the left in a search, as `generate` does."""

    def __init__(self, model: Any, output_ids: Tensor, compute: Compute) -> None:
        self.model, self.output_ids, self.compute = (
            model.to(compute.device).eval(),
            output_ids.to(compute.device),
            compute,
        )
        self.table, config = model.get_input_embeddings(), model.config.get_text_config()
        self.hidden_size, self.dtype = self.table.weight.shape[1], self.table.weight.dtype
        self.parameter_names = set(inspect.signature(model.forward).parameters)
        # Gemma 4 and 3n look up an embedding for every layer by token id. A prompt's positions take the pad token's.
        self.per_layer_owner = next(
            (m for m in model.modules() if hasattr(m, "get_per_layer_inputs") and m.hidden_size_per_layer_input), None
        )
        self.pad_token_id = getattr(config, "pad_token_id", None) or 0
        # Here each beam has its own copy of the prompt's keys and values.
        cache_bytes = 2 * config.num_hidden_layers * self.hidden_size * self.dtype.itemsize
        self.batch_tokens = get_batch_tokens(cache_bytes, compute) // 4

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings: Tensor = self.table(token_ids).float()
        return embeddings

    def run_model(self, embeddings: Tensor, text_ids: Tensor, **arguments: Any) -> Any:
        """`embeddings` is (sequences, length, hidden_size), and `text_ids` (sequences, length) is -1 in a prompt."""
        if self.per_layer_owner is not None:
            token_ids = text_ids.masked_fill(text_ids < 0, self.pad_token_id)
            arguments["per_layer_inputs"] = self.per_layer_owner.get_per_layer_inputs(token_ids)
        return self.model(inputs_embeds=embeddings.to(self.dtype), **arguments)

    def compute_text_loss(self, batch: PackedBatch, return_states: bool) -> TextLoss:
        device, lengths = self.compute.device, list(batch.lengths)
        sequence_ids, positions = (upload(values, device) for values in get_packed_positions(lengths))
        rows, targets = upload(batch.rows, device), upload(batch.targets, device)
        padded = (
            pad_sequence(list(x.split(lengths)), True) for x in (batch.embeddings, upload(batch.text_ids, device))
        )
        output = self.run_model(*padded, output_hidden_states=return_states, use_cache=False)
        logits = output.logits[sequence_ids[rows], positions[rows]][:, self.output_ids].float()
        total = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        states = output.hidden_states[-1][sequence_ids, positions].float() if return_states else None
        return TextLoss(total, (logits.argmax(1) == targets).sum(), states)

    def prefill(self, embeddings: Tensor, lengths: Sequence[int], beams: int) -> "_CausalLmDecodingState":
        return _CausalLmDecodingState(self, embeddings, lengths)


class _CausalLmDecodingState:
    def __init__(self, lm: CausalLm, embeddings: Tensor, lengths: Sequence[int]) -> None:
        self.lm, self.device = lm, embeddings.device
        self.cache: Any = None
        is_prompt = np.arange(max(lengths), 0, -1) <= np.array(lengths)[:, None]
        self.mask = upload(is_prompt, self.device, torch.long)
        padded = pad_sequence(list(embeddings.split(list(lengths))), True, padding_side="left")
        self.logits = self._compute_logits(padded, torch.full_like(self.mask, -1))[:, None]

    def _compute_logits(self, embeddings: Tensor, text_ids: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -text_ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        accepted = {name: value for name, value in optional.items() if name in self.lm.parameter_names}
        output = self.lm.run_model(
            embeddings, text_ids, attention_mask=self.mask, past_key_values=self.cache, use_cache=True, **accepted
        )
        self.cache = output.past_key_values
        logits: Tensor = output.logits[:, -1].index_select(1, self.lm.output_ids)
        return logits

    def advance(self, active_indices: Ints, beam_indices: Ints, token_ids: Ints) -> None:
        parents = upload((active_indices[:, None] * self.logits.shape[1] + beam_indices).reshape(-1), self.device)
        self.cache.reorder_cache(parents)
        self.mask = F.pad(self.mask[parents], (0, 1), value=1)
        text_ids = upload(token_ids.reshape(-1, 1), self.device)
        self.logits = self._compute_logits(self.lm.embed(text_ids), text_ids).unflatten(0, token_ids.shape)
