"""Real speech, and random weights in the paper's shapes. What is slow to make is kept in .cache."""

import json
import os
import random
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import soundfile
from harness import CACHE, in_own_process

from espnet_ext.data.directory import Utterance

TEXT_TOKENS, END, SPEECH_TOKENS = 151_643, 151_643, 18_000
QWEN_BODY, QWEN_HEAD = 358e6, 136e6  # Weights in the layers and in the output projection.
SPEECH_RATE, TEXT_RATE = 22, 3.2  # Tokens a second.


@cache
def speech(part: str) -> list[Utterance]:
    """A part of LibriSpeech in a fixed random order. Without LIBRISPEECH, the recipe's download is used."""
    root = Path(os.environ.get("LIBRISPEECH") or Path(__file__).parents[2] / "egs2/librispeech/asr2/downloads")
    files = sorted((root / "LibriSpeech" / part).glob("*/*/*.flac"))
    if not files:
        raise SystemExit(f"Set LIBRISPEECH to the folder that holds LibriSpeech/{part}")
    return [Utterance(file.stem, file) for file in random.Random(0).sample(files, len(files))]


def draw_durations(part: str, count: int, seed: int) -> list[float]:
    """Seconds of utterances drawn from a part, with a jitter so that a small copy of it repeats no length."""
    rng = random.Random(seed)
    return [soundfile.info(u.source).duration * rng.uniform(0.97, 1.03) for u in rng.choices(speech(part), k=count)]


def read_transcripts(part: str) -> dict[str, str]:
    files = speech(part)[0].source.parents[2].glob("*/*/*.trans.txt")
    return dict(line.split(" ", 1) for file in files for line in file.read_text().splitlines())


def cached(name: str, make: Callable[[Path], None]) -> Path:
    if not (CACHE / name).exists():
        CACHE.mkdir(exist_ok=True)
        with in_own_process() as process:
            process.submit(make, CACHE / f"partial-{name}").result()
        (CACHE / f"partial-{name}").rename(CACHE / name)
    return CACHE / name


def _save_random_model(model_class: Any, config: Any, directory: Path) -> None:
    """transformers' initialization, drawn on a GPU if there is one."""
    import torch

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model_class.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)


def make_qwen(directory: Path) -> None:
    """Its tokenizer is a BPE of LibriSpeech's words, filled up with tokens that spell their own id, as " t70000"."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoModelForCausalLM, Qwen2Config

    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151_936}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "rope_theta": 1e6}
    config = Qwen2Config(**shape, **heads, tie_word_embeddings=True, bos_token_id=END, eos_token_id=END)
    _save_random_model(AutoModelForCausalLM, config, directory)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [f" {text.lower()}" for part in ("train-clean-5", "test-clean") for text in read_transcripts(part).values()]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    content = json.loads(tokenizer.to_str())
    content["model"]["vocab"] |= {f"\u0120t{index}": index for index in range(tokenizer.get_vocab_size(), END + 1)}
    (directory / "tokenizer.json").write_text(json.dumps(content))


def make_large_encoder(family: str, directory: Path) -> None:
    """HuBERT-Large, WavLM-Large or MMS-300M (`wav2vec2`) in the transformers layout."""
    from transformers import AutoConfig, AutoModel, Wav2Vec2FeatureExtractor

    shape = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    config = AutoConfig.for_model(family, **shape, do_stable_layer_norm=True, feat_extract_norm="layer")
    _save_random_model(AutoModel, config, directory)
    Wav2Vec2FeatureExtractor(do_normalize=True).save_pretrained(directory)


def get_large_encoder(family: str) -> Path:
    return cached(f"{family}-large", partial(make_large_encoder, family))


def make_hubert_large(file: Path) -> None:
    import torch
    from s3prl.upstream.hubert.hubert_model import HubertConfig, HubertModel, HubertPretrainingConfig

    torch.manual_seed(0)
    shape = {"encoder_layers": 24, "encoder_embed_dim": 1024, "encoder_ffn_embed_dim": 4096, "label_rate": 50.0}
    config = shape | {"encoder_attention_heads": 16, "layer_norm_first": True, "extractor_mode": "layer_norm"}
    task, symbols = {"normalize": True, "label_rate": 50.0}, [list("abc")]
    weights = HubertModel(HubertConfig(**config), HubertPretrainingConfig(**task), symbols).state_dict()
    torch.save({"task_cfg": task, "model_cfg": config, "model_weight": weights, "dictionaries_symbols": symbols}, file)
