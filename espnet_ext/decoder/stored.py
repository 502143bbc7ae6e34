"""A trained decoder on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from espnet_ext.common.checkpoint import LLM_FILES, Checkpoint, check_digest, find_checkpoint, read_tensors
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import read_versioned, write_json
from espnet_ext.decoder import causal_lm, llama
from espnet_ext.decoder.backbone import Backbone
from espnet_ext.decoder.draft import DraftedSpeech
from espnet_ext.decoder.embedding import SpeechEmbedding
from espnet_ext.decoder.lora import Adapter
from espnet_ext.decoder.options import DecoderOptions
from espnet_ext.decoder.spelling import spelling_of
from espnet_ext.decoder.text import TextCodec
from espnet_ext.views.view import Vocabulary

FORMAT = 2
_ADAPTER = "adapter_model.safetensors"


def context_of(llm: Checkpoint) -> int:
    return int(llm.config.get("max_position_embeddings") or llm.config.get("n_positions") or 1 << 20)


def save_decoder(
    directory: Path, facts: Mapping[str, Any], adapter: Mapping[str, Tensor], speech: Mapping[str, Tensor]
) -> None:
    """The adapter is in peft's own format."""
    directory.mkdir(exist_ok=True)
    options = facts["options"]
    for file, tensors in ((_ADAPTER, adapter), ("speech.safetensors", speech)):
        save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, directory / file)
    lora = {"r": options["lora_rank"], "lora_alpha": options["lora_alpha"], "target_modules": options["lora_targets"]}
    base = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": facts["llm"]["name"]}
    write_json(directory / "adapter_config.json", base | lora)
    write_json(directory / "decoder.json", {"format": FORMAT, **facts})


class StoredDecoder:
    def __init__(self, directory: Path, compute: Compute, moved: Mapping[str, str] | None = None) -> None:
        """`moved` maps the stored name of the LLM to where it is now."""
        facts = read_versioned(directory / "decoder.json", FORMAT)
        record = facts["llm"]
        llm = find_checkpoint((moved or {}).get(record["name"], record["name"]), LLM_FILES, record["revision"])
        check_digest(record, llm.digest)
        self.vocabulary, self.codec = Vocabulary(facts["blocks"]), TextCodec(llm, facts["upper_case"])
        self.tokens_per_second, self.context = facts["tokens_per_second"], context_of(llm)
        self.usual_seconds: float = facts["usual_seconds"]
        speech = read_tensors(directory / "speech.safetensors")
        output_ids, symbols = speech.pop("output_ids"), speech.pop("symbols").numpy()
        self.output_ids = output_ids.numpy()
        options = self.options = DecoderOptions.parse(facts["options"], str(directory))
        self.backbone = _backbone(llm, options, directory / _ADAPTER, output_ids, compute)
        self.speech: SpeechEmbedding | DraftedSpeech
        if options.draft:
            spelling = spelling_of(options, symbols, self.codec)
            self.speech = DraftedSpeech(self.vocabulary, self.backbone, spelling, options.draft, 0)
        else:
            self.speech = SpeechEmbedding(self.vocabulary, {}, self.backbone.hidden_size, 0)
        try:
            self.speech.to(compute.device).load_state_dict(speech)
        except RuntimeError as error:
            raise UserError(
                f"{directory} does not hold the speech weights that its settings call for: {error}"
            ) from error


def _backbone(llm: Checkpoint, options: DecoderOptions, source: Path, output_ids: Tensor, compute: Compute) -> Backbone:
    trained = read_tensors(source)
    if not llama.is_supported(llm.config, options.lora_targets):
        merged = causal_lm.with_trained_adapter(llm, options, trained, source)
        return causal_lm.CausalLm(merged.to(compute.dtype), output_ids, compute)
    weights = llm.weights()
    modules = [name.removesuffix(".weight") for name in weights if name.split(".")[-2] in options.lora_targets]
    wanted = {
        f"base_model.model.{name}.lora_{half}.weight"
        for name in modules
        if name + ".weight" in weights
        for half in "AB"
    }
    causal_lm.require_adapter(trained, wanted, source)
    adapter = Adapter(trained, options.lora_alpha / options.lora_rank)
    return llama.Llama(llm.config, weights, adapter, output_ids, compute, trainable=False)
