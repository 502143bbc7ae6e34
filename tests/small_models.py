"""Small random-weight checkpoints of the real architectures, in the layouts that their publishers use."""

import dataclasses

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = "the of and to a in that he was it his open close door window one two three four five"
CONVOLUTIONS = [(32, 10, 5), *[(32, 3, 2)] * 4, *[(32, 2, 2)] * 2]
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _scramble(model, spread=0.1):
    """Fresh models have unit norms and zero biases, which would hide a mistake in using them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model.eval()


def _text_tokenizer(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f" {WORDS}"], trainer)
    tokenizer.add_special_tokens(special)
    return tokenizer


def save_whisper(folder):
    torch.manual_seed(0)
    marks = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>", "<|endoftext|>"]
    tokenizer = _text_tokenizer(marks)
    end = tokenizer.get_vocab_size() - 1
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = hf.WhisperConfig(
        d_model=32,
        vocab_size=end + 1,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        **{f"{mark}_token_id": end for mark in ("bos", "eos", "pad", "decoder_start")},
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
    )
    _scramble(hf.WhisperForConditionalGeneration(config)).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def save_llm(folder, family="qwen2"):
    torch.manual_seed(0)
    tokenizer = _text_tokenizer(["<|endoftext|>"])
    end = tokenizer.get_vocab_size() - 1
    # As in Qwen2.5, the table has spare rows past the tokenizer's last token.
    shared = {"vocab_size": end + 30, "eos_token_id": end, "bos_token_id": end}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {
        "qwen2": lambda: hf.Qwen2Config(
            **shared, **sizes, num_key_value_heads=2, tie_word_embeddings=True, rope_theta=1e6
        ),
        "llama": lambda: hf.LlamaConfig(**shared, **sizes, num_key_value_heads=1, tie_word_embeddings=False),
        "qwen3": lambda: hf.Qwen3Config(**shared, **sizes, num_key_value_heads=2, head_dim=24),
        "llama3": lambda: hf.LlamaConfig(**shared, **sizes, rope_parameters=LLAMA3_ROPE),
        "gemma4": lambda: hf.Gemma4TextConfig(
            **shared,
            **sizes,
            num_key_value_heads=2,
            head_dim=16,
            global_head_dim=16,
            sliding_window=40,
            vocab_size_per_layer_input=end + 30,
            hidden_size_per_layer_input=8,
        ),
        "gpt2": lambda: hf.GPT2Config(**shared, n_embd=64, n_layer=2, n_head=4),
    }[family]()
    _scramble(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def save_transformers_encoder(folder, family, large):
    """`large` is the layout of the Large models and MMS: pre-norm, with LayerNorm in the convolutions."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        family,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        intermediate_size=48,
        conv_dim=[32] * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        do_stable_layer_norm=large,
        conv_bias=large,
        feat_extract_norm="layer" if large else "group",
    )
    _scramble(hf.AutoModel.from_config(config)).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor(do_normalize=large).save_pretrained(folder)
    return str(folder)


def save_native_encoder(file, family, large):
    """A checkpoint for S3PRL's hubert_local, wavlm_local or wav2vec2_local."""
    from s3prl.upstream.hubert import hubert_model
    from s3prl.upstream.wav2vec2 import wav2vec2_model
    from s3prl.upstream.wavlm.WavLM import WavLM, WavLMConfig

    torch.manual_seed(0)
    sizes = {
        "encoder_layers": 3,
        "encoder_embed_dim": 48,
        "encoder_ffn_embed_dim": 64,
        "encoder_attention_heads": 4,
        "conv_feature_layers": str(CONVOLUTIONS),
        "conv_pos": 16,
        "conv_pos_groups": 4,
        "layer_norm_first": large,
        "extractor_mode": "layer_norm" if large else "default",
    }
    if family == "wavlm":
        relative = {"relative_position_embedding": True, "num_buckets": 32, "max_distance": 80, "gru_rel_pos": True}
        config = sizes | relative | {"normalize": large}
        content = {"cfg": config, "model": _scramble(WavLM(WavLMConfig(config))).state_dict()}
    elif family == "hubert":
        config, task = sizes | {"label_rate": 50.0, "final_dim": 8}, {"normalize": large, "label_rate": 50.0}
        symbols = [list("abc")]
        model = hubert_model.HubertModel(
            hubert_model.HubertConfig(**config), hubert_model.HubertPretrainingConfig(**task), symbols
        )
        content = {"task_cfg": task, "model_cfg": config, "model_weight": _scramble(model).state_dict()}
        content["dictionaries_symbols"] = symbols
    else:
        model = wav2vec2_model.Wav2Vec2Model(dataclasses.replace(wav2vec2_model.Wav2Vec2Config(), **sizes))
        content = {"task_cfg": {"normalize": large}, "model_cfg": sizes, "model_weight": _scramble(model).state_dict()}
    torch.save(content, file)
    return str(file)
