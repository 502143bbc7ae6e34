"""Small decoders, and their plain twins in transformers and peft."""

import numpy as np
import torch
from devices import choose_compute

from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
from espnet_ext.decoder import causal_lm
from espnet_ext.decoder.examples import Example
from espnet_ext.decoder.model import SpeechLlm
from espnet_ext.decoder.options import DecoderOptions
from espnet_ext.decoder.spelling import TokenSpelling
from espnet_ext.views.view import Vocabulary

VIEW = ("<a>", "a")
VOCABULARY = Vocabulary.of([VIEW], {"a": 50})


def build_model(llm, device="cpu", precision="fp32", **settings):
    torch.manual_seed(0)
    checkpoint, options = find_checkpoint(llm, LLM_FILES), DecoderOptions(llm=llm, **settings)
    end = checkpoint.config["eos_token_id"]
    ids = torch.arange(end + 1)
    model = SpeechLlm(
        checkpoint,
        options,
        VOCABULARY,
        {},
        ids,
        TokenSpelling(np.arange(end), None),
        end,
        choose_compute(device, precision),
    )
    with torch.no_grad():
        for parameter in model.adapter.values():  # Half of LoRA starts at zero.
            parameter.normal_(0, 0.05)
    return model.to(model.compute.device), options


def reference_model(llm, options, model):
    reference = causal_lm.with_new_adapter(find_checkpoint(llm, LLM_FILES), options, torch.float32).eval()
    adapter = causal_lm.adapter_parameters(reference)
    for name, parameter in adapter.items():
        parameter.data.copy_(model.adapter[name])
    return reference, adapter


def compute_reference_logits(reference, prompt, token_ids):
    """The logits after `prompt` (tokens, hidden_size) and after each of `token_ids`, from one unpadded sequence."""
    token_ids = torch.as_tensor(token_ids, dtype=torch.long)
    embeddings, arguments = torch.cat([prompt, reference.get_input_embeddings()(token_ids)]), {}
    if reference.config.model_type == "gemma4_text":
        padded_ids = torch.nn.functional.pad(token_ids, (len(prompt), 0), value=reference.config.pad_token_id)
        arguments["per_layer_inputs"] = reference.get_decoder().get_per_layer_inputs(padded_ids[None], None)
    return reference(inputs_embeds=embeddings[None], **arguments).logits[0, len(prompt) - 1 :]


def random_examples(lengths):
    random = np.random.default_rng(0)
    prompts = [VOCABULARY.render(VIEW, {"a": random.integers(0, 50, length)}) for length in lengths]
    return [Example(prompt, random.integers(0, 250, 1 + len(prompt.ids) // 10)) for prompt in prompts]
