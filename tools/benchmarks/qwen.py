"""What the training and decoding benchmarks share: one set of weights and utterances for every contender."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from inputs import SPEECH_RATE, SPEECH_TOKENS, TEXT_RATE, TEXT_TOKENS, draw_durations

from espnet_ext.common.compute import native_dtype
from espnet_ext.common.files import seed_of
from espnet_ext.decoder.examples import Example
from espnet_ext.decoder.options import DecoderOptions
from espnet_ext.views.view import Vocabulary

VIEW = ("<speech>", "speech")
VOCABULARY = Vocabulary.of([VIEW], {"speech": SPEECH_TOKENS})


def draw_examples(part: str, count: int, seed: int) -> list[Example]:
    """Random tokens, at the lengths of a part of LibriSpeech."""
    rng = np.random.default_rng(seed)
    return [
        Example(
            VOCABULARY.render(VIEW, {"speech": rng.integers(0, SPEECH_TOKENS, round(SPEECH_RATE * length))}),
            rng.integers(0, TEXT_TOKENS, round(TEXT_RATE * length)),
        )
        for length in draw_durations(part, count, seed)
    ]


def seeded(name: str, *shape: int) -> torch.Tensor:
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed_of(name)))


def speech_rows() -> torch.Tensor:
    return seeded("speech", VOCABULARY.size, 896)


def fill_adapter(parameters: dict[str, Any]) -> None:
    for name, parameter in parameters.items():
        parameter.data.copy_(seeded(name, *parameter.shape))


def peer_dtype(device: str) -> torch.dtype:
    """Nobody would emulate bf16 on a CPU without it."""
    return torch.bfloat16 if device == "cuda" or native_dtype(torch.device(device)) == torch.bfloat16 else torch.float32


def load_with_peft(directory: Path, dtype: torch.dtype, device: str, liger: bool = False) -> tuple[Any, dict[str, Any]]:
    """The LLM with LoRA, and its LoRA weights. Speech embeddings are kept apart, so that the head stays frozen."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.backends.cuda.enable_cudnn_sdp(False)  # With new lengths at every step, the peer is far slower with it.
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2()
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).to(device)
    config = LoraConfig(r=16, lora_alpha=32, target_modules=DecoderOptions().lora_targets)
    model = get_peft_model(model, config, autocast_adapter_dtype=False)
    adapter = {name.replace(".default.", "."): value for name, value in model.named_parameters() if value.requires_grad}
    fill_adapter(adapter)
    return model, adapter
